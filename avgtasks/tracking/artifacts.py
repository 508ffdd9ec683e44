"""Opening `runs:/` and `models:/` URIs, and those of MLflow's stores, as files and folders."""

import functools
import re

from avgtasks import storage
from avgtasks.errors import InputError
from avgtasks.storage import uris
from avgtasks.storage.disk import LocalFolder
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.failures import MissingError, explained
from avgtasks.storage.remote import RemoteFolder
from avgtasks.storage.scratch import Scratch
from avgtasks.storage.source import Folder, Source
from avgtasks.storage.stores import Stores
from avgtasks.tracking import mlflow_private, runs
from avgtasks.tracking.connection import Connection
from avgtasks.tracking.credentials import block_variables
from avgtasks.tracking.repositories import ProxyFeatures, Repository, calling_location

# runs:/RUN_ID/PATH, models:/MODEL_ID/PATH, a version by its number or alias, and a path in that.
_RUN = re.compile(r"runs:/+([^/]+)(?:/(.*))?")
_MODEL_ID = re.compile(r"(?<=/)m-[0-9a-f]{32}")
_LOGGED_MODEL = re.compile(r"models:/(m-[0-9a-f]+)(?:/(.*))?")
_REGISTERED = re.compile(r"models:/([^/@]+)(?:/(\d+|latest)|@([\w-]+))/?")
_IN_REGISTERED = re.compile(r"(models:/[^/@]+(?:/\d+|/latest|@[\w-]+))/(.+)")


class Artifacts:
    """One run's access to MLflow's artifact stores, and to every other store."""

    def __init__(self, connection: Connection, downloads: Downloads, scratch: Scratch) -> None:
        self.connection, self.scratch, self._downloads = connection, scratch, downloads
        self._proxies: dict[str, ProxyFeatures] = {}
        settings = functools.partial(block_variables, connection.address.environment)
        self._stores = Stores(downloads, self.open_if_known, settings)

    def open(self, uri: str) -> Source | Folder:
        """Return the file or folder at a path or a URI. Its name opens it again, on any worker."""
        uris.refuse_secrets(uri)
        return self._stores.open(uri)

    def open_if_known(self, uri: str) -> Source | Folder | None:
        """Open a URI with MLflow's client. Return None if MLflow does not know the scheme."""
        is_known = mlflow_private.has_repository_for(storage.scheme_of(uri))
        return self._open_with_mlflow(uri) if is_known else None

    def open_folder(self, uri: str) -> Folder:
        if not isinstance(folder := self.open(uri), Folder):
            raise InputError(f"{uri} is a file, where a folder is needed. Check the URI.")
        return folder

    def root_folder(self, location: str, name: str) -> Folder:
        """Return the folder at a location in a store. `name` is its URI as users know it."""
        repository = self._repository(location, name)
        if path := mlflow_private.local_folder_of(repository.client):
            return LocalFolder(path, name) if path.is_dir() else _EmptyFolder(name)
        return RemoteFolder(repository, "", name)

    def pinned(self, uri: str) -> str:
        """Replace an alias or `latest` in a URI by the version that it stands for now."""
        if not (match := _REGISTERED.fullmatch(uri)):
            return uri
        name, version, alias = match.groups()
        with self.connection.client(f"looking up {uri}") as client:
            if alias:
                version = client.get_model_version_by_alias(name, alias).version
            elif version == "latest":
                versions = client.get_registered_model(name).latest_versions
                version = max((int(found.version) for found in versions), default=1)
        return f"models:/{name}/{version}"

    def _repository(self, location: str, name: str) -> Repository:
        calling, doing = calling_location(self.connection, location), f"opening {name}"
        # `explained` reports a missing package, whatever the store.
        with explained(storage.scheme_of(location), doing), calling(doing):
            client = self.connection.repository(location)
        return Repository(client, calling, self._downloads, self.scratch, self._proxies)

    def _open_with_mlflow(self, uri: str) -> Source | Folder:
        schemes = {
            "runs": self._open_in_run,
            "models": self._open_model,
            storage.ANY_SCHEME: self._open_in_store,
        }
        return storage.open(uri, {**storage.SCHEMES, **schemes})

    def _open_in_run(self, uri: str) -> Source | Folder:
        if not (match := _RUN.fullmatch(uri)):
            raise InputError(f"{uri} names no run. Write runs:/RUN_ID/PATH.")
        with self.connection.client(f"looking up {uri}") as client:
            run = client.get_run(match[1])
        root = self.root_folder(run.info.artifact_uri, f"runs:/{match[1]}")
        first, _, rest = (match[2] or "").partition("/")
        # As in MLflow, the path may start with the name of a model that the run logged.
        if first and first not in root.entries:
            named = [m for m in runs.logged_models(self.connection, run) if m.name == first]
            if models := [model for model in named if str(model.status) == "READY"]:
                folder = self.root_folder(models[-1].artifact_location, f"{root.name}/{first}")
                return _below(folder, rest)
        return _below(root, match[2])

    def logged_model_id(self, uri: str) -> str | None:
        """Return the id of the logged model that a `models:/` URI leads into, if it has one."""
        if inner := _IN_REGISTERED.fullmatch(uri):
            uri = inner[1]
        if match := _LOGGED_MODEL.fullmatch(uri):
            return match[1]
        if not (match := _REGISTERED.fullmatch(self.pinned(uri))):
            return None
        with self.connection.client(f"looking up {uri}") as client:
            location = client.get_model_version_download_uri(match[1], match[2])
        # Not every registry keeps a version's model id, but that is always part of its location.
        found = _MODEL_ID.search(location)
        return found[0] if found else None

    def _open_model(self, uri: str) -> Source | Folder:
        if match := _LOGGED_MODEL.fullmatch(uri):
            with self.connection.client(f"looking up {uri}") as client:
                location = client.get_logged_model(match[1]).artifact_location
            return _below(self.root_folder(location, f"models:/{match[1]}"), match[2])
        if match := _IN_REGISTERED.fullmatch(uri):
            return _below(self.open_folder(match[1]), match[2])
        uri = self.pinned(uri)
        if not (match := _REGISTERED.fullmatch(uri)):
            raise InputError(f"{uri} names no version. Write models:/NAME/3 or models:/NAME@ALIAS.")
        with self.connection.client(f"looking up {uri}") as client:
            version = client.get_model_version(match[1], match[2])
            if version.model_id and not str(version.source).startswith("models:/"):
                return self.root_folder(str(version.source), uri)
            location = client.get_model_version_download_uri(match[1], match[2])
            item = self._open_with_mlflow(location)
        item.name = uri
        return item

    def _open_in_store(self, uri: str) -> Source | Folder:
        name = uris.without_secrets(uri := uri.rstrip("/"))
        # MLflow lists a file, and a path that does not exist, as an empty folder.
        if (folder := self.root_folder(uri, name)).entries:
            return folder
        parent, _, last = uri.rpartition("/")
        if parent.endswith((":", ":/")):  # the URI is a whole bucket
            return folder
        return self._repository(parent, name).file(last, name, None)


def _below(folder: Folder, path: str | None) -> Source | Folder:
    """Return what a relative path leads to."""
    item: Source | Folder = folder
    for name in filter(None, (path or "").split("/")):
        if not (isinstance(item, Folder) and name in item.entries):
            raise MissingError(f"{folder.name}/{path} does not exist. Check the path in MLflow.")
        item = item.child(name)
    return item


class _EmptyFolder(Folder):
    """The artifacts of a run that logged none, for which a local store has no folder."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def entries(self) -> dict[str, int | None]:
        return {}

    def _open(self, name: str) -> Source | Folder:
        raise KeyError(name)
