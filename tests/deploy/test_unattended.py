"""What a deployment has to carry along, and approvals that hold up nothing."""

import os
import shutil

import mlflow
import pytest
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.flow_runs import resume_flow_run
from prefect.states import Cancelling
from support import deployments, servers
from support.proxy import FaultProxy
from support.servers import BIN, Process, wait_for
from support.team import GATED, MODEL, Team

from avgtasks import Recipe
from avgtasks.flows import average_checkpoints

QUICK = {"PREFECT_RUNNER_POLL_FREQUENCY": "1", "PREFECT_WORKER_QUERY_SECONDS": "1"}
APPROVED = GATED | {"promote": {"approval": True}}


@pytest.mark.long
def test_a_worker_learns_the_workspace_and_the_registry(prefect, cli, tmp_path):
    with servers.Mlflow(tmp_path / "mlflow", "--enable-workspaces") as server:
        mlflow.MlflowClient(server.url).create_workspace("research")
        with FaultProxy(server.port) as registry:
            settings = {"MLFLOW_TRACKING_URI": server.url, "MLFLOW_REGISTRY_URI": registry.url}
            pool = f"pool-{server.port}"
            worker = [BIN / "prefect", "worker", "start", "--pool", pool, "--type", "process"]
            with Process(worker, tmp_path / "worker", **QUICK):
                os.environ.update(settings, MLFLOW_WORKSPACE="research")
                team = Team(server.url, tmp_path / "project")
                recipe = team.recipe(team.train(), **GATED)
                wait_for(lambda: pool in [p.name for p in prefect.read_work_pools()], "the pool")
                assert cli("deploy", recipe, "--pool", pool).status == 0
                state = deployments.run(prefect, team.name)
            assert state.is_completed(), state.message
            assert any("model-versions/create" in line for line, _ in registry.log)
            assert team.holder() == 1
            del os.environ["MLFLOW_WORKSPACE"]
            assert team.versions() == []


@pytest.mark.long
def test_a_waiting_run_holds_no_worker_and_gives_way_to_a_newer_winner(team, prefect, tmp_path):
    def suspended(noise):
        team.train(noise=noise)
        run = deployments.start(prefect, team.name)
        wait_for(lambda: prefect.read_flow_run(run.id).state.name == "Suspended", "the suspension")
        return prefect.read_flow_run(run.id)

    team.train(noise=0.4)
    recipe = team.recipe({"experiment": team.name}, **APPROVED)
    one_slot = {"PREFECT_RUNNER_PROCESS_LIMIT": "1"}
    with Process([BIN / "avgtasks", "serve", recipe], tmp_path / "serve", **QUICK, **one_slot):
        wait_for(
            lambda: team.name in [d.name for d in prefect.read_deployments()], "the deployment"
        )
        first = suspended(0.2)
        assert first.name == f"{team.name} v1: waiting for approval"
        second = suspended(0.1)
        assert deployments.finished(prefect, first).is_cancelled()

        # Newer checkpoints do not take the place of what was approved.
        team.train(noise=0.05)
        resume_flow_run(second.id)
        assert deployments.finished(prefect, second).is_completed()
        assert (team.holder(), team.versions()) == (2, [1, 2])

        third = suspended(0.02)
        prefect.set_flow_run_state(third.id, Cancelling())
        team.train(noise=0.3)  # the next run is about another result
        assert deployments.run(prefect, team.name).is_completed()
    assert (team.history(3)[-1]["event"], team.holder()) == ("refusal", 2)


def test_deploy_finds_a_file_that_does_not_travel_and_the_recipe_can_name_it(
    team, prefect, cli, monkeypatch
):
    (team.folder / "settings").mkdir()
    (team.folder / "settings/width.txt").write_text("8")
    team.write_module("reading", "def make(): return build(int(open('settings/width.txt').read()))")
    prefect.create_work_pool(WorkPoolCreate(name=team.name, type="process"))
    run_id, model = team.train(2), MODEL | {"factory": "reading:make"}
    with monkeypatch.context() as patch:
        patch.chdir(team.folder)
        refused = cli("deploy", team.recipe(run_id, model=model), "--pool", team.name)
        assert (refused.status, "settings/width.txt" in refused.err, "`files: " in refused.err) == (
            2,
            True,
            True,
        )
        assert (
            "matches 'setings'"
            in cli(
                "deploy", team.recipe(run_id, model=model, files="setings"), "--pool", team.name
            ).err
        )
        assert (
            cli(
                "deploy", team.recipe(run_id, model=model, files="settings"), "--pool", team.name
            ).status
            == 0
        )
    shutil.rmtree(team.folder)
    stored = prefect.read_deployment_by_name(f"average-checkpoints/{team.name}").parameters
    assert average_checkpoints(Recipe(**stored["recipe"])).created
