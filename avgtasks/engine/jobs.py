"""Jobs, which say how each weight of the result is computed, and the formulas of merged weights.

A formula is plain numbers, so that the C kernel and torch can both apply it. In a formula, an
element's index is its row-major position, and a complex number counts as two elements.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.tensors import StoredTensor


class Cutoff(NamedTuple):
    """A rule that keeps differences above `magnitude`, and equal ones at an index below `end`."""

    magnitude: float
    end: int


class Draw(NamedTuple):
    """A rule that keeps differences at random, by a hash of each element's index.

    In 32-bit arithmetic that wraps, with logical shifts:

    h = index * STEP + key; h = (h ^ h >> 16) * MIXERS[0]; h = (h ^ h >> 15) * MIXERS[1]

    A difference is kept if h, as a signed number, is below `bound`.
    """

    key: int
    bound: int

    @classmethod
    def of(cls, stream: str, density: float) -> "Draw":
        """Return the draws that the text `stream` seeds, which keep a share of `density`."""
        digest = hashlib.sha256(stream.encode(errors="backslashreplace")).digest()
        key = int.from_bytes(digest[:4], "little")
        lowest_int32 = -(2**31)
        return cls(key, lowest_int32 + int(density * 2**32))


# The constants of `Draw`. Changing them would change every result of DARE.
STEP = 0x9E3779B9
MIXERS = (0x7FEB352D, 0x846CA68B)


@dataclass(frozen=True, slots=True)
class Formula:
    """The arithmetic of a merge on each element of one weight: `base_factor * base + scale * M`.

    M is the sum, in the inputs' order, of the terms v_i = `weights[i]` * (input i - base). Each
    operation is rounded on its own.
    """

    weights: tuple[float, ...]
    scale: float
    # Whether it is computed in fp64, rather than in fp32.
    wide: bool
    # For each input, which of its v_i count; the others are 0. Empty if all do.
    thinning: tuple[Cutoff, ...] | tuple[Draw, ...] = ()
    # Whether M has only the v_i with the sign of their sum, which is + for 0.
    elects: bool = False
    # Whether M is then divided by the sum of those inputs' weights.
    divides: bool = False
    base_factor: float = 1.0


if TYPE_CHECKING:  # statistics use the kernel, which takes jobs
    from avgtasks.engine.statistics import Statistics

# How the inputs are combined. All but "mean" are for tensors that have no mean, such as integers.
Rule = Literal["mean", "equal", "newest", "floor"]
ALONE = (1.0,)  # the coefficients of a job with one tensor


@dataclass(frozen=True, slots=True)
class Merging:
    """What a method needs to merge one weight with its base."""

    # Called when a pass needs the job, on any thread. It may read the tensors for statistics.
    method: Callable[["Job", "Merging"], Formula]
    needs_statistics: bool
    base: StoredTensor
    weights: tuple[float, ...]
    scale: float
    density: float
    # For each input, the text that seeds its random draws.
    streams: tuple[str, ...]
    statistics: "Statistics" = field(compare=False)
    # Computes a job's whole result as a live tensor. Spectral norm needs that of its weight.
    evaluate: Callable[["Job"], Any] = field(compare=False)


@dataclass(eq=False, slots=True)
class Job:
    """How one weight of the result is computed."""

    name: str
    rule: Rule
    # One tensor from each input, or from the newest alone.
    tensors: tuple[StoredTensor, ...]
    # One for each tensor. A mean divides by their sum.
    coefficients: tuple[float, ...]
    dtype: Dtype
    # Set if the right job depends on values, which planning does not read. The loop calls it
    # just before the pass, and runs the job that it returns.
    settle: Callable[["Job"], "Job"] | None = None
    # Set if the weight is merged with a base, instead of averaged.
    merging: Merging | None = None

    @property
    def operands(self) -> tuple[StoredTensor, ...]:
        """Every tensor that the job reads: the inputs', and then the base's."""
        return (*self.tensors, self.merging.base) if self.merging else self.tensors

    @property
    def is_wide(self) -> bool:
        """Whether fp32 would be too coarse to round a merge only once."""
        kinds = (self.dtype, *(tensor.dtype for tensor in self.operands))
        return any(dtype.itemsize > 2 for dtype in kinds)

    @property
    def newest_used(self) -> int:
        """The position of the newest tensor whose coefficient is not zero."""
        return max(index for index, coefficient in enumerate(self.coefficients) if coefficient)

    def copying(self, tensor: StoredTensor) -> "Job":
        """Return a job that copies this tensor's values, in this job's dtype."""
        rule: Rule = "mean" if self.rule == "mean" else "newest"
        return replace(
            self, rule=rule, tensors=(tensor,), coefficients=ALONE, settle=None, merging=None
        )


@dataclass(frozen=True)
class PlanEntry:
    """One job among all those of a plan, with access to the other tensors of its module."""

    name: str
    jobs: Mapping[str, Job]

    @property
    def job(self) -> Job:
        return self.jobs[self.name]

    @property
    def tensor(self) -> StoredTensor:
        return self.job.tensors[-1]

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def leaf(self) -> str:
        """The last part of the name, such as `weight`."""
        return self.name.rpartition(".")[2]

    def sibling(self, *leaves: str) -> Job | None:
        """Return the job of the first of these names that the same module has, or None."""
        prefix = self.name.removesuffix(self.leaf)
        present = (prefix + leaf for leaf in leaves if prefix + leaf in self.jobs)
        return next((self.jobs[name] for name in present), None)

    @property
    def in_parametrisation(self) -> bool:
        """Whether the name is like `fc.parametrizations.weight.0.mask`."""
        parts = self.name.split(".")
        return len(parts) > 3 and parts[-4] == "parametrizations" and parts[-2].isdigit()

    @property
    def original(self) -> Job | None:
        """The job of the tensor that this parametrisation is applied to."""
        if not self.in_parametrisation:
            return None
        return self.jobs.get(f"{self.module.rpartition('.')[0]}.original")
