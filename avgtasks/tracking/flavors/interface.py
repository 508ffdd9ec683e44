"""What a served PyTorch model takes and gives: its signature, and how inputs become arguments."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from mlflow.models import ModelSignature
from mlflow.types import Schema, TensorSpec
from torch import nn

from avgtasks.models.calls import SCALARS
from avgtasks.models.example import Tryout
from avgtasks.tracking.flavors.pyfunc_loader import named_outputs, to_numpy


class UnservableError(Exception):
    """A model's inputs or outputs cannot be arrays. The message is a clause."""


@dataclass(frozen=True)
class Interface:
    signature: ModelSignature
    # An input as `mlflow.pyfunc` takes it.
    example: Any
    # What `pyfunc_loader` needs. None where MLflow's own loader will do.
    layout: dict[str, Any] | None


def interface_of(model: nn.Module, tryout: Tryout) -> Interface:
    """The interface of a model that was tried out. Inputs are named as `forward` names them."""
    call = tryout.example
    is_one_tensor = len(call.args) == 1 and not call.kwargs and torch.is_tensor(call.args[0])
    inputs: dict[str, torch.Tensor] = {}
    if len(call.args) == 1 and not call.kwargs and isinstance(call.args[0], torch.Tensor | Mapping):
        names = [""]  # the only argument needs no name of its own
    else:
        names = _argument_names(model, len(call.args))
    layout = {
        "args": {"tuple": [_node(*pair, inputs) for pair in zip(call.args, names, strict=True)]},
        "kwargs": _node(call.kwargs, "", inputs),
    }
    outputs = named_outputs(tryout.output)
    if not outputs:
        raise UnservableError("its output holds no tensor")
    try:
        input_specs = [
            _spec(name, tensor, {axis for at, axis in tryout.variable if at == position})
            for position, (name, tensor) in enumerate(inputs.items())
        ]
        output_specs = [
            _spec(name, tensor, tryout.varying_axes(tensor)) for name, tensor in outputs.items()
        ]
    except TypeError:
        raise UnservableError("numpy has no dtype for one of its inputs or outputs") from None
    arrays = {name: to_numpy(tensor) for name, tensor in inputs.items()}
    in_bfloat16 = any(t.dtype == torch.bfloat16 for t in (*inputs.values(), *outputs.values()))
    is_simple = is_one_tensor and torch.is_tensor(tryout.output) and not in_bfloat16
    return Interface(
        ModelSignature(Schema([*input_specs]), Schema([*output_specs])),
        arrays[""] if is_one_tensor else arrays,
        None if is_simple else layout,
    )


def _argument_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [named[at] if at < len(named) else f"input_{at}" for at in range(count)]


def _node(value: Any, name: str, inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
    """How to build an argument from named inputs. Its tensors are added to `inputs`."""

    def below(key: object, item: Any) -> dict[str, Any]:
        return _node(item, f"{name}.{key}" if name else str(key), inputs)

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


def _spec(name: str, tensor: torch.Tensor, variable: set[int]) -> TensorSpec:
    shape = [-1 if axis in variable else size for axis, size in enumerate(tensor.shape)]
    return TensorSpec(to_numpy(tensor).dtype, shape, name or None)
