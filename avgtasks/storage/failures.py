"""Turning the failures of any store's client library into our own errors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from avgtasks.errors import AvgtasksError, InputError, UnavailableError, root_cause

# Surrounds a call to a store, given what the call is for: it signs in and explains failures.
CallContext = Callable[[str], AbstractContextManager[None]]
# Surrounds whatever reads a store's settings from the environment.
SettingsContext = Callable[[], AbstractContextManager[None]]

_AWS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, for an account that may."
_GOOGLE = "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`."
_AZURE = "Set AZURE_STORAGE_CONNECTION_STRING or AZURE_STORAGE_SAS_TOKEN, or run `az login`."
_WEB = "Put the credentials in ~/.netrc, or sign the URL again if it has expired."
_HUB = (
    "If the repository is private or gated, get access on its page, and set HF_TOKEN or run "
    "`hf auth login`."
)
_CREDENTIALS = {
    **dict.fromkeys(("s3", "s3a", "s3n", "r2", "b2"), _AWS),
    **dict.fromkeys(("gs", "gcs"), _GOOGLE),
    **dict.fromkeys(("az", "abfs", "abfss", "wasbs"), _AZURE),
    **dict.fromkeys(("http", "https"), _WEB),
    "hf": _HUB,
}
_ADDRESSES = {
    **dict.fromkeys(("s3", "s3a", "s3n"), "MLFLOW_S3_ENDPOINT_URL or AWS_ENDPOINT_URL"),
    "hf": "HF_ENDPOINT (HF_HUB_OFFLINE=1 uses the Hub's local cache)",
}
# The HTTP status that an error stands for, by the name of its class or of a base: the libraries
# that define them are optional.
_STATUSES = {
    401: "NoCredentialsError PartialCredentialsError ProfileNotFound CredentialRetrievalError "
    "TokenRetrievalError SSOError DefaultCredentialsError RefreshError ClientAuthenticationError "
    "AuthenticationException PermissionError",
    404: "FileNotFoundError NotADirectoryError",
    503: "ConnectionError TimeoutError Timeout HTTPClientError TransportError RetryError "
    "ServiceRequestError ServiceResponseError ClientConnectionError SSHException",
}
_BAD_S3_TOKEN = ("ExpiredToken", "InvalidToken", "AuthorizationHeaderMalformed")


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
    """How to call a store of this scheme: with its settings in place, and failures explained."""

    @contextmanager
    def calling(doing: str) -> Iterator[None]:
        with settings(), explained(scheme, doing):
            yield

    return calling


@contextmanager
def explained(scheme: str, doing: str) -> Iterator[None]:
    """Give a failure its cause and its remedy. It came while `doing` this."""
    try:
        yield
    except (AvgtasksError, TruncatedReplyError):
        raise
    except ImportError as error:
        message = f"A package is missing for {doing}: {str(error).rstrip('.')}."
        raise NoDriverError(f"{message} {_installing(scheme)}".rstrip()) from None
    except Exception as error:
        raise _failure(scheme, doing, error) from None


def _installing(scheme: str) -> str:
    if scheme in ("s3", "s3a", "s3n", "r2", "b2"):
        return "Install the extra avgtasks[s3], or run `pip install boto3`."
    packages = {
        "hf": "huggingface_hub",
        "gs": "gcsfs google-cloud-storage",
        "gcs": "gcsfs",
        "az": "adlfs",
        "abfs": "adlfs",
        "abfss": "adlfs azure-storage-file-datalake",
        "wasbs": "azure-storage-blob azure-identity",
        "sftp": "paramiko",
    }
    return f"Run `pip install {packages[scheme]}`." if scheme in packages else "Install it."


def _failure(scheme: str, doing: str, error: Exception) -> AvgtasksError:
    status = status_of(error)
    # A reply's own text may repeat a signed URL.
    answered = _answered_status(error)
    detail = f"HTTP {answered}" if answered else root_cause(error)[:300].rstrip(".")
    if code := _s3_code(error):
        detail = code if not code.isdigit() else detail
    credentials = _CREDENTIALS.get(scheme, "Check the credentials in fsspec's configuration.")
    if status in (401, 403):
        return DeniedError(f"No access while {doing} ({detail}). {credentials}")
    if status in (404, 410, 412, 416):
        what = "the bucket" if code == "NoSuchBucket" else "it"
        return MissingError(f"Failed while {doing}: {what} does not exist. Check the URI.")
    if status >= 500 or status in (408, 429):
        address = _ADDRESSES.get(scheme, "the address")
        return UnavailableError(
            f"The store did not answer while {doing} ({detail}). "
            f"Check the network and {address}, then run again."
        )
    return InputError(f"Failed while {doing} ({detail}). Check the URI and its settings.")


def status_of(error: BaseException) -> int:
    """The HTTP status that a client's error reports, or that fits it best."""
    if _s3_code(error) in _BAD_S3_TOKEN:
        return 401
    if answered := _answered_status(error):
        return answered
    # Drivers wrap any failure, even a lost connection, in FileNotFoundError.
    if error.__cause__ and (status := status_of(error.__cause__)) != 400:
        return status
    for kind in type(error).__mro__:
        for status, names in _STATUSES.items():
            if kind.__name__ in names.split():
                return status
    if isinstance(error, OSError):
        return 400 if isinstance(error, ValueError) else 503
    return status_of(error.__context__) if error.__context__ else 400  # as MLflow wraps errors


def _answered_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        found = [getattr(response, "status_code", None)]
    found += [getattr(error, name, None) for name in ("status_code", "status", "code")]
    return next((int(s) for s in found if isinstance(s, int) and 300 <= s < 600), None)


def _s3_code(error: BaseException) -> str | None:
    response = getattr(error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None
