"""Applying a connection block's credentials and environment variables to one run's calls.

Several runs may share a process, each with a block of its own.

- Stores read their settings, such as S3 keys, only from the environment. So calls that need the
  same variables run together, and the others wait for their turn. Runs whose block has no
  `environment` never wait for each other.
- MLflow's own password or token never enters the environment. `AuthProvider` signs each request
  with the credentials of the run that sends it.

MLflow imports this module as a plugin in every program that uses any auth provider. Keep its
imports light.
"""

import functools
import importlib.metadata
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from mlflow.tracking.request_auth.abstract_request_auth_provider import RequestAuthProvider
from requests import PreparedRequest
from requests.auth import HTTPBasicAuth

from avgtasks.errors import AvgtasksError

# MLflow signs requests with the auth provider that this variable names.
AUTH_VARIABLE = "MLFLOW_TRACKING_AUTH"
_PROVIDER_NAME = "avgtasks"
_PLUGIN_GROUP = "mlflow.request_auth_provider"


class _SharedVariables:
    """Environment variables that stay set for as long as any thread needs them."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._variables: Mapping[str, str] = {}
        self._users = 0
        # The earlier value of each variable that is set now.
        self.originals: dict[str, str | None] = {}

    @contextmanager
    def applied(self, variables: Mapping[str, str]) -> Iterator[None]:
        """Set these variables, once no thread needs different ones."""
        with self.changed:
            self.changed.wait_for(lambda: not self._users or self._variables == variables)
            if not self._users:
                self._variables = variables
                self.originals = {name: os.environ.get(name) for name in variables}
                os.environ.update(variables)
            self._users += 1
        try:
            yield
        finally:
            with self.changed:
                self._users -= 1
                if not self._users:
                    self._restore()
                    self.changed.notify_all()

    def _restore(self) -> None:
        for name, value in self.originals.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self.originals = {}


_block_variables = _SharedVariables()
_auth_variable = _SharedVariables()


def block_variables(variables: Mapping[str, str]) -> AbstractContextManager[None]:
    """Return a context in which one block's variables are set, and no other block's."""
    return _block_variables.applied(variables)


def variables_lock() -> threading.Condition:
    """Return the lock under which no block's variables come or go."""
    return _block_variables.changed


def original_variables() -> Mapping[str, str | None]:
    """Return the process's own values of the variables that a block has set just now."""
    return _block_variables.originals


@dataclass(frozen=True)
class Credentials:
    """A user name and password, or a token, for an MLflow server."""

    username: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)

    def sign(self, request: PreparedRequest) -> None:
        # A block may hold the password alone, and leave the name to the worker.
        username = self.username or os.environ.get("MLFLOW_TRACKING_USERNAME")
        password = self.password or os.environ.get("MLFLOW_TRACKING_PASSWORD")
        has_own_login = self.username or self.password
        if has_own_login and username and password:
            HTTPBasicAuth(username.encode(), password.encode())(request)
        elif self.token:
            request.headers["Authorization"] = f"Bearer {self.token}"


# The caller's credentials, and the one server that may see them, if they are so limited.
_caller: ContextVar[tuple[Credentials, str | None] | None] = ContextVar("caller", default=None)


@contextmanager
def signed_in(credentials: Credentials | None, only_at: str | None = None) -> Iterator[None]:
    """Sign this thread's requests to MLflow, or just those to the server at `only_at`."""
    if credentials is None:
        yield
        return
    _check_plugin_is_installed()
    token = _caller.set((credentials, only_at))
    try:
        with _auth_variable.applied({AUTH_VARIABLE: _PROVIDER_NAME}):
            yield
    finally:
        _caller.reset(token)


@functools.cache
def _check_plugin_is_installed() -> None:
    """Raise if MLflow cannot find `AuthProvider`. It would warn, and use the worker's account."""
    if not importlib.metadata.entry_points(group=_PLUGIN_GROUP, name=_PROVIDER_NAME):
        raise AvgtasksError(
            "MLflow cannot use a connection block's credentials, because this copy of avgtasks "
            "is not installed as a package, or was updated in place. Install it again with pip."
        )


class AuthProvider(RequestAuthProvider):
    """The plugin that signs requests inside `signed_in`. pyproject.toml has its entry point."""

    def get_name(self) -> str:
        return _PROVIDER_NAME

    def get_auth(self) -> Callable[[PreparedRequest], PreparedRequest] | None:
        from avgtasks.tracking.mlflow_private import auth_of_provider  # late: it imports storage

        # A provider that the user has named, such as one for a gateway, still signs every request.
        users_provider = _auth_variable.originals.get(AUTH_VARIABLE)
        users_auth = auth_of_provider(users_provider) if users_provider else None
        if (caller := _caller.get()) is None:
            return users_auth
        credentials, only_at = caller

        def sign(request: PreparedRequest) -> PreparedRequest:
            if only_at is None or _server_of(request.url or "") == _server_of(only_at):
                credentials.sign(request)
            return users_auth(request) if users_auth else request

        return sign


def _server_of(url: str) -> tuple[str, str]:
    """Return a URL's scheme, and its host with the port."""
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2].lower()
