"""Finding which dimensions of a model's inputs are dynamic, by resizing the recipe's example."""

import inspect
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from avgtasks.engine.plan import Plan
from avgtasks.errors import InputError
from avgtasks.models.calls import Call, first_accepted, possible_calls, to_device
from avgtasks.models.load import ModelLoader
from avgtasks.models.output_diff import sample_output
from avgtasks.models.running import CPU, reseeded, running
from avgtasks.models.torch_private import leaves_by_path, tree_map_only
from avgtasks.models.user_code import UserCode

# An export from one row would fix the batch size at one.
_EXPORTED_ROWS = 4
# A model takes any batch size if it takes these: the smallest two, and an odd one that is larger.
_OTHER_ROWS = (1, 2, _EXPORTED_ROWS + 3)
# Large and negative values reach what an activation or a clamp does to them.
_EXTREME_FACTOR = -8
# The larger sizes to try are the next few, and then each power of two plus one, up to 4,097.
_NEXT_SIZES = 3
_LARGEST_POWER = 12
# A larger call may have this many elements, or this many times the example's if that is more.
_MOST_ELEMENTS = 2**22
_MOST_GROWTH = 4
# A tensor's position in a call, and one of its axes.
Dimension = tuple[int, int]


@dataclass
class ShapeProbe:
    """What a model did with an example, and with the same example at other sizes."""

    example: Call
    # The names that `forward` has for the example's positional arguments.
    argument_names: list[str]
    # The model's whole output for the example.
    output: Any
    # Each call that the model accepted, and a sample of its output for each.
    calls: list[Call]
    outputs: list[dict[str, Any]]
    takes_any_batch: bool
    # The dimensions that the model accepted in another size.
    dynamic: set[Dimension]
    # The example with each of those larger than one, as an export needs it.
    for_export: Call
    # The sets of dimensions that were resized together.
    groups: list[set[Dimension]]
    # Whether the model had to be tried on a GPU, as it fails on the CPU.
    needs_gpu: bool = False

    def varying_axes(self, tensor: Tensor) -> set[int]:
        """Return the axes on which a tensor of `output` had another size for another call."""
        paths = [path for path, leaf in leaves_by_path(self.output).items() if leaf is tensor]
        if not paths:  # it is inside an object of the model's own
            return set(range(tensor.dim()))
        shapes = [getattr(parts.get(paths[0]), "shape", ()) for parts in self.outputs]
        return {
            axis
            for shape in shapes
            for axis, (size, usual) in enumerate(zip(shape, tensor.shape, strict=False))
            if size != usual
        }


def probe_model(
    loader: ModelLoader,
    plan: Plan,
    name: str,
    example_for: Callable[[nn.Module, torch.device], Call],
) -> ShapeProbe:
    """Probe the model with a plan's weights on the CPU or, if it fails there, on its GPU.

    It fails there if it names its device, or has a kernel for CUDA only.
    """

    def probe_on(device: torch.device) -> ShapeProbe:
        model = loader.load(plan, name, on_cpu=device == CPU)
        return probe_shapes(loader.code, model, example_for(model, device), device)

    try:
        return probe_on(CPU)
    except InputError:
        if loader.device == CPU:
            raise
    return replace(probe_on(loader.device), needs_gpu=True)


def example_call(
    code: UserCode,
    function: str,
    model: nn.Module,
    device: torch.device = CPU,
    evaluator_call: Call | None = None,
) -> Call:
    """Return the call that the batch from a recipe's `model.example` stands for.

    `evaluator_call`, if given, shows which of the batch's optional inputs belong in the call too.
    """
    with running(code, device, f"The example {function}"):
        batch = code.resolve(function)()
    batch = tree_map_only(np.ndarray, torch.as_tensor, to_device(batch, CPU))
    batch = to_device(batch, device)
    is_empty = isinstance(batch, tuple | list) and not batch
    candidates = (
        [] if is_empty else [c.map(Tensor.detach) for c in possible_calls(model, batch, device)]
    )
    if not (candidates and candidates[0].tensors()):
        raise InputError(
            f"{function} returned no batch. Return a tensor, or a tuple or dict of them."
        )
    with running(code, device, f"The model, given the batch from {function},"):
        call, output = first_accepted(candidates, lambda call: _run(model, call))
        if evaluator_call and isinstance(batch, tuple | list):
            return _with_optional_inputs(model, call, output, batch, evaluator_call)
    return call


def _with_optional_inputs(
    model: nn.Module, call: Call, output: Any, batch: Collection[Any], evaluator_call: Call
) -> Call:
    """Return the call with the optional inputs that the evaluator passes too, such as a mask."""
    signature = inspect.signature(model.forward)
    given = signature.bind(*evaluator_call.args, **evaluator_call.kwargs).arguments
    leading = itertools.takewhile(lambda name: name in given, signature.parameters)
    items = list(batch)[: len(list(leading))]
    if len(items) <= len(call.args):
        return call
    wider = Call(tuple(items), {})
    accepted, wider_output = _try_call(model, wider)
    # Labels turn the output into a loss, and must not be asked of a server's clients.
    return wider if accepted and _shapes(wider_output) == _shapes(output) else call


def _shapes(output: Any) -> dict[str, Any]:
    return {path: getattr(part, "shape", None) for path, part in sample_output(output).items()}


def probe_shapes(
    code: UserCode, model: nn.Module, example: Call, device: torch.device = CPU
) -> ShapeProbe:
    """Call a model with the example, and with it at other batch sizes and lengths."""
    calls, outputs = [], []

    def accepts(call: Call) -> bool:
        accepted, output = _try_call(model, call)
        if accepted and call.is_plain():
            calls.append(call)
            outputs.append(sample_output(output))
        return accepted

    with running(code, device, "The model, given its example,"):
        output = _run(model, example)
        accepts(example)
        accepts(example.map(lambda t: _EXTREME_FACTOR * t if t.is_floating_point() else t))
        rows = {(at, 0) for at, tensor in enumerate(example.tensors()) if tensor.shape}
        groups: list[set[Dimension]] = []
        dynamic: set[Dimension] = set()
        base = for_export = example
        takes_any_batch = all(accepts(_resized(example, rows, count)) for count in _OTHER_ROWS)
        if takes_any_batch:
            dynamic |= rows
            groups.append(rows)
            base = _resized(example, rows, 2)
            for_export = _resized(example, rows, _EXPORTED_ROWS)
        for group, size in _dimension_groups(base, skip=dynamic):
            if group <= dynamic:
                continue
            others = sorted({size // 2, 2 * size} - {0, 1})
            # Both are tried, so that an export is checked on all that the model takes.
            taken = [other for other in others if accepts(_resized(base, group, other))]
            if taken:
                # A size of one proves nothing by itself: the model may only have broadcast it.
                accepts(_resized(base, group, 1))
                dynamic |= group
                groups.append(group)
                for_export = _resized(for_export, group, max(size, 2))
    names = _argument_names(model, len(example.args))
    return ShapeProbe(
        example, names, output, calls, outputs, takes_any_batch, dynamic, for_export, groups
    )


def _argument_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [named[at] if at < len(named) else f"input_{at}" for at in range(count)]


def probe_larger_sizes(
    code: UserCode, model: nn.Module, probe: ShapeProbe, is_allowed: Callable[[Call], bool]
) -> None:
    """Add to the probe a larger call that the model takes and its export rejects, if one is found.

    `is_allowed` says whether the export takes a call. It is given tensors without values, so asking
    it is cheap.
    """
    base = probe.for_export
    shapes = base.map(lambda tensor: torch.empty_like(tensor, device="meta"))
    most = max(_MOST_ELEMENTS, _MOST_GROWTH * _elements(base))
    for group in filter(None, probe.groups):
        at, axis = min(group)
        usual = base.tensors()[at].shape[axis]
        next_sizes = range(usual + 1, usual + _NEXT_SIZES + 1)
        beyond_powers = (2**power + 1 for power in range(usual.bit_length(), _LARGEST_POWER + 1))
        for size in sorted({*next_sizes, *beyond_powers}):
            larger = _resized(shapes, group, size)
            if _elements(larger) > most:
                break
            if is_allowed(larger):
                continue
            call = _resized(base, group, size)
            with running(code, CPU, "The model, given its example,"):
                accepted, output = _try_call(model, call)
            if accepted:
                probe.calls.append(call)
                probe.outputs.append(sample_output(output))
                return
            if size not in next_sizes:  # the model has that limit too
                break


def _elements(call: Call) -> int:
    return sum(tensor.numel() for tensor in call.tensors())


def _dimension_groups(call: Call, skip: set[Dimension]) -> Iterator[tuple[set[Dimension], int]]:
    """Yield each set of dimensions that may have to change together, and their size.

    Those are all that have one size, all that have it on one axis, and each alone. Larger sets come
    first.
    """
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
    """Return the call with some dimensions cut, or repeated, to a size."""
    positions = itertools.count()

    def resize(tensor: Tensor) -> Tensor:
        at = next(positions)
        for axis, length in enumerate(tensor.shape):
            if (at, axis) in dimensions and length:
                repeated = torch.arange(size, device=tensor.device) % length
                tensor = tensor.index_select(axis, repeated)
        return tensor

    return call.map(resize)


def _run(model: nn.Module, call: Call) -> Any:
    with torch.no_grad(), reseeded(CPU):
        return call.copied_to().on(model)


def _try_call(model: nn.Module, call: Call) -> tuple[bool, Any]:
    """Return whether the model accepts a call that was made up here, and its output."""
    try:
        return True, _run(model, call)
    except Exception:
        return False, None
