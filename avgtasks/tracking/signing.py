"""Signing requests to MLflow with one run's credentials, which never enter the environment.

MLflow's client takes credentials only from the environment, or from a request auth provider that
the environment names. The provider here answers with those of the run that is calling.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from mlflow.tracking.request_auth import registry
from mlflow.tracking.request_auth.abstract_request_auth_provider import RequestAuthProvider
from requests import PreparedRequest
from requests.auth import HTTPBasicAuth

from avgtasks.tracking.environment import Overlay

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
