"""What a deployment has to carry along, and approvals that hold up nothing."""

import os

import mlflow
from prefect.flow_runs import resume_flow_run
from prefect.settings import PREFECT_API_URL, temporary_settings
from support import deployments, servers
from support.proxy import FaultProxy, answer
from support.servers import BIN, Process, wait_for
from support.team import GATED, Team

QUICK = {"PREFECT_RUNNER_POLL_FREQUENCY": "1", "PREFECT_WORKER_QUERY_SECONDS": "1"}
APPROVED = GATED | {"promote": {"approval": True}}


def test_a_worker_learns_the_workspace_and_the_registry(prefect, cli, tmp_path):
    with servers.Mlflow(tmp_path / "mlflow", "--enable-workspaces") as server:
        mlflow.MlflowClient(server.url).create_workspace("research")
        with FaultProxy(server.port) as registry:
            settings = {"MLFLOW_TRACKING_URI": server.url, "MLFLOW_REGISTRY_URI": registry.url}
            pool = f"pool-{server.port}"
            worker = [BIN / "prefect", "worker", "start", "--pool", pool, "--type", "process"]
            with Process(worker, tmp_path / "worker", **QUICK):
                mlflow.set_tracking_uri(None)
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


def test_a_paused_run_holds_up_no_tick_and_gives_way_to_a_newer_winner(team, prefect, tmp_path):
    def paused():
        run = deployments.start(prefect, team.name)
        wait_for(lambda: prefect.read_flow_run(run.id).state.is_paused(), "the pause")
        return prefect.read_flow_run(run.id)

    team.train(noise=0.2)
    recipe = team.recipe({"experiment": team.name}, **APPROVED)
    with Process([BIN / "avgtasks", "serve", recipe], tmp_path / "serve", **QUICK):
        wait_for(
            lambda: team.name in [d.name for d in prefect.read_deployments()], "the deployment"
        )
        first = paused()
        assert first.name == f"{team.name} v1: waiting for approval"
        assert deployments.run(prefect, team.name).is_completed()
        assert prefect.read_flow_run(first.id).state.is_paused()

        team.train(noise=0.05)
        second = paused()
        assert deployments.finished(prefect, first).is_cancelled()
        assert team.holder() is None
        resume_flow_run(second.id)
        assert deployments.finished(prefect, second).is_completed()
    assert team.holder() == 2


def test_approval_refuses_a_server_that_would_crash_it(team, prefect_server, cli):
    recipe = team.recipe(team.train(), **APPROVED)
    with FaultProxy(prefect_server.port) as old:
        old.spoil("admin/version", answer(200, b'"3.9.4"'), times=-1)
        with temporary_settings({PREFECT_API_URL: f"{old.url}/api"}):
            done = cli("serve", recipe)
    assert (done.status, "newer Prefect server than 3.9.4" in done.err) == (2, True)
