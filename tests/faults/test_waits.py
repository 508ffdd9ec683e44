"""Every wait ends, and says what it is for. The limits are shortened here."""

import json
import os
import sys
import threading

import pytest
from support.proxy import FaultProxy, answer
from support.servers import Process
from support.team import GATED

from avgtasks import AvgtasksError
from avgtasks.orchestration import promotion
from avgtasks.orchestration.locks import limit_name
from avgtasks.storage.locks import machine_lock
from avgtasks.tracking import repositories
from avgtasks.utils import progress

IMPATIENT = """
import sys
from avgtasks.cli import main
from avgtasks.utils import progress

progress._FIRST_REMINDER_SECONDS = 0.5
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def silence(monkeypatch):
    """A change for the proxy: it keeps the connection, and says nothing until the test ends."""
    monkeypatch.setattr(progress, "_FIRST_REMINDER_SECONDS", 0.3)
    over = threading.Event()

    def hold(exchange):
        over.wait()
        exchange.drop = True

    yield hold
    over.set()


def sign_urls(proxy, bucket):
    """Have the server hand out URLs that lead through `bucket` to the same files."""

    def sign(exchange):
        url = bucket.url + exchange.path.replace("/presigned/", "/artifacts/")
        answer(200, json.dumps({"url": url}).encode())(exchange)

    proxy.spoil("GET .*/presigned/", sign, times=-1, before=True)


def test_an_mlflow_that_goes_silent(proxied_team, proxy, silence, cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    recipe = proxied_team.recipe(proxied_team.train())
    proxy.spoil("model-versions/search", silence, times=-1)
    done = cli("run", recipe)
    assert done.status == 1
    assert f"Waiting for MLflow, searching the versions of {proxied_team.name}" in done.err
    assert "it does not answer (timed out)" in done.err.splitlines()[-1]


def test_commands_shorten_mlflows_waits_but_for_the_users_own_settings(team, cli):
    cli("plan", team.recipe(team.train()))
    limits = [os.environ[f"MLFLOW_HTTP_REQUEST_{name}"] for name in ("TIMEOUT", "BACKOFF_FACTOR")]
    assert limits == ["30", "1"]


def test_a_presigned_read_that_goes_silent(
    proxied_team, proxy, mlflow_server, silence, monkeypatch
):
    monkeypatch.setattr(repositories, "READ_SECONDS", 1)
    monkeypatch.setattr(repositories, "ATTEMPTS", 0)
    run_id = proxied_team.train()
    with FaultProxy(mlflow_server.port) as bucket:
        sign_urls(proxy, bucket)
        bucket.spoil("epoch_2", silence, times=-1, larger_than=1)
        with pytest.raises(AvgtasksError, match="epoch_2.pt.*timed out"):
            proxied_team.run_flow(run_id)


@pytest.mark.parametrize("status", [400, 403])
def test_an_expired_url_is_signed_again(proxied_team, proxy, mlflow_server, status):
    run_id = proxied_team.train()
    with FaultProxy(mlflow_server.port) as bucket:
        sign_urls(proxy, bucket)
        bucket.spoil("epoch_2", answer(status, b"<Code>ExpiredToken</Code>"), larger_than=1)
        proxied_team.run_flow(run_id)
        assert (bucket.fired, proxy.downloaded()) == (1, 0)
        proxied_team.assert_is_mean(1, run_id)


def test_a_stalled_run_does_not_block_a_rollback_for_good(team, cli, silence, monkeypatch):
    monkeypatch.setattr(promotion, "_ROLLBACK_LOCK_SECONDS", 1)
    with machine_lock(limit_name(team.name), "the test's lock", 1):
        done = cli("rollback", team.name)
    assert done.status == 1
    assert f"Waiting for the lock on {team.name}" in done.err
    assert "fuser" in done.err


@pytest.mark.parametrize("moment", ["PUT .*model.pt2", "POST .*registered-models/alias"])
@pytest.mark.long
def test_a_prefect_that_goes_for_good(proxied_team, proxy, prefect_server, tmp_path, moment):
    team = proxied_team
    command = [sys.executable, "-c", IMPATIENT, "run", team.recipe(team.train(), **GATED)]
    with FaultProxy(prefect_server.port) as front:

        def die(_):
            front.spoil("", lambda exchange: setattr(exchange, "drop", True), times=-1, before=True)

        proxy.spoil(moment, die)
        settings = {"PREFECT_API_URL": f"{front.url}/api", "PREFECT_CLIENT_MAX_RETRIES": "1"}
        with Process(command, tmp_path / "run", **settings) as run:
            assert run.child.wait(100) == 1
    log = run.log.read_text()
    assert f"Waiting for Prefect to answer at {front.url}" in log
    assert "Traceback" not in log
    assert "Prefect does not answer" in log.splitlines()[-1]
