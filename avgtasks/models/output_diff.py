"""Running the same calls on two models, and comparing their outputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from avgtasks.models.calls import SCALARS, Call
from avgtasks.models.running import CPU, reseeded
from avgtasks.models.torch_private import leaves_by_path

# How far two outputs may differ, relative to their size. An exported graph may use other kernels
# than its model does, while two exports in one flavor use the same.
EXPORT_TOLERANCE = 1e-4
SAME_FLAVOR_TOLERANCE = 1e-5
# About this many values are kept of each tensor, so that many outputs fit in memory.
_SAMPLED_ELEMENTS = 2**14
_ERROR_CHARACTERS = 160


class FailedCall(NamedTuple):
    """The error that a model raised on a call, in a few words."""

    error: str


# A sample of a call's output, as `sample_output` returns it, or how the call failed.
CallResult = dict[str, Any] | FailedCall


class _TensorSample(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    values: Tensor


def sample_output(output: Any) -> dict[str, Any]:
    """Return each part of a model's output under its path, with large tensors thinned out."""
    parts = {path: _sample_leaf(leaf) for path, leaf in leaves_by_path(output).items()}
    # An object without tensors of its own, such as a cache of keys and values, is no answer.
    return {path: part for path, part in parts.items() if part != {}}


def _sample_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        flat = leaf.detach().to_dense().flatten()
        stride = (len(flat) // _SAMPLED_ELEMENTS) | 1  # an even one might see only one column
        return _TensorSample(leaf.shape, leaf.dtype, flat[::stride].to(CPU, copy=True))
    if isinstance(leaf, SCALARS):
        return leaf
    if hasattr(leaf, "to_dict") and hasattr(leaf, "columns"):  # a table, from a pyfunc model
        return sample_output(leaf.to_dict("list"))
    if hasattr(leaf, "tolist"):  # numpy's
        return sample_output(leaf.tolist())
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
    if isinstance(expected, float) and isinstance(actual, float):
        return bool(np.isclose(actual, expected, rtol=tolerance, equal_nan=True))
    if not (isinstance(expected, _TensorSample) and isinstance(actual, _TensorSample)):
        return type(expected) is type(actual) and expected == actual
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not (expected.dtype.is_floating_point or expected.dtype.is_complex):
        return torch.equal(expected.values, actual.values)
    # Half precision cannot meet the tolerance, so a rounding on each side is always allowed.
    tolerance = max(tolerance, 2 * torch.finfo(expected.dtype).eps)
    wide = torch.complex128 if expected.dtype.is_complex else torch.float64
    ours, theirs = expected.values.to(wide), actual.values.to(wide)
    sizes = ours.abs()[ours.isfinite() & (ours != 0)]
    # The median, since a mask of -1e9 among the values must not excuse every difference.
    usual = sizes.median().item() if len(sizes) else 0.0
    return torch.allclose(theirs, ours, rtol=tolerance, atol=tolerance * usual, equal_nan=True)


def _run_call(model: nn.Module, call: Call, device: torch.device) -> CallResult:
    """Call a model on copies of a call's tensors, which go to the device."""
    try:
        with torch.no_grad():
            return sample_output(call.copied_to(device).on(model))
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        return FailedCall(short_error(error))


def run_calls(model: nn.Module, calls: Sequence[Call], device: torch.device) -> list[CallResult]:
    """Run each call with the same random numbers. Use this inside `running`."""
    results = []
    for call in calls:
        with reseeded(device), _without_tf32():
            results.append(_run_call(model, call, device))
    return results


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Have cuDNN convolve in float32. In its default TF32, rounding outgrows the tolerances."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


@dataclass
class OutputDiff:
    """How a model did on the calls for which another model gave an output."""

    matched: int
    differed: int
    failures: list[FailedCall]


def diff_outputs(
    expected: Sequence[CallResult], actual: Sequence[CallResult], tolerance: float
) -> OutputDiff:
    """Compare two models' results, call by call. A call that failed in `expected` is skipped."""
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
    """Return an error's type and the start of its message, for a notice."""
    lines = str(error).strip().splitlines() or ["no message"]
    return f"{type(error).__name__}: {lines[0][:_ERROR_CHARACTERS].rstrip('.: ')}"
