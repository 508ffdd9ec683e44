"""Runs that share a process must not touch each other, nor leave anything in it."""

import base64
import gc
import json
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path

import mlflow
import pytest
import torch
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import _artifact_repository_registry
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from prefect import flow
from support import project
from support.proxy import FaultProxy
from support.team import EVALUATE, GATED, MODEL, Team, loss_of, noisy

from avgtasks import InputError, Recipe, load_weights, tasks
from avgtasks.blocks import MlflowConnection
from avgtasks.flows import average_checkpoints
from avgtasks.storage.scratch import entries_folder

SLOW = """
import time
def validate(model):
    for x in inputs().split(20):
        time.sleep(0.02)
        yield {"loss": (model(x) - build()(x)).square().mean(), "draw": torch.rand(())}, len(x)
"""
WATCHED = """
import sys, weakref
def make():
    sys.built_models.append(weakref.ref(model := build()))
    return model
"""


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(copy_context().run, call) for call in calls]
        return [future.result() for future in futures]


def test_every_task_can_be_mapped_and_gives_each_recipe_its_own_answer(team):
    team.write_module("slow", SLOW)
    sections = GATED | {"evaluate": EVALUATE | {"function": "slow:validate"}}
    recipes = [
        Recipe.from_yaml(team.recipe(team.train(noise=noise), **sections))
        for noise in (0.3, 0.1, 0.02)
    ]

    @flow
    def mapped():
        selections = tasks.validate.map(recipes, tasks.discover.map(recipes))
        results = tasks.average.map(recipes, tasks.fetch.map(recipes, selections))
        # One recipe is one argument, whatever options the task has.
        scores = tasks.evaluate.with_options(retries=1).map(recipes[0], results)
        return tasks.register.map(recipes, results, scores).result(), scores.result()

    versions, scores = mapped()
    assert sorted(version.version for version in versions) == [1, 2, 3]
    for recipe, version, score in zip(recipes, versions, scores, strict=True):
        team.assert_is_mean(version.version, recipe.source.runs[0])
        assert score.average["loss"] == pytest.approx(loss_of(team.weights(version.version)), 1e-4)
    assert len({score.average["draw"] for score in scores}) == 1


def test_a_retried_task_recovers_from_a_download_that_failed(proxied_team, proxy):
    team, run_id = proxied_team, proxied_team.start()
    for epoch in range(2):
        team.log(run_id, f"epoch_{epoch}.pt", {"w": torch.full((500_000,), float(epoch))})
    recipe = Recipe.from_yaml(team.recipe(run_id))

    def cut(exchange):
        exchange.body = exchange.body[:-1000]

    @flow
    def patient():
        selection = tasks.discover(recipe)
        proxy.spoil(r"GET .*/epoch_1\.pt", cut, times=4, larger_than=1_000_000)
        return tasks.average.with_options(retries=1).submit(recipe, selection).result()

    assert (load_weights(patient().uri)["w"].unique().tolist(), proxy.fired) == ([0.5], 4)


def test_two_flows_with_their_own_stores_code_and_credentials_run_at_once(
    proxied_team, proxy, sqlite_uri, tmp_path
):
    (tmp_path / "other").mkdir()
    remote, local = proxied_team, Team(sqlite_uri, tmp_path / "other/project")
    MlflowConnection(tracking_uri=proxy.url, token="remote-token").save(remote.name)
    MlflowConnection(tracking_uri=sqlite_uri).save(local.name)
    headers, local_done = set(), threading.Event()
    proxy.spoil("", lambda e: headers.add(e.request_headers.get("Authorization")), times=-1)
    # The remote run cannot end before the local one has run from start to end beside it.
    proxy.spoil("PUT .*model.pt2", lambda _: headers.add(local_done.wait(120) or "too late"))
    environment = dict(os.environ)

    # Not in the threads, as the checkpoints are drawn from the process's one random generator.
    run_ids = {remote: remote.train(seed=1), local: local.train(seed=2)}

    def run(team, offset):
        team.write_module("scores", f"def loss(model): return {offset} + errors(model, 1).mean()")
        sections = GATED | {"evaluate": EVALUATE | {"function": "scores:loss"}}
        recipe = Recipe.from_yaml(team.recipe(run_ids[team], **sections))
        outcome = average_checkpoints(recipe, connection=team.name)
        local_done.set()
        return outcome

    outcomes = at_once(lambda: run(remote, 1), lambda: run(local, 2))
    assert headers == {"Bearer remote-token", True}
    settings = [name for name in {*os.environ, *environment} if name.startswith("MLFLOW_")]
    assert [os.environ.get(name) for name in settings] == list(map(environment.get, settings))
    for team, outcome, offset in zip((remote, local), outcomes, (1, 2), strict=True):
        os.environ["MLFLOW_TRACKING_URI"] = team.uri
        assert (team.versions(), team.holder()) == ([1], 1)
        assert outcome.metrics["loss"] == pytest.approx(offset + loss_of(team.weights(1)))


def test_user_code_cannot_redirect_a_run_or_send_its_password_elsewhere(
    proxied_team, proxy, mlflow_server
):
    team, seen = proxied_team, {"ours": set(), "theirs": set()}
    block = {"username": "me", "password": "hunter2", "environment": {"DATA_KEY": "key"}}
    MlflowConnection(tracking_uri=proxy.url, **block).save(team.name)
    os.environ["MLFLOW_TRACKING_URI"] = team.uri
    with FaultProxy(mlflow_server.port) as other:
        for name, server in (("ours", proxy), ("theirs", other)):
            note = lambda e, name=name: seen[name].add(e.request_headers.get("Authorization"))  # noqa: E731
            server.spoil("", note, times=-1)
        team.write_module(
            "redirecting",
            "import mlflow, os\n"
            "mlflow.search_experiments()\n"
            f"mlflow.set_tracking_uri({other.url!r})\n"
            "def loss(model):\n"
            "    assert os.environ['DATA_KEY'] == 'key'\n"
            "    mlflow.search_experiments()\n"
            "    return validate(model)",
        )
        sections = GATED | {"evaluate": EVALUATE | {"function": "redirecting:loss"}}
        recipe = Recipe.from_yaml(team.recipe(team.train(), **sections))
        assert average_checkpoints(recipe, connection=team.name).promoted
    assert seen == {"ours": {f"Basic {base64.b64encode(b'me:hunter2').decode()}"}, "theirs": {None}}
    assert {line.rpartition("mlflow/")[2] for line, _ in other.log} == {"experiments/search"}
    assert (mlflow.get_tracking_uri(), "DATA_KEY" in os.environ) == (team.uri, False)


def test_a_factory_redefined_in_a_notebook_is_used(team, monkeypatch):
    sections = {"model": {"factory": "__main__:build"}, "evaluate": EVALUATE}
    recipe, losses = Recipe.from_yaml(team.recipe(team.train(), **sections)), []
    result = tasks.average(recipe, tasks.discover(recipe))

    def faulty():
        model = project.build()
        model.norm.eps = 100
        return model

    for build in (faulty, project.build):
        monkeypatch.setattr(sys.modules["__main__"], "build", build, raising=False)
        losses.append(tasks.evaluate(recipe, result).average["loss"])
    assert losses[0] != losses[1] == pytest.approx(loss_of(load_weights(result.uri)))


def test_a_finished_run_keeps_no_model_module_or_file(remote_team, monkeypatch, tmp_path):
    team = remote_team
    monkeypatch.setattr(sys, "built_models", built := [], raising=False)
    team.write_module("watched", WATCHED)
    sections = GATED | {"model": MODEL | {"factory": "watched:make"}}
    team.run_flow(team.train(), **sections)
    assert os.listdir(tmp_path / "cache/scratch") == []
    recipe = Recipe.from_yaml(team.recipe(team.train(seed=1), **sections))

    @flow
    def mine():
        result = tasks.average(recipe, tasks.discover(recipe))
        tasks.evaluate(recipe, result)
        return result

    result = mine()
    gc.collect()
    assert [model() for model in built] == [None] * len(built) != []
    assert "watched" not in sys.modules
    left = [file for file in (tmp_path / "cache/scratch").rglob("*") if file.is_file()]
    assert [file for file in left if not file.is_relative_to(Path(result.uri).parent)] == []
    assert tasks.register(recipe, result).version == 2


def test_a_key_mismatch_keeps_the_good_downloads(proxied_team):
    team, run_id = proxied_team, proxied_team.start()
    for epoch in range(2):
        team.log(run_id, f"epoch_{epoch}.pt", {f"w{epoch}": torch.ones(2), "b": torch.rand(2)})
    with pytest.raises(InputError, match="do not match"):
        team.run_flow(run_id)
    assert len(list(entries_folder().iterdir())) == 2


def test_a_registered_folder_that_holds_nan_is_left_out_of_a_search(team):
    team.client.create_registered_model(source := f"{team.name}-inputs")
    for number, noise in enumerate((0.1, math.nan, 0.1)):
        Path(f"v{number}").mkdir()
        torch.save(noisy(noise, number), f"v{number}/model.pt")
        team.client.create_model_version(source, os.path.abspath(f"v{number}"))
    uris = [f"models:/{source}/{number}" for number in (1, 2, 3)]
    team.run_flow({"models": uris}, average={"search": "greedy"}, model=MODEL, evaluate=EVALUATE)
    lineage = json.loads(Path(team.version(1).source, "avgtasks.json").read_text())
    assert [skip["uri"] for skip in lineage["average"]["selection"]["skipped"]] == [uris[1]]


def test_a_store_without_ranges_is_downloaded_several_files_at_a_time(team, tmp_path):
    together = threading.Barrier(3)

    class Plugin(ArtifactRepository):
        """A store of MLflow's plugin kind, which hands out whole files only."""

        def local(self):
            return LocalArtifactRepository(self.artifact_uri.removeprefix("whole://"))

        def log_artifact(self, *args):
            self.local().log_artifact(*args)

        def log_artifacts(self, *args):
            self.local().log_artifacts(*args)

        def list_artifacts(self, path=None):
            return self.local().list_artifacts(path)

        def _download_file(self, remote_file_path, local_path):
            together.wait(30)
            self.local()._download_file(remote_file_path, local_path)

    _artifact_repository_registry.register("whole", Plugin)
    team.experiment = team.client.create_experiment(f"{team.name}-whole", f"whole://{tmp_path}/s")
    team.run_flow(run_id := team.train(3))
    team.assert_is_mean(1, run_id)


def test_the_logged_recipe_reads_back_as_it_was_given(team):
    team.write_module("taking", "def make(tag): return build()")
    sections = {"model": {"factory": "taking:make", "args": {"tag": "12e45"}}}
    recipe = Recipe(source={"runs": [team.train(2)]}, register={"name": team.name}, **sections)
    outcome = average_checkpoints(recipe.model_copy(update={"code": str(team.folder)}))
    logged = team.client.download_artifacts(outcome.run_id, "recipe.yaml")
    assert Recipe.from_yaml(logged).model == recipe.model
