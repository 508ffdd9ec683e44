"""Turning the failures of any store's client library into our own errors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from avgtasks.errors import AvgtasksError, InputError, UnavailableError, root_cause

# Surrounds a call to a store: it puts the credentials in place, and explains failures. Its argument
# says what the call does, such as "listing s3://bucket/run".
CallContext = Callable[[str], AbstractContextManager[None]]
# Surrounds code that reads a store's settings from the environment, and puts them there meanwhile.
SettingsContext = Callable[[], AbstractContextManager[None]]

_AWS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, for an account that may."
_GOOGLE = "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`."
_AZURE = "Set AZURE_STORAGE_CONNECTION_STRING or AZURE_STORAGE_SAS_TOKEN, or run `az login`."
_WEB = "Put the credentials in ~/.netrc, or sign the URL again if it has expired."
_HUB = (
    "If the repository is private or gated, get access on its page, and set HF_TOKEN or run "
    "`hf auth login`."
)
_BOTO3_SCHEMES = ("s3", "s3a", "s3n", "r2", "b2")
# The next three tables give, for each scheme, the remedy that a message names.
_CREDENTIALS = {
    **dict.fromkeys(_BOTO3_SCHEMES, _AWS),
    **dict.fromkeys(("gs", "gcs"), _GOOGLE),
    **dict.fromkeys(("az", "abfs", "abfss", "wasbs"), _AZURE),
    **dict.fromkeys(("http", "https"), _WEB),
    "hf": _HUB,
}
_ADDRESSES = {
    **dict.fromkeys(("s3", "s3a", "s3n"), "MLFLOW_S3_ENDPOINT_URL or AWS_ENDPOINT_URL"),
    "hf": "HF_ENDPOINT (HF_HUB_OFFLINE=1 uses the Hub's local cache)",
}
_PACKAGES = {
    "hf": "huggingface_hub",
    "gs": "gcsfs google-cloud-storage",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
    "abfss": "adlfs azure-storage-file-datalake",
    "wasbs": "azure-storage-blob azure-identity",
    "sftp": "paramiko",
}
# The HTTP status that an error stands for. Its class or a base is known by name, since the
# libraries that define them are optional.
_STATUSES = {
    401: "NoCredentialsError PartialCredentialsError ProfileNotFound CredentialRetrievalError "
    "TokenRetrievalError SSOError DefaultCredentialsError RefreshError ClientAuthenticationError "
    "AuthenticationException PermissionError",
    404: "FileNotFoundError NotADirectoryError",
    503: "ConnectionError TimeoutError Timeout HTTPClientError TransportError RetryError "
    "ServiceRequestError ServiceResponseError ClientConnectionError SSHException",
}
# S3 answers these with status 400, though they are about the credentials.
_BAD_S3_TOKEN = ("ExpiredToken", "InvalidToken", "AuthorizationHeaderMalformed")
# The status of an error that fits no other.
_UNKNOWN_STATUS = 400
_DENIED_STATUSES = (401, 403)
# With 412 and 416, the version or the range that was asked for is gone.
_MISSING_STATUSES = (404, 410, 412, 416)
_TIMED_OUT, _TOO_MANY_REQUESTS = 408, 429
_DETAIL_CHARACTERS = 300


class MissingError(InputError):
    """A store does not have this file or folder, or no longer this version of it."""


class NoAccessError(InputError):
    """This worker cannot look into a store, which says nothing about what is in it."""


class DeniedError(NoAccessError):
    """A store refused the credentials, or there are none."""


class NoDriverError(NoAccessError):
    """Nothing that is installed reads this scheme."""


class TruncatedReplyError(Exception):
    """A reply ended early. MLflow retries a request that fails, but not a body that does."""


def calling_store(scheme: str, settings: SettingsContext) -> CallContext:
    """Return the context for calls to a store: its settings are set, and failures explained."""

    @contextmanager
    def calling(doing: str) -> Iterator[None]:
        with settings(), explained(scheme, doing):
            yield

    return calling


@contextmanager
def explained(scheme: str, doing: str) -> Iterator[None]:
    """Turn a library's error into one of ours, which says what we were `doing` and what helps."""
    try:
        yield
    except (AvgtasksError, TruncatedReplyError):
        raise
    except ImportError as error:
        message = f"A package is missing for {doing}: {str(error).rstrip('.')}."
        raise NoDriverError(f"{message} {_install_advice(scheme)}".rstrip()) from None
    except Exception as error:
        raise _our_error(scheme, doing, error) from None


def _install_advice(scheme: str) -> str:
    if scheme in _BOTO3_SCHEMES:
        return "Install the extra avgtasks[s3], or run `pip install boto3`."
    return f"Run `pip install {_PACKAGES[scheme]}`." if scheme in _PACKAGES else "Install it."


def _our_error(scheme: str, doing: str, error: Exception) -> AvgtasksError:
    """Return the error of ours that stands for a library's."""
    status, detail = status_of(error), _detail_of(error)
    if status in _DENIED_STATUSES:
        credentials = _CREDENTIALS.get(scheme, "Check the credentials in fsspec's configuration.")
        return DeniedError(f"No access while {doing} ({detail}). {credentials}")
    if status in _MISSING_STATUSES:
        what = "the bucket" if _s3_code(error) == "NoSuchBucket" else "it"
        return MissingError(f"Failed while {doing}: {what} does not exist. Check the URI.")
    if status == _TOO_MANY_REQUESTS:
        sign_in = " With HF_TOKEN set, the Hub allows more." if scheme == "hf" else ""
        return UnavailableError(
            f"The store's rate limit was reached while {doing} ({detail}). "
            f"Run again later.{sign_in}"
        )
    if status >= 500 or status == _TIMED_OUT:
        address = _ADDRESSES.get(scheme, "the address")
        return UnavailableError(
            f"The store did not answer while {doing} ({detail}). "
            f"Check the network and {address}, then run again."
        )
    return InputError(f"Failed while {doing} ({detail}). Check the URI and its settings.")


def _detail_of(error: Exception) -> str:
    """Return a few words on an error. A reply's own text is left out: it may hold a signed URL."""
    if (code := _s3_code(error)) and not code.isdigit():
        return code
    if answered := _answered_status(error):
        return f"HTTP {answered}"
    return root_cause(error)[:_DETAIL_CHARACTERS].rstrip(".")


def status_of(error: BaseException) -> int:
    """Return the HTTP status that a client's error reports, or the one that fits it best."""
    if _s3_code(error) in _BAD_S3_TOKEN:
        return 401
    if answered := _answered_status(error):
        return answered
    # The cause comes first, as drivers wrap even a lost connection in FileNotFoundError.
    if error.__cause__ and (status := status_of(error.__cause__)) != _UNKNOWN_STATUS:
        return status
    for kind in type(error).__mro__:
        for status, names in _STATUSES.items():
            if kind.__name__ in names.split():
                return status
    if isinstance(error, OSError):
        # The error that requests raises for a malformed URL is a ValueError too.
        return _UNKNOWN_STATUS if isinstance(error, ValueError) else 503
    # MLflow raises its own error while it handles the library's, and names no cause.
    return status_of(error.__context__) if error.__context__ else _UNKNOWN_STATUS


def _answered_status(error: BaseException) -> int | None:
    """Return the status of the reply behind an error, wherever its library keeps that."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # as in boto3
        candidates = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        candidates = [getattr(response, "status_code", None)]
    candidates += [getattr(error, name, None) for name in ("status_code", "status", "code")]
    for candidate in candidates:
        if isinstance(candidate, int) and 300 <= candidate < 600:
            return int(candidate)
    return None


def _s3_code(error: BaseException) -> str | None:
    """Return S3's name for an error, such as `NoSuchBucket`, or None if it is not boto3's."""
    response = getattr(error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None
