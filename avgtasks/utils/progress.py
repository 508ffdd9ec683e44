"""Show what is going on: with a tqdm bar on a terminal, or in plain lines for a log.

Only the newest block has its bar on show. A display of several lines would move the cursor up,
over whatever the user's code has printed since.
"""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TextIO

from avgtasks.redaction import redact

# Takes how much is done, and how much there is in all.
Progress = Callable[[int, int], None]

_STATUS_FORMAT = "{desc}...{bar:0}"  # older tqdm cuts a line to fit only if it has a bar
_BYTES_FORMAT = (
    "{desc} {percentage:3.0f}% |{bar:20}| {n_fmt}B of {total_fmt}B, {rate_fmt}, {remaining} left"
)
# A container's terminal may give its size as 0 by 0, and tqdm would draw nothing on it.
_USUAL_COLUMNS = 80
_USUAL_ROWS = 24
# When a log first hears of something slow, and how often after that.
_FIRST_REMINDER_SECONDS = 15.0
_REMINDER_SECONDS = 30.0

# The open bars of all threads, oldest first, and the lock for them and for the terminal.
_bars: list[Any] = []
_lock = threading.RLock()
_watched: ContextVar["list[Stage] | None"] = ContextVar("avgtasks_stages", default=None)


class _Log:
    """Where a command's plain lines go, and whether every stage gets one, or only a slow one."""

    stream: TextIO | None = None
    has_every_stage = False


@contextmanager
def plain_lines(stream: TextIO, *, every_stage: bool) -> Iterator[None]:
    """Report the stages to `stream` if there is no terminal. Only commands call this."""
    outer = _Log.stream, _Log.has_every_stage
    _Log.stream, _Log.has_every_stage = stream, every_stage
    try:
        yield
    finally:
        _Log.stream, _Log.has_every_stage = outer


@contextmanager
def status(text: str) -> Iterator[None]:
    """Show `text` while a block, or a decorated function, runs."""
    with progress_line(text):
        yield


@contextmanager
def progress_line(label: str) -> Iterator[Progress]:
    """Show `label`, and yield the callback for the bytes that a block has done."""
    with _shown(label) as show, counting(label) as count:

        def report(done: int, total: int) -> None:
            show(done, total)
            count(done, total)

        yield report


@contextmanager
def counting(label: str) -> Iterator[Progress]:
    """Yield the callback for a block's progress, in any unit. Only `watching` sees that."""
    stage, stages = Stage(label), _watched.get()
    if stages is not None:
        stages.append(stage)
    try:
        yield stage.report
    finally:
        if stages is not None:
            stages.remove(stage)


@contextmanager
def watching() -> Iterator[list["Stage"]]:
    """Yield a list that always holds the block's open stages, the outermost first."""
    stages: list[Stage] = []
    token = _watched.set(stages)
    try:
        yield stages
    finally:
        _watched.reset(token)


def _shown(label: str) -> AbstractContextManager[Progress]:
    # A line break or an escape code in a file's name would move the cursor.
    label = "".join(char if char.isprintable() else " " for char in redact(label))
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    if is_terminal and _bar_class():
        return _on_terminal(label)
    if _Log.stream:
        return _in_log(label, _Log.stream)
    return nullcontext(lambda done, total: None)


def tell(text: str) -> None:
    """Print a line that stays, if this is a command. Other programs have the flow's log for it."""
    if _Log.stream:
        _print_line(text, _Log.stream)


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Say on standard error what a block waits for, if it takes long, in any program."""
    with _reminders(Stage(f"Waiting for {what}"), sys.stderr):
        yield


@functools.cache
def _bar_class() -> Any:
    """Import tqdm, and return our kind of bar. Return None without tqdm, as on a bare GPU box."""
    try:
        from tqdm import tqdm  # type: ignore[import-untyped]
    except ImportError:
        return None

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # tqdm's monitor is a thread that never ends

    # tqdm's own lock would fix multiprocessing's start method, which the user's code may set.
    Bar.set_lock(_lock)
    return Bar


@contextmanager
def _on_terminal(label: str) -> Iterator[Progress]:
    """Show a bar in place of the one before it, and bring that one back afterwards."""
    columns, rows = _terminal_size()
    with _lock:
        if _bars:
            _bars[-1].clear()
        else:
            # tqdm would draw over an unended print. A row of spaces wraps only after such a print.
            sys.stderr.write(" " * columns)
        bar = _bar_class()(
            desc=label,
            bar_format=_STATUS_FORMAT,
            unit="B",
            unit_scale=True,
            smoothing=0,  # the rate is the mean since the start
            mininterval=0,  # the averaging loop reports only ten times a second
            miniters=0,
            ascii=True,
            ncols=columns - 1,  # a full row would wrap
            nrows=rows,
            position=0,
            leave=False,
        )
        _bars.append(bar)

    def report(done: int, total: int) -> None:
        with _lock:
            if total and bar is _bars[-1]:
                bar.total, bar.bar_format = total, _BYTES_FORMAT
                bar.update(min(done, total) - bar.n)

    try:
        yield report
    finally:
        with _lock:
            # Not `remove`: tqdm takes bars at the same position for equal.
            _bars[:] = [other for other in _bars if other is not bar]
            bar.close()
            if _bars:
                _bars[-1].refresh()


def _terminal_size() -> tuple[int, int]:
    try:
        columns, rows = os.get_terminal_size(sys.stderr.fileno())
    except OSError:
        columns, rows = 0, 0
    return columns or _USUAL_COLUMNS, rows or _USUAL_ROWS


@dataclass(eq=False)
class Stage:
    """Work that is going on. `done` and `total` are 0 if unknown, and a reminder's are bytes."""

    label: str
    done: int = 0
    total: int = 0
    started: float = field(default_factory=time.monotonic)

    def report(self, done: int, total: int) -> None:
        self.done, self.total = min(done, total), total

    def reminder(self) -> str:
        seconds = time.monotonic() - self.started
        if not (self.done and self.total):
            return f"{self.label} ({seconds:.0f} s so far)..."
        rate = self.done / seconds
        return (
            f"{self.label}: {self.done / 1e6:,.0f} of {self.total / 1e6:,.0f} MB, "
            f"{rate / 1e6:,.0f} MB/s, {(self.total - self.done) / rate:.0f} s left..."
        )


@contextmanager
def _in_log(label: str, stream: TextIO) -> Iterator[Progress]:
    if _Log.has_every_stage:
        _print_line(f"{label}...", stream)
    stage = Stage(label)
    with _reminders(stage, stream):
        yield stage.report


@contextmanager
def _reminders(stage: Stage, stream: TextIO) -> Iterator[None]:
    """Print a line about `stage` now and then, from a thread that ends with the block."""
    ended = threading.Event()

    def remind() -> None:
        pause = _FIRST_REMINDER_SECONDS
        while not ended.wait(pause):
            _print_line(stage.reminder(), stream)
            pause = _REMINDER_SECONDS

    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _print_line(text: str, stream: TextIO) -> None:
    """Print a line above the bar, without secrets. A closed stream must not stop the work."""
    # `tqdm.write` would draw every open bar again, and so the hidden ones too.
    with _lock, suppress(OSError, ValueError):
        if _bars:
            _bars[-1].clear()
        print(redact(text), file=stream, flush=True)
        if _bars:
            _bars[-1].refresh()
