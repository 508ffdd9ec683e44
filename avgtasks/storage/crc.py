"""The fastest CRC-32 that this machine has."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

# zlib-ng is three times as fast, but a bare GPU box may lack it.
crc32: Callable[[bytes | memoryview, int], int] = import_module(
    "zlib_ng.zlib_ng" if find_spec("zlib_ng") else "zlib"
).crc32
