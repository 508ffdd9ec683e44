"""Fixtures import what they need when they run, so that the fast tests stay fast."""

import os
import sys
from collections import namedtuple

import pytest

from support import servers

Result = namedtuple("Result", "status out err")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    before = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AVGTASKS_CACHE_DIR", str(tmp_path / "cache"))
    yield
    monkeypatch.undo()  # later, it would put back what another fixture had set
    # Trainers' loggers set these two for the whole process, where they win over the environment.
    if mlflow := sys.modules.get("mlflow"):
        mlflow.set_tracking_uri(None)
        mlflow.tracking.fluent._active_experiment_id = None  # there is no public way to unset it
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def cli(capfd):
    from avgtasks.cli import main

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return Result(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with servers.Mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture(scope="session")
def sqlite_uri(tmp_path_factory):
    from mlflow import MlflowClient

    folder = tmp_path_factory.mktemp("sqlite")
    uri = f"sqlite:///{folder}/mlflow.db"
    MlflowClient(uri).create_experiment("avgtasks", str(folder / "results"))
    return uri


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    with servers.Prefect(tmp_path_factory.mktemp("prefect")) as server:
        yield server
        APILogWorker.drain_all(10)
        EventsWorker.drain_all(10)


@pytest.fixture
def prefect(prefect_server, monkeypatch):
    from prefect import get_client
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", prefect_server.url)
    with (
        temporary_settings({PREFECT_API_URL: prefect_server.url}),
        get_client(sync_client=True) as client,
    ):
        yield client


def _team(uri, tmp_path):
    from support.team import Team

    sys.modules.pop("project", None)  # MLflow leaves a loaded pickle's modules imported
    os.environ["MLFLOW_TRACKING_URI"] = uri
    return Team(uri, tmp_path / "project")


@pytest.fixture
def team(sqlite_uri, prefect, tmp_path):
    return _team(sqlite_uri, tmp_path)


@pytest.fixture
def remote_team(mlflow_server, prefect, tmp_path):
    return _team(mlflow_server.url, tmp_path)


@pytest.fixture(params=["team", "remote_team"])
def any_team(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(mlflow_server):
    from support.proxy import FaultProxy

    with FaultProxy(mlflow_server.port) as running:
        yield running


@pytest.fixture
def proxied_team(proxy, mlflow_server, prefect, tmp_path):
    """avgtasks goes through the fault proxy; the test's own client does not."""
    team = _team(mlflow_server.url, tmp_path)
    os.environ["MLFLOW_TRACKING_URI"] = proxy.url
    return team
