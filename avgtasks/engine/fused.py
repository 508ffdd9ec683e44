"""The plain mean of a few 16-bit inputs on the CPU, in one call and with the usual bits.

torch has no CPU kernel that upcasts and adds at once, except inside average pooling. With the
channels last, that one sums rows in order in fp32, divides once and rounds once, all in the cache.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch

MOST_INPUTS = 16  # each has its own row of memory in every thread
_CHANNELS = 1024
_SIGN = 0x8000
_INFINITY = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80}


def _pooled(rows: torch.Tensor) -> torch.Tensor:
    """The mean of the rows, by average pooling."""
    image = rows.view(1, len(rows), -1, _CHANNELS).permute(0, 3, 1, 2)
    return torch.nn.functional.avg_pool2d(image, (len(rows), 1)).permute(0, 2, 3, 1).reshape(-1)


@functools.cache
def is_exact(dtype: torch.dtype) -> bool:
    """Whether pooling gives the usual bits on this build of torch, which does not promise it."""
    if dtype not in _INFINITY:
        return False
    noise = np.random.default_rng(0).standard_normal((7, 8 * _CHANNELS), np.float32)
    # What is left of the first row, once the second is added and taken away, shows the order.
    noise[1] *= 2**13
    noise[2] = -noise[1]
    rows = torch.from_numpy(noise).to(dtype)
    total = functools.reduce(torch.add, rows.float())
    return torch.equal(_pooled(rows), (total / len(rows)).to(dtype))


class Stack:
    """One thread's reused memory, with a row for each input."""

    def __init__(self, elements: int) -> None:
        self._memory = np.empty(MOST_INPUTS * (elements + _CHANNELS), np.uint16)

    def mean(
        self, fill: Callable[[int, memoryview], None], inputs: int, count: int, dtype: torch.dtype
    ) -> memoryview | None:
        """The mean of what `fill(index, row)` reads, or None if it is not finite."""
        padded = count + -count % _CHANNELS
        rows = self._memory[: inputs * padded].reshape(inputs, -1)
        for index, row in enumerate(rows):
            fill(index, row[:count].view(np.uint8).data)
        pooled = _pooled(torch.from_numpy(rows.view(np.int16)).view(dtype))
        bits = pooled.view(torch.int16).numpy().view(np.uint16)[:count]
        if bits.view(np.int16).max() >= _INFINITY[dtype] or bits.max() >= _SIGN + _INFINITY[dtype]:
            return None
        # The kernel's sum starts at +0, which loses the sign where every input is -0.
        if rows[0, :count].view(np.int16).min() == -_SIGN:
            bits |= (rows[:, :count] == _SIGN).all(0) * np.uint16(_SIGN)
        return bits.view(np.uint8).data
