"""Where a run finds MLflow. It is fixed when the run starts, whatever changes afterwards."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

import mlflow

from avgtasks.tracking.credentials import (
    AUTH_VARIABLE,
    Credentials,
    block_variables,
    original_variables,
    signed_in,
    variables_lock,
)

_TRACKING, _REGISTRY = "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"
WORKSPACE = "MLFLOW_WORKSPACE"


@dataclass(frozen=True)
class Address:
    tracking_uri: str
    # None where the registry is the tracking server's own.
    registry_uri: str | None = None
    # None where the process's own apply.
    credentials: Credentials | None = None
    # What stores read from the environment, such as S3 keys.
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Whether this is only MLflow's default, which nobody asked for.
    is_default: bool = False

    @classmethod
    def of_process(cls) -> "Address":
        """The address that MLflow's own client would use, had no recipe's code changed it."""
        with variables_lock():
            return _lent.get() or _hidden.address or _read_from_mlflow()

    def with_tracking_uri(self, uri: str) -> "Address":
        return replace(self, tracking_uri=_absolute(uri), is_default=False)

    @property
    def public_uri(self) -> str | None:
        return _public(self.tracking_uri)

    @property
    def workspace(self) -> str | None:
        with variables_lock():
            own = original_variables().get(WORKSPACE, os.environ.get(WORKSPACE))
        return self.variables.get(WORKSPACE) or own or None

    def for_other_machines(self) -> dict[str, str]:
        """What of this address a flow's parameters may hold, by their names. It has no secret."""
        parts = {
            "tracking_uri": self.public_uri,
            "registry_uri": self.registry_uri and _public(self.registry_uri),
            "workspace": self.workspace,
        }
        return {name: value for name, value in parts.items() if value}


def _public(uri: str) -> str | None:
    """A URI without its credentials, or None if it would be of no use without them."""
    plain = re.sub(r"(?<=://)[^/]*@", "", uri)
    if plain.startswith(("http://", "https://", "sqlite:")):
        return plain
    return plain if plain == uri and "?" not in plain else None


class _Hidden:
    """The process's address, while a recipe's code sees another."""

    address: Address | None = None


_hidden = _Hidden()
_lent: ContextVar[Address | None] = ContextVar("lent_address", default=None)


def _absolute(uri: str) -> str:
    path = uri.removeprefix("sqlite:///")
    return uri if path == uri else f"sqlite:///{Path(path).absolute()}"


def _read_from_mlflow() -> Address:
    tracking, registry = mlflow.get_tracking_uri(), mlflow.get_registry_uri()
    # A connection block's variables may be in the environment just now, for another run.
    if _REGISTRY in (originals := original_variables()):
        registry = originals[_REGISTRY] or tracking
    return Address(
        _absolute(tracking),
        None if registry == tracking else _absolute(registry),
        is_default=not mlflow.is_tracking_uri_set(),
    )


class MlflowEnvGuard:
    """Shows a run's address to the recipe's code, and takes back what that code changes.

    The code sees its own changes again the next time that it runs. Nobody else does.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._changes = {_TRACKING: address.tracking_uri}

    @contextmanager
    def __call__(self) -> Iterator[None]:
        address = self._address
        with (
            block_variables(address.variables),
            signed_in(address.credentials, only_at=address.tracking_uri),
        ):
            with variables_lock():
                outer = _hidden.address
                _hidden.address = outer or _read_from_mlflow()
                uris = mlflow.get_tracking_uri(), mlflow.get_registry_uri()
                before = _settings()
                os.environ.update(self._changes)
                if mlflow.get_tracking_uri() != self._changes[_TRACKING]:
                    mlflow.set_tracking_uri(self._changes[_TRACKING])
            token = _lent.set(address)
            try:
                yield
            finally:
                _lent.reset(token)
                with variables_lock():
                    self._changes |= dict(_settings().items() - before.items())
                    _restore(before, *uris)
                    _hidden.address = outer


def _settings() -> dict[str, str]:
    """The variables that could send a run to another server or store."""
    names = [name for name in os.environ if name.startswith(("MLFLOW_", "AWS_"))]
    return {name: os.environ[name] for name in names if name != AUTH_VARIABLE}


def _restore(settings: dict[str, str], tracking_uri: str, registry_uri: str) -> None:
    def restore_variables() -> None:
        for name in _settings().keys() - settings.keys():
            del os.environ[name]
        os.environ.update(settings)

    restore_variables()
    # MLflow also keeps each URI in a global, which wins. It was either unset or this URI.
    for read, write, uri in (
        (mlflow.get_tracking_uri, mlflow.set_tracking_uri, tracking_uri),
        (mlflow.get_registry_uri, mlflow.set_registry_uri, registry_uri),
    ):
        for value in (None, uri):
            if read() != uri:
                write(value)  # type: ignore[arg-type]
                restore_variables()
