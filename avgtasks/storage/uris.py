"""What a URI's text says: whose it is, which secrets it holds, and the links of a chain."""

import re
from collections.abc import Callable

from avgtasks.errors import InputError
from avgtasks.storage.source import Folder, Source

# Opens a URI, or gives None if it knows no such scheme.
MaybeOpen = Callable[[str], Source | Folder | None]
MLFLOW_PROXY = "/api/2.0/mlflow-artifacts"
_MLFLOW = re.compile(rf"(runs|models|mlflow-artifacts|dbfs):/|https?://[^?]*{MLFLOW_PROXY}/")
_PASSWORD = re.compile(r"(?<=://)([^/:@]*):(?!:)[^/]*@")
# On the web, a user's name alone is usually a token; and S3's keys may hold a slash.
_ACCOUNT = re.compile(r"(?i)((?<=http://)|(?<=https://))[^/?]*@|(?<=s3://)\w+:[^@]*@")
# Elsewhere, `?` is a letter of a file's name.
_SIGNED_QUERY = re.compile(
    r"(?i)((?:https?|abfss?|az|wasbs?)://[^?]*)\?(?:[^&]*&)*?"
    r"[^&=]*(?:sig|token|credential|key|secret|passw|auth|jwt)[^&=]*=.*"
)
# fsspec's caches can serve a file that has since been overwritten, and we have a cache that cannot.
_CACHES = re.compile(r"(?:^|(?<=::))(?:simplecache|filecache|blockcache|cached)(?:://)?::")
_CHAIN = re.compile(r"(?P<scheme>[\w+-]+)(?:://(?P<path>.*?))?::(?P<target>.+)", re.S)
_PATH_LAST = re.compile(r"(?P<scheme>[\w+-]+)://::(?P<target>.+)!(?P<path>/.*)?", re.S)
_NEVER_CHAINED = re.compile(r"(?i)(s3[an]?|hf|https?|file)://|[\w+-]+://[^/]*\[")


def is_mlflows(uri: str) -> bool:
    """Whether only MLflow's client can open a URI."""
    return bool(_MLFLOW.match(uri))


def without_secrets(uri: str) -> str:
    """The URI less any password, and less its query if that holds a signature or a token."""
    return _SIGNED_QUERY.sub(r"\1", _PASSWORD.sub(r"\1@", _ACCOUNT.sub("", uri)))


def refuse_secrets(uri: str) -> None:
    """Raise if a URI cannot be stored, or handed to another worker, without giving away access."""
    if (public := without_secrets(uri)) != uri:
        raise InputError(
            f"The URI of {public} holds a password or a signature, which a pipeline would record. "
            "Name the object in its own store, such as s3://BUCKET/KEY, and put the credentials "
            "in the environment, a connection block or ~/.netrc."
        )


def without_caches(uri: str) -> str:
    """The URI less links such as `simplecache::`."""
    return _CACHES.sub("", uri)


def split_chain(uri: str) -> tuple[str, str, str] | None:
    """The scheme, the path and the target in `zip://PATH::TARGET`; None if it is no chain."""
    if _NEVER_CHAINED.match(uri):
        return None
    match = _PATH_LAST.fullmatch(uri) or _CHAIN.fullmatch(uri)
    if match is None:
        return None
    path = match["path"] or ""
    return match["scheme"], path[1:] if match.re is _PATH_LAST else path, match["target"]


def chain_name(scheme: str, path: str, target: str) -> str:
    """A chain as `zip://::TARGET!/PATH`, so that it ends as a path does and can be added to."""
    return f"{scheme}://::{target}!/{path}".rstrip("/")


def with_path_last(uri: str) -> str:
    """The same URI, in a form to which `/NAME` can be added."""
    uri = without_caches(uri)
    return chain_name(*chain) if (chain := split_chain(uri)) else uri
