"""From the paths and state dicts that a caller gives to a series."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from avgtasks import storage
from avgtasks.discovery.inputs import series_at
from avgtasks.discovery.series import Listed, Series
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.states import as_checkpoint
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.opening import open_checkpoint
from avgtasks.utils import limits

StrPath = str | os.PathLike[str]
Input = StrPath | Mapping[str, Any]


def series_of(
    inputs: Input | Iterable[Input],
    step_format: str | None,
    open_uri: storage.OpenUri,
    *,
    whole_folders: bool,
    final_models: bool = False,
) -> tuple[Series, list[Listed]]:
    """The series, and its checkpoints in the order given."""
    is_one = isinstance(inputs, str | os.PathLike | Mapping) or hasattr(inputs, "state_dict")
    items: list[Any] = [inputs] if is_one else list(inputs)  # type: ignore[arg-type]
    if all(isinstance(item, str | os.PathLike) for item in items):
        paths = [os.fspath(item) for item in items]
        return series_at(
            paths,
            step_format,
            whole_folders=whole_folders,
            final_models=final_models,
            open_uri=open_uri,
        )
    if step_format:
        raise InputError("State dicts have no names, and are taken as given. Remove step_format.")
    limits.check("The input", "the number of checkpoints", len(items), limits.INPUTS)
    checkpoints = [open_input(item, f"state dict {at}", open_uri) for at, item in enumerate(items)]
    _refuse_views_of_one_model(items, checkpoints)
    listed = [
        Listed(checkpoint.name, "", functools.partial(_itself, checkpoint), named=True)
        for checkpoint in checkpoints
    ]
    return Series(listed=listed, basis="the inputs as they were given", settled=True), list(listed)


def open_input(item: object, name: str, open_uri: storage.OpenUri) -> Checkpoint:
    """One checkpoint, from a path, a URI or a state dict. `name` is for a state dict."""
    if isinstance(item, str | os.PathLike):
        return open_checkpoint(open_uri(os.fspath(item)))
    if not isinstance(item, Mapping):
        remedy = "Pass its state_dict()." if hasattr(item, "state_dict") else "Pass one of those."
        raise InputError(f"A {type(item).__name__} is neither a path nor a state dict. {remedy}")
    checkpoint = as_checkpoint(item, name)
    if not tensors_in(checkpoint.sections[()]):
        raise InputError(f"{name} holds no tensors. Pass a model's state_dict().")
    return checkpoint


def _itself(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint


def _refuse_views_of_one_model(items: Sequence[Any], checkpoints: Sequence[Checkpoint]) -> None:
    """Raise if two state dicts were taken from one model without a copy, and so are the same."""
    first_with: dict[object, tuple[Any, str]] = {}
    for item, checkpoint in zip(items, checkpoints, strict=True):
        if isinstance(item, Mapping):
            tensors = [item[key] for key in tensors_in(checkpoint.sections[()])]
            # A conversion such as `.float()` copies the counters, and nothing else.
            weights = [tensor for tensor in tensors if tensor.dim()]
            memory = tuple(tensor.data_ptr() for tensor in weights or tensors)
            other, name = first_with.setdefault(memory, (item, checkpoint.name))
            if other is not item:
                raise InputError(
                    f"{name} and {checkpoint.name} share their memory, so both hold the model's "
                    "latest weights. Keep copy.deepcopy(model.state_dict()) each time."
                )
