"""Calls of a model: making one from a data loader's batch, and recording an evaluator's."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avgtasks.models.running import CPU
from avgtasks.models.torch_private import tree_leaves, tree_map_only

SCALARS = (bool, int, float, str, type(None))
# The keys under which data loaders commonly put a model's one input.
_USUAL_INPUT_KEYS = ("x", "input", "inputs", "image", "images", "features")


def is_transformed(tensor: Tensor) -> bool:
    """Whether a tensor is from inside `vmap` or `grad`, and so has no values by itself."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


class Call(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, model: Callable[..., Any]) -> Any:
        """Call a model with these arguments, and return its output."""
        return model(*self.args, **self.kwargs)

    def leaves(self) -> list[Any]:
        """Return every argument, with tuples, lists and dicts flattened."""
        return list(tree_leaves((self.args, self.kwargs)))

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Tensor)]

    def map(self, change: Callable[[Tensor], Any]) -> "Call":
        """Return the same call with each tensor changed, in the order of `tensors`."""
        return Call(*tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def copied_to(self, device: torch.device | None = None) -> "Call":
        """Return a copy that a model may change in place, on `device` if one is given."""
        return self.map(lambda tensor: tensor.detach().to(device or tensor.device, copy=True))

    def is_plain(self) -> bool:
        """Whether it holds only tensors and scalars, and so can be copied and replayed."""
        if not all(isinstance(leaf, (Tensor, *SCALARS)) for leaf in self.leaves()):
            return False
        return not any(map(is_transformed, self.tensors()))


@contextmanager
def recording_first_call(model: nn.Module, calls: list[Call]) -> Iterator[None]:
    """Put a copy of the first plain call that the model gets into `calls`, if that is empty."""
    if calls or isinstance(model, torch.jit.ScriptModule):  # TorchScript takes no hooks
        yield
        return

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not calls and (call := Call(args, kwargs)).is_plain():
            calls.append(call.copied_to(CPU))
            hook.remove()

    with model.register_forward_pre_hook(record, with_kwargs=True, prepend=True) as hook:
        yield


def _required_inputs(model: nn.Module) -> list[str]:
    """Return the names of the positional parameters of `forward` that have no default."""
    parameters = inspect.signature(model.forward).parameters.values()
    by_position = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [p.name for p in by_position if p.default is p.empty]


def possible_calls(model: nn.Module, batch: Any, device: torch.device) -> list[Call]:
    """Return the calls that a batch may stand for, the likeliest first.

    Whatever `forward` does not ask for, such as the labels at the end of a tuple, is left out.
    """
    parameters = inspect.signature(model.forward).parameters.values()
    required, batch = _required_inputs(model), to_device(batch, device)
    if isinstance(batch, tuple | list) and not hasattr(batch, "to"):  # not a PackedSequence
        if isinstance(batch[0], Mapping) and len(required) <= 1:
            return possible_calls(model, batch[0], device)
        return [Call(tuple(batch[: len(required) or 1]), {})]
    if not isinstance(batch, Mapping):
        return [Call((batch,), {})]
    if all(name in batch for name in required):
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        known = {p.name for p in parameters}
        return [Call((), {key: item for key, item in batch.items() if takes_any or key in known})]
    inputs = [item for key, item in batch.items() if key in _USUAL_INPUT_KEYS]
    whole = Call((batch,), {})
    return [whole, Call((inputs[0],), {})] if len(inputs) == 1 else [whole]


def first_accepted(calls: list[Call], run: Callable[[Call], Any]) -> tuple[Call, Any]:
    """Run a batch's possible calls until one is accepted. Return that call and its output."""
    for call in calls[:-1]:
        with suppress(TypeError, AttributeError):  # the model wants a tensor, not the dict
            return call, run(call)
    return calls[-1], run(calls[-1])


def to_device(value: Any, device: torch.device) -> Any:
    """Return a batch with its tensors on a device. A plain tuple comes back as a list."""
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if hasattr(value, "to"):
        return value.to(device)
    if not isinstance(value, tuple | list):
        return value
    items = [to_device(item, device) for item in value]
    is_named_tuple = hasattr(value, "_fields")
    return type(value)(*items) if is_named_tuple else items
