"""What a merge does to each element of one weight, as plain numbers that a kernel can take.

An element's index is its row-major position. A complex number counts as two elements.
"""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple


class Cutoff(NamedTuple):
    """Keeps a difference above this magnitude, and one equal to it at an index below `end`."""

    magnitude: float
    end: int


class Draw(NamedTuple):
    """Keeps a difference at random. In 32-bit arithmetic that wraps, with logical shifts:

    h = index * STEP + key; h = (h ^ h >> 16) * MIXERS[0]; h = (h ^ h >> 15) * MIXERS[1]

    It is kept if h, as a signed number, is below `bound`.
    """

    key: int
    bound: int

    @classmethod
    def of(cls, stream: str, density: float) -> "Draw":
        """The draws that a text stands for, each of which keeps with this probability."""
        digest = hashlib.sha256(stream.encode(errors="backslashreplace")).digest()
        return cls(int.from_bytes(digest[:4], "little"), int(density * 2**32) - 2**31)


STEP = 0x9E3779B9
MIXERS = (0x7FEB352D, 0x846CA68B)


@dataclass(frozen=True, slots=True)
class Formula:
    """`base_factor * base + scale * M`, where v_i is `weights[i]` times input i less the base.

    M is the sum of the v_i, in the inputs' order. Each operation is rounded on its own.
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
