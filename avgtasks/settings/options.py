"""The options of an average, checked once for the command, the function and the recipe."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar, cast, get_args

from avgtasks.errors import InputError, listing
from avgtasks.utils import limits

Dtype = Literal["same", "float32", "float16", "bfloat16"]
Integers = Literal["newest", "floor"]
Keys = Literal["strict", "common"]
# A scheme such as "linear" or "ema:0.9", or a number for each input.
Weighting = str | tuple[float, ...]
T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    """How checkpoints are matched and averaged. `avgtasks.average` explains each field."""

    dtype: Dtype = "same"
    section: str | None = None
    integers: Integers | None = None
    keys: Keys = "strict"
    device: str = "auto"
    like: str | None = None
    # Sum and return everything but fp64 in this dtype, as fairseq does.
    accumulate: Literal["float32"] | None = None

    def __post_init__(self) -> None:
        for name in ("dtype", "integers", "keys", "device"):
            object.__setattr__(self, name, lower_case(getattr(self, name)))
        choices: dict[str, object] = {"dtype": Dtype, "keys": Keys}
        if self.integers is not None:
            choices["integers"] = Integers
        for name, allowed in choices.items():
            value = getattr(self, name)
            if value not in get_args(allowed):
                raise InputError(f"{name} is {value!r}; use one of {listing(get_args(allowed))}.")
        check_device(self.device)


def lower_case(value: T) -> T:
    """Return a fixed word, such as `MIN`, in lower case. What is not text stays as it is."""
    return cast(T, value.lower()) if isinstance(value, str) else value


def check_device(device: str) -> str:
    """Return a device's name if it is well-formed, whether or not this machine has it."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise InputError(f"device is {device!r}; use auto, cpu, cuda or cuda:N.")
    return device


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as `90s`, `30m`, `12h` or `2d`. `never` is infinite."""
    if text in ("never", "0"):
        return math.inf if text == "never" else 0
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text)):
        raise InputError(f"{text!r} is no duration. Write one such as 30m, 12h or 2d, or never.")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}[match[2]]


def parse_steps(text: str) -> tuple[float, float]:
    """Parse an inclusive range `A:B`; either end may be left out."""
    match = re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", text)
    if not match:
        raise InputError(f"steps is {text!r}; write an inclusive range such as 10:20, 10: or :20.")
    low = int(match[1] or 0)
    high = int(match[2]) if match[2] else math.inf
    if low > high:
        raise InputError(f"steps is {text!r}; put the lower step first.")
    return low, high


def check_step_format(text: str) -> str:
    """Return a step format if it has one place for the step."""
    if len(re.findall(r"\{step(?::[^{}]*)?\}", text)) != 1:
        raise InputError(
            f"step_format is {text!r}; put {{step}} in it once, as in ckpt_{{step}}.pt."
        )
    return text


def parse_weights(spec: str | Sequence[float]) -> Weighting:
    """Check weights, and return a scheme's name or explicit numbers.

    It is left to `Merge.check` whether the method takes negative ones.
    """
    if isinstance(spec, str):
        spec = spec.strip().lower()
        if spec in ("uniform", "linear", "sqrt"):
            return spec
        if spec.startswith("ema:"):
            decay = _number(spec.removeprefix("ema:"))
            if 0 < decay <= 1:
                return f"ema:{decay}"
    numbers = tuple(map(_number, spec.split(",") if isinstance(spec, str) else spec))
    if not (all(map(math.isfinite, numbers)) and any(numbers)):
        raise InputError(
            f"weights is {spec!r}; use uniform, linear, sqrt, ema:DECAY with 0 < DECAY <= 1, "
            "or one number for each input, not all zero."
        )
    return numbers


def _number(value: str | float) -> float:
    """Return a value as a float, or else NaN, which fails every check of a range."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def shares(weighting: Weighting, count: int) -> tuple[float, ...]:
    """Return each input's weight, oldest first, before normalising."""
    if isinstance(weighting, tuple):
        if len(weighting) != count:
            raise InputError(
                f"There are {len(weighting)} weights for {count} checkpoints. "
                "Give one weight for each checkpoint."
            )
        return weighting
    ranks = range(1, count + 1)
    if weighting == "uniform":
        return (1.0,) * count
    if weighting == "linear":
        return tuple(map(float, ranks))
    if weighting == "sqrt":
        return tuple(math.sqrt(i / count) - math.sqrt((i - 1) / count) for i in ranks)
    decay = float(weighting.removeprefix("ema:"))
    return tuple(decay ** (count - i) for i in ranks)


def normalised(weights: Sequence[float]) -> tuple[float, ...]:
    """Return the weights scaled to sum to 1."""
    largest = max(weights)  # dividing by it first keeps the sum finite
    total = math.fsum(weight / largest for weight in weights)
    return tuple(weight / largest / total for weight in weights)


def parse_windows(windows: str | Sequence[int]) -> tuple[int, ...]:
    """Return the sizes of the windows to follow, in order."""
    words = re.split(r"[,\s]+", windows.strip()) if isinstance(windows, str) else map(str, windows)
    sizes = [int(word) if word.isdecimal() else 0 for word in words]
    if not (sizes and 0 < min(sizes) <= max(sizes) <= limits.INPUTS):
        raise InputError(
            f"windows is {windows!r}. Give numbers of checkpoints from 1 to {limits.INPUTS:,}, "
            "such as 4,8,16."
        )
    return tuple(sorted(set(sizes)))
