"""Repositories on the Hugging Face Hub, each read at one commit."""

import os
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

import requests
from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from avgtasks.errors import InputError
from avgtasks.storage import expand_home
from avgtasks.storage.disk import FileSource, LocalFolder
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.failures import CallContext, DeniedError, MissingError
from avgtasks.storage.http import HttpObject, WebClient
from avgtasks.storage.remote import READ_SECONDS, Entry, open_in
from avgtasks.storage.source import Folder, Slice, Source

_URI = re.compile(
    r"(?i:hf)://(?:(?P<kind>model|dataset|space)s/)?+(?P<id>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.S,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class _Repository:
    kind: str
    id: str

    def uri(self, revision: str) -> str:
        return f"hf://{'' if self.kind == 'model' else f'{self.kind}s/'}{self.id}@{revision}"


class Hub:
    """Opens `hf://ORG/REPO[@REV][/PATH]`. What it opens is named by its commit."""

    def __init__(self, downloads: Downloads, calling: CallContext) -> None:
        self.downloads, self.calling, self.client = downloads, calling, WebClient()
        self._lock = threading.Lock()
        self._commits: dict[tuple[_Repository, str], str] = {}
        # The library reads these once for the process, and a connection block may set them.
        with calling("reading the Hub's settings"):
            self.api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
            self._cache = Path(os.environ.get("HF_HUB_CACHE") or constants.HF_HUB_CACHE)
            offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES
            self.is_offline = offline or constants.HF_HUB_OFFLINE

    def open(self, uri: str, name: str) -> Source | Folder:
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
        """Where the Hub's own client keeps what it has downloaded from a repository."""
        return expand_home(self._cache) / f"{repository.kind}s--{repository.id.replace('/', '--')}"

    def _resolve(self, repository: _Repository, revision: str) -> str:
        name = repository.uri(revision)
        if _COMMIT.fullmatch(revision):
            return revision
        if self.is_offline:
            if not (ref := self.cache_of(repository) / "refs" / revision).is_file():
                raise _not_cached(name)
            return ref.read_text().strip()
        with self.calling(f"looking up {name}"):
            try:
                info = self.api.repo_info(
                    repository.id,
                    repo_type=repository.kind,
                    revision=revision,
                    timeout=READ_SECONDS,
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
            files = [sibling.rfilename for sibling in getattr(info, "siblings", None) or ()]
            commit = self._commit_of_files(repository, revision, files) or info.sha
        if not _COMMIT.fullmatch(commit or ""):
            raise InputError(f"The Hub gave no commit for {name}. Check HF_ENDPOINT.")
        return str(commit)

    def _commit_of_files(
        self, repository: _Repository, revision: str, files: list[str]
    ) -> str | None:
        """The commit that the Hub's client would download. A mirror's index may name another."""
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
            return get_hf_file_metadata(url, timeout=READ_SECONDS).commit_hash
        except errors.HfHubHTTPError:  # reading a file says what is wrong, as for a gated model
            return None


def _not_cached(name: str) -> MissingError:
    return MissingError(
        f"{name} is not in the Hub's local cache, and HF_HUB_OFFLINE is set. Unset it, or fetch "
        "the files first with `hf download`."
    )


class _Snapshot:
    """One commit's files. Those that the Hub's client has downloaded are read in place."""

    def __init__(self, hub: Hub, repository: _Repository, commit: str) -> None:
        self._hub, self._repository, self._commit = hub, repository, commit
        self._cached = hub.cache_of(repository) / "snapshots" / commit

    def list(self, path: str, name: str) -> list[Entry]:
        if self._hub.is_offline:
            if not (self._cached / path).is_dir():
                raise _not_cached(name)
            return list(LocalFolder(self._cached / path, name).entries.items())
        # HfApi.list_repo_tree would wait without end for a server that has stalled.
        entries: list[Entry] = []
        repository = self._repository
        url: str | None = (
            f"{self._hub.api.endpoint}/api/{repository.kind}s/{repository.id}/tree/"
            f"{self._commit}/{quote(path, safe='')}"
        ).rstrip("/")
        with self._hub.calling(f"listing {name}"):
            while url:
                page = self._hub.client.get(url, build_hf_headers())
                for item in page.json():
                    size = item["size"] if item["type"] == "file" else None
                    entries.append((item["path"].rpartition("/")[2], size))
                url = page.links.get("next", {}).get("url")
        return entries

    def file(self, path: str, name: str, size: int | None) -> Source:
        # The same on every machine, whichever way the bytes come.
        version = f"{self._commit}/{path}"
        cached = self._cached / path
        if cached.is_file() and size in (None, cached.stat().st_size):
            return _CachedFile(FileSource(cached, name), version)
        if self._hub.is_offline:
            raise _not_cached(name)
        url = hf_hub_url(
            self._repository.id,
            path,
            repo_type=self._repository.kind,
            revision=self._commit,
            endpoint=self._hub.api.endpoint,
        )
        return self._hub.downloads.open(_HubFile(self._hub, url, name, version), url)


class _CachedFile(Slice):
    def __init__(self, file: Source, version: str) -> None:
        super().__init__(file, 0, file.size)
        self.version = version

    def check_unchanged(self) -> None:
        self.parent.check_unchanged()


class _HubFile(HttpObject):
    """A file at a commit never changes, whatever the servers that it is redirected to say."""

    def __init__(self, hub: Hub, url: str, name: str, version: str) -> None:
        super().__init__(name, None, hub.calling, self._send_signed)
        self._client, self._url, self._pinned = hub.client, url, version
        self._is_known = False

    def current_version(self) -> str | None:
        if not self._is_known:
            super().current_version()
            self._is_known, self.saved_at = True, None  # an upload's time is not a save's
        return self._pinned

    def _send_signed(self, headers: dict[str, str]) -> requests.Response:
        return self._client.get(self._url, build_hf_headers() | headers)

    def _version(self, response: requests.Response) -> str | None:
        return self._pinned
