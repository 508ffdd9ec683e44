"""Calls of a model, and a bounded record of them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from avgtasks.models.running import CPU

_MOST_CALLS = 256
_MOST_BYTES = 16 * 2**20
SCALARS = (bool, int, float, str, type(None))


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
        return all(isinstance(leaf, (Tensor, *SCALARS)) for leaf in self.leaves())

    def kind(self) -> str:
        """The same for calls that differ only in the values in their tensors."""
        return repr(self.map(lambda tensor: (tensor.dtype, tensor.shape)))


@contextmanager
def intercepted(model: nn.Module, handle: Callable[[Any, Call], Any]) -> Iterator[None]:
    """Have `handle(forward, call)` answer for the model's `forward`, however that is reached."""
    forward, attributes = model.forward, vars(model)
    had_one = "forward" in attributes

    @functools.wraps(forward)
    def intercept(*args: Any, **kwargs: Any) -> Any:
        return handle(forward, Call(args, kwargs))

    attributes["forward"] = intercept
    try:
        yield
    finally:
        del attributes["forward"]
        if had_one:
            attributes["forward"] = forward


class Recording:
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
