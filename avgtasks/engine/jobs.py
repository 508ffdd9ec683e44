"""How one weight of the result is computed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.tensors import StoredTensor

Rule = Literal["mean", "equal", "newest", "floor"]
ALONE = (1.0,)  # the coefficients of a job with one tensor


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

    @property
    def newest_used(self) -> int:
        """The position of the newest tensor whose coefficient is not zero."""
        return max(index for index, coefficient in enumerate(self.coefficients) if coefficient)

    def copying(self, tensor: StoredTensor) -> "Job":
        """The job that gives this tensor's values, in the same dtype as before."""
        rule: Rule = "mean" if self.rule == "mean" else "newest"
        return replace(self, rule=rule, tensors=(tensor,), coefficients=ALONE, settle=None)
