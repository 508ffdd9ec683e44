"""Lining up a model's keys with the names in a set of weights."""

from __future__ import annotations

import os
from collections.abc import Collection

from avgtasks.engine.names import clean_keys
from avgtasks.engine.states import State
from avgtasks.errors import MismatchError, listing
from avgtasks.formats.sections import is_extra_state
from avgtasks.utils.lazy import torch


def match_keys(expected: State, given: State, name: str, origin: str) -> dict[str, str]:
    """The name in `given` of each key of a model's state. Raises unless they fit exactly.

    Of keys that the model ties, one will do.
    """
    cleaned = clean_keys(expected)
    prefix = wrapper_prefix(given.keys(), cleaned)
    names = {key: prefix + clean for key, clean in zip(expected, cleaned, strict=True)}
    problems = [f"{key!r} is not in the model" for key in given.keys() - names.values()]
    for group in tied_groups(expected):
        present = [names[key] for key in group if names[key] in given]
        if not present:
            problems.append(f"{names[group[0]]!r} is missing")
            continue
        names |= {key: present[0] for key in group if names[key] not in given}
        if is_extra_state(present[0]):
            continue
        shape = tuple(expected[group[0]].shape)
        for other in present:
            if tuple(given[other].shape) != shape:
                problems.append(f"{other!r} is {tuple(given[other].shape)}, not {shape}")
    if problems:
        raise misfit(name, origin, problems)
    return names


def misfit(name: str, origin: str, problems: Collection[str]) -> MismatchError:
    return MismatchError(
        f"{name} does not fit the model from {origin}: {listing(sorted(problems))}. "
        "Check model.factory, its args and average.section."
    )


def tied_groups(state: State) -> list[list[str]]:
    """The keys of a live state, grouped by the tensor that they share."""
    groups: dict[object, list[str]] = {}
    for key, value in state.items():
        identity: object = key
        if isinstance(value, torch.Tensor) and value.numel():
            identity = value.device, value.data_ptr(), value.shape, value.stride()
        groups.setdefault(identity, []).append(key)
    return list(groups.values())


def wrapper_prefix(theirs: Collection[str], ours: Collection[str]) -> str:
    """The prefix that best explains their names, such as a LightningModule's `net.`."""
    shared = os.path.commonprefix([key.split(".")[:-1] for key in theirs])
    prefixes = ["".join(f"{part}." for part in shared[:end]) for end in range(len(shared) + 1)]
    return max(prefixes, key=lambda prefix: sum(prefix + key in theirs for key in ours))
