import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import boto3
import pytest
import torch
from prefect import get_client
from prefect.settings import PREFECT_API_URL, temporary_settings
from support import deployments
from support.servers import Process, wait_for
from support.team import GATED, Team, loss_of, noisy
from support.tensors import assert_same, reference_mean, save_all
from yaml import safe_dump

from avgtasks.storage.scratch import entries_folder

INFRA = Path(__file__).parents[2] / "infra"


@pytest.fixture(scope="module")
def stack():
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)  # PostgreSQL may run as another user
    script = Process(
        [sys.executable, INFRA / "stack.py", folder], folder, PREFECT_WORKER_QUERY_SECONDS="1"
    ).start()
    try:
        wait_for(
            lambda: (folder / "env").exists() or script.child.poll() is not None, "the stack", 400
        )
        assert script.child.poll() is None, script.log.read_text()
        lines = (folder / "env").read_text().splitlines()
        yield dict(line.removeprefix("export ").split("=") for line in lines)
    finally:
        script.child.terminate()
        script.child.wait()
        shutil.rmtree(folder)


@pytest.fixture
def team(stack, tmp_path):
    os.environ.update(stack)
    with temporary_settings({PREFECT_API_URL: stack["PREFECT_API_URL"]}):
        yield Team(stack["MLFLOW_TRACKING_URI"], tmp_path / "project")


@pytest.mark.parametrize("access", ["proxy", "direct"])
def test_the_flow_reads_only_the_weights_from_s3(team, access):
    if access == "direct":
        team.experiment = team.client.create_experiment("direct", "s3://mlflow/direct")
        team.client.create_experiment("direct results", "s3://mlflow/results")
    run_id = team.start()
    optimizer = {"param_groups": [], "state": torch.ones(2_000_000)}
    for epoch in range(3):
        team.log_epoch(run_id, epoch, noisy(0.1, epoch), optimizer=optimizer)
    register = {
        "name": team.name,
        "experiment": "direct results" if access == "direct" else "avgtasks",
    }
    outcomes = [team.run_flow(run_id, register=register, **GATED) for _ in range(2)]
    assert [(o.version, o.created, o.promoted) for o in outcomes] == [
        (1, True, True),
        (1, False, False),
    ]
    assert team.version(1).source.startswith("s3:" if access == "direct" else "mlflow-artifacts:")
    assert 0 < sum(entry.stat().st_blocks * 512 for entry in entries_folder().iterdir()) < 2e6
    team.assert_is_mean(1, run_id)

    team.log_epoch(run_id, 1, noisy(0.1, seed=9), optimizer=optimizer)
    assert team.run_flow(run_id, register=register, **GATED).version == 2
    team.assert_is_mean(2, run_id)


def test_a_run_whose_checkpoints_are_in_a_bucket_goes_from_init_to_a_champion(team, cli):
    run_id = team.start()
    bucket = boto3.client("s3", endpoint_url=os.environ["MLFLOW_S3_ENDPOINT_URL"])
    team.client.log_param(run_id, "output_dir", f"s3://mlflow/training/{team.name}")
    following = {"experiment": team.name, "paths": "{params.output_dir}/epoch_*.pt"}
    assert team.select(following).waiting.startswith("Nothing yet")
    states = [noisy(0.1, epoch) for epoch in range(5)]
    for epoch, path in enumerate(save_all(states)):
        bucket.upload_file(str(path), "mlflow", f"training/{team.name}/{path}")
        team.client.log_metric(run_id, "val_loss", loss_of(states[epoch]), step=epoch)
        path.unlink()
    team.client.set_terminated(run_id)
    assert [ref.step for ref in team.select(following, last=2).checkpoints] == [3, 4]

    (recipe := team.folder / "drafted.yaml").write_text(cli("init", run_id).out + safe_dump(GATED))
    outcomes = [json.loads(cli("run", recipe, "--json").out) for _ in range(2)]
    assert [(o["version"], o["created"]) for o in outcomes] == [(1, True), (1, False)]
    assert team.holder() == 1
    assert_same(team.weights(1), reference_mean(sorted(states, key=loss_of)[:4]))


def test_the_stacks_own_workers_run_a_deployment(team, cli):
    run_id = team.train()
    assert (
        cli("deploy", team.recipe(run_id, **GATED), "--pool", "cpu", "--gpu-pool", "gpu").status
        == 0
    )
    with get_client(sync_client=True) as prefect:
        assert deployments.run(prefect, team.name).is_completed()
    assert team.holder() == 1
    team.assert_is_mean(1, run_id)


def test_the_compose_file_is_valid_private_and_has_no_default_password():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    command = [
        *compose,
        "-f",
        INFRA / "compose.yaml",
        "--profile",
        "gpu",
        "--env-file",
        INFRA / "env.example",
        "config",
        "--format",
        "json",
    ]
    secrets = dict.fromkeys(
        ["POSTGRES_PASSWORD", "S3_ACCESS_KEY", "S3_SECRET_KEY", "PREFECT_AUTH"], "x"
    )
    for missing in secrets:
        given = {name: value for name, value in secrets.items() if name != missing}
        assert (
            missing
            in subprocess.run(
                command, env=os.environ | given, capture_output=True, text=True
            ).stderr
        )
    services = json.loads(subprocess.check_output(command, env=os.environ | secrets))[
        "services"
    ].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    for build in (service["build"] for service in services if "build" in service):
        lines = Path(build["context"], build["dockerfile"]).read_text().splitlines()
        copies = [line for line in lines if line.startswith("COPY") and "--from" not in line]
        copied = [name for line in copies for name in line.split()[1:-1]]
        assert [name for name in copied if Path(build["context"], name).exists()] == copied != []
