"""An object in an S3 bucket, whose version is its ETag."""

from collections.abc import Callable
from typing import Any

from avgtasks.storage.remote import Calling, Remote


class S3Object(Remote):
    """`client` gives a boto3 client. It is asked each time, as credentials expire."""

    def __init__(
        self,
        name: str,
        size: int,
        calling: Calling,
        client: Callable[[], Any],
        bucket: str,
        key: str,
    ) -> None:
        super().__init__(name, size, calling)
        self._client = client
        self._object = {"Bucket": bucket, "Key": key}

    def current_version(self) -> str | None:
        head = self._client().head_object(**self._object)
        self.size = head["ContentLength"]
        self.saved_at = head["LastModified"].timestamp() if "LastModified" in head else None
        return f"{self.size}-{head['ETag']}"

    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        reply = self._client().get_object(**self._object, Range=f"bytes={start}-{end - 1}")
        return f"{self.size}-{reply['ETag']}", reply["Body"]
