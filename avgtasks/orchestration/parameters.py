"""Keeping secrets out of the parameters that Prefect stores."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Flow

from avgtasks.errors import InputError, listing
from avgtasks.redaction import masked, secrets_in

P = ParamSpec("P")
R = TypeVar("R")


class _MaskingFlow(Flow[P, R]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return dict(masked(super().serialize_parameters(parameters)))


def masking_flow(name: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Make a flow whose runs have their parameters on record without secrets."""
    return lambda function: _MaskingFlow(function, name=name, persist_result=False)


def check_storable(parameters: dict[str, Any], needed_by: str) -> None:
    """Raise if parameters that a worker has to get unmasked hold a secret."""
    if keys := dict.fromkeys(key.removeprefix("recipe.") for key, _ in secrets_in(parameters)):
        raise InputError(
            f"{needed_by} stores its recipe in Prefect, and there is a password or a token in "
            f"{listing(keys)}. Put it in the `environment` of an MLflow Connection block, name "
            "that with --connection, and have your code read the variable. A command can pass it "
            """on as in: sh -c 'python eval.py "$1" --api-key "$API_KEY"' sh {path}\n"""
            "If it is no secret, give its flag or key another name."
        )
