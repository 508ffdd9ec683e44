import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
import yaml
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import LogFilter
from prefect.flow_engine import run_flow
from prefect.states import Cancelling
from prefect.utilities.templating import apply_values, find_placeholders
from prefect.workers.process import ProcessWorker
from support import deployments
from support.servers import BIN, Process, wait_for
from support.team import EVALUATE, GATED, in_fresh_process

from avgtasks import AvgtasksError, Recipe
from avgtasks.blocks import MlflowConnection
from avgtasks.flows import average_checkpoints

ROOT = Path(__file__).parents[2]
GPU_JOB = "average-checkpoints-gpu-job"
QUICK = {"PREFECT_WORKER_QUERY_SECONDS": "1", "PREFECT_RUNNER_POLL_FREQUENCY": "1"}


def pool(prefect, name):
    template = ProcessWorker.get_default_base_job_template()
    prefect.create_work_pool(WorkPoolCreate(name=name, type="process", base_job_template=template))
    return name


@pytest.fixture
def pools(remote_team, prefect, tmp_path):
    """Two workers with their own folders and caches, and no MLflow address of their own."""
    names = [pool(prefect, f"{kind}-{remote_team.name}") for kind in ("cpu", "gpu")]
    with ExitStack() as stack:
        for name in names:
            own = {"AVGTASKS_CACHE_DIR": str(tmp_path / name), "MLFLOW_TRACKING_URI": ""}
            command = [BIN / "prefect", "worker", "start", "--pool", name]
            stack.enter_context(Process(command, tmp_path / name, **own, **QUICK))
        yield "--pool", names[0], "--gpu-pool", names[1]


def script(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.long
def test_the_examples_run_on_two_pools_and_the_next_run_does_nothing(
    remote_team, pools, prefect, cli, tmp_path
):
    team, examples = remote_team, shutil.copytree(ROOT / "flows", tmp_path / "examples")
    secret, started = "a-token-that-must-stay-secret", datetime.now(UTC)
    MlflowConnection(tracking_uri=team.uri, token=secret).save("team")
    assert cli("deploy", examples / "nightly.yaml", *pools[:2], "--cron", "0 3 29 2 *").status == 0
    assert cli("deploy", examples / "sweep_soup.yaml", *pools, "--connection", "team").status == 0
    trainer = shutil.move(examples, tmp_path / "trainer")

    team.name = "spirals"
    script(trainer, "after_training.py")
    triggered = wait_for(
        lambda: [r for r in deployments.runs_of(prefect, "spirals") if r.parameters.get("run_id")],
        "the trigger",
    )
    assert deployments.finished(prefect, triggered[0]).is_completed()
    assert team.holder() == 1
    assert "Nothing new: version 1" in script(trainer, "own_flow.py")

    team.name = "spirals-soup"
    script(trainer, "train.py", "0.05")
    shutil.rmtree(trainer)
    for tags in ([], ["auto-scheduled"]):
        assert deployments.run(prefect, team.name, tags=tags).is_completed()
        assert (team.versions(), team.holder(), len(team.result_runs())) == ([1], 1, 1)
        children = deployments.runs_of(prefect, team.name, GPU_JOB)
        assert len(children) == 1
    experiment = team.client.get_experiment_by_name("avgtasks").experiment_id
    assert team.client.search_logged_models([experiment], "name = 'avgtasks-temporary'") == []

    recorded = [
        prefect.read_deployments(),
        children,
        prefect.read_logs(LogFilter(timestamp={"after_": started})),
        team.version(1),
        team.result_runs(),
    ]
    assert "is now champion" in repr(recorded[2])
    for place in (repr(recorded[2]), team.version(1).description):
        assert ("found no usable GPU" in place) == (not torch.cuda.is_available())
    assert secret not in repr(recorded) + "".join(
        log.read_text() for log in tmp_path.glob("*/output.log")
    )


@pytest.mark.long
def test_a_failed_child_fails_its_parent_and_a_cancelled_parent_ends_its_child(
    remote_team, pools, prefect, cli
):
    team = remote_team
    team.write_module(
        "bad", "import time\ndef fail(model): return 1 / 0\ndef hang(model): time.sleep(600)"
    )
    run_id = team.train()
    cli(
        "deploy",
        team.recipe(run_id, **GATED | {"evaluate": EVALUATE | {"function": "bad:fail"}}),
        *pools,
    )
    state = deployments.run(prefect, team.name)
    assert state.is_failed()
    assert "bad:fail, given the average, raised ZeroDivisionError" in state.message

    cli(
        "deploy",
        team.recipe(run_id, **GATED | {"evaluate": EVALUATE | {"function": "bad:hang"}}),
        *pools,
    )
    parent = deployments.start(prefect, team.name)
    (child,) = wait_for(
        lambda: [
            r for r in deployments.runs_of(prefect, team.name, GPU_JOB) if r.state.is_running()
        ],
        "the child",
    )
    prefect.set_flow_run_state(parent.id, Cancelling())
    assert deployments.finished(prefect, child).is_cancelled()
    assert (len(deployments.runs_of(prefect, team.name, GPU_JOB)), team.versions()) == (2, [])


@pytest.mark.long
def test_a_child_that_times_out_is_cancelled_and_so_is_an_orphan(team, prefect, cli):
    idle = pool(prefect, team.name)
    recipe = team.recipe(team.train())
    cli("deploy", recipe, "--pool", idle, "--gpu-pool", idle)
    job = prefect.read_deployment_by_name(f"{GPU_JOB}/{team.name}")
    orphan = {"recipe": Recipe.from_yaml(recipe).model_dump(mode="json"), "mailbox": "m-0"}
    prefect.create_flow_run_from_deployment(
        job.id, parameters=orphan, tags=[f"avgtasks-parent:{job.id}"]
    )
    with pytest.raises(AvgtasksError, match="did not finish in 1 s"):
        average_checkpoints(
            Recipe.from_yaml(recipe), gpu_deployment=f"{GPU_JOB}/{team.name}", gpu_timeout=1
        )
    assert [r.state.name for r in deployments.runs_of(prefect, team.name, GPU_JOB)] == [
        "Cancelled"
    ] * 2


def test_serve_needs_no_pool(team, prefect, tmp_path, cli):
    run_id = team.train()
    with Process(
        [BIN / "avgtasks", "serve", team.recipe(team.train(seed=1), **GATED)],
        tmp_path / "serve",
        **QUICK,
    ):
        wait_for(
            lambda: (
                team.name in [d.name for d in prefect.read_deployments() if d.status == "READY"]
            ),
            "serve",
        )
        shutil.rmtree(team.folder)
        assert cli("trigger", team.name, run_id).status == 0
        (triggered,) = wait_for(lambda: deployments.runs_of(prefect, team.name), "the trigger")
        assert deployments.finished(prefect, triggered).is_completed()
    assert team.holder() == 1
    team.assert_is_mean(1, run_id)


def test_mistakes_show_at_deploy_time(remote_team, prefect, cli):
    team, run_id = remote_team, remote_team.train(2)
    idle = pool(prefect, team.name)
    team.write_module("needy", "import not_installed")
    for sections, options, message in [
        ({"model": {"factory": "needy:build"}}, [idle], "No module named 'not_installed'"),
        ({}, ["nowhere"], "no work pool 'nowhere'"),
        ({}, [idle, "--cron", "nightly"], "Check --cron"),
        ({}, [idle, "--connection", "nobody"], "no MLflow Connection block called 'nobody'"),
    ]:
        status, _, err = cli("deploy", team.recipe(run_id, **sections), "--pool", *options)
        assert (status, message in err) == (2, True), err
    assert "No deployment registers" in cli("trigger", team.name, run_id).err

    os.environ["MLFLOW_TRACKING_URI"] = team.uri.replace("//", "//me:hunter2@")
    cli("deploy", team.recipe(run_id), "--pool", idle)
    assert (
        prefect.read_deployment_by_name(f"average-checkpoints/{team.name}").parameters[
            "tracking_uri"
        ]
        == team.uri
    )


def test_the_example_prefect_yaml_deploys_from_git_with_a_gpu_job(
    remote_team, prefect, cli, tmp_path
):
    team, run_id = remote_team, remote_team.train()
    team.recipe(team.train(seed=1), "sweep_soup.yaml", **GATED)
    text = (ROOT / "flows/prefect.yaml").read_text().replace("spirals-soup", team.name)
    for name in ("cpu", "gpu"):
        text = text.replace(f"name: {name}", f"name: {team.name}")
    (team.folder / "prefect.yaml").write_text(text)
    deployments.commit_to_a_repository(team.folder)
    command = [BIN / "prefect", "worker", "start", "--pool", pool(prefect, team.name)]
    with Process(command, tmp_path / "worker", **QUICK):
        script(team.folder, "-m", "prefect", "--no-prompt", "deploy", "--all")
        assert cli("trigger", team.name, run_id).status == 0
        (run,) = deployments.runs_of(prefect, "soup")
        assert deployments.finished(prefect, run).is_completed()
    (job,) = deployments.runs_of(prefect, "soup", GPU_JOB)
    assert (job.parameters["recipe"]["code"].startswith("runs:/"), team.holder()) == (True, 1)
    assert job.state.is_completed()
    team.assert_is_mean(1, run_id)


def test_a_trigger_starts_each_of_a_models_deployments_once(team, prefect, cli):
    run_id, flow_id = team.train(2), prefect.create_flow(average_checkpoints)
    path, tag = str(team.recipe(run_id)), f"avgtasks.model.{team.name}"
    inline = {"source": {"runs": [run_id]}, "register": {"name": team.name}}
    started = {
        team.name: ({"recipe": path}, []),
        f"tagged-{team.name}": ({"recipe": path}, [tag, "nightly"]),
        f"inline-{team.name}": ({"recipe": inline}, []),
    }
    other = {f"other-{team.name}": ({"recipe": path}, [f"{tag}-soup"])}
    for name, (parameters, tags) in (started | other).items():
        prefect.create_deployment(flow_id, name, parameters=parameters, tags=tags)
    stored = f"stored-{team.name}"
    cli("deploy", path, "--pool", pool(prefect, team.name), "--name", stored)

    assert cli("trigger", team.name, run_id).status == 0
    wait_for(lambda: deployments.runs_of(prefect, stored), "the automation")
    for name in (*started, stored):
        assert [run.parameters["run_id"] for run in deployments.runs_of(prefect, name)] == [run_id]
    assert deployments.runs_of(prefect, *other) == []

    # Its tag names another model than its recipe does.
    assert cli("trigger", f"{team.name}-soup", run_id).status == 0
    (mistaken,) = deployments.runs_of(prefect, *other)
    state = run_flow(average_checkpoints, mistaken, mistaken.parameters, return_type="state")
    assert (state.is_failed(), f"Give it the tag {tag}," in state.message) == (True, True)
    assert team.versions() == []


def test_a_trigger_says_that_an_automation_is_turned_off(team, prefect, cli, caplog):
    run_id = team.train(2)
    cli("deploy", team.recipe(run_id), "--pool", pool(prefect, team.name))
    deployment = prefect.read_deployment_by_name(f"average-checkpoints/{team.name}")
    (automation,) = prefect.read_resource_related_automations(f"prefect.deployment.{deployment.id}")
    prefect.pause_automation(automation.id)
    status, _, err = cli("trigger", team.name, run_id)
    assert (status, "is turned off in Prefect, so nothing runs" in err) == (2, True)
    query = {"filter": {"resource": {"id": [f"avgtasks.model.{team.name}"]}}}
    (event,) = wait_for(  # a flow of the user's own may wait for it
        lambda: prefect.request("POST", "/events/filter", json=query).json()["events"], "the event"
    )
    assert event["payload"] == {"run_id": run_id}

    other, tags = f"other-{team.name}", [f"avgtasks.model.{team.name}"]
    prefect.create_deployment(deployment.flow_id, other, tags=tags)
    assert cli("trigger", team.name, run_id).status == 0
    assert f"starts {team.name} is turned off" in caplog.text
    assert len(deployments.runs_of(prefect, other)) == 1
    assert deployments.runs_of(prefect, team.name) == []


@pytest.mark.parametrize("is_file", [True, False])
def test_a_deployment_keeps_no_copies_in_its_own_folder(team, prefect, tmp_path, is_file):
    run_id, flow_id = team.train(2), prefect.create_flow(average_checkpoints)
    prefect.create_deployment(flow_id, team.name)

    def run(keep):
        file = team.recipe(run_id, follow={"keep": keep, "windows": [2]})
        given = {"recipe": str(file) if is_file else yaml.safe_load(file.read_text())}
        flow_run = deployments.start(prefect, team.name, parameters=given)
        return run_flow(average_checkpoints, flow_run, given, return_type="state")

    refused = run("../kept")
    assert (refused.is_failed(), "Give an absolute path" in refused.message) == (True, True)
    assert run(str(tmp_path / "kept")).is_completed()
    assert len(list((tmp_path / "kept").glob("step_*"))) == 2


def test_prefect_finds_the_block_without_torch():
    in_fresh_process("""
import sys, prefect.plugins, avgtasks
assert not isinstance(prefect.plugins.load_prefect_collections()["avgtasks"], Exception)
assert avgtasks.trigger
assert not {"torch", "mlflow"} & set(sys.modules)
""")


def test_prefect_accepts_the_kubernetes_template_and_it_asks_for_one_gpu(prefect):
    template = json.loads((ROOT / "infra/kubernetes-gpu-pool.json").read_text())
    prefect.create_work_pool(
        WorkPoolCreate(name="cluster", type="kubernetes", base_job_template=template)
    )
    values = {
        name: own.get("default", name) for name, own in template["variables"]["properties"].items()
    }
    manifest = apply_values(template["job_configuration"], values)["job_manifest"]
    assert not find_placeholders(manifest)
    assert (
        manifest["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"][
            "nvidia.com/gpu"
        ]
        == 1
    )
