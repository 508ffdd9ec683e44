"""Commands on a loopback MLflow that holds a million metric points, and 2,000 versions."""

import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import conftest  # noqa: F401 (turns telemetry off)

os.environ.update(MLFLOW_LOGGING_LEVEL="WARNING", MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true")
import methods
import workload
from mlflow import MlflowClient
from mlflow.entities import Param
from support.servers import Mlflow
from support.team import GATED, Team

REPEATS, VERSIONS = 3, 2000
# `prune` looks into the runs and files of the newest, so those are made by real runs.
REAL_VERSIONS = 30


def report(name, *arguments):
    command = [sys.executable, methods.__file__, "command", *arguments]
    samples = [workload.measure(command) for _ in range(REPEATS)]
    seconds, memory = (statistics.median(s[key] for s in samples) for key in ("seconds", "MiB"))
    workload.print_row(name, f"{seconds:.1f}", f"{memory:.0f}")


def run_with_points(team, database, count):
    """A finished run of six checkpoints, whose only metric has a value for each batch."""
    run_id = team.start()
    for epoch, state in team.states[team.train(6)].items():
        team.log(run_id, f"epoch_{epoch}.pt", state)
    started = int(time.time() * 1000) - count
    with closing(sqlite3.connect(database)) as connection, connection:  # the API takes minutes
        connection.executemany(
            "INSERT INTO metrics (key, value, timestamp, run_uuid, step, is_nan) "
            "VALUES ('loss', ?, ?, ?, ?, 0)",
            ((1 / (step + 1), started + step, run_id, step) for step in range(count - 1)),
        )
    team.client.log_metric(run_id, "loss", 0.0, step=count - 1)
    team.client.set_terminated(run_id)
    return run_id


def add_versions(team, database):
    """Register one version, copies of its records, and then the newest by real runs."""
    team.run(team.train(2))
    direct = MlflowClient(f"sqlite:///{database}", f"sqlite:///{database}")
    first = direct.get_model_version(team.name, "1")
    run = direct.get_run(first.run_id)
    params = [Param(*pair) for pair in run.data.params.items()]
    for number in range(VERSIONS - REAL_VERSIONS - 1):
        info = direct.create_run(run.info.experiment_id, tags=run.data.tags).info
        direct.log_batch(info.run_id, params=params)
        tags = first.tags | {"avgtasks.key": f"{number:064x}"}
        direct.create_model_version(
            team.name, info.artifact_uri, info.run_id, tags, description=first.description
        )
    for seed in range(REAL_VERSIONS - 2):
        team.run(team.train(2, seed=seed + 1))
    for noise in (0.4, 0.05):  # two champions, for a rollback
        team.run(team.train(noise=noise), **GATED)


def rollback_during_a_prune(team):
    prune = [sys.executable, "-m", "avgtasks", "prune", team.name, "--keep", "5", "--yes"]
    with subprocess.Popen(prune, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as pruning:
        while not team.client.get_registered_model(team.name).tags.get("avgtasks.pruned.1"):
            time.sleep(1)
        sample = workload.measure(
            [sys.executable, methods.__file__, "command", "rollback", team.name]
        )
        assert pruning.poll() is None, "the prune has ended"
        pruning.kill()
    workload.print_row(
        "`rollback` while `prune --yes` deletes those",
        f"{sample['seconds']:.1f}",
        f"{sample['MiB']:.0f}",
    )


def main():
    print(f"{workload.machine()}.\n")
    workload.print_row("command", "s", "peak MiB", header=True)
    with (
        tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as folder,
        Mlflow(Path(folder, "mlflow")) as server,
    ):
        os.environ["MLFLOW_TRACKING_URI"] = server.url
        team, database = Team(server.url, Path(folder, "team")), Path(folder, "mlflow/mlflow.db")
        for count in (100, 1_000_000):
            recipe = team.recipe(run_with_points(team, database, count), select={"last": 3})
            report(f"`plan` with `last: 3`, {count:,} metric points", "plan", recipe)
        add_versions(team, database)
        report(f"`prune` listing {VERSIONS:,} versions", "prune", team.name, "--keep", 5)
        rollback_during_a_prune(team)


if __name__ == "__main__":
    main()
