"""The rules of hosted MLflow: SageMaker's plugin, Databricks, workspaces and prompts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import mlflow
import pytest
from support.team import GATED, Team

from avgtasks.errors import InputError
from avgtasks.tracking.address import Address, MlflowEnvGuard
from avgtasks.tracking.connection import Connection

PLUGIN = Path(__file__).parents[2] / ".venv/sagemaker"
ARN = "arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/"
needs_plugin = pytest.mark.skipif(not PLUGIN.exists(), reason="`make test` installs the plugin")
THROUGH_SAGEMAKER = """
import json, os, sys
import mlflow
from avgtasks.errors import InputError
from avgtasks.tracking import mlflow_private
from avgtasks.tracking.address import Address
from avgtasks.tracking.connection import Connection

def ask(experiment, uri):
    with Connection(Address.of_process().with_tracking_uri(uri)).client("asking") as client:
        client.get_experiment_by_name(experiment)

ours, workers = sys.argv[1:]
ask("only-in-the-block", ours)
os.environ["MLFLOW_TRACKING_URI"] = workers
ask("beside-the-workers", ours)
ask("the-workers", Address.of_process().tracking_uri)
mlflow.set_tracking_uri(workers)
try:
    ask("set-in-code", ours)
except InputError as error:
    refusal = str(error)
repository = mlflow_private.repository_at("s3://bucket/run", workers)
remote = mlflow_private.object_in_bucket(repository, "a.pt", "a.pt", None)
print(json.dumps([refusal, type(repository).__module__, type(remote).__name__]))
"""


@needs_plugin
def test_sagemakers_plugin_sends_requests_to_the_runs_own_server(proxy):
    sent_to = {}

    def note(exchange):
        headers = exchange.request_headers
        assert "/eu-west-1/sagemaker-mlflow/" in headers["Authorization"]
        sent_to[exchange.path.rpartition("=")[2]] = headers["x-mlflow-sm-tracking-server-arn"]

    proxy.spoil("experiment_name", note, times=-1, before=True)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ.update(
        PYTHONPATH=f"{os.environ['PYTHONPATH']}:{PLUGIN}",
        SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT=proxy.url,
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        MLFLOW_S3_ENDPOINT_URL=proxy.url,
    )
    command = [sys.executable, "-c", THROUGH_SAGEMAKER, f"{ARN}ours", f"{ARN}workers"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert sent_to == {
        "only-in-the-block": f"{ARN}ours",
        "beside-the-workers": f"{ARN}ours",
        "the-workers": f"{ARN}workers",
    }
    refusal, plugins_class, read_as = json.loads(done.stdout)
    assert f"for {ARN}ours to {ARN}workers" in refusal
    assert (plugins_class.partition(".")[0], read_as) == ("sagemaker_mlflow", "S3Object")


@pytest.mark.parametrize("registry", [None, "databricks", "databricks-uc"])
def test_runs_on_databricks_are_read_and_its_registries_refused(
    mlflow_server, proxy, cli, tmp_path, registry
):
    team = Team(mlflow_server.url, tmp_path / "project")
    team.experiment = team.client.create_experiment(f"{team.name}-local", str(tmp_path / "files"))
    run_id = team.train()
    os.environ.update(
        MLFLOW_TRACKING_URI="databricks",
        DATABRICKS_HOST=proxy.url,
        DATABRICKS_TOKEN="test",
        DATABRICKS_AUTH_TYPE="pat",
        **({"MLFLOW_REGISTRY_URI": registry} if registry else {}),
    )
    assert cli("average", f"runs:/{run_id}", "-o", "mean.pt").status == 0
    proxy.log.clear()
    for command in (["run", team.recipe(run_id)], ["history", team.name]):
        status, _, err = cli(*command)
        assert (status, "cannot use a registry on Databricks" in err) == (2, True)
    assert all("runs/get" in line for line, _ in proxy.log if "/mlflow/" in line)


def test_a_workspace_that_code_sets_stays_with_that_code(proxy):
    def workspace_of_a_request(connection):
        seen = []
        proxy.spoil("experiments", lambda e: seen.append(e.request_headers.get(header)))
        with connection.client("asking") as client:
            client.search_experiments()
        return seen

    header, guard = "X-MLFLOW-WORKSPACE", MlflowEnvGuard(address := Address(proxy.url))
    with guard():
        mlflow.set_workspace("theirs")
    assert workspace_of_a_request(Connection(address)) == [None]
    with guard():
        assert os.environ["MLFLOW_WORKSPACE"] == "theirs"
    # The program's own calls are as they were, too.
    assert mlflow.MlflowClient(proxy.url).search_experiments()


def test_a_name_that_a_prompt_has_is_refused_before_any_upload(team):
    team.client.register_prompt(team.name, "Summarise {{text}}")
    with pytest.raises(InputError, match=r"name of a prompt .* register\.name"):
        team.run(team.train(), **GATED)
    assert team.result_runs() == []
