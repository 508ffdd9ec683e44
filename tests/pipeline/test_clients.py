"""A team already has a champion, and clients who call it. A promotion must not hurt them."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from support.team import MINE, TEACHER

from avgtasks import InputError
from avgtasks.flows import BlockedError

pytestmark = pytest.mark.filterwarnings("ignore")
# The team's own packaging: raw columns in, a named score out.
WRAPPED = f"""{TEACHER}
import mlflow, pandas as pd

REQUEST = pd.DataFrame(X.double().numpy() * 10 + 50, columns=list("cafbed"))
NAME = "score"

class Wrapper(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        self.net = build()
        self.net.load_state_dict(torch.load(context.artifacts["weights"]))

    def predict(self, context, model_input, params=None):
        scaled = torch.tensor((model_input.to_numpy() - 50) / 10).float()
        return pd.DataFrame({{NAME: self.net(scaled)[:, 0].tolist()}})

def save(model, path):
    torch.save(model.state_dict(), weights := f"{{path}}.pt")
    mlflow.pyfunc.save_model(
        path,
        python_model=Wrapper(),
        artifacts={{"weights": weights}},
        code_paths=[__file__] if __name__ == "mine" else None,
        signature=mlflow.models.infer_signature(REQUEST, pd.DataFrame({{NAME: [0.0]}})),
        pip_requirements=["torch"],
    )

def score_served(served, factor=1):
    return factor * ((served.predict(REQUEST)["score"] - Y[:, 0].numpy()) ** 2).mean()
"""


def packaged(team, **promote):
    register = {"name": team.name, "package": "mine:save", "tags": {"team": "risk", "tier": 1}}
    return MINE | {"register": register, "promote": {"served": "mine:score_served"} | promote}


def shaken(mine, noise, act="ReLU"):
    model, generator = mine.build(act).eval(), torch.Generator().manual_seed(7)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn(parameter.shape, generator=generator)
    return model


def adopt_plain(team, model, **options):
    team.adopt(lambda path: mlflow.pytorch.save_model(model, path, pip_requirements=[], **options))


def good_run(team, mine, noise=0.01, **options):
    return team.log_near(mine.build().state_dict(), noise, **options)


def test_a_wrapper_is_replaced_by_a_bare_network_only_by_override(team, cli):
    mine = team.write_model(WRAPPED)
    team.adopt(lambda path: mine.save(shaken(mine, 0.1), path))
    recipe = team.recipe(run_id := good_run(team, mine), **MINE)
    status, out, _ = cli("run", recipe)
    assert (status, "the columns c (double), a (double)" in out) == (3, True)
    assert "  register:\n    package: " in out
    assert "Add promote.served" in cli("promote", recipe, "--version", 1).err
    assert cli("promote", recipe, "--version", 2).status == 3
    with pytest.raises(BlockedError) as caught:
        team.run_flow(run_id, **MINE)
    assert (caught.value.outcome.version, team.holder()) == (2, 1)
    assert json.loads(cli("run", recipe, "--dry-run", "--json").out)["outcome"] == "blocked"
    assert cli("promote", recipe, "--version", 2, "--override", "New clients").status == 0
    assert team.holder() == 2


def test_a_wrapper_with_the_networks_own_signature_is_not_taken_for_it(team):
    mine = team.write_model(TEACHER)
    network = shaken(mine, 0.1)

    def scaled(model_input):
        return network(torch.tensor(model_input) / 10).detach().numpy()

    signature = mlflow.models.infer_signature(mine.X.numpy(), mine.Y.numpy())
    options = {"python_model": scaled, "signature": signature, "pip_requirements": []}
    team.adopt(lambda path: mlflow.pyfunc.save_model(path, **options))
    assert "has your own code around its network" in team.run(good_run(team, mine), **MINE).reason


def test_the_teams_own_packaging_wins_and_keeps_its_clients(team, cli):
    mine = team.write_model(WRAPPED)
    team.adopt(lambda path: mine.save(shaken(mine, 0.1), path))
    before, run_id = mine.score(shaken(mine, 0.1)).item(), good_run(team, mine)
    sections = packaged(team, args={"factor": 2})
    won = team.run(run_id, **sections)
    assert (won.outcome, won.holds_alias, team.holder()) == ("promoted", True, 2)
    assert won.metrics["holder/loss"] == pytest.approx(2 * before, 1e-4)
    assert won.metrics["loss"] == pytest.approx(2 * won.metrics["network/loss"], 1e-3)
    team.assert_is_mean(2, run_id)
    assert "Interface, against version 1: same." in team.version(2).description
    again = team.run(run_id, **sections)
    assert (again.outcome, again.promoted, again.holds_alias) == ("unchanged", False, True)

    # The next one has the same module's name and other code, and the holder keeps its own.
    team.write_model(WRAPPED.replace("- 50) / 10", "- 50) / 20"))
    lost = team.run(good_run(team, mine, 0.001, seed=1), **sections)
    assert (lost.outcome, lost.metrics["holder/loss"]) == ("lost", won.metrics["loss"])
    assert [team.version(3).tags[name] for name in ("team", "tier")] == ["risk", "1"]
    assert json.loads(cli("prune", team.name, "--keep", 0, "--json").out)["versions"] == [3]
    team.client.set_model_version_tag(team.name, "3", "team", "mine")
    assert "is tagged with team" in cli("prune", team.name, "--keep", 0).out


@pytest.mark.long
def test_an_edit_that_changes_only_answers_that_get_no_score_gives_a_new_version(team):
    labelled = WRAPPED.replace("[:, 0].tolist()}", "[:, 0].tolist(), 'size': SIZE}")
    run_id, versions = good_run(team, team.write_model(TEACHER)), []
    for size in ("small", "small", "SMALL"):
        team.write_model(f"{labelled}\nSIZE = {size!r}")
        versions.append(team.run(run_id, **packaged(team)).version)
    assert versions == [1, 1, 2]


def test_a_package_that_renames_its_answer_is_blocked_until_that_is_corrected(team):
    mine = team.write_model(WRAPPED)
    team.adopt(lambda path: mine.save(shaken(mine, 0.1), path))
    team.write_model(WRAPPED.replace('NAME = "score"', 'NAME = "risk"'))
    blocked = team.run(run_id := good_run(team, mine), **packaged(team))
    assert "outputs: from the column score (double) to the column risk (double)" in blocked.reason
    team.write_model(WRAPPED)
    assert (team.run(run_id, **packaged(team)).outcome, team.holder()) == ("promoted", 3)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("[__file__] if", "None if"), "does not load in another process"),
        (("    mlflow.pyfunc.save_model(", "    print(path) or dict(_="), "wrote no model"),
    ],
)
def test_faulty_packaging_is_found_before_a_search(team, edit, message):
    counted = WRAPPED.replace("def score(model):", "def score(model):\n    open('scored', 'w')")
    run_id = good_run(team, team.write_model(counted.replace(*edit)))
    with pytest.raises(InputError, match=message):
        team.run(run_id, average={"search": "greedy"}, **packaged(team))
    assert (Path("scored").exists(), team.versions()) == (False, [])


def test_named_columns_are_not_dropped(team):
    mine = team.write_model(TEACHER)
    request = pd.DataFrame(mine.X.numpy(), columns=list("cafbed"))
    signature = mlflow.models.infer_signature(request, mine.Y.numpy())
    adopt_plain(team, shaken(mine, 0.1), signature=signature, serialization_format="pickle")
    assert (team.run(good_run(team, mine), **MINE).outcome, team.holder()) == ("blocked", 1)


@pytest.mark.parametrize("kind", ["scales its input", "other activation"])
def test_a_plain_champion_that_is_another_model_is_not_scored(team, kind):
    mine = team.write_model(TEACHER)
    model = shaken(mine, 0.01, "SiLU")
    if kind == "scales its input":
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(6), shaken(mine, 0.01)).eval()
    adopt_plain(team, model, input_example=mine.X[:4].numpy())
    outcome = team.run(good_run(team, mine), **MINE)
    assert "is not shown to be the recipe's model" in outcome.reason
    assert (outcome.outcome, "holder/loss" in outcome.metrics) == ("blocked", False)


@pytest.mark.parametrize("model", [MINE["model"], {"factory": "mine:build"}], ids=["pt2", "pickle"])
def test_a_plain_champion_is_challenged_with_no_set_up(team, model):
    mine = team.write_model(TEACHER)
    adopt_plain(team, shaken(mine, 0.1), input_example=mine.X[:4].numpy())
    assert team.run(good_run(team, mine), **MINE | {"model": model}).promoted
    np.testing.assert_allclose(team.answer(mine.X.numpy()), mine.Y, atol=0.1)


def test_a_champion_without_a_signature_goes_on_answering_tables_with_tables(team):
    mine = team.write_model(TEACHER)
    adopt_plain(team, shaken(mine, 0.1), serialization_format="pickle")
    request = pd.DataFrame(mine.X.double().numpy())
    before = team.answer(request)
    assert team.run(good_run(team, mine), **MINE).promoted
    pd.testing.assert_frame_equal(team.answer(request), before, atol=2)


def test_a_validation_file_that_was_cut_blocks_the_run(remote_team, cli):
    team, cut = remote_team, "(model(X) - Y).square()[: int(open('rows').read())]"
    source = TEACHER.replace("(model(X) - Y).square().mean()", f"{{'per_example': {cut}}}")
    mine = team.write_model(source)
    Path("rows").write_text("500")
    first = team.run(good_run(team, mine, 0.05), **MINE)
    Path("rows").write_text("30")
    for _ in range(2):
        outcome = team.run(run_id := good_run(team, mine, 0.001, seed=6), **MINE)
        assert "scored 30 examples, and 500 are on record" in outcome.reason
    assert cli("promote", team.recipe(run_id, **MINE), "--version", 1).status == 0
    Path("rows").write_text("20")
    assert team.run(run_id, **MINE).promoted
    report, run = team.version(2).description, team.client.get_run(first.run_id)
    assert "Scored on 20 examples." in report
    assert "on its record." in report
    assert f"]({team.uri}/#/experiments/{team.experiment}/runs/" in report
    assert ("(FINISHED)" in report, run.info.status) == (True, "FINISHED")


def test_the_factory_gets_each_runs_parameters(team, cli):
    sized = "def sized(width, act): return nn.Sequential(nn.Linear(6, width), getattr(nn, act)(), "
    mine = team.write_model(f"{TEACHER}\n{sized}nn.Linear(width, 1))")
    args = {"width": "{params.width}", "act": "{params.act}"}
    model = {"factory": "mine:sized", "example": "mine:example", "args": args}
    sections, runs = MINE | {"model": model, "promote": {"min_gain": 9}}, []
    for width, act in [(8, "ReLU"), (24, "SiLU")]:
        network = mine.sized(width, act)
        runs.append(run_id := team.log_near(network.state_dict(), 0.01))
        team.client.log_param(run_id, "width", width)
        with pytest.raises(InputError, match=r"\{params.act\} in model.args is empty or was not"):
            team.run(run_id, **sections)
        team.client.log_param(run_id, "act", act)
        outcome = team.run(run_id, **sections)
        network.load_state_dict(team.weights(outcome.version))
        torch.testing.assert_close(team.served(outcome.version)(mine.X), network(mine.X))
    with pytest.raises(InputError, match="needs one value.*'ReLU' in run.*'SiLU' in run"):
        team.run({"runs": runs}, **sections)
    judged = json.loads(
        cli("promote", team.recipe(run_id, **sections), "--version", 1, "--json").out
    )
    assert "best_input/loss" in judged["metrics"]
