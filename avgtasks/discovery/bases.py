"""A merge's base: opening it, and telling it apart from the inputs."""

import os
from collections.abc import Callable
from typing import TypeVar

from avgtasks import storage
from avgtasks.discovery.series import Listed, Series
from avgtasks.engine.digests import tensors_in
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.storage.failures import MissingError

T = TypeVar("T")
THE_BASE = "it is the base"


def open_base(uri: str, open_uri: Callable[[str], T]) -> T:
    """Open the base. If it is missing, the error says that it is the base, and how to name one."""
    try:
        return open_uri(uri)
    except MissingError as error:
        is_path = storage.scheme_of(uri) in storage.SCHEMES
        hint = " For a model on the Hugging Face Hub, write hf://ORG/REPO." if is_path else ""
        raise MissingError(f"The base is missing: {error}{hint}") from None


def set_aside_base(series: Series, base: Checkpoint) -> None:
    """Leave out the base's own files where a folder or a glob gave them, before order matters."""
    place = _place(base.name)
    for listed in list(series.listed):
        own = _place(listed.uri)
        is_related = f"{own}/".startswith(f"{place}/") or place.startswith(f"{own}/")
        if is_related and _is_the_base(listed, base) and not listed.named:
            series.skip([listed], THE_BASE)
            series.notices.append(left_out_notice(listed.uri))


def left_out_notice(uri: str) -> str:
    return f"Left out of the inputs, as {THE_BASE}: {uri}."


def _is_the_base(listed: Listed, base: Checkpoint) -> bool:
    """Whether its weights are in the base's files. Raises if the base is only a part of it."""
    if (checkpoint := listed.header()) is None:
        return False
    ours, theirs = _weight_files(checkpoint), _weight_files(base)
    if theirs < ours:
        raise InputError(
            f"{listed.uri} looks like one checkpoint of several parts, but it holds the base. "
            f"Name the fine-tunes in it, or use the glob {listed.uri.rstrip('/')}/*."
        )
    return ours == theirs


def _weight_files(checkpoint: Checkpoint) -> set[str]:
    tensors = (t for weights in checkpoint.sections.values() for t in tensors_in(weights).values())
    names = {source.name for tensor in tensors for source, _ in tensor.extents()}
    return set(map(_place, names))


def _place(uri: str) -> str:
    return uri.rstrip("/") if storage.scheme_of(uri) else os.path.realpath(uri)
