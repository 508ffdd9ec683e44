"""Servers that are set up otherwise than the tests' usual one."""

import itertools
import json
import os
from collections import Counter
from pathlib import Path

import pytest
from support import servers
from support.proxy import answer

from avgtasks.pipeline.session import Session
from avgtasks.tracking import cleanup
from avgtasks.tracking.results import Results


def test_a_proxy_that_makes_an_etag_for_each_request(proxied_team, proxy):
    team, serial = proxied_team, itertools.count()
    run_id = team.train()
    proxy.spoil(
        "GET .*/artifacts/.*", lambda reply: reply.headers.update(etag=str(next(serial))), times=-1
    )
    assert team.run_flow(run_id).created
    pulls = Counter(line for line, _ in proxy.log if line.startswith("GET") and "/epoch_" in line)
    assert sorted(n for line, n in pulls.items() if "/presigned/" not in line) == [1, 1, 1, 3]
    assert not team.run_flow(run_id).created
    team.assert_is_mean(1, run_id)


@pytest.mark.parametrize("command", [["run"], ["run", "--dry-run"], ["serve"]])
def test_a_server_without_logged_models_is_named_before_any_work(proxied_team, proxy, cli, command):
    recipe = proxied_team.recipe(run_id := proxied_team.train())
    proxy.spoil("logged-models", answer(404, b"<h1>Not Found</h1>"), times=-1, before=True)
    done = cli(*command, recipe)
    assert (done.status, "MLflow 2 and Azure ML" in done.err) == (2, True)
    assert "Averaging" not in done.err
    assert cli("average", f"runs:/{run_id}/checkpoints", "-o", "mean.pt").status == 0


def test_a_separate_registry(proxied_team, proxy, cli, tmp_path):
    team = proxied_team
    recipe = team.recipe(team.train())
    with servers.Mlflow(tmp_path / "registry") as other:
        os.environ["MLFLOW_REGISTRY_URI"] = other.url
        done = cli("run", recipe)
        assert (done.status, "a database of its own" in done.err) == (2, True)
        assert team.result_runs() == []

    os.environ["MLFLOW_REGISTRY_URI"] = team.uri  # another address of the same database
    assert cli("run", recipe).status == 0
    assert team.versions() == [1]


@pytest.mark.parametrize("refused", ["DELETE .*logged-models", "DELETE .*mlflow-artifacts"])
def test_a_mailbox_needs_no_right_to_delete(proxied_team, proxy, monkeypatch, caplog, refused):
    denial = json.dumps({"error_code": "PERMISSION_DENIED", "message": "Permission denied"})
    proxy.spoil(refused, answer(403, denial.encode()), times=-1, before=True)
    monkeypatch.setattr(cleanup, "_MAILBOX_SECONDS", -5)
    Path("mail").mkdir()
    Path("mail/order").write_text("order")
    with Session() as session:
        results = Results(session.connection, proxied_team.name)
        for _ in range(2):
            with results.mailbox() as model_id:
                results.upload_model(model_id, Path("mail"))
        assert (proxy.fired, "permissions" in caplog.text) == (3, True)
        proxy.rules.clear()
        with results.mailbox():
            assert len(proxied_team.client.search_logged_models([proxied_team.experiment])) == 1


def test_nor_a_store_that_can_delete(team, monkeypatch, caplog):
    def cannot(*_):  # as MLflow's client of abfss:// does
        raise NotImplementedError

    local = "mlflow.store.artifact.local_artifact_repo.LocalArtifactRepository"
    monkeypatch.setattr(f"{local}.delete_artifacts", cannot)
    with Session() as session, (results := Results(session.connection, team.name)).mailbox() as id:
        results.upload_model(id, team.folder)
    assert team.client.search_logged_models([team.experiment]) == []
    assert "cannot delete files in this store" in caplog.text
