"""A progress line, for terminals only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_WIDTH = 30


@contextmanager
def progress_line(label: str) -> Iterator[Callable[[float], None] | None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    started = time.monotonic()

    def show(fraction: float) -> None:
        bar = ("#" * round(fraction * _WIDTH)).ljust(_WIDTH, ".")
        seconds = time.monotonic() - started
        print(
            f"\r{label} [{bar}] {fraction:4.0%} {seconds:.0f} s",
            end="",
            file=sys.stderr,
            flush=True,
        )

    try:
        yield show
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
