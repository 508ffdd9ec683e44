from typing import Any, TypeAlias

# A buffer, and the position of its dtype among fp16, bf16, fp32 and fp64.
_Array: TypeAlias = tuple[memoryview, int]

BLOCK: int
MOST_TERMS: int
# What the sums of one block take between calls.
CARRIED_BYTES: int
HAS_AVX2: int

def combine(
    avx2: bool,
    count: int,
    start: int,
    terms: list[tuple[Any, ...]],
    is_first: bool,
    base: _Array | None,
    carried: memoryview | None,
    result: _Array | None,
    settings: tuple[bool, float, float, float, bool, bool],
    /,
) -> bool: ...
def widen(avx2: bool, count: int, source: _Array, target: memoryview, is_wide: bool, /) -> None: ...
