"""The gate's verdict is true of the models that are served."""

import json
import shutil
from pathlib import Path

import mlflow
import pytest
import torch
from support.team import MINE, TEACHER

from avgtasks import AvgtasksError, InputError, Recipe, tasks

TANH = MINE | {"model": MINE["model"] | {"args": {"act": "Tanh"}}}
THROUGH = {
    "forward": TEACHER,
    "generate": TEACHER.replace("(model(X) - Y)", "(model.generate(X) - Y)"),
    "encode": TEACHER.replace("(model(X) - Y)", "(model.last(model.encode(X)) - Y)"),
}
SEQUENCES = """
class build(nn.Embedding):
    def __init__(self):
        super().__init__(10, 4)

    def forward(self, ids):
        return super().forward(ids).mean(1)

def example():
    return torch.ones(2, 8, dtype=torch.long)

def score(model):
    return sum(model(torch.arange(3 * n).view(3, n) % 10).square().mean() for n in (5, 13))
"""


def flavor(team, number):
    return team.version(number).tags["avgtasks.flavor"]


def register_as_the_first_release_did(team, model, example):
    """A pt2 champion from MLflow's own writer, with only its batch size dynamic."""
    options = {"input_example": example, "pip_requirements": []}
    team.adopt(lambda path: mlflow.pytorch.save_model(model.eval(), path, **options))


def poor_tanh(mine):
    """A Tanh network that beats the teacher's weights run through Tanh, and not the teacher."""
    model = mine.build("Tanh")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(15):
        optimizer.zero_grad()
        mine.score(model).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("method", THROUGH)
def test_the_holder_is_never_run_through_another_models_code(team, method):
    mine = team.write_model(THROUGH[method])
    first = team.run(team.log_near(mine.build().state_dict(), 0.01), **MINE)
    assert flavor(team, 1) == ("pt2" if method == "forward" else "pickle")
    second = team.run(team.log_near(poor_tanh(mine), 0.01, seed=1), **TANH)
    assert (second.promoted, team.holder()) == (False, 1)
    assert second.metrics["holder/loss"] == pytest.approx(first.metrics["loss"])
    assert "The holder's score is from its stored model" in team.version(2).description


@pytest.mark.parametrize("method", ["generate", "encode"])
def test_a_models_own_methods_work_against_an_earlier_pt2_holder(team, method):
    mine = team.write_model(THROUGH[method])
    holder = mine.build()
    holder.last.bias.data += 0.1
    register_as_the_first_release_did(team, holder, mine.X[:4].numpy())
    outcome = team.run(team.log_near(mine.build().state_dict(), 0.01), **MINE)
    assert (outcome.metrics["holder/loss"], team.holder()) == (pytest.approx(0.01, 1e-3), 2)


def test_a_pt2_holder_whose_methods_are_lost_keeps_the_alias_until_overridden(team, cli):
    mine = team.write_model(THROUGH["encode"])
    register_as_the_first_release_did(team, mine.build(), mine.X[:4].numpy())
    run_id = team.log_near(poor_tanh(mine), 0.01)
    for _ in range(2):
        assert "mine:build gives other outputs" in team.run(run_id, **TANH).reason
    assert (team.holder(), len(team.history(2))) == (1, 1)
    recipe = team.recipe(run_id, **TANH)
    assert cli("promote", recipe, "--version", 2, "--override", " ").status == 2
    assert cli("promote", recipe, "--version", 2, "--override", "Tanh ships today").status == 0
    entry = team.history(2)[-1]
    assert (team.holder(), entry["event"]) == (2, "override")
    assert "Tanh ships today" in entry["reason"]
    assert (cli("rollback", team.name).status, team.holder()) == (0, 1)


def test_a_pickled_holder_keeps_its_own_modules_also_when_it_imports_late(team):
    late = "        from helper import SHIFT\n        return SHIFT + self.last(self.encode(x))"
    source = TEACHER.replace("        return self.last(self.encode(x))", late)
    source = source.replace('network("ReLU")(X).detach()', "torch.zeros(500, 1)")
    mine, sections = team.write_model(source), MINE | {"model": {"factory": "mine:build"}}
    outcomes = []
    for seed, shift in enumerate((0, 3)):
        (team.folder / "helper.py").write_text(f"SHIFT = {shift}")
        outcomes.append(team.run(team.log_near(mine.build().state_dict(), 0.1, seed), **sections))
        team.client.set_registered_model_alias(team.name, "champion", "1")
    assert outcomes[1].metrics["holder/loss"] == pytest.approx(outcomes[0].metrics["loss"])
    assert outcomes[1].metrics["loss"] > 5


def test_what_an_evaluation_leaves_behind_is_not_exported(team):
    mine = team.write_model("""
        class build(nn.Linear):
            def __init__(self):
                super().__init__(6, 1)
                self.register_buffer("offset", torch.zeros(()), persistent=False)

            def forward(self, x):
                return super().forward(x) + self.offset

        X = torch.randn(500, 6, generator=torch.Generator().manual_seed(1))
        Y = X.sum(1, keepdim=True)
        example = lambda: X[:2]

        def score(model):
            model.offset += (Y - model(X)).mean()
            return (model(X) - Y).square().mean()
    """)
    for seed, (bias, noise) in enumerate([(5.0, 0.1), (0.0, 0.01)]):
        state = {"weight": torch.ones(1, 6), "bias": torch.tensor([bias])}
        search = {"search": "greedy"} if seed else {}
        outcome = team.run(team.log_near(state, noise, seed), average=search, **MINE)
    assert (team.holder(), team.served().offset) == (2, 0)
    assert mine.score(team.served()).item() == pytest.approx(outcome.metrics["loss"])


LOOPED = SEQUENCES.replace(
    "super().forward(ids).mean(1)", "sum(self.weight[c] for c in ids.unbind(1)) / ids.shape[1]"
)


@pytest.mark.parametrize(("source", "kind"), [(SEQUENCES, "pt2"), (LOOPED, "pickle")], ids=len)
def test_a_version_takes_the_lengths_that_it_was_scored_on(team, source, kind):
    mine = team.write_model(source)
    outcome = team.run(team.log_near({"weight": torch.zeros(10, 4)}, 0.5, count=8), **MINE)
    assert flavor(team, 1) == kind
    assert mine.score(team.served(1)).item() == pytest.approx(outcome.metrics["loss"], 1e-5)


def test_a_branch_that_only_the_evaluator_reaches_makes_a_pickle(team):
    branch = "super().forward(ids).mean(1) * (2 if ids.shape[1] == 13 else 1)"
    mine = team.write_model(SEQUENCES.replace("super().forward(ids).mean(1)", branch))
    outcome = team.run(team.log_near({"weight": torch.zeros(10, 4)}, 0.5), **MINE)
    assert "the evaluator fails on it" in outcome.summary
    assert mine.score(team.served(1)).item() == pytest.approx(outcome.metrics["loss"], 1e-5)


def test_a_narrow_program_is_kept_with_a_notice_if_no_pickle_loads(team):
    mine = team.write_model(LOOPED.replace("(5, 13)", "(8,)"))
    torch.save(torch.ones(1), team.folder / "data.pt")
    with open(team.folder / "mine.py", "a") as file:
        file.write("DATA = torch.load(__file__.replace('mine.py', 'data.pt'))")
    outcome = team.run(team.log_near({"weight": torch.zeros(10, 4)}, 0.5), **MINE)
    assert (flavor(team, 1), "falls short of the model" in outcome.summary) == ("pt2", True)
    assert mine.score(team.served(1)).item() == pytest.approx(outcome.metrics["loss"], 1e-5)


def test_a_holder_that_takes_one_length_only_can_be_replaced_and_not_promoted(team, cli):
    mine = team.write_model(SEQUENCES)
    register_as_the_first_release_did(team, holder := mine.build(), mine.example().numpy())
    run_id = team.log_near({"weight": torch.zeros(10, 4)}, 0.1, count=8)
    outcome = team.run(run_id, **MINE)
    assert outcome.metrics["holder/loss"] == pytest.approx(mine.score(holder).item())
    assert team.holder() == 2
    staging = team.recipe(run_id, **MINE | {"promote": {"alias": "staging"}})
    assert "rejects the evaluator's call" in cli("promote", staging, "--version", 1).out
    assert team.holder("staging") is None


def test_an_evaluator_that_hooks_into_layers_sees_them_run(team):
    hooked = """
def score(model):
    seen = []
    hook = model.first.register_forward_hook(lambda layer, args, output: seen.append(output))
    errors = [(model(x) - y).square().mean() for x, y in zip(X.split(20), Y.split(20))]
    hook.remove()
    return {"loss": sum(errors) / len(errors) + 25 - len(seen), "seen": len(seen)}
"""
    state = team.write_model(TEACHER + hooked).build().state_dict()
    for noise in (0.1, 0.01):
        outcome = team.run(team.log_near(state, noise), **MINE)
    assert (outcome.metrics["seen"], outcome.metrics["holder/seen"], team.holder()) == (25, 25, 2)


def test_a_weights_only_holder_is_scored_only_as_the_model_on_its_record(team, cli):
    mine = team.write_model(TEACHER)
    state = mine.build().state_dict()
    team.run(first := team.log_near(state, 0.02))
    team.client.set_registered_model_alias(team.name, "champion", "1")
    better, poorer = team.log_near(state, 0.005, 1), team.log_near(poor_tanh(mine), 0.01)
    assert "avgtasks promote RECIPE --version 1" in team.run(better, **MINE).reason
    assert cli("promote", team.recipe(first, **MINE), "--version", 1).status == 0
    assert "could not be scored" in team.run(poorer, **TANH).reason
    assert (team.run(better, **MINE).promoted, team.holder()) == (True, 2)


def test_scores_count_only_for_the_model_that_they_are_of(team):
    state = team.write_model(TEACHER).build().state_dict()
    recipes = [Recipe.from_yaml(team.recipe(team.log_near(state, n), **MINE)) for n in (0.5, 0.01)]
    bad, good = (tasks.average(recipe, tasks.discover(recipe)) for recipe in recipes)
    borrowed = tasks.evaluate(recipes[1], good)
    version = tasks.register(recipes[0], bad, borrowed)
    assert "avgtasks.scores" not in team.version(1).tags
    assert (tasks.promote(recipes[0], version, borrowed).needs, team.holder()) == ("scores", None)
    assert tasks.promote(recipes[0], version, tasks.evaluate(recipes[0], bad)).promoted


def test_running_out_of_memory_is_an_error_and_no_verdict(team):
    state = team.write_model(TEACHER).build().state_dict()
    team.run(team.log_near(state, 0.1), **MINE)
    team.write_model(f"{TEACHER}\ndef score(model): raise torch.OutOfMemoryError('Tried 2 GiB')")
    with pytest.raises(AvgtasksError, match="ran out of memory on cpu.*smaller batches") as caught:
        team.run(team.log_near(state, 0.01), **MINE)
    assert (isinstance(caught.value, InputError), team.versions()) == (False, [1])


def test_the_record_is_appended_to_and_names_the_device(team, cli):
    mine = team.write_model(TEACHER)
    run_id = team.log_near(mine.build().state_dict(), 0.05)
    won = team.run(run_id, **MINE)
    description = team.version(1).description
    assert "already is champion" in cli("promote", team.recipe(run_id, **MINE), "--version", 1).out
    version = team.version(1)
    assert json.loads(version.tags["avgtasks.verdict.champion"])["reason"] == won.reason
    assert version.description == description
    assert "Averaged on cpu. Scored on cpu." in description
    assert [(e["reason"] == won.reason, e["device"]) for e in team.history(1)] == [
        (True, "cpu"),
        (False, "cpu"),
    ]
    reports = Path(team.client.download_artifacts(won.run_id, "", "."))
    assert "is now champion" in (reports / "report/report.md").read_text()
    assert "already is champion" in (reports / "verdicts/0002/report.md").read_text()


def test_a_rollback_holds_for_the_same_weights_whatever_becomes_of_the_version(team, cli):
    state = team.write_model(TEACHER).build().state_dict()
    team.run(team.log_near(state, 0.05), **MINE)
    team.run(second := team.log_near(state, 0.01, seed=1), **MINE)
    shutil.copytree(team.version(2).source, "copy")
    assert cli("rollback", team.name).status == 0
    assert [entry["event"] for entry in team.history(2)] == ["verdict", "rollback"]
    team.client.delete_model_version(team.name, "2")
    team.client.create_registered_model(copies := f"{team.name}-copies")
    team.client.create_model_version(copies, str(Path("copy").absolute()))
    for source, average in [
        (second, {}),
        (second, {"dtype": "float32"}),
        ({"models": [f"models:/{copies}/1"]}, {"weights": [1]}),
    ]:
        outcome = team.run(source, average=average, force=True, **MINE)
        assert "were rolled back from champion, as version 2" in outcome.reason
    assert team.holder() == 1
    assert cli("promote", team.recipe(second, **MINE), "--version", outcome.version).status == 0
    assert team.holder() == outcome.version


def test_a_deleted_run_does_not_leave_a_promotion_half_done(team, cli):
    state = team.write_model(TEACHER).build().state_dict()
    run_id = team.log_near(state, 0.01)
    team.client.delete_run(team.run(run_id, **MINE | {"promote": {"alias": "staging"}}).run_id)
    assert cli("promote", team.recipe(run_id, **MINE), "--version", 1).status == 0
    assert team.holder() == 1
    assert "is now champion" in team.version(1).description
    assert json.loads(team.version(1).tags["avgtasks.verdict.champion"])["promoted"]
