"""Reaching MLflow: an explicit client, a quick check of the address, and plain errors."""

import functools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import mlflow
import requests
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request

from avgtasks.errors import AvgtasksError, InputError, UnavailableError, redact

T = TypeVar("T")
_CREATE_PAUSES = (1, 4, 16)
_CHECK_PAUSES = (0.5, 1.5, 0)
_CHECK_TIMEOUT_SECONDS = 4
_SET_URI = "Set MLFLOW_TRACKING_URI to the server or database that holds your runs."
_CREDENTIALS = (
    "Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
)


def tracking_uri() -> str:
    uri: str = mlflow.get_tracking_uri()
    path = uri.removeprefix("sqlite:///")
    return uri if path == uri else f"sqlite:///{Path(path).absolute()}"


def client() -> MlflowClient:
    return _client(tracking_uri(), mlflow.get_registry_uri())


@functools.cache
def _client(uri: str, registry_uri: str) -> MlflowClient:
    if registry_uri.startswith(("databricks-uc", "uc:")):
        raise InputError(
            "Unity Catalog cannot search versions by tag, so a rerun could not find its version. "
            "Set MLFLOW_REGISTRY_URI to another MLflow registry."
        )
    if re.fullmatch(r"[\w.-]+:\d+(/.*)?", uri):
        raise InputError(f"MLFLOW_TRACKING_URI is {uri}. Put http:// or https:// in front.")
    # MLflow would create an empty store, and then report that the run does not exist.
    path = uri.removeprefix("sqlite:///").partition("?")[0]
    if ":" not in path and not uri.startswith("databricks") and not Path(path).exists():
        raise InputError(f"There is no MLflow store at {path}. {_SET_URI}")
    if uri.startswith(("http://", "https://")):
        _check_reachable(uri)
    with explained("opening the store"):
        return MlflowClient(uri, registry_uri)


def _check_reachable(uri: str) -> None:
    """MLflow's own retries would take four minutes to report a wrong address."""
    for pause in _CHECK_PAUSES:
        try:
            http_request(
                get_default_host_creds(uri),
                "/health",
                "GET",
                max_retries=0,
                retry_codes=(),
                timeout=_CHECK_TIMEOUT_SECONDS,
            )
        except MlflowException as error:
            cause = root_cause(error)
            time.sleep(pause)
        else:
            return
    raise UnavailableError(
        redact(f"MLflow does not answer at {uri} ({cause}). Start it, or fix MLFLOW_TRACKING_URI.")
    )


def root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error) or type(error).__name__


def is_missing(error: MlflowException) -> bool:
    return bool(error.error_code == "RESOURCE_DOES_NOT_EXIST")


def refused(doing: str, status: int, detail: str) -> AvgtasksError:
    message = redact(f"MLflow failed while {doing}: {detail[:400].rstrip('.')}.")
    if status in (401, 403):
        return AvgtasksError(f"{message} {_CREDENTIALS}")
    if status >= 500 or status in (408, 429):
        return UnavailableError(f"{message} Check the server and its store, then run again.")
    if status == 404 and "!= 200" in detail:
        return InputError(redact(f"{tracking_uri()} is not an MLflow server. {_SET_URI}"))
    return InputError(f"{message} Correct that, then run again.")


def create(doing: str, call: Callable[[], T], existing: Callable[[], T | None] = lambda: None) -> T:
    """MLflow retries no call that creates something, as it may have worked and lost its reply.

    `existing` finds what such a call made; without it, a retry can leave an empty twin.
    """
    pauses = list(_CREATE_PAUSES)
    while True:
        try:
            with explained(doing):
                return call()
        except AvgtasksError as error:
            transient = isinstance(error, UnavailableError) and bool(pauses)
            time.sleep(pauses.pop(0) if transient else 0)
            with explained(doing):
                if (found := existing()) is not None:
                    return found
            if not transient:
                raise


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn the failures of MLflow and of its stores into our own, without credentials."""
    try:
        yield
    except MlflowException as error:
        raise refused(doing, error.get_http_status_code(), str(error.message)) from None
    except requests.RequestException as error:
        status = 503 if error.response is None else error.response.status_code
        raise refused(doing, status, str(error)) from None
    except Exception as error:
        library = type(error).__module__.partition(".")[0]
        if library not in ("botocore", "boto3", "sqlalchemy", "urllib3"):
            raise
        raise refused(doing, 503, str(error)) from None
