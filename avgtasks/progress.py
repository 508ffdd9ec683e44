"""One line that says what is going on, for terminals only.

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

_STATUS_FORMAT = "{desc}...{bar:0}"  # older tqdm cuts a line to fit only if it has a bar
_BAR_FORMAT = "{desc} |{bar:30}| {percentage:3.0f}% {elapsed}<{remaining}"
_USUAL_COLUMNS = 80


@contextmanager
def status(text: str) -> Iterator[None]:
    """Show `text` while a block, or a decorated function, runs."""
    with progress_line(text):
        yield


@contextmanager
def progress_line(label: str) -> Iterator[Callable[[float], None]]:
    """Show `label` while a block runs, and yield a callback that takes the fraction done."""
    tqdm = _tqdm_for(sys.stderr)
    if tqdm is None:
        yield lambda fraction: None
        return

    # A line break or an escape code in a file's name would move the cursor.
    activity = _Activity("".join(char if char.isprintable() else " " for char in label))

    def report(fraction: float) -> None:
        activity.fraction = min(max(fraction, 0.0), 1.0)
        _line.refresh(activity)

    try:
        _line.add(activity, tqdm, sys.stderr)
        yield report
    finally:
        _line.remove(activity)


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
    fraction: float | None = None
    started: float = field(default_factory=time.monotonic)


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
            n=activity.fraction or 0.0,
            total=1.0,
            elapsed=time.monotonic() - activity.started,
            ncols=(self._columns() or _USUAL_COLUMNS) - 1,
            prefix=activity.label,
            ascii=True,
            bar_format=_STATUS_FORMAT if activity.fraction is None else _BAR_FORMAT,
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
