"""Calls of a model: making one from a data loader's batch, and intercepting and recording them."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avgtasks.models.running import CPU
from avgtasks.models.torch_private import tree_leaves, tree_map_only

SCALARS = (bool, int, float, str, type(None))
# A recorder keeps this much, and as much again of calls with shapes that it has not seen.
_MOST_CALLS = 256
_MOST_BYTES = 16 * 2**20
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

    def shape_key(self) -> str:
        """Return a key that is equal for calls that differ only in their tensors' values."""
        return repr(self.map(lambda tensor: (tensor.dtype, tensor.shape)))


@contextmanager
def intercepted(model: nn.Module, handle: Callable[[Any, Call], Any]) -> Iterator[None]:
    """Route each call of the model's `forward` to `handle(forward, call)`.

    The class is patched and not the instance, so that a copy or a pickle of the model takes nothing
    along. The caller must be inside `UserCode.active`.
    """
    has_its_own = "forward" in vars(model)  # as after accelerate's hooks
    owner = model if has_its_own else type(model)
    original, was_defined = inspect.getattr_static(owner, "forward"), "forward" in vars(owner)

    def intercept(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = original if has_its_own else original.__get__(self)
        return handle(forward, call(args, kwargs)) if self is model else forward(*args, **kwargs)

    # TorchScript compiles the original's source with the globals of what it finds in the class.
    # So `intercept` is given the original's globals, and reaches `Call` through its closure.
    call, names = Call, getattr(inspect.unwrap(original), "__globals__", globals())
    method = FunctionType(intercept.__code__, names, closure=intercept.__closure__)
    replacement = functools.partial(method, model) if has_its_own else method
    owner.forward = functools.wraps(original)(replacement)
    try:
        yield
    finally:
        del owner.forward
        if was_defined:
            owner.forward = original


class CallRecorder:
    """A bounded record of the calls that a model gets, with their tensors copied to the CPU."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.calls: list[Call] = []
        self._shape_keys: set[str] = set()
        self._bytes = 0

    def watching(self, model: nn.Module) -> AbstractContextManager[None]:
        """Return a context in which the model's calls are recorded."""
        return intercepted(model, self._record)

    def _record(self, forward: Any, call: Call) -> Any:
        if call.is_plain() and self._has_room_for(call):
            self.calls.append(call.copied_to(CPU))
            self._shape_keys.add(call.shape_key())
            self._bytes += sum(t.numel() * t.element_size() for t in call.tensors())
        return call.on(forward)

    def _has_room_for(self, call: Call) -> bool:
        has_new_shapes = call.shape_key() not in self._shape_keys
        factor = 2 if has_new_shapes else 1
        return len(self.calls) < factor * _MOST_CALLS and self._bytes < factor * _MOST_BYTES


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
