"""What a model answers to some calls, and whether another model answers the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from avgtasks.models.calls import SCALARS, Call
from avgtasks.models.running import CPU, reseeded

# How far two outputs may differ, relative to their size. A graph may use other kernels than its
# model does, while two exports of one behaviour use the same.
EXPORT_TOLERANCE, SAME_FLAVOR_TOLERANCE = 1e-4, 1e-5
_OUTPUT_ELEMENTS = 2**14


class FailedCall(NamedTuple):
    """A model's failure on a call, in a few words."""

    error: str


CallResult = dict[str, Any] | FailedCall


class _Sample(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    values: Tensor


def sample_output(output: Any) -> dict[str, Any]:
    """A model's output by the path to each part, with at most a sample of each tensor."""
    parts: dict[str, Any] = {}
    for path, leaf in pytree.tree_flatten_with_path(output)[0]:
        parts[pytree.keystr(path)] = _sampled_leaf(leaf)
    return parts


def _sampled_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        flat = leaf.detach().to_dense().flatten()
        stride = (len(flat) // _OUTPUT_ELEMENTS) | 1  # an even one might see only one column
        return _Sample(leaf.shape, leaf.dtype, flat[::stride].to(CPU, copy=True))
    if isinstance(leaf, SCALARS):
        return leaf
    # An object of the model's own, such as a dataclass: its tensors stand for it.
    attributes = getattr(leaf, "__dict__", {})
    return sample_output(
        {name: part for name, part in attributes.items() if isinstance(part, Tensor)}
    )


def outputs_match(expected: Any, actual: Any, tolerance: float) -> bool:
    """Whether two sampled outputs are the same, up to rounding."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        same_parts = expected.keys() == actual.keys()
        return same_parts and all(
            outputs_match(expected[p], actual[p], tolerance) for p in expected
        )
    if not (isinstance(expected, _Sample) and isinstance(actual, _Sample)):
        return type(expected) is type(actual) and expected == actual
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not (expected.dtype.is_floating_point or expected.dtype.is_complex):
        return torch.equal(expected.values, actual.values)
    tolerance = max(tolerance, 2 * torch.finfo(expected.dtype).eps)
    wide = torch.complex128 if expected.dtype.is_complex else torch.float64
    ours, theirs = expected.values.to(wide), actual.values.to(wide)
    sizes = ours.abs()[ours.isfinite() & (ours != 0)]
    # The median, since a mask of -1e9 among the values must not excuse every difference.
    usual = sizes.median().item() if len(sizes) else 0.0
    return torch.allclose(theirs, ours, rtol=tolerance, atol=tolerance * usual, equal_nan=True)


def run_call(model: nn.Module, call: Call, device: torch.device | None) -> CallResult:
    """Make a call on a copy of its tensors, which go to `device` if one is given."""
    try:
        with torch.no_grad():
            return sample_output(call.copied_to(device).on(model))
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        return FailedCall(short_error(error))


def run_calls(model: nn.Module, calls: Sequence[Call], device: torch.device) -> list[CallResult]:
    """Make each call, with the same random numbers. Call this while the recipe's code runs."""
    answers = []
    for call in calls:
        with reseeded(device):
            answers.append(run_call(model, call, device))
    return answers


@dataclass
class OutputDiff:
    """How a model did on the calls that another one answered."""

    matched: int
    differed: int
    failures: list[FailedCall]


def diff_outputs(
    expected: Sequence[CallResult], actual: Sequence[CallResult], tolerance: float
) -> OutputDiff:
    diff = OutputDiff(0, 0, [])
    for ours, theirs in zip(expected, actual, strict=True):
        if isinstance(ours, FailedCall):
            continue
        if isinstance(theirs, FailedCall):
            diff.failures.append(theirs)
        elif outputs_match(ours, theirs, tolerance):
            diff.matched += 1
        else:
            diff.differed += 1
    return diff


def short_error(error: BaseException) -> str:
    """An error in a few words, for a notice."""
    lines = str(error).strip().splitlines() or ["no message"]
    return f"{type(error).__name__}: {lines[0][:160].rstrip('.: ')}"
