"""Repositories on the Hugging Face Hub, each read at one commit."""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import requests
from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from avgtasks.errors import InputError
from avgtasks.storage import expand_home
from avgtasks.storage.disk import FileSource, LocalFolder
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.failures import CallContext, DeniedError, MissingError
from avgtasks.storage.http import HttpObject, WebClient, within_rate_limit
from avgtasks.storage.remote import ATTEMPTS, READ_SECONDS, Entry, open_in
from avgtasks.storage.source import Folder, Slice, Source

T = TypeVar("T")
_URI = re.compile(
    r"(?i:hf)://(?:(?P<kind>model|dataset|space)s/)?+(?P<id>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.S,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
# What the Hub's documentation counts as true in an environment variable.
_TRUE_VALUES = ("1", "ON", "YES", "TRUE")
# A listing may take as long as all the attempts at one read.
_LISTING_SECONDS = ATTEMPTS * READ_SECONDS


@dataclass(frozen=True)
class _Repository:
    """A repository on the Hub. Its kind is `model`, `dataset` or `space`."""

    kind: str
    id: str

    def uri(self, revision: str) -> str:
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        return f"hf://{prefix}{self.id}@{revision}"


class Hub:
    """The store for `hf://ORG/REPO[@REV][/PATH]`. The name of what it opens has the commit."""

    def __init__(self, downloads: Downloads, calling: CallContext) -> None:
        self.downloads, self.calling, self.client = downloads, calling, WebClient()
        self._lock = threading.Lock()
        self._commits: dict[tuple[_Repository, str], str] = {}
        # The library reads these once for the process, and a connection block may set them.
        with calling("reading the Hub's settings"):
            self.api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
            self._cache = Path(os.environ.get("HF_HUB_CACHE") or constants.HF_HUB_CACHE)
            offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in _TRUE_VALUES
            self.is_offline = offline or constants.HF_HUB_OFFLINE

    def open(self, uri: str, name: str) -> Source | Folder:
        """Return the file or folder at a URI. Each revision is resolved only once."""
        if not (match := _URI.fullmatch(uri)):
            raise InputError(f"{name} names no repository. Write hf://ORG/REPO[@REVISION][/PATH].")
        repository = _Repository(match["kind"] or "model", match["id"])
        wanted = repository, unquote(match["revision"] or "main")
        with self._lock:
            if wanted not in self._commits:
                self._commits[wanted] = self._resolve(*wanted)
        commit, path = self._commits[wanted], match["path"] or ""
        name = f"{repository.uri(commit)}/{path}"
        return open_in(_Snapshot(self, repository, commit), path, name)

    def cache_of(self, repository: _Repository) -> Path:
        """Return the folder in which the Hub's own client keeps a repository's downloads."""
        return expand_home(self._cache) / f"{repository.kind}s--{repository.id.replace('/', '--')}"

    def _resolve(self, repository: _Repository, revision: str) -> str:
        """Return the commit that a branch or a tag points to."""
        name = repository.uri(revision)
        if _COMMIT.fullmatch(revision):
            return revision
        if self.is_offline:
            if not (ref := self.cache_of(repository) / "refs" / revision).is_file():
                raise _not_cached_error(name)
            return ref.read_text().strip()
        with self.calling(f"looking up {name}"):
            try:
                info = within_rate_limit(
                    lambda: self.api.repo_info(
                        repository.id,
                        repo_type=repository.kind,
                        revision=revision,
                        timeout=READ_SECONDS,
                    )
                )
            except errors.RevisionNotFoundError:
                raise MissingError(
                    f"{repository.id} has no branch, tag or commit {revision!r}. Check the "
                    "revision, and write a slash in a branch's name as %2F."
                ) from None
            except errors.GatedRepoError:
                raise
            except errors.RepositoryNotFoundError:
                raise DeniedError(
                    f"{name} does not exist, or is private. Check the name, or set HF_TOKEN or "
                    "run `hf auth login`."
                ) from None
            siblings = getattr(info, "siblings", None) or ()
            files = [sibling.rfilename for sibling in siblings]
            commit = self._commit_of_files(repository, revision, files) or info.sha
        if not _COMMIT.fullmatch(commit or ""):
            raise InputError(f"The Hub gave no commit for {name}. Check HF_ENDPOINT.")
        return str(commit)

    def _commit_of_files(
        self, repository: _Repository, revision: str, files: list[str]
    ) -> str | None:
        """Return the commit that the Hub's client would download, or None if it is not told.

        A mirror's index may name another commit, which the mirror cannot list.
        """
        if not files:
            return None
        url = hf_hub_url(
            repository.id,
            "config.json" if "config.json" in files else files[0],
            repo_type=repository.kind,
            revision=revision,
            endpoint=self.api.endpoint,
        )
        try:
            metadata = within_rate_limit(lambda: get_hf_file_metadata(url, timeout=READ_SECONDS))
        except errors.HfHubHTTPError:  # reading a file says what is wrong, as for a gated model
            return None
        return metadata.commit_hash


def _not_cached_error(name: str) -> MissingError:
    return MissingError(
        f"{name} is not in the Hub's local cache, and HF_HUB_OFFLINE is set. Unset it, or fetch "
        "the files first with `hf download`."
    )


class _Snapshot:
    """The files of one commit. Those that the Hub's client has downloaded are read in place."""

    def __init__(self, hub: Hub, repository: _Repository, commit: str) -> None:
        self._hub, self._repository, self._commit = hub, repository, commit
        self._cached = hub.cache_of(repository) / "snapshots" / commit

    def list(self, path: str, name: str) -> list[Entry]:
        if self._hub.is_offline:
            if not (self._cached / path).is_dir():
                raise _not_cached_error(name)
            return list(LocalFolder(self._cached / path, name).entries.items())

        def ask() -> Any:
            items = self._hub.api.list_repo_tree(
                self._repository.id, path, repo_type=self._repository.kind, revision=self._commit
            )
            # The library takes no timeout here, and would wait for ever on a stalled server.
            return _call_with_timeout(lambda: list(items), _LISTING_SECONDS)

        with self._hub.calling(f"listing {name}"):
            listed = within_rate_limit(ask)
        return [
            (item.path.rpartition("/")[2], item.size if isinstance(item, RepoFile) else None)
            for item in listed
        ]

    def file(self, path: str, name: str, size: int | None) -> Source:
        # This version is the same on every machine, whether the file is cached there or not.
        version = f"{self._commit}/{path}"
        cached = self._cached / path
        if cached.is_file() and size in (None, cached.stat().st_size):
            return _CachedFile(FileSource(cached, name), version)
        if self._hub.is_offline:
            raise _not_cached_error(name)
        url = hf_hub_url(
            self._repository.id,
            path,
            repo_type=self._repository.kind,
            revision=self._commit,
            endpoint=self._hub.api.endpoint,
        )
        return self._hub.downloads.open(_HubFile(self._hub, url, name, version), url)


def _call_with_timeout(function: Callable[[], T], seconds: float) -> T:
    """Return what a function returns, or raise TimeoutError if it takes too long."""
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    # Unlike an executor's thread, a daemon that is stuck does not keep the process from exiting.
    threading.Thread(target=call, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


class _CachedFile(Slice):
    """A file in the Hub's local cache, with the version that it has on the Hub."""

    def __init__(self, file: Source, version: str) -> None:
        super().__init__(file, 0, file.size)
        self.version = version

    def check_unchanged(self) -> None:
        self.parent.check_unchanged()


class _HubFile(HttpObject):
    """A file at one commit. It never changes, whatever ETag the servers that hold it report."""

    def __init__(self, hub: Hub, url: str, name: str, version: str) -> None:
        super().__init__(name, None, hub.calling, self._send_signed)
        self._client, self._url, self._pinned = hub.client, url, version
        self._has_size = False
        # Where the Hub sent the last request, and the headers that went along.
        self._redirect: tuple[str, dict[str, str]] | None = None

    def current_version(self) -> str | None:
        if not self._has_size:
            super().current_version()
            self._has_size = True
            self.saved_at = None  # the server's date is that of the upload, not of the save
        return self._pinned

    def _send_signed(self, headers: dict[str, str]) -> requests.Response:
        """Request the file where the Hub last pointed, since the Hub itself limits requests."""
        if redirect := self._redirect:
            with suppress(requests.HTTPError):  # its signature has expired
                return self._client.get(redirect[0], redirect[1] | headers)
        ours = build_hf_headers()
        reply = self._client.get(self._url, ours | headers)
        if reply.history:
            # The token is not passed on to another host.
            passed_on = {name: ours[name] for name in ours if name in reply.request.headers}
            self._redirect = reply.url, passed_on
        return reply

    def _version(self, response: requests.Response) -> str | None:
        return self._pinned
