"""One run's client of MLflow: quick checks of the server, retries, and plain errors."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import requests
import tenacity
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from avgtasks.errors import AvgtasksError, InputError, UnavailableError, root_cause
from avgtasks.tracking import mlflow_private
from avgtasks.tracking.address import Address
from avgtasks.tracking.credentials import signed_in
from avgtasks.utils.progress import waiting_for

T = TypeVar("T")
_PING_SECONDS = 4
# A call that fails after this long has used up MLflow's retries, so the server is probably down.
_SLOW_FAILURE_SECONDS = 45
# An error page from a gateway can be very long.
_DETAIL_CHARACTERS = 400
_ID_OF_NO_MODEL = "m-" + "0" * 32
# The errors of these libraries come through MLflow's client unchanged.
_STORE_LIBRARIES = ("botocore", "boto3", "sqlalchemy", "urllib3")
_SET_URI = "Set MLFLOW_TRACKING_URI to the server or database that holds your runs."
_CREDENTIALS = (
    "Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
)


class Connection:
    """A client of MLflow at one address. It is opened on first use."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._lock = threading.Lock()
        self._client: MlflowClient | None = None

    @contextmanager
    def client(self, doing: str) -> Iterator[MlflowClient]:
        """Yield the client, signed in. An error inside says that it came while `doing` this."""
        with self.calling(doing):
            with self._lock:
                client = self._client = self._client or _open(self.address)
            yield client

    def check(self) -> None:
        """Raise if the address is wrong."""
        with self.client("opening the store"):
            return

    @contextmanager
    def calling(self, doing: str) -> Iterator[None]:
        """Sign in, and turn the failures of MLflow and of its stores into our own."""
        started = time.monotonic()
        try:
            with (
                waiting_for(f"MLflow, {doing}"),
                self.address.applied(),
                signed_in(self.address.credentials),
            ):
                yield
        except MlflowException as error:
            if error.error_code == "ENDPOINT_NOT_FOUND":
                raise _missing_endpoint_error(
                    self.address.tracking_uri, str(error.message)
                ) from None
            if time.monotonic() - started > _SLOW_FAILURE_SECONDS:
                self._client = None  # so that the next call starts with a ping, which fails sooner
            raise _error_for_status(doing, error.get_http_status_code(), _detail(error)) from None
        except requests.RequestException as error:
            reply = error.response
            status = HTTPStatus.SERVICE_UNAVAILABLE if reply is None else reply.status_code
            raise _error_for_status(doing, status, str(error)) from None
        except Exception as error:
            if type(error).__module__.partition(".")[0] not in _STORE_LIBRARIES:
                raise
            raise _error_for_status(doing, HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None

    def repository(self, location: str) -> Any:
        """Return MLflow's client of the artifact store at a location. Use it inside `calling`."""
        return mlflow_private.repository_at(location, self.address.tracking_uri)

    def create(
        self,
        doing: str,
        call: Callable[[MlflowClient], T],
        existing: Callable[[], T | None] = lambda: None,
    ) -> T:
        """Make a call that creates something, and retry it, which MLflow's client does not.

        A failed call may have worked and only lost its reply. `existing` finds what it made.
        Without that, a retry can leave an empty duplicate.
        """
        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(UnavailableError),
            wait=tenacity.wait_exponential(exp_base=4),
            stop=tenacity.stop_after_attempt(4),
            reraise=True,
        )
        try:
            for attempt in attempts:
                is_retry = attempt.retry_state.attempt_number > 1
                if is_retry and (found := existing()) is not None:
                    return found
                with attempt, self.client(doing) as client:
                    created = call(client)
        except AvgtasksError:
            if (found := existing()) is None:
                raise
            return found
        return created


def _open(address: Address) -> MlflowClient:
    """Return a client, or raise at once if the address cannot work."""
    uri, registry_uri = address.tracking_uri, address.registry_uri or address.tracking_uri
    is_host_and_port = re.fullmatch(r"[\w.-]+:\d+(/.*)?", uri)
    if is_host_and_port:
        raise InputError(f"MLFLOW_TRACKING_URI is {uri}. Put http:// or https:// in front.")
    # MLflow would create an empty store, and then report that the run does not exist.
    path = uri.removeprefix("sqlite:///").partition("?")[0]
    is_on_disk = ":" not in path and not uri.startswith("databricks")
    if is_on_disk and not Path(path).exists():
        raise InputError(f"There is no MLflow store at {path}. {_SET_URI}")
    # One server for both is pinged once, and the message names MLFLOW_TRACKING_URI.
    for server, name in {registry_uri: "MLFLOW_REGISTRY_URI", uri: "MLFLOW_TRACKING_URI"}.items():
        try:
            if is_server(server):
                _ping(server)
        except MlflowException as error:
            problem = f"MLflow does not answer at {server} ({root_cause(error)})"
            raise UnavailableError(f"{problem}. Start it, or fix {name}.") from None
    return MlflowClient(uri, registry_uri)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(MlflowException),
    wait=tenacity.wait_incrementing(start=0.5, increment=1),
    stop=tenacity.stop_after_attempt(3),
    reraise=True,
)
def _ping(uri: str) -> None:
    """Ask for the server's health. MLflow's own retries would take four minutes to give up."""
    mlflow_private.get_from_server(
        uri, "/health", max_retries=0, retry_codes=(), timeout=_PING_SECONDS
    )


@contextmanager
def best_effort() -> Iterator[None]:
    """Turn an error into a warning, for steps that a run can do without, such as a deletion."""
    try:
        yield
    except AvgtasksError as error:
        logging.getLogger("avgtasks").warning("Warning: %s The run goes on without that.", error)


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def is_missing(error: MlflowException) -> bool:
    return bool(error.error_code == "RESOURCE_DOES_NOT_EXIST")


def every_page(search: Callable[..., Any], *args: Any, **options: Any) -> Iterator[Any]:
    """Yield every result of one of MLflow's paged searches."""
    token = None
    while True:
        page = search(*args, **options, page_token=token)
        yield from page
        if not (token := page.token):
            return


def _missing_endpoint_error(uri: str, detail: str) -> InputError:
    if "logged-models" not in detail:
        return InputError(f"{uri} is not an MLflow server. {_SET_URI}")
    return InputError(
        f"The server at {uri} has no logged models, in which avgtasks stores its results. "
        "MLflow 2 and Azure ML lack them. Use an MLflow 3 server, or `avgtasks average`, "
        "which needs none."
    )


def _detail(error: MlflowException) -> str:
    """Return why a call failed."""
    # If no reply came, MLflow's message buries the reason under the URL and its retries.
    if isinstance(error.__context__, requests.ConnectionError | requests.Timeout):
        return f"it does not answer ({root_cause(error)})"
    return str(error.message)


def _error_for_status(doing: str, status: int, detail: str) -> AvgtasksError:
    """Return the error for an HTTP status, with advice on what to do."""
    message = f"MLflow failed while {doing}: {detail[:_DETAIL_CHARACTERS].rstrip('.')}."
    if status == HTTPStatus.UNAUTHORIZED:
        return AvgtasksError(f"{message} {_CREDENTIALS}")
    if status == HTTPStatus.FORBIDDEN:
        return AvgtasksError(f"{message} {_CREDENTIALS} Check that account's permissions too.")
    is_busy = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    if is_busy or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return UnavailableError(f"{message} Check the server and its store, then run again.")
    return InputError(f"{message} Correct that, then run again.")


def check_registry_kind(address: Address) -> None:
    """Raise if the address names a registry that lacks what avgtasks needs. Runs can be read."""
    if (address.registry_uri or address.tracking_uri).startswith(("databricks", "uc:")):
        raise InputError(
            "avgtasks cannot use a registry on Databricks: Unity Catalog cannot search versions by "
            "tag, and the workspace registry has no aliases. Set MLFLOW_REGISTRY_URI to the "
            "database of an open-source MLflow registry, or write a file with `avgtasks average`."
        )


def check_can_register(connection: Connection, name: str) -> None:
    """Raise if MLflow could not register a result. This writes nothing, and precedes the work."""
    check_registry_kind(connection.address)
    with connection.client("asking for logged models") as client:
        try:
            client.get_logged_model(_ID_OF_NO_MODEL)
        except MlflowException as error:
            is_down = error.get_http_status_code() >= HTTPStatus.INTERNAL_SERVER_ERROR
            if is_down or error.error_code == "ENDPOINT_NOT_FOUND":
                raise
        if client.get_prompt(name):
            raise InputError(
                f"{name!r} is the name of a prompt in MLflow's registry, and a model cannot share "
                "it. Choose another register.name."
            )
    registry = connection.address.registry_uri
    if registry and is_server(registry) and not _shares_database(connection, registry):
        raise InputError(
            f"The registry at {registry} is a server with a database of its own. It registers "
            f"only models that were logged there, not at {connection.address.tracking_uri}. "
            "Unset MLFLOW_REGISTRY_URI, or set it to the registry's database."
        )


def _shares_database(connection: Connection, registry: str) -> bool:
    """Whether the registry's server knows the tracking server's newest experiment."""
    with connection.client("comparing the registry with the tracking server") as client:
        for ours in client.search_experiments(max_results=1):
            try:
                theirs = MlflowClient(registry, registry).get_experiment(ours.experiment_id)
            except MlflowException as error:
                if not is_missing(error):
                    raise
                return False
            return bool(theirs.creation_time == ours.creation_time)
    return True
