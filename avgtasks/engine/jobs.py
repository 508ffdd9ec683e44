"""How one weight of the result is computed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from avgtasks.engine.formulas import Formula
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.tensors import StoredTensor

if TYPE_CHECKING:  # statistics use the kernel, which takes jobs
    from avgtasks.engine.statistics import Statistics

Rule = Literal["mean", "equal", "newest", "floor"]
ALONE = (1.0,)  # the coefficients of a job with one tensor


@dataclass(frozen=True, slots=True)
class Merging:
    """What a method needs to merge one weight with its base."""

    # Called when a pass needs the job, on any thread. It may read the tensors for statistics.
    method: Callable[["Job", "Merging"], Formula]
    base: StoredTensor
    weights: tuple[float, ...]
    scale: float
    density: float
    # For each input, what its random draws derive from.
    streams: tuple[str, ...]
    statistics: "Statistics" = field(compare=False)
    # Gives a job's whole result as a live tensor, for the rare rule that depends on it.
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
    # For a job that depends on values, which a plan does not read: gives the job to run instead.
    settle: Callable[["Job"], "Job"] | None = None
    # Takes the place of the mean, unless the tensor turns out not to be a weight.
    merging: Merging | None = None

    @property
    def operands(self) -> tuple[StoredTensor, ...]:
        """Every tensor that it reads: the inputs', then the base's."""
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
        """The job that gives this tensor's values, in the same dtype as before."""
        rule: Rule = "mean" if self.rule == "mean" else "newest"
        return replace(
            self, rule=rule, tensors=(tensor,), coefficients=ALONE, settle=None, merging=None
        )
