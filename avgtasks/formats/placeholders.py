"""Where results go: tensors whose place is fixed before their values are known."""

import math
from dataclasses import dataclass, field

from avgtasks.formats.boxes import Shape
from avgtasks.formats.dtypes import Dtype
from avgtasks.storage.atomic import Write


@dataclass(eq=False, slots=True)
class Region:
    """The bytes of one result, shared by every tensor that is tied to it."""

    dtype: Dtype
    elements: int
    writers: list[Write] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize


@dataclass(frozen=True, eq=False, slots=True)
class Placeholder:
    """A result tensor whose values are still to come. The region's writers will receive them."""

    region: Region
    shape: Shape
    strides: Shape

    @property
    def elements(self) -> int:
        return math.prod(self.shape)
