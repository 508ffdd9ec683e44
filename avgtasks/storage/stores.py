"""Opening any URI, by the store for its scheme. A store's library is imported on first use."""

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
from avgtasks.storage.http import Web, readable_url
from avgtasks.storage.source import Folder, Source


class Store(Protocol):
    """What opens the URIs of some schemes, such as those of S3 or of the Hub."""

    def open(self, uri: str, name: str) -> Source | Folder:
        """Return the file or folder at a URI. `name` is the same URI without its secrets."""


class Stores:
    """One run's connections to every store. The `name` of whatever it opens can be opened again.

    `through_mlflow` opens MLflow's own URIs, and those for which fsspec has no driver. It returns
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
        """Return the file or folder at a path or at any URI."""
        if storage.scheme_of(uri) in storage.SCHEMES:
            return storage.open(uri)
        if uris.is_mlflows(uri) and (item := self._through_mlflow(uri)):
            return item
        # A URI that went through pathlib has lost one of the two slashes after its scheme.
        uri = re.sub(r"^([\w+-]+):/(?!/)", r"\1://", uris.without_caches(uri))
        return storage.open(self._with_secrets(uri), self._schemes)

    def _open_in(self, make: Callable[[], Store], uri: str) -> Source | Folder:
        """Open a URI in the store that `make` returns. Each store is made only once."""
        name = self._name_of(uri)
        with explained(storage.scheme_of(uri), f"opening {name}"), self._lock:
            if make not in self._stores:
                self._stores[make] = make()
        return self._stores[make].open(uri, name)

    def _open_other(self, uri: str) -> Source | Folder:
        """Open a URI that has no store of its own: with fsspec, or else with MLflow's client."""
        from avgtasks.storage import archives

        chain = uris.split_chain(uri)
        if chain and chain[0] in archives.SCHEMES:
            scheme, path, target = chain
            return archives.open_member(scheme, path, self.open(target), self._downloads)
        try:
            return self._open_in(self._filesystems, uris.with_path_last(uri))
        except NoDriverError:
            if chain or not (item := self._through_mlflow(uri)):
                raise
            return item

    def _name_of(self, uri: str) -> str:
        """Return a URI without its secrets, and remember them for when that name is opened."""
        public = uris.without_secrets(uri)
        name = readable_url(public) if storage.scheme_of(uri) in ("http", "https") else public
        if public == uri:
            return name
        secret_uri, plain_name = uri.rstrip("/"), name.rstrip("/")
        name, count = plain_name, 1
        with self._lock:
            # Two URLs may differ only in their queries. The second is then called NAME#2.
            while self._secret_uris.setdefault(name, secret_uri) != secret_uri:
                count += 1
                name = f"{plain_name}#{count}"
        return name

    def _with_secrets(self, uri: str) -> str:
        """Put the secrets back into a name that `_name_of` made, or into a path below it."""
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
