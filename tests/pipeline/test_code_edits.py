"""Code is an input: an edit that matters is acted on, and one that does not makes no version."""

import json
import random
import sys
from pathlib import Path

import pytest
from support.team import MINE, TEACHER

BUGGY = TEACHER.replace('act="ReLU"', 'act="Tanh"')
COUNTED = TEACHER.replace(
    "def score(model):", "def score(model):\n    open('calls', 'a').write('x')"
)


def evaluations():
    count = len(Path("calls").read_text()) if Path("calls").exists() else 0
    Path("calls").unlink(missing_ok=True)
    return count


def test_a_version_exported_with_a_bug_does_not_win_once_the_bug_is_fixed(team):
    mine = team.write_model(TEACHER)
    state = mine.build().state_dict()
    team.run(team.log_near(state, 0.05), **MINE)
    better = team.log_near(state, 0.01, seed=1)
    team.write_model(BUGGY)
    team.run(better, **MINE | {"promote": {"min_gain": 1}})
    team.write_model(TEACHER)
    fixed = team.run(better, **MINE)
    assert (fixed.version, fixed.created, team.holder()) == (3, True, 3)
    assert mine.score(team.served()).item() == pytest.approx(fixed.metrics["loss"])
    team.write_model(BUGGY)
    assert (team.run(better, **MINE).version, team.versions(), team.holder()) == (2, [1, 2, 3], 3)


def test_edits_that_change_nothing_make_no_version_and_are_checked_once(team):
    run_id = team.log_near(team.write_model(COUNTED).build().state_dict(), 0.05)
    team.run(run_id, **MINE)
    evaluations()
    refactored = COUNTED.replace("self.act(self.first(x))", "self.act(1 * self.first(x))")
    for source, is_checked in [
        (f"# a comment\n{COUNTED}", False),
        (refactored, True),
        (refactored, False),
    ]:
        team.write_model(source)
        assert team.run(run_id, **MINE).reason.startswith("Nothing new: version 1")
        assert bool(evaluations()) == is_checked
    assert (team.versions(), len(team.result_runs())) == ([1], 1)


def test_an_edit_that_shows_only_on_the_evaluators_data_makes_a_version(team):
    mine = team.write_model(TEACHER)
    run_id = team.log_near(mine.build().state_dict(), 0.05)
    team.run(run_id, **MINE)
    one_row = f"self.first(x.where(x != {mine.X[400, 0].item()!r}, 0))"
    team.write_model(TEACHER.replace("self.first(x)", one_row).replace("Y = ", "Y = 1 * "))
    assert team.run(run_id, **MINE).version == 2


def test_without_an_example_or_an_evaluator_the_models_make_decides(team):
    run_id = team.log_near(team.write_model(TEACHER).build().state_dict(), 0.05)
    versions = []
    for source in (TEACHER, f"{TEACHER}\nUNUSED = 1", TEACHER.replace("first(x))", "first(-x))")):
        team.write_model(source)
        versions.append(team.run(run_id, model={"factory": "mine:build"}).version)
    assert versions == [1, 1, 2]


def test_an_evaluator_whose_helper_is_edited_searches_and_judges_again(team):
    state = team.write_model(TEACHER).build().state_dict()
    (team.folder / "judge.py").write_text(
        "import mine, sign\nscore = lambda m: sign.of(mine.score(m))"
    )
    run_id, outcomes = team.log_near(state, 0.05), []
    sections = MINE | {"evaluate": {"function": "judge:score", "metric": "loss"}}
    for expression in ("loss", "7 + loss.double()", "-loss"):
        (team.folder / "sign.py").write_text(f"of = lambda loss: {expression}")
        outcomes.append(team.run(run_id, average={"search": "greedy"}, **sections))
    assert [outcome.version for outcome in outcomes] == [1, 1, 2]
    assert outcomes[1].metrics["loss"] == pytest.approx(7 + outcomes[0].metrics["loss"])
    assert (len(json.loads(team.version(2).tags["avgtasks.inputs"])), team.holder()) == (1, 2)


def test_a_factory_corrected_in_a_notebook_gives_a_new_version(team, monkeypatch):
    mine, notebook = team.write_model(TEACHER), sys.modules["__main__"]
    run_id = team.log_near(mine.build().state_dict(), 0.01)
    monkeypatch.setattr(notebook, "network", mine.network, raising=False)
    for name in ("make", "SETTINGS"):
        monkeypatch.setattr(notebook, name, None, raising=False)
    exec("def make(): return network(SETTINGS['act'])", vars(notebook))
    sections, versions = MINE | {"model": MINE["model"] | {"factory": "__main__:make"}}, []
    for act in ("Tanh", "ReLU", "ReLU"):
        notebook.SETTINGS = {"act": act}
        versions.append(team.run(run_id, **sections).version)
    assert (versions, team.holder()) == ([1, 2, 2], 2)


def test_force_is_for_changed_data(team, cli):
    reading = TEACHER.replace("(model(X) - Y)", "(model(X) - Y - float(open('shift').read()))")
    run_id, state = team.start(), team.write_model(reading).build().state_dict()
    for epoch in range(2):
        team.log_epoch(run_id, epoch, state | {"last.bias": state["last.bias"] + epoch}, score=0)
    recipe = team.recipe(run_id, average={"search": "greedy"}, **MINE)

    def run(shift, *options):
        Path("shift").write_text(shift)
        outcome = json.loads(cli("run", recipe, "--json", *options).out)
        return outcome["version"], outcome["promoted"]

    assert [run("0"), run("0", "--force"), run("1")] == [(1, True), (1, False), (1, False)]
    assert [run("1", "--force"), run("1")] == [(2, True), (2, False)]


def test_the_champion_scores_as_recorded_and_no_promotion_lowers_that(team, cli):
    """A random sequence of runs, code edits, rollbacks and deletions."""
    draw, mine = random.Random(0), team.write_model(TEACHER)
    state, events = mine.build().state_dict(), set()
    runs = [team.log_near(state, 0.3)]

    def served_score():
        return mine.score(team.served()).item() if team.holder() else None

    actions = ["train"] * 7 + ["rerun"] * 2 + ["edit"] * 3 + ["rollback"] * 4 + ["delete"] * 2
    for step, action in enumerate(["train"] * 2 + draw.sample(actions, len(actions))):
        if action == "rollback":
            events.add((action, cli("rollback", team.name).status))
        elif action == "delete" and team.versions():
            team.client.delete_model_version(team.name, str(draw.choice(team.versions())))
            events.add(action)
        else:
            if action == "train":
                runs.append(team.log_near(state, draw.uniform(0.2, 1) * 0.8**step / 4, step))
            elif action == "edit":
                act = draw.choice(["ReLU", "LeakyReLU", "Tanh"])
                team.write_model(TEACHER.replace('act="ReLU"', f"act={act!r}") + f"STEP = {step}")
            before = served_score()
            outcome = team.run(draw.choice(runs[-2:]), **MINE)
            assert before is None or served_score() <= before
            events.add((action, outcome.promoted))
        if team.holder():
            recorded = json.loads(team.version(team.holder()).tags["avgtasks.scores"])["loss"]
            assert served_score() == pytest.approx(recorded, rel=1e-6)
    assert events >= {("train", True), ("train", False), ("edit", False), ("rollback", 0), "delete"}
