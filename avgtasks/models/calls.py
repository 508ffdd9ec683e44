"""Calls of a model, and a bounded record of them."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from avgtasks.models.running import CPU

_MOST_CALLS = 256
_MOST_BYTES = 16 * 2**20
SCALARS = (bool, int, float, str, type(None))


def is_transformed(tensor: Tensor) -> bool:
    """Whether a tensor is from inside `vmap` or `grad`, and so has no values by itself."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def leaves(self) -> list[Any]:
        return list(pytree.tree_leaves((self.args, self.kwargs)))

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Tensor)]

    def map(self, change: Callable[[Tensor], Any]) -> "Call":
        """The same call with each tensor changed, in the order of `tensors`."""
        return Call(*pytree.tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def copied_to(self, device: torch.device | None = None) -> "Call":
        """A copy, which a model may change in place."""
        return self.map(lambda tensor: tensor.detach().to(device or tensor.device, copy=True))

    def is_plain(self) -> bool:
        """Whether it holds only tensors and scalars, and so can be copied and replayed."""
        if not all(isinstance(leaf, (Tensor, *SCALARS)) for leaf in self.leaves()):
            return False
        return not any(map(is_transformed, self.tensors()))

    def kind(self) -> str:
        """The same for calls that differ only in the values in their tensors."""
        return repr(self.map(lambda tensor: (tensor.dtype, tensor.shape)))


@contextmanager
def intercepted(model: nn.Module, handle: Callable[[Any, Call], Any]) -> Iterator[None]:
    """Have `handle(forward, call)` answer for the model's `forward`, however that is reached.

    The class is changed, so that a copy or a pickle of the model takes nothing along. The caller
    holds the lock of the recipe's code.
    """
    has_its_own = "forward" in vars(model)  # as after accelerate's hooks
    owner = model if has_its_own else type(model)
    original, was_defined = inspect.getattr_static(owner, "forward"), "forward" in vars(owner)

    def intercept(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = original if has_its_own else original.__get__(self)
        return handle(forward, call(args, kwargs)) if self is model else forward(*args, **kwargs)

    # TorchScript compiles the original's source with the globals of what it finds in the class.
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
    """The calls that a model gets: all until it is full, and then each new kind once."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.calls: list[Call] = []
        self._kinds: set[str] = set()
        self._bytes = 0

    def watching(self, model: nn.Module) -> AbstractContextManager[None]:
        return intercepted(model, self._record)

    def _record(self, forward: Any, call: Call) -> Any:
        if call.is_plain():
            room = 1 if call.kind() in self._kinds else 2
            if len(self.calls) < room * _MOST_CALLS and self._bytes < room * _MOST_BYTES:
                self.calls.append(call.copied_to(CPU))
                self._kinds.add(call.kind())
                self._bytes += sum(t.numel() * t.element_size() for t in call.tensors())
        return call.on(forward)


_USUAL_INPUT_KEYS = ("x", "input", "inputs", "image", "images", "features")


def required_inputs(model: nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    by_position = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [p.name for p in by_position if p.default is p.empty]


def possible_calls(model: nn.Module, batch: Any, device: torch.device) -> list[Call]:
    """The calls that a tensor, a tuple or a dict may stand for, the likeliest first."""
    parameters = inspect.signature(model.forward).parameters.values()
    required, batch = required_inputs(model), to_device(batch, device)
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


def first_accepted(calls: list[Call], answer: Callable[[Call], Any]) -> tuple[Call, Any]:
    """The first of a batch's readings that a model takes, and its answer."""
    for call in calls[:-1]:
        with suppress(TypeError, AttributeError):  # it wants a tensor, not the dict
            return call, answer(call)
    return calls[-1], answer(calls[-1])


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if hasattr(value, "to"):
        return value.to(device)
    if not isinstance(value, tuple | list):
        return value
    items = [to_device(item, device) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else items
