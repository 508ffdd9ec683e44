"""Opening any path or URI where there is no run."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec

from avgtasks import storage
from avgtasks.errors import InputError
from avgtasks.storage import uris
from avgtasks.storage.disk import pooled_handle
from avgtasks.storage.source import Folder, Source


@contextmanager
def any_store() -> Iterator[storage.OpenUri]:
    """Give the function that opens a path or a URI. What it opens can be read until leaving."""
    with ExitStack() as stack:
        yield _Opener(stack).open


class _Opener:
    """Imports and starts only what a URI needs, so that a path needs nothing but torch."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._lock = stack, threading.Lock()
        self._open_remote: storage.OpenUri | None = None
        self._open_in_mlflow: uris.MaybeOpen | None = None

    def open(self, uri: str) -> Source | Folder:
        if storage.scheme_of(uri) in storage.SCHEMES:
            return storage.open(uri)
        with self._lock:
            self._open_remote = self._open_remote or self._start_stores()
        return self._open_remote(uri)

    def _start_stores(self) -> storage.OpenUri:
        from avgtasks.storage.downloads import Downloads
        from avgtasks.storage.scratch import Scratch
        from avgtasks.storage.stores import Stores

        self._stack.callback(pooled_handle.cache_clear)  # a handle keeps a removed file's space
        downloads = Downloads(self._stack.enter_context(closing(Scratch())))
        self._stack.callback(downloads.cancel)
        self._stack.enter_context(downloads.tidied())
        return Stores(downloads, self._through_mlflow).open

    def _through_mlflow(self, uri: str) -> Source | Folder | None:
        if not find_spec("mlflow"):
            if uris.is_mlflows(uri):
                raise InputError(f"{uri} is in MLflow. Run `pip install mlflow`.")
            return None
        from avgtasks.pipeline.session import Session

        with self._lock:
            if self._open_in_mlflow is None:
                session = self._stack.enter_context(Session())
                self._stack.enter_context(session.downloading())
                self._open_in_mlflow = session.artifacts.open_if_known
        return self._open_in_mlflow(uri)
