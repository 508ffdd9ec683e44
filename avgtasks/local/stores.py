"""Opening any path or URI where there is no run."""

from collections.abc import Iterator
from contextlib import contextmanager

from avgtasks import storage


@contextmanager
def any_store() -> Iterator[storage.OpenUri]:
    """Give the function that opens a path or a URI. What it opens can be read until leaving."""
    yield storage.open
