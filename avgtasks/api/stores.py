"""Opening any path or URI without a recipe, and reading weights back from there."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from avgtasks import storage
from avgtasks.engine.states import load_state
from avgtasks.errors import InputError
from avgtasks.formats.opening import open_checkpoint
from avgtasks.storage import uris
from avgtasks.storage.disk import pooled_handle
from avgtasks.storage.scratch import Scratch
from avgtasks.storage.source import Folder, Source

if TYPE_CHECKING:
    from avgtasks.storage.downloads import Downloads


@contextmanager
def any_store() -> Iterator[storage.OpenUri]:
    """Yield a function that opens a path or a URI. What it opens is readable within the block."""
    with ExitStack() as stack:
        yield _Opener(stack).open


class _Opener:
    """An opener of URIs that imports and starts a store's client only when a URI needs it."""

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
        from avgtasks.storage.stores import Stores

        self._stack.callback(pooled_handle.cache_clear)  # a handle keeps a removed file's space
        scratch = self._stack.enter_context(closing(Scratch()))
        downloads = Downloads(scratch)
        self._stack.callback(downloads.cancel)
        self._stack.enter_context(downloads.tidied())
        return Stores(downloads, functools.partial(self._through_mlflow, downloads, scratch)).open

    def _through_mlflow(
        self, downloads: "Downloads", scratch: Scratch, uri: str
    ) -> Source | Folder | None:
        """Open a URI with MLflow's artifact stores, or return None if they do not know it."""
        if not find_spec("mlflow"):
            if uris.is_mlflows(uri):
                raise InputError(f"{uri} is in MLflow. Run `pip install mlflow`.")
            return None
        from avgtasks.tracking.address import Address
        from avgtasks.tracking.artifacts import Artifacts
        from avgtasks.tracking.connection import Connection

        with self._lock:
            if self._open_in_mlflow is None:
                artifacts = Artifacts(Connection(Address.of_process()), downloads, scratch)
                self._open_in_mlflow = artifacts.open_if_known
        return self._open_in_mlflow(uri)


def load_weights(source: str | os.PathLike[str], *, section: str | None = None) -> dict[str, Any]:
    """Read the state dict in a checkpoint or a registered version. None of its code is run.

    Args:
        source: A path, or a URI such as "models:/digits@champion", "s3://bucket/epoch_3.pt" or
            "hf://ORG/REPO".
        section: Which set of weights, where a file holds several, such as "model_ema".

    Returns:
        The tensors by name, on the CPU. Those that were tied are tied again.

    Raises:
        InputError: The source is missing, damaged or no checkpoint, or it needs a `section`.
    """
    with any_store() as open_uri:
        return load_state(open_checkpoint(open_uri(os.fspath(source))), section)
