import json
import shutil
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlparse

import mlflow
import pytest
from mlflow.entities import Dataset, DatasetInput
from support.team import GATED, MODEL

from avgtasks import Recipe, load_weights, tasks
from avgtasks.pipeline import prune
from avgtasks.pipeline.session import Session
from avgtasks.tracking import tags


def pruning(cli, team, keep, *flags):
    done = cli("prune", team.name, "--keep", keep, "--json", *flags)
    assert done.status == 0, done.err
    return json.loads(done.out)


def files_of(team, number):
    return Path(urlparse(team.version(number).source).path)


def test_only_old_losers_go_and_no_run_brings_them_back(team, cli):
    # Winners are 1, 3 and 6, and 6 is rolled back.
    noises = (0.2, 0.5, 0.1, 0.5, 0.5, 0.02, 0.5)
    runs = [team.train(2, noise, seed) for seed, noise in enumerate(noises)]
    outcomes = []
    for run_id in runs:
        outcomes.append(team.run(run_id, **GATED))
        if len(outcomes) == 6:
            cli("rollback", team.name)
    assert [outcome.version for outcome in outcomes if outcome.promoted] == [1, 3, 6]
    team.client.set_registered_model_alias(team.name, "baseline", "4")
    team.client.copy_model_version(f"models:/{team.name}/5", f"{team.name}-staging")
    team.client.create_model_version(team.name, "s3://elsewhere/model")
    folders = {number: files_of(team, number) for number in range(1, 8)}

    listed = pruning(cli, team, 1)
    assert (listed["versions"], listed["deleted"]) == ([2, 6], False)
    assert {kept["version"]: kept["reason"] for kept in listed["kept"]} == {
        1: "a rollback of champion can reach it",
        3: "holds champion",
        4: "holds baseline",
        5: f"shares its files with models:/{team.name}-staging/1",
        7: "is the newest that lost",
        8: "was not registered by avgtasks",
    }
    assert "--yes" in cli("prune", team.name, "--keep", 1).out
    assert team.versions() == list(range(1, 9))
    assert (
        json.loads(cli("prune", f"{team.name}-staging", "--keep", 0, "--json").out)["versions"]
        == []
    )

    assert pruning(cli, team, 1, "--yes")["versions"] == [2, 6]
    assert team.versions() == [1, 3, 4, 5, 7, 8]
    assert [number for number, folder in folders.items() if not folder.exists()] == [2, 6]
    assert len(team.result_runs()) == 5
    assert json.loads(cli("history", team.name, "--json").out)["pruned"] == [2, 6]
    assert pruning(cli, team, 1, "--yes")["versions"] == []

    again = team.run(runs[1], **GATED)
    assert (again.version, again.created, "pruned" in again.reason) == (2, False, True)
    assert again.metrics["loss"] == outcomes[1].metrics["loss"]
    # The same weights in other files are known only once they are averaged.
    assert team.run(team.train(2, noises[1], 1), **GATED).version == 2
    assert team.versions() == [1, 3, 4, 5, 7, 8]

    forced = team.run(runs[5], force=True, **GATED)
    assert (forced.version, forced.promoted, "rolled back" in forced.reason) == (9, False, True)
    assert team.run(runs[5], **GATED).version == 9
    assert cli("rollback", team.name).status == 0
    team.assert_is_mean(team.holder(), runs[0])


def test_files_that_something_else_needs_stay(any_team, cli):
    team, client, other = any_team, any_team.client, f"{any_team.name}-live"
    runs = [team.train(2, seed=seed) for seed in range(5)]
    for run_id in runs:
        team.run(run_id)
    mlflow.register_model(f"models:/{team.name}/1", other)
    mlflow.register_model(f"models:/{files_of(team, 2).parent.name}", other)
    spelt_otherwise, model_id = f"{team.version(3).source}/", files_of(team, 3).parent.name
    client.create_model_version(other, spelt_otherwise, model_id=model_id)
    exported = client.get_run(team.version(4).run_id).info
    client.create_logged_model(exported.experiment_id, "onnx", exported.run_id)
    own_model = f"{client.get_run(runs[4]).info.artifact_uri}/model"
    client.create_model_version(team.name, own_model, runs[4], team.version(5).tags)

    done = pruning(cli, team, 0, "--yes")
    assert {kept["version"]: kept["reason"] for kept in done["kept"]} == {
        **{n: f"shares its files with models:/{other}/{n}" for n in (1, 2, 3)},
        4: "has a run that also holds the model onnx",
        6: "was not registered by avgtasks",
    }
    assert (done["versions"], len(client.list_artifacts(runs[4], "checkpoints"))) == ([5], 2)
    assert load_weights(f"models:/{other}/1").keys() == team.states[runs[0]][0].keys()


@pytest.mark.parametrize(
    "any_team", ["team", pytest.param("remote_team", marks=pytest.mark.long)], indirect=True
)
def test_a_version_whose_run_holds_anything_of_a_users_stays(any_team, cli):
    team, client = any_team, any_team.client
    Path("notes.txt").write_text("mine")

    def namesake(run, _):
        own = client.create_logged_model(run.experiment_id, team.name, run.run_id).model_id
        client.log_model_artifact(own, "notes.txt")

    def beside_the_program(_, model_id):
        Path("export/data").mkdir(parents=True)
        Path("export/data/notes.txt").write_text("mine")
        client.log_model_artifacts(model_id, "export")

    added = {
        f"the model {team.name}": namesake,
        "the file report/notes.txt": lambda run, _: client.log_artifact(
            run.run_id, "notes.txt", "report"
        ),
        "the model's file data/notes.txt": beside_the_program,
        "the metric test_loss": lambda run, _: client.log_metric(run.run_id, "test_loss", 1),
        "the param model.lr": lambda run, _: client.log_param(run.run_id, "model.lr", "0.1"),
        "an edited description": lambda run, _: client.set_tag(
            run.run_id, "mlflow.note.content", "Mine"
        ),
        "the tag paper": lambda run, _: client.set_tag(run.run_id, "paper", "table 2"),
        "the metric loss": lambda run, _: client.log_metric(run.run_id, "loss", 1, step=5),
        "the dataset test": lambda run, _: client.log_inputs(
            run.run_id, [DatasetInput(Dataset("test", "0", "local", "{}"))]
        ),
        "the model's tag paper": lambda _, model: client.set_logged_model_tags(model, {"paper": 2}),
        "the model's param lr": lambda _, model: client.log_model_params(model, {"lr": "1"}),
    }
    for seed in range(len(added) + 2):
        team.run(team.train(2, seed=seed), model=MODEL, evaluate=GATED["evaluate"])
    client.set_model_version_tag(team.name, "12", "keep", "true")
    for number, add in enumerate(added.values(), 1):
        add(client.get_run(team.version(number).run_id).info, files_of(team, number).parent.name)

    done = pruning(cli, team, 0, "--yes")
    reasons = [f"has a run that also holds {what}" for what in added]
    assert [kept["reason"] for kept in done["kept"]] == [*reasons, "is tagged with keep"]
    assert (done["versions"], team.versions()) == ([13], list(range(1, 13)))


@pytest.mark.parametrize("lists_its_files", [True, False])
def test_loading_a_version_in_place_adds_nothing_of_a_users(team, cli, lists_its_files):
    team.run(team.train(), model={"factory": "project:branching"}, evaluate=GATED["evaluate"])
    team.served(1)
    if not lists_its_files:
        run_folder = urlparse(team.result_runs()[0].info.artifact_uri).path
        lineage = json.loads((file := Path(run_folder, "avgtasks.json")).read_text())
        del lineage["files"]
        file.write_text(json.dumps(lineage))
    assert pruning(cli, team, 0)["versions"] == [1]
    (files_of(team, 1) / "model.onnx").write_text("mine")
    assert pruning(cli, team, 0)["versions"] == []


def test_a_run_does_not_take_a_users_copy_for_a_repeated_version(team):
    run_id = team.train()
    team.run(run_id)
    team.client.copy_model_version(f"models:/{team.name}/1", team.name)
    own_files = shutil.copytree(files_of(team, 1), Path("mine").absolute())
    team.client.create_model_version(team.name, str(own_files), run_id, team.version(1).tags)
    team.run(run_id, force=True)
    assert team.versions() == [1, 2, 3]


def test_promoting_a_version_that_is_pruned_meanwhile_fails(team, cli):
    team.run(team.train(noise=0.05), **GATED)
    run_id = team.train(noise=0.5)
    team.run(run_id, **GATED)
    # The holder is scored last.
    team.write_module(
        "pruning",
        "from avgtasks.cli import main\n"
        "def score(model):\n"
        "    if validate(model)['loss'] < 0.01:\n"
        f"        main(['prune', '{team.name}', '--keep', '0', '--yes'])\n"
        "    return validate(model)\n",
    )
    evaluate = GATED["evaluate"] | {"function": "pruning:score"}
    recipe = team.recipe(run_id, **GATED | {"evaluate": evaluate})
    done = cli("promote", recipe, "--version", 2, "--override", "we need it")
    assert (done.status, "has been pruned" in done.err, team.holder()) == (2, True, 1)


def test_a_corrected_factory_is_not_taken_for_its_pruned_result(team, cli):
    team.run(team.train(noise=0.2), **GATED)
    run_id, mine = team.train(noise=0.02), GATED | {"model": MODEL | {"factory": "mine:make"}}
    make = "def make():\n    model = build()\n    model.norm.eps = {}\n    return model\n"
    team.write_module("mine", make.format(100))
    assert not team.run(run_id, **mine).promoted
    assert pruning(cli, team, 0, "--yes")["versions"] == [2]
    team.write_module("mine", make.format(1e-5))
    assert (team.run(run_id, **mine).version, team.holder()) == (3, 3)


def test_a_flow_of_ones_own_passes_a_pruned_result_through(team, cli):
    team.run(team.train(), **GATED)
    recipe = Recipe.from_yaml(team.recipe(team.train(noise=0.5), **GATED))

    def by_hand():
        result = tasks.average.fn(recipe, tasks.fetch.fn(recipe, tasks.discover.fn(recipe)))
        scores = tasks.evaluate.fn(recipe, result)
        version = tasks.register.fn(recipe, result, scores)
        return version.version, scores.average, tasks.promote.fn(recipe, version, scores).promoted

    before = by_hand()
    pruning(cli, team, 0, "--yes")
    assert (by_hand(), team.versions()) == (before, [1])


def test_a_version_that_awaits_its_verdict_stays_and_is_never_held_back(team, cli, monkeypatch):
    recipe = Recipe.from_yaml(team.recipe(team.train(), **GATED))
    tasks.register.fn(recipe, tasks.average.fn(recipe, tasks.discover.fn(recipe)))
    assert pruning(cli, team, 0)["kept"] == [{"version": 1, "reason": "has no final verdict yet"}]
    monkeypatch.setattr(prune, "_TIME_FOR_A_VERDICT", timedelta(0))
    assert pruning(cli, team, 0, "--yes")["versions"] == [1]
    assert json.loads(cli("run", team.folder / "recipe.yaml", "--json").out)["promoted"]


def test_what_killed_runs_left(remote_team, mlflow_server, cli):
    team, client = remote_team, remote_team.client
    first = team.run(team.train())
    experiment = client.get_run(first.run_id).info.experiment_id
    Path("weights").write_text("weights")

    def upload(hours_ago, model=team.name, status=None):
        started = int((time.time() - hours_ago * 3600) * 1000)
        tags = {"avgtasks.schema": "1"}
        run_id = client.create_run(experiment, started, tags, f"{model}-average").info.run_id
        model_id = client.create_logged_model(experiment, "model", run_id).model_id
        client.log_model_artifact(model_id, "weights")
        if status:
            client.set_terminated(run_id, status)
        return (
            run_id,
            mlflow_server.artifacts / experiment / "models" / model_id / "artifacts/weights",
        )

    gone = [upload(30), upload(0, status="FAILED")]
    staying = [upload(1), upload(30, model=f"{team.name}-other"), upload(30)]
    client.log_text(staying[-1][0], "why it failed", "notes.txt")
    client.delete_model_version(team.name, "1")  # by a person, who may still want its files
    assert staying[0][0] in cli("prune", team.name, "--keep", 0).out
    assert set(pruning(cli, team, 0, "--yes")["runs"]) == {run_id for run_id, _ in gone}
    for run_id, file in gone + staying:
        is_active = client.get_run(run_id).info.lifecycle_stage == "active"
        assert is_active == file.exists() == ((run_id, file) in staying)
    assert client.get_run(first.run_id).info.lifecycle_stage == "active"


@pytest.mark.parametrize(
    "step", ["avgtasks.tracking.registry.Registry.delete", f"{prune.__name__}.delete_run"]
)
def test_an_interrupted_prune_is_finished_by_the_next(team, cli, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    run_id = team.train()
    team.run(run_id)
    folder = files_of(team, 1)
    with monkeypatch.context() as patch:
        patch.setattr(step, interrupt)
        assert cli("prune", team.name, "--keep", 0, "--yes").status == 130
    outcome = team.run(run_id)
    assert (outcome.version, "pruned" in outcome.reason) == (1, team.versions() == [])
    pruning(cli, team, 0, "--yes")
    assert (team.versions(), folder.exists(), team.result_runs()) == ([], False, [])


@pytest.mark.parametrize(("keep", "message"), [(-1, "0 or more"), (1, "no registered model")])
def test_mistakes(team, cli, keep, message):
    done = cli("prune", team.name, "--keep", keep, "--yes")
    assert (done.status, message in done.err) == (2, True)


def test_what_a_listing_did_not_look_into_is_checked_before_it_goes(team, cli, monkeypatch):
    monkeypatch.setattr(prune, "_MOST_INSPECTED", 1)
    for seed in range(3):
        team.run(team.train(2, seed=seed))
    team.client.log_text(team.version(1).run_id, "mine", "notes.txt")
    assert pruning(cli, team, 0)["versions"] == [1, 2, 3]
    assert "the oldest 2 to delete were not looked" in cli("prune", team.name, "--keep", 0).out
    done = pruning(cli, team, 0, "--yes")
    assert (done["versions"], team.versions()) == ([2, 3], [1])
    assert done["kept"] == [
        {"version": 1, "reason": "has a run that also holds the file notes.txt"}
    ]


def test_others_get_the_lock_between_two_versions_and_their_changes_count(team):
    for seed in range(5):
        team.run(team.train(2, seed=seed))
    ours = {tags.SCHEMA: "1", tags.MODEL: team.name}
    team.client.set_terminated(failed := team.start(tags=ours), "FAILED")
    meanwhile = [
        lambda: None,
        lambda: team.client.set_registered_model_alias(team.name, "staging", "2"),
        lambda: team.client.set_model_version_tag(team.name, "3", "keep", "yes"),
        lambda: team.client.delete_model_version(team.name, "4"),
        lambda: team.client.copy_model_version(f"models:/{team.name}/5", f"{team.name}-copy"),
        lambda: team.client.set_tag(failed, "keep", "yes"),
    ]

    @contextmanager
    def lock():
        meanwhile.pop(0)()
        yield

    with Session() as session:
        done = prune.carry_out(session, team.name, prune.plan(session, team.name, 0), lock)
    assert done.kept == {
        2: "has just got an alias",
        3: "has changed since it was listed",
        4: "was deleted by someone else, who may want its files",
        5: f"shares its files with models:/{team.name}-copy/1",
    }
    assert (team.versions(), meanwhile) == ([2, 3, 5], [])
    assert (done.leftovers.runs, done.leftovers.added_to) == ((), {failed: ("the tag keep",)})
    assert team.weights(2)


def test_a_metric_that_another_run_logged_for_its_model_keeps_a_version(team, cli):
    team.run(team.train(2))
    model_id = team.client.get_model_version(team.name, "1").source.split("/")[-2]
    team.client.log_metric(team.start(), "holdout", 0.9, model_id=model_id)
    (kept,) = pruning(cli, team, 0, "--yes")["kept"]
    assert kept["reason"] == "has a run that also holds the model's metric holdout"
