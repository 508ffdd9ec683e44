"""The pytorch flavor: a pt2 program, or a pickle with its code."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

import mlflow.pyfunc
import torch
from mlflow.models import Model
from mlflow.models.utils import _save_example
from torch import nn

from avgtasks.errors import InputError
from avgtasks.formats.torch_write import add_mark
from avgtasks.models.bridge import bridge
from avgtasks.models.modules import BundledModules
from avgtasks.tracking.flavors import pyfunc_loader
from avgtasks.tracking.flavors.common import (
    ENVIRONMENT_FILES,
    quiet,
    requirements,
    write_environment,
)
from avgtasks.tracking.flavors.interface import Interface

PROGRAM = "data/model.pt2"
# A process keeps the first module of a name, so a changed loader needs a new one.
_LOADER_MODULE = "avgtasks_pyfunc_1"
_LOADER_FOLDER = "serving"
_LOAD_IN_CHILD = "import sys, mlflow.pytorch; mlflow.pytorch.load_model(sys.argv[1])"


def describe_program(folder: Path) -> None:
    """Complete a folder that has the program."""
    version = str(torch.__version__)
    model = Model().add_flavor("pytorch", model_data="data", pytorch_version=version, code=None)
    # A program runs only on the kind of device that it was exported on.
    mlflow.pyfunc.add_to_model(
        model, "mlflow.pytorch", data="data", model_config={"device": "cpu"}, **ENVIRONMENT_FILES
    )
    model.save(folder / "MLmodel")
    write_environment(folder, ())


def save_pickle(
    folder: Path, model: nn.Module, code: Sequence[Path], packages: Iterable[str]
) -> None:
    import mlflow.pytorch  # late, as it takes seconds where Lightning is installed

    with quiet():
        mlflow.pytorch.save_model(
            model,
            folder,
            serialization_format="pickle",
            code_paths=[str(path) for path in code] or None,
            pip_requirements=requirements(["cloudpickle", *packages]),
        )
    add_mark(folder / "data" / "model.pth")


def add_interface(folder: Path, interface: Interface) -> None:
    """Give a model its signature, and a loader that serves it if MLflow's own does not."""
    model = Model.load(folder)
    model.signature = interface.signature
    with quiet():
        _save_example(model, interface.example, str(folder))
    if interface.layout:
        (folder / pyfunc_loader.LAYOUT).write_text(json.dumps(interface.layout))
        (folder / _LOADER_FOLDER).mkdir()
        shutil.copyfile(pyfunc_loader.__file__, folder / _LOADER_FOLDER / f"{_LOADER_MODULE}.py")
        mlflow.pyfunc.add_to_model(
            model,
            _LOADER_MODULE,
            code=_LOADER_FOLDER,
            model_config=model.flavors["python_function"]["config"],
            **ENVIRONMENT_FILES,
        )
    model.save(folder / "MLmodel")


def check_loads_elsewhere(folder: Path, hidden: Path) -> None:
    """Load a model in a fresh process that sees no GPU and cannot import from `hidden`."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    visible = [path for path in paths if path and Path(path).resolve() != hidden.resolve()]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(visible),
        "PYTHONDONTWRITEBYTECODE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-P", "-c", _LOAD_IN_CHILD, str(folder)]
    child = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if child.returncode:
        cause = (child.stderr.strip().splitlines() or ["no message"])[-1]
        raise InputError(
            f"The exported model does not load in another process ({cause}). Define it in a "
            "module beside the recipe, import that by an import statement, and have the module "
            "read no data file when it is imported."
        )


def load_pickle(folder: Path) -> nn.Module:
    """The model on the CPU, with the classes that it was saved with. This trusts the folder."""
    import mlflow.pytorch

    code = folder / (Model.load(folder).flavors["pytorch"].get("code") or "code")
    bundled = BundledModules(code) if code.is_dir() else None
    with quiet(), bundled.in_place() if bundled else nullcontext():
        model: nn.Module = mlflow.pytorch.load_model(str(folder), map_location="cpu")
    if bundled:
        bridge(model, bundled.imported)
    return model
