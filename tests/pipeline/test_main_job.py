import json
from pathlib import Path

import pytest
import torch
from support import project
from support.team import EVALUATE, GATED, MODEL, in_fresh_process, loss_of, noisy
from support.tensors import reference_mean

from avgtasks import InputError, Recipe, load_weights, tasks

BEST_3 = {"best": 3, "metric": "val_loss", "mode": "min"}


def test_from_a_run_to_a_promoted_version_and_the_same_one_again(any_team, cli):
    team = any_team
    run_id = team.train(5)
    states = team.states[run_id]
    best = sorted(sorted(states, key=lambda epoch: loss_of(states[epoch]))[:3])
    recipe = team.recipe(run_id, select=BEST_3, **GATED)

    plan = json.loads(cli("plan", recipe, "--json").out)
    assert plan["checkpoints"] == [
        {
            "uri": f"runs:/{run_id}/checkpoints/epoch_{epoch}.pt",
            "run_id": run_id,
            "step": epoch,
            "metric": loss_of(states[epoch]),
            "weight": 1 / 3,
        }
        for epoch in best
    ]
    assert [skip["reason"] for skip in plan["skipped"]] == ["not among the best 3"] * 2
    assert team.result_runs() == []

    first = json.loads(cli("run", recipe, "--json").out)
    assert (first["version"], first["created"], first["promoted"], team.holder()) == (
        1,
        True,
        True,
        1,
    )
    team.assert_is_mean(1, run_id, best)
    assert first["metrics"]["loss"] == pytest.approx(loss_of(team.weights(1)))
    assert first["metrics"]["best_input/loss"] == pytest.approx(min(map(loss_of, states.values())))

    version, run = team.version(1), team.client.get_run(first["run_id"])
    inputs = json.loads(version.tags["avgtasks.inputs"])
    assert [own["uri"] for own in inputs] == [own["uri"] for own in plan["checkpoints"]]
    assert (version.tags["avgtasks.schema"], version.tags["avgtasks.verified"]) == ("1", "true")
    assert "is now champion" in version.description
    assert (run.info.status, run.data.metrics) == ("FINISHED", pytest.approx(first["metrics"]))
    logged = {
        file.path
        for folder in (None, "report")
        for file in team.client.list_artifacts(run.info.run_id, folder)
    }
    assert logged >= {"recipe.yaml", "avgtasks.json", "report/report.md", "report/report.png"}

    second = json.loads(cli("run", recipe, "--json").out)
    assert second | {"reason": ""} == first | {
        "created": False,
        "promoted": False,
        "reason": "",
        "outcome": "unchanged",
    }
    assert (team.versions(), len(team.result_runs())) == ([1], 1)


@pytest.mark.parametrize(
    ("factory", "flavor"), [("project:build", "pt2"), ("project:branching", "pickle")]
)
def test_the_version_loads_without_the_training_code_at_any_batch_size(
    remote_team, factory, flavor
):
    team = remote_team
    run_id = team.train()
    outcome = team.run_flow(run_id, model=MODEL | {"factory": factory})
    assert team.version(1).tags["avgtasks.flavor"] == flavor
    assert ("it is a pickle" in outcome.summary) == (flavor == "pickle")
    model = project.build()
    model.load_state_dict(reference_mean(list(team.states[run_id].values())))
    torch.save((project.inputs(), model(project.inputs()).detach()), "expected.pt")
    in_fresh_process(f"""
import importlib.util, mlflow, torch
assert importlib.util.find_spec("project") is None
x, y = torch.load("expected.pt")
uri = "models:/{team.name}/1"
module, served = mlflow.pytorch.load_model(uri), mlflow.pyfunc.load_model(uri)
for rows in (1, 3, 200):
    torch.testing.assert_close(module(x[:rows]), y[:rows])
    torch.testing.assert_close(torch.tensor(served.predict(x[:rows].numpy())), y[:rows])
""")
    team.assert_is_mean(1, run_id)


def test_without_a_model_the_version_says_that_it_is_weights_only(any_team):
    run_id = any_team.train()
    outcome = any_team.run_flow(run_id, select={"steps": "1:2"})
    assert (outcome.created, outcome.promoted) == (True, False)
    assert "weights only" in any_team.version(1).description
    any_team.assert_is_mean(1, run_id, [1, 2])


def test_the_tasks_work_one_by_one_and_register_once(team):
    run_id = team.train()
    recipe = Recipe.from_yaml(team.recipe(run_id, **GATED))
    selection = tasks.fetch(recipe, tasks.validate(recipe, tasks.discover(recipe)))
    assert len({ref.digest for ref in selection.checkpoints}) == 4
    result = tasks.average(recipe, selection)
    newest = selection.checkpoints[-1]
    assert not torch.equal(*(load_weights(own.uri)["last.bias"] for own in (newest, result)))
    scores = tasks.evaluate(recipe, result)
    versions = [tasks.register(recipe, result, scores) for _ in range(2)]
    assert [(version.version, version.created) for version in versions] == [(1, True), (1, False)]
    assert team.holder() is None
    assert tasks.promote(recipe, versions[0], scores).promoted
    assert (team.holder(), len(team.result_runs())) == (1, 1)


def test_a_result_is_its_weights_and_settings_not_its_files(team):
    first, copy = team.train(), team.start()
    for epoch, state in team.states[first].items():
        team.log_epoch(copy, epoch, state, note="another file")
    assert team.run_flow(first).version == 1
    assert team.run_flow(copy, average={"device": "cpu", "weights": [2, 2, 2, 2]}).version == 1
    assert team.run_flow(copy, average={"weights": "linear"}).version == 2
    assert len(team.result_runs()) == 2


def test_an_artifact_overwritten_with_as_many_bytes_is_a_new_input(any_team):
    run_id = any_team.train()
    any_team.run_flow(run_id)
    any_team.log_epoch(run_id, 2, noisy(0.1, seed=77))
    assert any_team.run_flow(run_id).version == 2
    any_team.assert_is_mean(2, run_id)


def test_registered_versions_as_sources(team):
    for seed in (1, 2):
        team.run_flow(team.train(2, seed=seed))
    team.client.set_registered_model_alias(team.name, "staging", "2")
    uris = [f"models:/{team.name}@staging", f"models:/{team.name}/1"]
    assert team.run_flow({"models": uris}, average={"weights": [3, 1]}).version == 3
    torch.testing.assert_close(
        team.weights(3), reference_mean([team.weights(1), team.weights(2)], [1, 3])
    )
    assert team.version(3).tags["avgtasks.verified"] == "unverified"


def test_batchnorm_is_refreshed_and_nothing_else_changes(team):
    run_id = team.train()
    team.run_flow(run_id, model=MODEL, average={"refresh_batchnorm": "project:batches"})
    plain, result = reference_mean(list(team.states[run_id].values())), team.weights(1)
    hidden = project.inputs(3) @ plain["first.weight"].T + plain["first.bias"]
    assert not torch.equal(result.pop("norm.running_var"), plain.pop("norm.running_var"))
    torch.testing.assert_close(result, plain | {"norm.running_mean": hidden.mean(0)})


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"evaluate": EVALUATE}, "Add model.factory"),
        ({"model": MODEL | {"args": {"width": 9}}}, r"'first.bias' is \(8,\), not \(9,\)"),
        ({"model": {"factory": "project:biuld"}}, "Did you mean 'build'"),
        ({"model": {"factory": "nowhere:build"}}, "no module 'nowhere'"),
        (
            GATED | {"evaluate": EVALUATE | {"args": {"seed": "x"}}},
            "project:validate, given the average, raised",
        ),
        (GATED | {"promote": {"guards": {"recall": 0}}}, "returned no recall"),
    ],
)
def test_a_faulty_recipe_registers_nothing(team, sections, message):
    with pytest.raises(InputError, match=message):
        team.run_flow(team.train(2), **sections)
    assert (team.versions(), team.result_runs()) == ([], [])


def test_a_wrong_run_id_or_store_is_exit_2_and_creates_no_database(any_team, cli, monkeypatch):
    recipe = any_team.recipe("0" * 32)
    status, out, err = cli("run", recipe, "--json")
    assert (status, out) == (2, "")
    assert f"There is no run {'0' * 32}" in err
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert "Set MLFLOW_TRACKING_URI" in cli("plan", recipe).err
    assert not Path("mlflow.db").exists()


def test_names_with_quotes_stay_text(remote_team):
    remote_team.name += ' it\'s "5%" OR 1=1'
    run_id = remote_team.train(2)
    assert [remote_team.run_flow(run_id).created for _ in range(2)] == [True, False]
