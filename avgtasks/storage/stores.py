"""The table of every scheme. A store's library is imported when a URI first needs it."""

import functools
import re
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Protocol

from avgtasks import storage
from avgtasks.storage import uris
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.failures import NoDriverError, SettingsContext, calling_store, explained
from avgtasks.storage.http import Web, readable
from avgtasks.storage.source import Folder, Source


class Store(Protocol):
    def open(self, uri: str, name: str) -> Source | Folder:
        """What is at a URI. `name` is the same URI without its secrets."""


class Stores:
    """One run's way into every store. Whatever it opens has a name that it can open again.

    `through_mlflow` opens MLflow's own URIs, and those for which fsspec has no driver. It gives
    None if MLflow has no client for one either.
    """

    def __init__(
        self,
        downloads: Downloads,
        through_mlflow: uris.MaybeOpen,
        settings: SettingsContext = nullcontext,
    ) -> None:
        self._downloads, self._through_mlflow, self._settings = downloads, through_mlflow, settings
        self._lock = threading.Lock()
        self._stores: dict[Callable[[], Store], Store] = {}
        # The URIs that hold a secret, by the names that stand for them.
        self._secret_uris: dict[str, str] = {}
        makers = {
            **dict.fromkeys(("s3", "s3a", "s3n"), self._s3),
            **dict.fromkeys(("http", "https"), self._web),
            "hf": self._hub,
        }
        self._schemes: storage.Schemes = {
            **storage.SCHEMES,
            **{scheme: functools.partial(self._open_in, make) for scheme, make in makers.items()},
            storage.ANY_SCHEME: self._open_other,
        }

    def open(self, uri: str) -> Source | Folder:
        """The file or folder at a path or at any URI."""
        if storage.scheme_of(uri) in storage.SCHEMES:
            return storage.open(uri)
        if uris.is_mlflows(uri) and (item := self._through_mlflow(uri)):
            return item
        # pathlib leaves one slash of the two.
        uri = re.sub(r"^([\w+-]+):/(?!/)", r"\1://", uris.without_caches(uri))
        return storage.open(self._with_secrets(uri), self._schemes)

    def _open_in(self, make: Callable[[], Store], uri: str) -> Source | Folder:
        name = self._name_of(uri)
        with explained(storage.scheme_of(uri), f"opening {name}"), self._lock:
            if make not in self._stores:
                self._stores[make] = make()
        return self._stores[make].open(uri, name)

    def _open_other(self, uri: str) -> Source | Folder:
        from avgtasks.storage import filesystems

        chain = uris.split_chain(uri)
        if chain and chain[0] in filesystems.ARCHIVE_SCHEMES:
            scheme, path, target = chain
            return filesystems.open_member(scheme, path, self.open(target), self._downloads)
        try:
            return self._open_in(self._filesystems, uris.with_path_last(uri))
        except NoDriverError:
            if chain or not (item := self._through_mlflow(uri)):
                raise
            return item

    def _name_of(self, uri: str) -> str:
        """The URI without its secrets, which are kept for when the name is opened again."""
        public = uris.without_secrets(uri)
        name = readable(public) if storage.scheme_of(uri) in ("http", "https") else public
        if public == uri:
            return name
        plain, count = name.rstrip("/"), 1
        name = plain
        with self._lock:  # two URLs may differ only in their queries
            while self._secret_uris.setdefault(name, uri.rstrip("/")) != uri.rstrip("/"):
                count += 1
                name = f"{plain}#{count}"
        return name

    def _with_secrets(self, uri: str) -> str:
        with self._lock:
            for name, secret_uri in self._secret_uris.items():
                if f"{uri}/".startswith(f"{name}/"):
                    return secret_uri + uri.removeprefix(name)
        return uri

    def _s3(self) -> Store:
        from avgtasks.storage.object_stores import S3

        return S3(self._downloads, calling_store("s3", self._settings))

    def _web(self) -> Store:
        return Web(self._downloads, calling_store("https", self._settings))

    def _hub(self) -> Store:
        from avgtasks.storage.hub import Hub

        return Hub(self._downloads, calling_store("hf", self._settings))

    def _filesystems(self) -> Store:
        from avgtasks.storage.filesystems import Filesystems

        return Filesystems(self._downloads, self._settings)
