"""Saying what is going on: on one line of a terminal, or in plain lines for a log.

Nested blocks and threads share the line, and the newest block has it. A display of several lines
would move the cursor up, over whatever user code has printed since.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TextIO

from avgtasks.redaction import redact

_STATUS_FORMAT = "{desc}...{bar:0}"  # older tqdm cuts a line to fit only if it has a bar
_BAR_FORMAT = (
    "{desc} {percentage:3.0f}% |{bar:20}| {n_fmt}B of {total_fmt}B, {rate_fmt}, {remaining} left"
)
_USUAL_COLUMNS = 80
# When a log first hears of something slow, and how often after that.
_FIRST_REMINDER_SECONDS, _REMINDER_SECONDS = 15.0, 30.0

# Takes the bytes that are done, and how many there are in all.
Progress = Callable[[int, int], None]


class _Log:
    """Where a command's plain lines go, and whether every stage gets one, or only a slow one."""

    stream: TextIO | None = None
    has_every_stage = False


@contextmanager
def plain_lines(stream: TextIO, *, every_stage: bool) -> Iterator[None]:
    """Without a terminal, report the stages to this stream. Only commands do so."""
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
    """Show `label` while a block runs, and yield the callback for its progress."""
    # A line break or an escape code in a file's name would move the cursor.
    activity = _Activity("".join(char if char.isprintable() else " " for char in redact(label)))

    def report(done: int, total: int) -> None:
        activity.done, activity.total = min(done, total), total
        _line.refresh(activity)

    if tqdm := _tqdm_for(sys.stderr):
        try:
            _line.add(activity, tqdm, sys.stderr)
            yield report
        finally:
            _line.remove(activity)
    elif stream := _Log.stream:
        if _Log.has_every_stage:
            _line.say(f"{activity.label}...", stream)
        with _reminders(activity, stream):
            yield report
    else:
        yield report


def tell(text: str) -> None:
    """Give a command's user a line that stays. Flows in other programs have their log for it."""
    if _Log.stream:
        _line.say(text, _Log.stream)


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Say on standard error what a block waits for, if it takes long. Flows do so too."""
    with _reminders(_Activity(f"Waiting for {what}"), sys.stderr):
        yield


@contextmanager
def _reminders(activity: "_Activity", stream: TextIO) -> Iterator[None]:
    ended = threading.Event()

    def remind() -> None:
        pause = _FIRST_REMINDER_SECONDS
        while not ended.wait(pause):
            _line.say(activity.in_words(), stream)
            pause = _REMINDER_SECONDS

    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _tqdm_for(stream: TextIO | None) -> Any:
    """Import tqdm if the stream is a terminal. Return None if it is not, or tqdm is missing."""
    if stream is None or not stream.isatty():
        return None
    try:
        from tqdm import tqdm  # type: ignore[import-untyped]
    except ImportError:  # a bare GPU box
        return None
    return tqdm


@dataclass(eq=False)
class _Activity:
    label: str
    # In bytes. The total is None for work that cannot be measured.
    done: int = 0
    total: int | None = None
    started: float = field(default_factory=time.monotonic)

    def in_words(self) -> str:
        seconds = time.monotonic() - self.started
        if not (self.done and self.total):
            return f"{self.label} ({seconds:.0f} s so far)..."
        rate = self.done / seconds
        return (
            f"{self.label}: {self.done / 1e6:,.0f} of {self.total / 1e6:,.0f} MB, "
            f"{rate / 1e6:,.0f} MB/s, {(self.total - self.done) / rate:.0f} s left..."
        )


class _Painter:
    """Draws on a terminal's current line.

    It calls tqdm's static methods only. A tqdm object starts a thread for good, and fixes
    multiprocessing's start method, which user code may want to set.
    """

    def __init__(self, tqdm: Any, terminal: TextIO) -> None:
        self._terminal = terminal
        self._format = tqdm.format_meter
        self._overwrite = tqdm.status_printer(terminal)
        # A full row of spaces wraps only if the cursor is mid-line, which saves an unended print.
        terminal.write(" " * self._columns())

    def draw(self, activity: _Activity) -> None:
        text = self._format(
            n=activity.done,
            total=activity.total or 1,
            unit="B",
            unit_scale=True,
            elapsed=time.monotonic() - activity.started,
            ncols=(self._columns() or _USUAL_COLUMNS) - 1,
            prefix=activity.label,
            ascii=True,
            bar_format=_BAR_FORMAT if activity.total else _STATUS_FORMAT,
        )
        self._overwrite(text)

    def erase(self) -> None:
        self._overwrite("")
        print(end="\r", file=self._terminal, flush=True)

    def _columns(self) -> int:
        """Return the terminal's width, or 0 if it does not say."""
        try:
            return os.get_terminal_size(self._terminal.fileno()).columns
        except OSError:
            return 0


class _SharedLine:
    """The activities under way in this process, of which the newest is on show."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._activities: list[_Activity] = []
        self._painter: _Painter | None = None

    def add(self, activity: _Activity, tqdm: Any, terminal: TextIO) -> None:
        with self._drawing():
            self._activities.append(activity)
            if self._painter is None:
                self._painter = _Painter(tqdm, terminal)
            self._painter.draw(activity)

    def refresh(self, activity: _Activity) -> None:
        with self._drawing():
            if self._painter and activity is self._activities[-1]:
                self._painter.draw(activity)

    def say(self, text: str, stream: TextIO) -> None:
        """Write a line that stays."""
        with self._drawing():
            if self._painter:
                self._painter.erase()
            print(redact(text), file=stream, flush=True)
            if self._painter:
                self._painter.draw(self._activities[-1])

    def remove(self, activity: _Activity) -> None:
        with self._drawing():
            self._activities.remove(activity)
            if self._activities:
                self.refresh(self._activities[-1])
            elif painter := self._painter:
                self._painter = None
                painter.erase()

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        """Hold the line for one thread. A terminal that has gone must not stop the work."""
        with self._lock, suppress(OSError, ValueError):
            yield


_line = _SharedLine()
