"""Matching a model's keys to the names in a set of weights."""

from collections.abc import Collection

from avgtasks.engine.key_prefixes import wrapper_prefix
from avgtasks.engine.names import clean_keys
from avgtasks.engine.states import State
from avgtasks.engine.tied_weights import group_by_memory
from avgtasks.errors import MismatchError, listing
from avgtasks.formats.sections import is_extra_state


def match_keys(expected: State, given: State, name: str, origin: str) -> dict[str, str]:
    """Map each key of a model's state dict to its name in `given`. Raises unless all of them fit.

    Of keys that the model ties, `given` needs only one. For messages, `name` is what the weights
    are called, and `origin` is where the model comes from.
    """
    cleaned = clean_keys(expected)
    prefix = wrapper_prefix(given.keys(), cleaned)
    names = {key: prefix + clean for key, clean in zip(expected, cleaned, strict=True)}
    problems = [f"{key!r} is not in the model" for key in given.keys() - names.values()]
    for group in group_by_memory(expected):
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
    """Return the error for weights that do not fit a model."""
    problem = f"{name} does not fit the model from {origin}: {listing(sorted(problems))}"
    error = MismatchError(f"{problem}. Check model.factory, its args and average.section.")
    error.problem = problem
    return error
