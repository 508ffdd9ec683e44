"""Where a run finds MLflow. It is fixed when the run starts, whatever changes afterwards."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

import mlflow

from avgtasks.errors import InputError
from avgtasks.tracking import mlflow_private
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
_SAGEMAKER = "arn:"
_DEFAULT_URI = "sqlite:///mlflow.db"


@dataclass(frozen=True)
class Address:
    """Where a run finds MLflow, and how it signs in."""

    tracking_uri: str
    # None if the tracking server holds the registry too.
    registry_uri: str | None = None
    # None if MLflow's client takes them from the environment, as it usually does.
    credentials: Credentials | None = None
    # What stores read from the environment, such as S3 keys.
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Whether no tracking URI was set, so that this is only MLflow's default.
    is_default: bool = False

    @classmethod
    def of_process(cls) -> "Address":
        """Return the address that MLflow's client would use, had no recipe's code changed it."""
        with variables_lock():
            return _address_of_caller.get() or _ProcessAddress.saved or _read_from_mlflow()

    def with_tracking_uri(self, uri: str) -> "Address":
        return replace(self, tracking_uri=_absolute(uri), is_default=False)

    @property
    def environment(self) -> Mapping[str, str]:
        """What the environment has to say while MLflow or a store is called."""
        # SageMaker's plugin signs and routes by the process's tracking URI, not by the client's.
        if self.tracking_uri.startswith(_SAGEMAKER):
            return {**self.variables, _TRACKING: self.tracking_uri}
        return self.variables

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make this thread's calls go to this address's server and workspace, or else raise."""
        with block_variables(self.environment), mlflow_private.workspace_from_environment():
            for uri in (self.tracking_uri, self.registry_uri or ""):
                if uri.startswith(_SAGEMAKER) and uri != (routed_to := mlflow.get_tracking_uri()):
                    raise InputError(
                        f"SageMaker's plugin would send the requests for {uri} to {routed_to}. "
                        "Name one server: unset MLFLOW_REGISTRY_URI, and do not call "
                        "mlflow.set_tracking_uri with another."
                    )
            yield

    @property
    def public_uri(self) -> str | None:
        return _without_credentials(self.tracking_uri)

    @property
    def workspace(self) -> str | None:
        with variables_lock():
            own = original_variables().get(WORKSPACE, os.environ.get(WORKSPACE))
        return self.variables.get(WORKSPACE) or own or None

    def for_other_machines(self) -> dict[str, str]:
        """Return the parts of this address that are no secret, as a flow's parameters."""
        parts = {
            "tracking_uri": self.public_uri,
            "registry_uri": self.registry_uri and _without_credentials(self.registry_uri),
            "workspace": self.workspace,
        }
        return {name: value for name, value in parts.items() if value}


def _without_credentials(uri: str) -> str | None:
    """Return a URI without its credentials, or None if it would be of no use without them."""
    plain = re.sub(r"(?<=://)[^/]*@", "", uri)
    if plain.startswith(("http://", "https://", "sqlite:")):
        return plain
    # A database's URI may also have its password in the query.
    may_have_secret = plain != uri or "?" in plain
    return None if may_have_secret else plain


class _ProcessAddress:
    """The process's own address, saved for other threads while a recipe's code sees a run's."""

    saved: Address | None = None


# The address of the run whose code is executing in this thread.
_address_of_caller: ContextVar[Address | None] = ContextVar("address_of_caller", default=None)


def _absolute(uri: str) -> str:
    """Make a SQLite URI absolute, so that it survives a change of the working directory."""
    path = uri.removeprefix("sqlite:///")
    return uri if path == uri else f"sqlite:///{Path(path).absolute()}"


def _read_from_mlflow() -> Address:
    tracking, registry = mlflow.get_tracking_uri(), mlflow.get_registry_uri()
    # A connection block's variables may be in the environment just now, for another run.
    originals = original_variables()
    is_default = not mlflow.is_tracking_uri_set()
    if _TRACKING in originals and tracking == os.environ.get(_TRACKING):
        own, is_default = originals[_TRACKING] or _DEFAULT_URI, not originals[_TRACKING]
        tracking, registry = own, own if registry == tracking else registry
    if _REGISTRY in originals:
        registry = originals[_REGISTRY] or tracking
    return Address(
        _absolute(tracking),
        None if registry == tracking else _absolute(registry),
        is_default=is_default,
    )


class MlflowEnvGuard:
    """A context in which the recipe's code runs, with MLflow set to the run's address.

    On leaving, it undoes the code's changes to MLflow's settings. The code sees those changes
    again the next time that it runs, and nobody else does.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._changes = {_TRACKING: address.tracking_uri}

    @contextmanager
    def __call__(self) -> Iterator[None]:
        address = self._address
        with (
            block_variables(address.environment),
            mlflow_private.workspace_from_environment(),
            signed_in(address.credentials, only_at=address.tracking_uri),
        ):
            with variables_lock():
                outer = _ProcessAddress.saved
                _ProcessAddress.saved = outer or _read_from_mlflow()
                uris = mlflow.get_tracking_uri(), mlflow.get_registry_uri()
                before = _settings()
                os.environ.update(self._changes)
                if mlflow.get_tracking_uri() != self._changes[_TRACKING]:
                    mlflow.set_tracking_uri(self._changes[_TRACKING])
            token = _address_of_caller.set(address)
            try:
                yield
            finally:
                _address_of_caller.reset(token)
                with variables_lock():
                    self._changes |= dict(_settings().items() - before.items())
                    _restore(before, *uris)
                    _ProcessAddress.saved = outer


def _settings() -> dict[str, str]:
    """Return the variables that could send a run to another server or store."""
    names = [name for name in os.environ if name.startswith(("MLFLOW_", "AWS_"))]
    return {name: os.environ[name] for name in names if name != AUTH_VARIABLE}


def _restore(settings: dict[str, str], tracking_uri: str, registry_uri: str) -> None:
    """Put back the variables that `_settings` returned, and MLflow's two URIs."""

    def restore_variables() -> None:
        for name in _settings().keys() - settings.keys():
            del os.environ[name]
        os.environ.update(settings)

    restore_variables()
    # MLflow also keeps each URI in a global, which wins over the environment. That global was
    # either unset or this URI, so both are tried. Setting it also changes the environment.
    for read, write, uri in (
        (mlflow.get_tracking_uri, mlflow.set_tracking_uri, tracking_uri),
        (mlflow.get_registry_uri, mlflow.set_registry_uri, registry_uri),
    ):
        for value in (None, uri):
            if read() != uri:
                write(value)  # type: ignore[arg-type]
                restore_variables()
