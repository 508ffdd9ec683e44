"""Sharing the process's environment, the only place where stores look for their settings.

Calls that need the same variables run together, and the others wait for their turn. Runs whose
connection block has no `environment` all need none, so they never wait for each other.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from mlflow.tracking.request_auth import registry
from mlflow.tracking.request_auth.abstract_request_auth_provider import RequestAuthProvider
from requests import PreparedRequest
from requests.auth import HTTPBasicAuth


class Overlay:
    """Variables that are set for as long as any thread needs them."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._variables: Mapping[str, str] = {}
        self._users = 0
        # What each variable that is set now was before.
        self.originals: dict[str, str | None] = {}

    @contextmanager
    def applied(self, variables: Mapping[str, str]) -> Iterator[None]:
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
                    self._take_back()
                    self.changed.notify_all()

    def _take_back(self) -> None:
        for name, value in self.originals.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self.originals = {}


_blocks = Overlay()


def block_variables(variables: Mapping[str, str]) -> AbstractContextManager[None]:
    """Have a block's variables set, and no other block's."""
    return _blocks.applied(variables)


def variables_lock() -> threading.Condition:
    """A lock under which no block's variables come or go."""
    return _blocks.changed


def original_variables() -> Mapping[str, str | None]:
    """The process's own values of the variables that a block has set just now."""
    return _blocks.originals


AUTH_VARIABLE = "MLFLOW_TRACKING_AUTH"
_PROVIDER = "avgtasks"
Auth = Callable[[PreparedRequest], PreparedRequest]


@dataclass(frozen=True)
class Credentials:
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)

    def sign(self, request: PreparedRequest) -> None:
        # A block may hold the password alone, and leave the name to the worker.
        username = self.username or os.environ.get("MLFLOW_TRACKING_USERNAME")
        password = self.password or os.environ.get("MLFLOW_TRACKING_PASSWORD")
        if (self.username or self.password) and username and password:
            HTTPBasicAuth(username.encode(), password.encode())(request)
        elif self.token:
            request.headers["Authorization"] = f"Bearer {self.token}"


# The caller's credentials, and the one server that may see them, if they are so limited.
_caller: ContextVar[tuple[Credentials, str | None] | None] = ContextVar("caller", default=None)
_provider_named = Overlay()


@contextmanager
def signed_in(credentials: Credentials | None, only_at: str | None = None) -> Iterator[None]:
    """Sign this thread's requests to MLflow, or just those to the server at `only_at`."""
    if credentials is None:
        yield
        return
    token = _caller.set((credentials, only_at))
    try:
        with _provider_named.applied({AUTH_VARIABLE: _PROVIDER}):
            yield
    finally:
        _caller.reset(token)


def _server(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2].lower()


class _Provider(RequestAuthProvider):
    def get_name(self) -> str:
        return _PROVIDER

    def get_auth(self) -> Auth | None:
        displaced = _provider_named.originals.get(AUTH_VARIABLE)
        other: Auth | None = registry.fetch_auth(displaced) if displaced else None
        if (caller := _caller.get()) is None:
            return other
        credentials, only_at = caller

        def sign(request: PreparedRequest) -> PreparedRequest:
            if only_at is None or _server(request.url or "") == _server(only_at):
                credentials.sign(request)
            return other(request) if other else request

        return sign


registry._request_auth_provider_registry.register(_Provider)
