"""Sharing the process's environment, the only place where stores look for their settings.

Calls that need the same variables run together, and the others wait for their turn. Runs whose
connection block has no `environment` all need none, so they never wait for each other.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager


class Overlay:
    """Variables that are set for as long as any thread needs them."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._variables: Mapping[str, str] = {}
        self._users = 0
        # What each variable that is set now was before.
        self.originals: dict[str, str | None] = {}

    @contextmanager
    def applied(self, variables: Mapping[str, str]) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: not self._users or self._variables == variables)
            if not self._users:
                self._variables = variables
                self.originals = {name: os.environ.get(name) for name in variables}
                os.environ.update(variables)
            self._users += 1
        try:
            yield
        finally:
            with self.changed:
                self._users -= 1
                if not self._users:
                    self._take_back()
                    self.changed.notify_all()

    def _take_back(self) -> None:
        for name, value in self.originals.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self.originals = {}


_blocks = Overlay()


def applied(variables: Mapping[str, str]) -> AbstractContextManager[None]:
    """Have a block's variables set, and no other block's."""
    return _blocks.applied(variables)


def steady() -> threading.Condition:
    """A lock under which no block's variables come or go."""
    return _blocks.changed


def originals() -> Mapping[str, str | None]:
    """The process's own values of the variables that a block has set just now."""
    return _blocks.originals
