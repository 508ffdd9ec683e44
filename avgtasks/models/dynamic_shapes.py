"""Trying a model on the recipe's example, to learn which sizes it takes and what it answers."""

import inspect
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from avgtasks.errors import InputError
from avgtasks.models.calls import Call, first_accepted, possible_calls, to_device
from avgtasks.models.output_diff import sample_output
from avgtasks.models.running import CPU, reseeded, running
from avgtasks.models.user_code import UserCode

# An export from one row would fix the batch size at one.
_EXPORTED_ROWS = 4
_OTHER_ROWS = (1, 2, _EXPORTED_ROWS + 3)
_LARGEST_POWER, _MOST_ELEMENTS = 12, 2**22
# A tensor's position in a call, and one of its axes.
Dimension = tuple[int, int]


@dataclass
class ShapeProbe:
    """What a model did with an example, and with the same at other sizes."""

    example: Call
    output: Any
    # Each call that it took, and its sampled answer.
    calls: list[Call]
    answers: list[dict[str, Any]]
    takes_any_batch: bool
    # The dimensions that the model took in another size.
    variable: set[Dimension]
    # The example with each of those larger than one, as an export needs it.
    for_export: Call
    # The sets of dimensions that it took in another size together.
    groups: list[set[Dimension]]

    def varying_axes(self, tensor: Tensor) -> set[int]:
        """The axes on which a tensor of the output had another size for another call."""
        leaves = pytree.tree_flatten_with_path(self.output)[0]
        paths = [pytree.keystr(path) for path, leaf in leaves if leaf is tensor]
        if not paths:  # it is inside an object of the model's own
            return set(range(tensor.dim()))
        shapes = [getattr(parts.get(paths[0]), "shape", ()) for parts in self.answers]
        return {
            axis
            for shape in shapes
            for axis, (size, usual) in enumerate(zip(shape, tensor.shape, strict=False))
            if size != usual
        }


def example_call(code: UserCode, function: str, model: nn.Module, sent: Call | None = None) -> Call:
    """The call that a recipe's example stands for. `sent` is one that the evaluator made."""
    with running(code, CPU, f"The example {function}"):
        batch = code.resolve(function)()
    batch = pytree.tree_map_only(np.ndarray, torch.as_tensor, to_device(batch, CPU))
    is_empty = isinstance(batch, tuple | list) and not batch
    candidates = (
        [] if is_empty else [c.map(Tensor.detach) for c in possible_calls(model, batch, CPU)]
    )
    if not (candidates and candidates[0].tensors()):
        raise InputError(
            f"{function} returned no batch. Return a tensor, or a tuple or dict of them."
        )
    with running(code, CPU, f"The model, given the batch from {function},"):
        call, output = first_accepted(candidates, lambda call: _answer(model, call))
        if sent and isinstance(batch, tuple | list):
            return _with_optional_inputs(model, call, output, batch, sent)
    return call


def _with_optional_inputs(
    model: nn.Module, call: Call, output: Any, batch: Collection[Any], sent: Call
) -> Call:
    """The call with the optional inputs that the evaluator gives too, such as a mask."""
    signature = inspect.signature(model.forward)
    given = signature.bind(*sent.args, **sent.kwargs).arguments
    leading = itertools.takewhile(lambda name: name in given, signature.parameters)
    items = list(batch)[: len(list(leading))]
    if len(items) <= len(call.args):
        return call
    wider = Call(tuple(items), {})
    accepted, wider_output = _try(model, wider)
    # Labels turn the output into a loss, and must not be asked of a server's clients.
    return wider if accepted and _shapes(wider_output) == _shapes(output) else call


def _shapes(output: Any) -> dict[str, Any]:
    return {path: getattr(part, "shape", None) for path, part in sample_output(output).items()}


def probe_shapes(code: UserCode, model: nn.Module, example: Call) -> ShapeProbe:
    """Call a model on the CPU with the example, and with it at other batch sizes and lengths."""
    calls, answers = [], []

    def accepts(call: Call) -> bool:
        accepted, output = _try(model, call)
        if accepted and call.is_plain():
            calls.append(call)
            answers.append(sample_output(output))
        return accepted

    with running(code, CPU, "The model, given its example,"):
        output = _answer(model, example)
        accepts(example)
        # Large and negative values reach what an activation or a clamp does to them.
        accepts(example.map(lambda t: -8 * t if t.is_floating_point() else t))
        rows = {(at, 0) for at, tensor in enumerate(example.tensors()) if tensor.shape}
        groups: list[set[Dimension]] = []
        variable: set[Dimension] = set()
        base = for_export = example
        takes_any_batch = all(accepts(_resized(example, rows, count)) for count in _OTHER_ROWS)
        if takes_any_batch:
            variable |= rows
            groups.append(rows)
            base = _resized(example, rows, 2)
            for_export = _resized(example, rows, _EXPORTED_ROWS)
        for group, size in _groups(base, skip=variable):
            if group <= variable:
                continue
            others = sorted({size // 2, 2 * size} - {0, 1})
            # Each is tried, so that an export is held to all that the model takes.
            taken = [other for other in others if accepts(_resized(base, group, other))]
            if taken:
                accepts(_resized(base, group, 1))  # which by itself may only be broadcast
                variable |= group
                groups.append(group)
                for_export = _resized(for_export, group, max(size, 2))
    return ShapeProbe(
        example, output, calls, answers, takes_any_batch, variable, for_export, groups
    )


def probe_larger_sizes(
    code: UserCode, model: nn.Module, tryout: ShapeProbe, is_allowed: Callable[[Call], bool]
) -> None:
    """For each dimension, add the first larger size that is not allowed, if the model takes it.

    `is_allowed` gets tensors without values, so asking it is cheap.
    """
    base = tryout.for_export
    shapes = base.map(lambda tensor: torch.empty_like(tensor, device="meta"))
    most = max(_MOST_ELEMENTS, 4 * sum(tensor.numel() for tensor in base.tensors()))
    for group in filter(None, tryout.groups):
        at, axis = min(group)
        usual = base.tensors()[at].shape[axis]
        beyond_powers = (2**power + 1 for power in range(usual.bit_length(), _LARGEST_POWER + 1))
        for size in sorted({*range(usual + 1, usual + 4), *beyond_powers}):
            larger = _resized(shapes, group, size)
            if sum(tensor.numel() for tensor in larger.tensors()) > most:
                break
            if not is_allowed(larger):
                call = _resized(base, group, size)
                with running(code, CPU, "The model, given its example,"):
                    accepted, output = _try(model, call)
                if accepted:
                    tryout.calls.append(call)
                    tryout.answers.append(sample_output(output))
                    return
                if size > usual + 3:  # the model has that limit too
                    break


def _groups(call: Call, skip: set[Dimension]) -> Iterator[tuple[set[Dimension], int]]:
    """The sets of dimensions that may have to change together, largest first, with their size."""
    sizes = {
        (at, axis): size
        for at, tensor in enumerate(call.tensors())
        for axis, size in enumerate(tensor.shape)
        if (at, axis) not in skip and size
    }
    groups: dict[frozenset[Dimension], int] = {}
    for (at, axis), size in sizes.items():
        equal = {other for other in sizes if sizes[other] == size}
        on_its_axis = {other for other in equal if other[1] == axis}
        groups |= dict.fromkeys(map(frozenset, (equal, on_its_axis, {(at, axis)})), size)
    for group in sorted(groups, key=len, reverse=True):
        yield set(group), groups[group]


def _resized(call: Call, dimensions: Collection[Dimension], size: int) -> Call:
    """The call with some dimensions cut, or repeated, to a size."""
    positions = itertools.count()

    def resize(tensor: Tensor) -> Tensor:
        at = next(positions)
        for axis, length in enumerate(tensor.shape):
            if (at, axis) in dimensions and length:
                repeated = torch.arange(size, device=tensor.device) % length
                tensor = tensor.index_select(axis, repeated)
        return tensor

    return call.map(resize)


def _answer(model: nn.Module, call: Call) -> Any:
    with torch.no_grad(), reseeded(CPU):
        return call.copied_to().on(model)


def _try(model: nn.Module, call: Call) -> tuple[bool, Any]:
    """Whether the model takes a call that was made up here, and its answer."""
    try:
        return True, _answer(model, call)
    except Exception:
        return False, None
