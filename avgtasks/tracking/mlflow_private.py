"""The underscored names and internal modules of MLflow that avgtasks uses.

MLflow may change any of them in any release. tests/units/test_mlflow_private.py fails when one is
gone. Import them from here only, and add one only where MLflow offers no public way.

One more is used in place, and has the same test. `flavors/served_pipeline.py` calls
`mlflow.transformers._load_pyfunc`, because that file is copied into versions and runs without
avgtasks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import requests
from mlflow import MlflowClient
from mlflow.entities import RunData, RunStatus
from mlflow.store.artifact.artifact_repository_registry import (
    get_artifact_repository,
    get_registered_artifact_repositories,
)
from mlflow.store.artifact.azure_blob_artifact_repo import AzureBlobArtifactRepository
from mlflow.store.artifact.azure_data_lake_artifact_repo import AzureDataLakeArtifactRepository
from mlflow.store.artifact.gcs_artifact_repo import GCSArtifactRepository
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.s3_artifact_repo import S3ArtifactRepository
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.request_utils import cloud_storage_http_request
from mlflow.utils.rest_utils import http_request
from mlflow.utils.workspace_context import _WORKSPACE

from avgtasks.storage.failures import CallContext
from avgtasks.storage.object_stores import AzureObject, GcsObject, S3Object
from avgtasks.storage.remote import RemoteObject
from avgtasks.storage.uris import MLFLOW_PROXY

# The artifact proxy's endpoints for a file, and for a presigned URL of a file in its bucket.
PROXY_FILES = f"{MLFLOW_PROXY}/artifacts"
PROXY_PRESIGNED = f"{MLFLOW_PROXY}/presigned"


def get_from_server(server: str, endpoint: str, **options: Any) -> requests.Response:
    """Send a GET request to an MLflow server, with the client's credentials and TLS settings."""
    credentials = get_default_host_creds(server)
    response: requests.Response = http_request(credentials, endpoint, "GET", **options)
    return response


def get_from_bucket(url: str, **options: Any) -> requests.Response:
    """Send a GET request to a presigned URL, with MLflow's retries and none of its credentials."""
    response: requests.Response = cloud_storage_http_request("get", url, **options)
    return response


def auth_of_provider(name: str) -> Callable[[Any], Any] | None:
    """Return the function with which a registered auth provider signs requests."""
    from mlflow.tracking.request_auth.registry import fetch_auth  # late: it loads every plugin

    auth: Callable[[Any], Any] | None = fetch_auth(name)
    return auth


@contextmanager
def workspace_from_environment() -> Iterator[None]:
    """Let MLFLOW_WORKSPACE decide the workspace, and take back any `set_workspace` on leaving.

    That function also sets a context variable, which wins over the environment.
    """
    token = _WORKSPACE.set(None)
    try:
        yield
    finally:
        _WORKSPACE.reset(token)


def end_run(client: MlflowClient, run_id: str, status: str, end_time: int) -> None:
    """Set a run's final status, and the time of its end in milliseconds.

    The public `set_terminated` prints the run's address on standard output, unless an environment
    variable says otherwise. It also stops the asynchronous logging of a user's own code.
    """
    store = client._tracking_client.store
    store.update_run_info(run_id, RunStatus.from_string(status), end_time, None)


def latest_steps(data: RunData) -> dict[str, int]:
    """Return the step of each metric's latest point. The public `data.metrics` has only values."""
    return {point.key: point.step for point in data.to_proto().metrics}


def latest_times(data: RunData) -> dict[str, float]:
    """Return when each metric's latest point was logged, in seconds since 1970."""
    return {point.key: point.timestamp / 1000 for point in data.to_proto().metrics}


def has_repository_for(scheme: str) -> bool:
    """Whether MLflow, or one of its plugins, has a client for URIs with this scheme."""
    return scheme in get_registered_artifact_repositories()


def repository_at(location: str, tracking_uri: str) -> Any:
    """Return MLflow's client of the artifact store at a location."""
    return get_artifact_repository(location, tracking_uri=tracking_uri)


def local_folder_of(repository: Any) -> Path | None:
    """Return the folder of a repository on this machine's disk, or None for any other."""
    is_local = isinstance(repository, LocalArtifactRepository)
    return Path(repository.artifact_dir) if is_local else None


def is_behind_proxy(repository: Any) -> bool:
    """Whether a repository's files come through an MLflow server's artifact proxy."""
    is_http = isinstance(repository, HttpArtifactRepository)
    return is_http and MLFLOW_PROXY in repository.artifact_uri


def object_in_bucket(
    repository: Any, path: str, name: str, calling: CallContext
) -> RemoteObject | None:
    """Return a file that is read by ranges, through the cloud's client that a repository holds.

    Return None for any other kind of repository.
    """
    kind, root = _class_that_downloads(repository), repository.artifact_uri
    if kind is S3ArtifactRepository:
        bucket, folder = repository.parse_s3_compliant_uri(root)
        return S3Object(name, 0, calling, repository._get_s3_client, bucket, _key(folder, path))
    if kind is GCSArtifactRepository:
        bucket, folder = repository.parse_gcs_uri(root)
        return GcsObject(name, calling, repository.client.bucket(bucket), _key(folder, path))
    if kind is AzureBlobArtifactRepository:
        container, _, folder, _ = repository.parse_wasbs_uri(root)
        blob = repository.client.get_blob_client(container, _key(folder, path))
        return AzureObject(name, calling, blob.get_blob_properties, blob.download_blob)
    if kind is AzureDataLakeArtifactRepository:
        folder = repository.base_data_lake_directory
        file = repository.fs_client.get_file_client(_key(folder, path))
        return AzureObject(name, calling, file.get_file_properties, file.download_file)
    return None


def _class_that_downloads(repository: Any) -> type:
    """Return the class whose code reads a repository's files. A plugin may only change uploads."""
    ways_to_read = {"_download_file", "download_artifacts"}
    kinds = (kind for kind in type(repository).__mro__ if ways_to_read & vars(kind).keys())
    return next(kinds, object)


def _key(folder: str, path: str) -> str:
    return f"{folder.rstrip('/')}/{path}".lstrip("/")


# Only an export needs the functions below, so they import late.


def write_environment_files(folder: Path, requirements: list[str]) -> None:
    """Write a model folder's conda.yaml and python_env.yaml."""
    from mlflow.utils.environment import _mlflow_conda_env, _PythonEnv

    _mlflow_conda_env(folder / "conda.yaml", additional_pip_deps=requirements, install_mlflow=False)
    _PythonEnv.current().to_yaml(folder / "python_env.yaml")


def save_input_example(model: Any, example: Any, folder: Path) -> None:
    """Write an input example into a model's folder, and name it in the `mlflow.models.Model`."""
    from mlflow.models.utils import _save_example

    _save_example(model, example, str(folder))


def default_pipeline_signature(task: str) -> Any:
    """Return the signature that MLflow gives to a transformers pipeline for a task."""
    from mlflow.transformers.signature import infer_or_get_default_signature

    # Without an example, MLflow reads only the pipeline's task.
    return infer_or_get_default_signature(SimpleNamespace(task=task))


def set_llm_task(model: Any, task: str) -> None:
    """Give a transformers flavor a task such as `llm/v1/chat`, as `save_model(task=...)` does."""
    from mlflow.transformers import llm_inference_utils as llm

    model.flavors["transformers"][llm._LLM_INFERENCE_TASK_KEY] = task
    model.metadata = {llm._METADATA_LLM_INFERENCE_TASK_KEY: task}
    model.signature = llm.infer_signature_from_llm_inference_task(task)
