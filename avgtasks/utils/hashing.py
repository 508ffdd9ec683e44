"""Hashes that several packages share: a key for plain values, and a CRC for bytes."""

import hashlib
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

# zlib-ng is three times as fast as zlib, but a bare GPU box may lack it.
crc32: Callable[[bytes | memoryview, int], int] = import_module(
    "zlib_ng.zlib_ng" if find_spec("zlib_ng") else "zlib"
).crc32


def hash_of(value: object) -> str:
    """Return the SHA-256 of a value's `repr`, as 64 hexadecimal digits.

    Give it strings, bytes, numbers and None, or lists and tuples of them. The `repr` of a set or of
    most other objects differs between processes. Some of these hashes are stored in MLflow and in
    Prefect, so the definition must never change.
    """
    return hashlib.sha256(repr(value).encode()).hexdigest()
