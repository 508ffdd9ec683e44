"""Keeps every test on loopback and in its own folders. tests/gpu must load without MLflow."""

import gc
import os
import shutil
import tempfile
from importlib.util import find_spec

import pytest

CHILDREN = os.path.join(os.path.dirname(__file__), "support", "children")
HOME = tempfile.mkdtemp(prefix="avgtasks-tests-")
for name in list(os.environ):
    if name.startswith(("MLFLOW_", "PREFECT_", "AWS_", "AVGTASKS_")):
        del os.environ[name]
os.environ.update(
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
    MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR="1",
    PREFECT_HOME=f"{HOME}/prefect",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="false",
    AWS_EC2_METADATA_DISABLED="true",
    AVGTASKS_CACHE_DIR=f"{HOME}/cache",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(filter(None, [CHILDREN, os.environ.get("PYTHONPATH")])),
)
# With torch, MLflow and Prefect loaded, looking for garbage would take a sixth of the tests' time.
gc.set_threshold(50_000)
SLOW_FOLDERS = {"pipeline", "trainers", "faults", "deploy", "release", "stack", "hub"}

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

pytest_plugins = ["support.fixtures"]


def pytest_itemcollected(item):
    folder = item.path.parent.name
    if folder in SLOW_FOLDERS:
        item.add_marker(pytest.mark.slow)
    if folder in ("stack", "hub"):
        item.add_marker(folder)


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)
