"""The pytorch flavor: a pt2 program or a pickle with its code, and the signature that serves it."""

import json
import pickle
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import torch
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec
from torch import nn

from avgtasks.formats.torch_write import add_mark
from avgtasks.models.calls import SCALARS
from avgtasks.models.dynamic_shapes import ShapeProbe
from avgtasks.storage.atomic import files_below
from avgtasks.tracking.flavors import pyfunc_loader
from avgtasks.tracking.flavors.common import (
    ENVIRONMENT_FILES,
    quiet,
    requirements,
    write_environment,
)
from avgtasks.tracking.flavors.pyfunc_loader import named_outputs, to_numpy
from avgtasks.tracking.mlflow_private import save_input_example
from avgtasks.utils.hashing import hash_of

PROGRAM = "data/model.pt2"
# The module with which MLflow itself serves this flavor.
MLFLOW_LOADER = "mlflow.pytorch"
# A process keeps the first module of a name, so a changed loader needs a new one.
OUR_LOADER = "avgtasks_pyfunc_1"
_LOADER_FOLDER = "serving"
# What `mlflow.pytorch.load_model` does in a model's folder. Importing that module takes seconds
# where Lightning is installed.
LOAD_PROGRAM = f"import torch; torch.export.load({PROGRAM!r})"
LOAD_PICKLE = """
import importlib, os, pickle, sys, torch
sys.path.insert(0, os.path.abspath("code"))
name = open("data/pickle_module_info.txt").read()
module = pickle if name.startswith("mlflow.") else importlib.import_module(name)
torch.load("data/model.pth", pickle_module=module)
"""


class UnservableError(Exception):
    """A model's inputs or outputs cannot be arrays. The message is a clause."""


@dataclass(frozen=True)
class ServingInterface:
    """What a served model takes and returns, and how a request becomes its arguments."""

    signature: ModelSignature
    # An input as `mlflow.pyfunc` takes it.
    example: Any
    # What `pyfunc_loader` needs. None where MLflow's own loader will do.
    layout: dict[str, Any] | None


def interface_of(probe: ShapeProbe) -> ServingInterface:
    """Return the interface of a model that was probed. Inputs are named as in `forward`."""
    call = probe.example
    has_one_argument = len(call.args) == 1 and not call.kwargs
    is_one_tensor = has_one_argument and torch.is_tensor(call.args[0])
    inputs: dict[str, torch.Tensor] = {}
    if has_one_argument and isinstance(call.args[0], torch.Tensor | Mapping):
        names = [""]  # the only argument needs no name of its own
    else:
        names = probe.argument_names
    layout = {
        "args": {
            "tuple": [_layout_of(*pair, inputs) for pair in zip(call.args, names, strict=True)]
        },
        "kwargs": _layout_of(call.kwargs, "", inputs),
    }
    outputs = named_outputs(probe.output)
    if not outputs:
        raise UnservableError("its output holds no tensor")
    try:
        input_specs = [
            _tensor_spec(name, tensor, {axis for at, axis in probe.dynamic if at == position})
            for position, (name, tensor) in enumerate(inputs.items())
        ]
        output_specs = [
            _tensor_spec(name, tensor, probe.varying_axes(tensor))
            for name, tensor in outputs.items()
        ]
    except TypeError:
        raise UnservableError("numpy has no dtype for one of its inputs or outputs") from None
    arrays = {name: to_numpy(tensor) for name, tensor in inputs.items()}
    in_bfloat16 = any(t.dtype == torch.bfloat16 for t in (*inputs.values(), *outputs.values()))
    mlflow_can_serve = is_one_tensor and torch.is_tensor(probe.output) and not in_bfloat16
    return ServingInterface(
        ModelSignature(Schema([*input_specs]), Schema([*output_specs])),
        arrays[""] if is_one_tensor else arrays,
        None if mlflow_can_serve else layout,
    )


def _layout_of(value: Any, name: str, inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Return how to build an argument from named inputs, and add its tensors to `inputs`."""

    def below(key: object, item: Any) -> dict[str, Any]:
        return _layout_of(item, f"{name}.{key}" if name else str(key), inputs)

    if isinstance(value, torch.Tensor):
        inputs[name] = value
        return {"input": name, "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, dict):
        return {"dict": [[key, below(key, item)] for key, item in value.items()]}
    if type(value) in (list, tuple) and not all(isinstance(item, SCALARS) for item in value):
        return {type(value).__name__: [below(at, item) for at, item in enumerate(value)]}
    if isinstance(value, SCALARS):
        return {"constant": value}
    raise UnservableError(f"its input {name!r} is a {type(value).__name__}, not a tensor")


def _tensor_spec(name: str, tensor: torch.Tensor, dynamic: set[int]) -> TensorSpec:
    shape = [-1 if axis in dynamic else size for axis, size in enumerate(tensor.shape)]
    return TensorSpec(to_numpy(tensor).dtype, shape, name or None)


def describe_program(folder: Path) -> None:
    """Write the MLmodel and environment files into a folder that has the program."""
    version = str(torch.__version__)
    model = Model().add_flavor("pytorch", model_data="data", pytorch_version=version, code=None)
    # A program runs only on the kind of device that it was exported on.
    mlflow.pyfunc.add_to_model(
        model, MLFLOW_LOADER, data="data", model_config={"device": "cpu"}, **ENVIRONMENT_FILES
    )
    model.save(folder / "MLmodel")
    write_environment(folder, ())


def save_pickle(folder: Path, model: nn.Module, code: Path, packages: Iterable[str]) -> None:
    """Write a pickled model's folder, with the modules in `code` and pins for `packages`.

    The modules are stored as source. Pickled by value, they would take along the globals that they
    read, such as a token or a data set, and load only in this version of Python.
    """
    import mlflow.pytorch  # late, as it takes seconds where Lightning is installed

    unpickler = _add_unpickler(code) if any(code.iterdir()) else None
    with quiet():
        mlflow.pytorch.save_model(
            model,
            folder,
            serialization_format="pickle",
            code_paths=[str(path) for path in sorted(code.iterdir())] or None,
            pip_requirements=requirements(["cloudpickle", *packages]),
        )
    add_mark(folder / "data" / "model.pth")
    if unpickler:
        (folder / "data" / "pickle_module_info.txt").write_text(unpickler)


def _add_unpickler(code: Path) -> str:
    """Put `bundled_pickle` beside some modules, and return the name that it has there."""
    source = (resources.files(__package__) / "bundled_pickle.py").read_bytes()
    contents = [(str(path), (code / path).read_bytes()) for path in sorted(files_below(code))]
    name = f"avgtasks_pickle_{hash_of([source, contents])[:12]}"
    (code / f"{name}.py").write_bytes(source)
    return name


def add_interface(folder: Path, interface: ServingInterface) -> None:
    """Give a model its signature, and a loader that serves it if MLflow's own does not."""
    model = Model.load(folder)
    model.signature = interface.signature
    with quiet():
        save_input_example(model, interface.example, folder)
    if interface.layout:
        (folder / pyfunc_loader.LAYOUT).write_text(json.dumps(interface.layout))
        (folder / _LOADER_FOLDER).mkdir()
        shutil.copyfile(pyfunc_loader.__file__, folder / _LOADER_FOLDER / f"{OUR_LOADER}.py")
        mlflow.pyfunc.add_to_model(
            model,
            OUR_LOADER,
            code=_LOADER_FOLDER,
            model_config=model.flavors["python_function"]["config"],
            **ENVIRONMENT_FILES,
        )
    model.save(folder / "MLmodel")


def load_pickle(folder: Path) -> nn.Module:
    """Load a model on the CPU, with whichever modules are in place. This trusts the folder."""
    import mlflow.pytorch

    model: nn.Module = mlflow.pytorch.load_model(
        str(folder), map_location="cpu", pickle_module=pickle
    )
    return model
