"""Reading a URI's text: whether it is MLflow's, which secrets it holds, and how it is chained.

A chain is fsspec's way to name a file inside another, as in `zip://epoch_1.pt::s3://bucket/run.zip`.
"""

import re
from collections.abc import Callable

from avgtasks.errors import InputError
from avgtasks.storage.source import Folder, Source

# Opens a URI, or returns None if it knows no such scheme.
MaybeOpen = Callable[[str], Source | Folder | None]
MLFLOW_PROXY = "/api/2.0/mlflow-artifacts"
_MLFLOW = re.compile(rf"(runs|models|mlflow-artifacts|dbfs):/|https?://[^?]*{MLFLOW_PROXY}/")
_PASSWORD = re.compile(r"(?<=://)([^/:@]*):(?!:)[^/]*@")
# On the web, a user's name alone is usually a token; and S3's keys may hold a slash.
_ACCOUNT = re.compile(r"(?i)((?<=http://)|(?<=https://))[^/?]*@|(?<=s3://)\w+:[^@]*@")
# Only these schemes have queries. In the others, `?` is a character of a file's name.
_SIGNED_QUERY = re.compile(
    r"(?i)((?:https?|abfss?|az|wasbs?)://[^?]*)\?(?:[^&]*&)*?"
    r"[^&=]*(?:sig|token|credential|key|secret|passw|auth|jwt)[^&=]*=.*"
)
# fsspec's caches can serve a file that has since been overwritten, and we have a cache that cannot.
_CACHES = re.compile(r"(?:^|(?<=::))(?:simplecache|filecache|blockcache|cached)(?:://)?::")
_CHAIN = re.compile(r"(?P<scheme>[\w+-]+)(?:://(?P<path>.*?))?::(?P<target>.+)", re.S)
_PATH_LAST = re.compile(r"(?P<scheme>[\w+-]+)://::(?P<target>.+)!(?P<path>/.*)?", re.S)
# In these stores `::` is part of a name, and between brackets it is part of an IPv6 address.
_NEVER_CHAINED = re.compile(r"(?i)(s3[an]?|hf|https?|file)://|[\w+-]+://[^/]*\[")


def is_mlflows(uri: str) -> bool:
    """Whether only MLflow's client can open a URI."""
    return bool(_MLFLOW.match(uri))


def without_secrets(uri: str) -> str:
    """Return a URI without its password, and without its query if that holds a secret."""
    uri = _ACCOUNT.sub("", uri)
    uri = _PASSWORD.sub(r"\1@", uri)
    return _SIGNED_QUERY.sub(r"\1", uri)


def refuse_secrets(uri: str) -> None:
    """Raise if a URI cannot be stored, or handed to another worker, without giving away access."""
    if (public := without_secrets(uri)) != uri:
        raise InputError(
            f"The URI of {public} holds a password or a signature, which a pipeline would record. "
            "Name the object in its own store, such as s3://BUCKET/KEY, and put the credentials "
            "in the environment, a connection block or ~/.netrc."
        )


def without_caches(uri: str) -> str:
    """Return a URI without the links that name one of fsspec's caches, such as `simplecache::`."""
    return _CACHES.sub("", uri)


def split_chain(uri: str) -> tuple[str, str, str] | None:
    """Return the scheme, path and target of a chain, or None if the URI is not one.

    It may be written `zip://PATH::TARGET`, or `zip://::TARGET!/PATH`.
    """
    if _NEVER_CHAINED.match(uri):
        return None
    if match := _PATH_LAST.fullmatch(uri):
        return match["scheme"], (match["path"] or "").removeprefix("/"), match["target"]
    if match := _CHAIN.fullmatch(uri):
        return match["scheme"], match["path"] or "", match["target"]
    return None


def chain_name(scheme: str, path: str, target: str) -> str:
    """Return a chain as `zip://::TARGET!/PATH`, a form to which `/NAME` can be added."""
    return f"{scheme}://::{target}!/{path}".rstrip("/")


def with_path_last(uri: str) -> str:
    """Return the same URI in a form to which `/NAME` can be added."""
    uri = without_caches(uri)
    return chain_name(*chain) if (chain := split_chain(uri)) else uri
