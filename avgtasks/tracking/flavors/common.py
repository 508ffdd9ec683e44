"""What the folders of every flavor share."""

import importlib.metadata
import logging
import os
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from avgtasks.models.torch_private import EXPORT_LOGGER
from avgtasks.tracking.mlflow_private import write_environment_files

# The values of the tag `avgtasks.flavor`.
WEIGHTS_ONLY, PT2, PICKLE, TRANSFORMERS = "weights-only", "pt2", "pickle", "transformers"
PACKAGE = "package"
# What another tool's version is if its own code answers the requests, as a PythonModel does.
WRAPPER = "wrapper"
# The arguments with which `mlflow.pyfunc.add_to_model` names the files of `write_environment`.
ENVIRONMENT_FILES = {"conda_env": "conda.yaml", "python_env": "python_env.yaml"}


def requirements(packages: Iterable[str]) -> list[str]:
    """Return pins for these packages. MLflow's inference is slow, and pins builds like `+cpu`."""
    names = sorted({"mlflow", "numpy", "torch", *packages})
    return [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in names]


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the libraries' advice on choices that were made here. The report says more."""
    levels = {log: log.level for log in map(logging.getLogger, ("mlflow", EXPORT_LOGGER))}
    try:
        for log in levels:
            log.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)


def write_environment(folder: Path, packages: Iterable[str]) -> None:
    """Write the files from which a server builds the model's environment."""
    pinned = requirements(packages)
    (folder / "requirements.txt").write_text("\n".join(pinned))
    write_environment_files(folder, pinned)


def failure_elsewhere(folder: Path, program: str, hidden: Path, *, has_gpu: bool) -> str | None:
    """Return why a model does not load in a new process, as on a server, or None if it does.

    That process runs `program` in the model's folder, and cannot import from the folder `hidden`.
    """
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    visible = [path for path in paths if path and Path(path).resolve() != hidden.resolve()]
    variables = {"PYTHONPATH": os.pathsep.join(visible)}
    if not has_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-B", "-P", "-c", program]
    child = subprocess.run(
        command, env=os.environ | variables, cwd=folder, capture_output=True, text=True
    )
    if child.returncode == 0:
        return None
    return (child.stderr.strip().splitlines() or ["no message"])[-1]
