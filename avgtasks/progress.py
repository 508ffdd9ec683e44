"""One line that says what is going on, for terminals only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_WIDTH = 30


def _show(text: str) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(f"\r\x1b[K{text[:78]}", end="", file=sys.stderr, flush=True)


@contextmanager
def status(text: str) -> Iterator[None]:
    _show(f"{text}...")
    try:
        yield
    finally:
        _show("")


@contextmanager
def progress_line(label: str) -> Iterator[Callable[[float], None]]:
    started = time.monotonic()

    def show(fraction: float) -> None:
        bar = ("#" * round(fraction * _WIDTH)).ljust(_WIDTH, ".")
        _show(f"{label} [{bar}] {fraction:4.0%} {time.monotonic() - started:.0f} s")

    with status(label):
        yield show
