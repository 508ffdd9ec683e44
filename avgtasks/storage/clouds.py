"""Objects in Google Cloud Storage and in Azure, read with the clients that MLflow has made."""

import importlib
import io
from collections.abc import Callable
from typing import Any

from avgtasks.storage.failures import Calling
from avgtasks.storage.remote import Remote


class GcsObject(Remote):
    """Its version is its generation. `bucket` is from google-cloud-storage."""

    def __init__(self, name: str, calling: Calling, bucket: Any, key: str) -> None:
        super().__init__(name, 0, calling)
        self._bucket, self._key = bucket, key
        self._generation: int | None = None

    def current_version(self) -> str | None:
        blob = self._bucket.blob(self._key)
        blob.reload()
        if self._generation is None:
            self._generation, self.size = blob.generation, blob.size
            self.saved_at = blob.updated.timestamp() if blob.updated else None
        return str(blob.generation)

    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        blob = self._bucket.blob(self._key)
        # The stored checksum is of the whole object, so it cannot be compared with a range's.
        data = blob.download_as_bytes(
            start=start,
            end=end - 1,
            if_generation_match=self._generation,
            raw_download=True,
            checksum=None,
        )
        # A server that does not name the generation may have ignored the condition too.
        return str(blob.generation or self.current_version()), io.BytesIO(data)


class AzureObject(Remote):
    """Its version is its ETag. The two functions are a blob's client's, or a Data Lake file's."""

    def __init__(
        self,
        name: str,
        calling: Calling,
        properties: Callable[[], Any],
        download: Callable[..., Any],
    ) -> None:
        super().__init__(name, 0, calling)
        self._properties, self._download = properties, download
        self._etag: str | None = None

    def current_version(self) -> str | None:
        found = self._properties()
        if self._etag is None:
            self._etag, self.size = found.etag, found.size
            self.saved_at = found.last_modified.timestamp()
        return str(found.etag)

    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        unchanged = importlib.import_module("azure.core").MatchConditions.IfNotModified
        reply = self._download(start, end - start, etag=self._etag, match_condition=unchanged)
        return self._etag, io.BytesIO(reply.readall())
