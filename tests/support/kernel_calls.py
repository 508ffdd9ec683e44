"""Calls a sanitised build of the kernel with buffers of the exact size, and with shorter ones.

Prints how many calls were computed, and how many were refused.
"""

import random
from collections import Counter

import _native

SIZES = (2, 2, 4, 8)
draw = random.Random(0)


def buffer(size):
    """Mostly small finite values, or at times any bytes; at times one byte too few."""
    size -= size > 0 and draw.random() < 0.03
    return bytes([0x30]) * size if draw.random() < 0.9 else draw.randbytes(size)


def array(count, kind=None):
    kind = draw.randrange(4) if kind is None else kind
    return memoryview(bytearray(buffer(count * SIZES[kind]))), kind


def combine(count):
    thinning = draw.randrange(3), draw.random(), draw.randrange(-5, 2**40), draw.getrandbits(32)
    terms = [(array(count), 0.5, *thinning) for _ in range(draw.randint(1, _native.MOST_TERMS))]
    base, result = (draw.choice([None, array(count)]) for _ in range(2))
    avx2, is_first, is_wide, elects, divides = (draw.random() < 0.5 for _ in range(5))
    sums = -(-count // _native.BLOCK) * _native.BLOCK * (_native.ELECTION_SUMS if elects else 1)
    carried = bytearray(buffer(sums * (8 if is_wide else 4)))
    settings = is_wide, 3.0, 0.7, 1.0, elects, divides
    start = draw.randrange(2**40)
    _native.combine(avx2, count, start, terms, is_first, base, carried, result, settings)


def widen(count):
    avx2, is_wide = (draw.random() < 0.5 for _ in range(2))
    _native.widen(avx2, count, array(count), array(count, 2 + is_wide)[0], is_wide)


def scan(count):
    avx2, is_wide, lists = (draw.random() < 0.5 for _ in range(3))
    bits_in_bin = draw.choice([0, 1, 8, 12])
    shift = (63 if is_wide else 31) - bits_in_bin
    counts = None if lists else bytearray(len(buffer(8 * 2**bits_in_bin)))
    found = array(count, 3)[0], array(count, 2 + is_wide)[0]
    _native.scan(avx2, count, array(count), array(count), is_wide, shift, counts, 0, *found)


outcomes = Counter()
for _ in range(4000):
    try:
        draw.choice([combine, combine, widen, scan])(draw.randrange(1, 200))
        outcomes["computed"] += 1
    except ValueError:
        outcomes["refused"] += 1
print(outcomes["computed"], outcomes["refused"])
