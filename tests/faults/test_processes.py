import json
import os
import signal
import subprocess
import threading

import mlflow
import psutil
import pytest
import torch
from support import project
from support.servers import BIN, Process, wait_for
from support.team import GATED, noisy

from avgtasks.orchestration.locks import limit_name

# The request at which the run is killed, and whether the server still sees that request.
STAGES = {
    "fetch and average": (r"GET .*epoch_2\.pt", True),
    "evaluate": ("GET .*registered-models/get", True),
    "upload": ("PUT .*model.pt2", False),
    "load back": (r"GET .*model\.pt2", True),
    "register": ("model-versions/create", True),
    "before the alias": ("POST .*registered-models/alias", False),
    "after the alias": ("POST .*registered-models/alias", True),
}


def watch_the_alias(team, proxy):
    """Load whatever is about to get the alias, at that moment."""
    losses = []

    def load(_):
        model = mlflow.pytorch.load_model(f"models:/{team.name}/{team.holder()}")
        losses.append(project.errors(model, 1).mean().item())

    proxy.spoil("POST .*registered-models/alias", load, times=-1)
    return losses


LONG = "evaluate", "load back", "register"


@pytest.mark.parametrize(
    "stage", [pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in STAGES]
)
def test_a_rerun_completes_what_a_kill_left(proxied_team, proxy, prefect, tmp_path, stage):
    team, (request, reaches_server) = proxied_team, STAGES[stage]
    run_id = team.train()
    doomed = Process([BIN / "avgtasks", "run", team.recipe(run_id, **GATED)], tmp_path / "run")

    def kill(exchange):
        doomed.stop()
        exchange.drop = True

    proxy.spoil(request, kill, before=not reaches_server)
    assert doomed.start().child.wait() == -signal.SIGKILL, doomed.log.read_text()
    assert team.holder() == (1 if stage == "after the alias" else None)
    if "alias" in stage:  # "register" waits for the dead run's lease instead
        prefect.request(
            "PATCH", f"/v2/concurrency_limits/{limit_name(team.name)}", json={"active_slots": 0}
        )

    assert team.run_flow(run_id, **GATED).promoted
    assert (team.versions(), team.holder()) == ([1], 1)
    assert json.loads(team.version(1).tags["avgtasks.verdict.champion"])["promoted"]
    assert os.listdir(tmp_path / "cache/scratch") == []
    team.assert_is_mean(1, run_id)


def run_at_once(recipes, tmp_path):
    """Each with its own cache, and so its own file locks, as on separate machines."""
    children = [
        subprocess.Popen(
            [BIN / "avgtasks", "run", recipe, "--json"],
            env=os.environ | {"AVGTASKS_CACHE_DIR": str(tmp_path / f"machine {number % 3}")},
            stdout=subprocess.PIPE,
        )
        for number, recipe in enumerate(recipes)
    ]
    return [json.loads(child.communicate()[0]) for child in children]


@pytest.mark.long
def test_four_identical_runs_at_once(proxied_team, tmp_path):
    team = proxied_team
    run_id = team.train()
    outcomes = run_at_once([team.recipe(run_id, **GATED)] * 4, tmp_path)
    assert {outcome["version"] for outcome in outcomes} == {1}
    assert [sum(outcome[key] for outcome in outcomes) for key in ("created", "promoted")] == [1, 1]
    assert (team.versions(), team.holder(), len(team.result_runs())) == ([1], 1, 1)
    team.assert_is_mean(1, run_id)


def test_two_recipes_race_for_one_alias(proxied_team, proxy, tmp_path):
    team, both_scored = proxied_team, threading.Barrier(2)
    recipes = [team.recipe(team.train(noise=n), f"{n}.yaml", **GATED) for n in (0.2, 0.05)]
    proxy.spoil("PUT .*model.pt2", lambda _: both_scored.wait(120), times=2)
    losses = watch_the_alias(team, proxy)
    worse, better = run_at_once(recipes, tmp_path)
    assert (team.versions(), team.holder()) == ([1, 2], better["version"])
    assert losses == pytest.approx([o["metrics"]["loss"] for o in (worse, better) if o["promoted"]])


def test_a_full_disk_is_found_before_the_download(proxied_team, proxy, tmp_path):
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    team, run_id = proxied_team, proxied_team.start()
    for epoch in range(2):
        team.log_epoch(
            run_id, epoch, noisy(0.1, epoch) | {"large": torch.randn(1_000_000)}, score=0
        )
    (small := tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=5m none "$0" && AVGTASKS_CACHE_DIR="$0" "$@"'
    command = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        script,
        small,
        BIN / "avgtasks",
        "run",
        team.recipe(run_id),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("avgtasks: Not enough disk space")
    assert proxy.downloaded() < 1_000_000
    assert team.run_flow(run_id).version == 1
    team.assert_is_mean(1, run_id)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.long
def test_a_run_that_is_ended_takes_its_embedded_prefect_along(
    proxied_team, proxy, tmp_path, ending
):
    team, servers = proxied_team, []
    del os.environ["PREFECT_API_URL"]
    run = Process([BIN / "avgtasks", "run", team.recipe(team.train())], tmp_path / "run")

    def end(_):
        servers.extend(psutil.Process(run.child.pid).children())
        os.killpg(run.child.pid, ending)

    proxy.spoil("PUT .*weights", end)
    with run:
        assert run.child.wait(120) == (130 if ending == signal.SIGINT else -ending)
    assert len(servers) == 1
    wait_for(lambda: has_ended(servers[0]), "the embedded server's end", 30)
    *stages, last = run.log.read_text().splitlines()
    assert all(line.endswith("...") for line in stages)
    if ending == signal.SIGINT:
        assert last == "avgtasks: interrupted. It is safe to run the command again."
    assert [result.info.status for result in team.result_runs()] == ["FAILED"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_embedded_prefect_that_cannot_start_says_why(team, tmp_path):
    del os.environ["PREFECT_API_URL"]
    (tmp_path / "prefect.db").write_text("This is no database. " * 100)
    command = [BIN / "avgtasks", "run", team.recipe(team.train())]
    with Process(command, tmp_path / "run", PREFECT_HOME=str(tmp_path)) as run:
        assert run.child.wait(120) == 1
    last = run.log.read_text().splitlines()[-1]
    assert "not a database" in last
    assert "PREFECT_HOME" in last


@pytest.mark.long
def test_prefect_restarts_while_a_run_holds_the_lock(proxied_team, proxy, prefect_server, tmp_path):
    team, restart = proxied_team, threading.Thread(target=prefect_server.start)
    run_id = team.train()
    proxy.spoil("model-versions/create", lambda _: (prefect_server.stop(), restart.start()))
    with Process([BIN / "avgtasks", "run", team.recipe(run_id, **GATED)], tmp_path / "run") as run:
        status = run.child.wait(200)
    restart.join()
    assert status == 0, run.log.read_text()
    assert (team.versions(), team.holder()) == ([1], 1)
    team.assert_is_mean(1, run_id)
