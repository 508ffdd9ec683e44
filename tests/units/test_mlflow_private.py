"""Each private name of MLflow that avgtasks uses still exists, and only one module imports them."""

import ast
import inspect
import re
from importlib.util import find_spec
from pathlib import Path

import numpy
import pytest
import yaml
from mlflow import MlflowClient
from mlflow.entities import Metric, RunData, RunStatus
from mlflow.models import Model

import avgtasks
from avgtasks.tracking import mlflow_private as private

PUBLIC_MODULES = re.compile(
    r"mlflow(\.(entities(\.model_registry)?|environment_variables|exceptions|models|pyfunc"
    r"|pytorch|transformers|types|tracking\.request_auth\.abstract_request_auth_provider))?"
)
NO_SERVER = "http://127.0.0.1:1"


def source_of(module):
    """Return the text of one of MLflow's modules, some of which take seconds to import."""
    return (Path(find_spec("mlflow").origin).parent / module).read_text(encoding="utf-8")


def test_no_other_module_imports_a_private_name():
    for path in Path(avgtasks.__file__).parent.rglob("*.py"):
        if path == Path(private.__file__):
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imports = [(name.name, "") for name in node.names]
            elif isinstance(node, ast.ImportFrom):
                imports = [(node.module, name.name) for name in node.names]
            else:
                continue
            for module, name in imports:
                if module.partition(".")[0] == "mlflow":
                    assert PUBLIC_MODULES.fullmatch(module), path
                    assert not name.startswith("_"), path


def test_requests_take_the_options_that_are_passed():
    to_server = inspect.signature(private.http_request).parameters
    assert {"max_retries", "retry_codes", "timeout", "extra_headers"} <= to_server.keys()
    to_bucket = inspect.signature(private.cloud_storage_http_request).parameters
    assert {"max_retries", "timeout"} <= to_bucket.keys()


def test_the_proxy_has_the_endpoint_for_presigned_urls():
    assert "/mlflow-artifacts/presigned" in source_of("store/artifact/http_artifact_repo.py")


def test_an_auth_provider_is_looked_up_by_name():
    with pytest.warns(UserWarning, match="no-such-provider"):
        assert private.auth_of_provider("no-such-provider") is None


def test_a_run_is_ended_through_the_clients_store(monkeypatch):
    client, calls = MlflowClient(NO_SERVER, NO_SERVER), []
    store = type(client._tracking_client.store)
    signature = inspect.signature(store.update_run_info)
    monkeypatch.setattr(store, "update_run_info", lambda *args: calls.append(signature.bind(*args)))
    private.end_run(client, "1", "FAILED", 5)
    expected = {"run_id": "1", "run_status": RunStatus.FAILED, "end_time": 5, "run_name": None}
    assert calls[0].arguments.items() >= expected.items()


def test_repositories_are_told_apart(tmp_path):
    local = private.repository_at(str(tmp_path), NO_SERVER)
    proxied = private.repository_at("mlflow-artifacts:/1", NO_SERVER)
    assert (private.local_folder_of(local), private.local_folder_of(proxied)) == (tmp_path, None)
    assert (private.is_behind_proxy(local), private.is_behind_proxy(proxied)) == (False, True)
    assert private.PROXY_FILES in proxied.artifact_uri
    assert (private.has_repository_for("s3"), private.has_repository_for("none")) == (True, False)


@pytest.mark.parametrize(
    ("repository", "names"),
    [
        (private.S3ArtifactRepository, ["parse_s3_compliant_uri", "_get_s3_client"]),
        (private.GCSArtifactRepository, ["parse_gcs_uri", "client"]),
        (private.AzureBlobArtifactRepository, ["parse_wasbs_uri", "client"]),
        (private.AzureDataLakeArtifactRepository, ["base_data_lake_directory", "fs_client"]),
    ],
)
def test_a_buckets_repository_holds_the_clouds_client(repository, names):
    # Creating one would look for the cloud's credentials.
    for name in names:
        assert hasattr(repository, name) or f"self.{name} = " in inspect.getsource(repository)


def test_environment_files_are_written(tmp_path):
    private.write_environment_files(tmp_path, ["torch==2.0"])
    conda = yaml.safe_load((tmp_path / "conda.yaml").read_text())
    assert {"pip": ["torch==2.0"]} in conda["dependencies"]
    assert "python" in yaml.safe_load((tmp_path / "python_env.yaml").read_text())


def test_an_input_example_is_saved(tmp_path):
    private.save_input_example(model := Model(), numpy.ones((1, 2)), tmp_path)
    assert (tmp_path / model.saved_input_example_info["artifact_path"]).is_file()


def test_the_transformers_flavor_has_its_loader_and_its_signatures():
    assert "def _load_pyfunc(path, model_config" in source_of("transformers/__init__.py")
    assert "def infer_or_get_default_signature(" in source_of("transformers/signature.py")


def test_a_runs_latest_metrics_have_their_steps():
    assert private.latest_steps(RunData([Metric("loss", 1.0, 0, 7)])) == {"loss": 7}
