from typing import Any, TypeAlias

# A buffer, and the position of its dtype among fp16, bf16, fp32 and fp64.
_Array: TypeAlias = tuple[memoryview, int]

BLOCK: int
MOST_TERMS: int
ELECTION_SUMS: int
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
def scan(
    avx2: bool,
    count: int,
    input: _Array,
    base: _Array,
    is_wide: bool,
    shift: int,
    counts: memoryview | None,
    chosen: int,
    indexes: memoryview | None,
    bits: memoryview | None,
    /,
) -> int: ...
