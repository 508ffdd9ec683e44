"""A merge's base: opening it, and telling it apart from the inputs."""

import os
from collections.abc import Callable
from typing import TypeVar

from avgtasks import storage
from avgtasks.discovery.series import Series
from avgtasks.storage.failures import MissingError

T = TypeVar("T")


def open_base(uri: str, open_uri: Callable[[str], T]) -> T:
    """Open the base. If it is missing, the error says that it is the base, and how to name one."""
    try:
        return open_uri(uri)
    except MissingError as error:
        is_path = storage.scheme_of(uri) in storage.SCHEMES
        hint = " For a model on the Hugging Face Hub, write hf://ORG/REPO." if is_path else ""
        raise MissingError(f"The base is missing: {error}{hint}") from None


def set_aside_base(series: Series, base: str) -> None:
    """Leave out the base where a folder or a glob gave it. One that was named stays an input."""
    place = _place(base)
    for listed in [each for each in series.listed if _place(each.uri) == place]:
        if listed.named:
            series.notices.append(f"The base is also an input, as it was named: {listed.uri}.")
        else:
            series.skip([listed], "it is the base")
            series.notices.append(f"Left out of the inputs, as it is the base: {listed.uri}.")


def _place(uri: str) -> str:
    return uri.rstrip("/") if storage.scheme_of(uri) else os.path.realpath(uri)
