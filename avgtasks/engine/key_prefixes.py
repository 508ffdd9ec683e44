"""Matching the keys of two state dicts that differ by a prefix, such as `model.` or `net.`.

Every match is found in one way: list the keys below each dotted prefix (`_keys_by_prefix`), and
intersect the lists of the two sides (`_shared_keys`). The public functions differ only in which
prefixes they try and which matches they take. A prefix is empty or ends with a dot.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from avgtasks.errors import MismatchError
from avgtasks.formats.boxes import Shape

Shapes = Mapping[str, Shape]
# For each prefix, the keys that start with it, with the prefix removed.
_KeysByPrefix = Mapping[str, set[str]]

# Each prefix of a model is tried against each of its base, so only the likely ones are. A wrapper
# is a few levels deep at most, and has more keys below it than any one layer does.
_DEEPEST_WRAPPER = 5
_PREFIXES_TRIED = 12
# Two unrelated heads may well have a few layers with the same names and shapes.
_FEWEST_KEYS_IN_ANOTHER_WRAPPER = 8
# Each row has an ending, its usual spelling, and a key that the same module must have for the
# ending to mean that. They cover old LayerNorms, weight norm, pruning and parametrisations.
_ALTERNATIVE_ENDINGS = (
    ("gamma", "weight", "beta"),
    ("beta", "bias", "gamma"),
    ("weight_g", "parametrizations.weight.original0", "weight_v"),
    ("weight_v", "parametrizations.weight.original1", "weight_g"),
    ("weight_orig", "weight", "weight_orig"),
    ("parametrizations.weight.original", "weight", "parametrizations.weight.original"),
)
_ENDINGS = tuple(ending for ending, _, _ in _ALTERNATIVE_ENDINGS)


def _keys_by_prefix(keys: Iterable[str]) -> _KeysByPrefix:
    """Return every dotted prefix of the keys, the empty one included, with the keys below it."""
    below = defaultdict(set)
    for key in keys:
        below[""].add(key)
        prefix = ""
        for part in key.split(".")[:-1]:
            prefix += f"{part}."
            below[prefix].add(key.removeprefix(prefix))
    return below


def _shared_keys(ours: _KeysByPrefix, theirs: _KeysByPrefix) -> Iterator[tuple[str, str, set[str]]]:
    """Yield each pair of prefixes that have keys in common, with those keys."""
    for our_prefix, our_keys in ours.items():
        for their_prefix, their_keys in theirs.items():
            shared = our_keys & their_keys
            if our_prefix and their_prefix:  # any two layers have a bare `weight` in common
                shared = {key for key in shared if "." in key}
            if shared:
                yield our_prefix, their_prefix, shared


def find_under_prefixes(names: Iterable[str], keys: Iterable[str]) -> dict[str, set[str]]:
    """Return each prefix for which some `prefix + name` is among `keys`, with those names."""
    matches = _shared_keys({"": set(names)}, _keys_by_prefix(keys))
    return {prefix: shared for _, prefix, shared in matches}


def wrapper_prefix(keys: Collection[str], names: Iterable[str]) -> str:
    """Return the prefix of all `keys` under which most of `names` are found, or "" for none.

    An example is the `net.` that a LightningModule adds. Of equal prefixes, the shortest wins.
    """
    found = find_under_prefixes(names, keys)
    of_all_keys = [prefix for prefix in found if all(key.startswith(prefix) for key in keys)]
    return max(of_all_keys, key=lambda prefix: (len(found[prefix]), -len(prefix)), default="")


class _PrefixMatch(NamedTuple):
    """The keys of a model and of its base that agree once a prefix is removed from each side."""

    our_prefix: str
    their_prefix: str
    # The base's full key for each of the model's.
    pairs: dict[str, str]
    # How many of the pairs also agree in shape.
    same_shapes: int

    @property
    def score(self) -> tuple[int, int]:
        return self.same_shapes, len(self.pairs)


def pair_names(ours: Shapes, theirs: Shapes, base_name: str) -> dict[str, str]:
    """Map each of a model's keys to its base's key for the same weight, where there is one.

    Either side may have wrappers, and older spellings such as `gamma` for `weight`. Raises if the
    model fits two parts of the base equally well.
    """
    our_keys, their_keys = _by_usual_spelling(ours), _by_usual_spelling(theirs)
    pairs = _pair_across_wrappers(
        {usual: ours[key] for usual, key in our_keys.items()},
        {usual: theirs[key] for usual, key in their_keys.items()},
        base_name,
    )
    return {our_keys[own]: their_keys[other] for own, other in pairs.items()}


def _by_usual_spelling(keys: Collection[str]) -> dict[str, str]:
    """Map the spelling that today's torch and transformers use to each key as it is stored."""
    found = {}
    for key in keys:
        usual = key
        if key.endswith(_ENDINGS):
            for ending, usual_ending, sibling in _ALTERNATIVE_ENDINGS:
                module = key.removesuffix(ending)
                has_ending = f".{key}".endswith(f".{ending}")
                if has_ending and module + sibling in keys and module + usual_ending not in keys:
                    usual = module + usual_ending
        found[usual] = key
    return found


def _pair_across_wrappers(ours: Shapes, theirs: Shapes, base_name: str) -> dict[str, str]:
    if ours.keys() <= theirs.keys():
        return {key: key for key in ours}
    matches = _ranked_matches(ours, theirs)
    if not matches:
        return {}
    best = matches[0]
    _require_unambiguous(best, matches, base_name)
    pairs = dict(best.pairs)

    # A model's EMA, or a second tower, has the same base as the first.
    for match in matches:
        fits_as_well = match.same_shapes >= best.same_shapes > 1
        is_copy = fits_as_well and match.their_prefix == best.their_prefix
        if is_copy and pairs.keys().isdisjoint(match.pairs):
            pairs |= match.pairs

    # What is left may lie outside the wrapper, as a head does, or in another one.
    while True:
        used = set(pairs.values())
        unpaired = {key: shape for key, shape in ours.items() if key not in pairs}
        unused = {key: shape for key, shape in theirs.items() if key not in used}
        further = next(filter(_is_another_part, _ranked_matches(unpaired, unused)), None)
        if further is None:
            return pairs
        pairs |= further.pairs


def _is_another_part(match: _PrefixMatch) -> bool:
    """Whether a match among the leftover keys is a real part of the model, and no coincidence."""
    if match.our_prefix == match.their_prefix:
        return True
    parts = (match.our_prefix + match.their_prefix).split(".")
    is_numbered_block = any(part.isdigit() for part in parts)
    return match.same_shapes >= _FEWEST_KEYS_IN_ANOTHER_WRAPPER and not is_numbered_block


def _ranked_matches(ours: Shapes, theirs: Shapes) -> list[_PrefixMatch]:
    """Return the matches of likely wrappers, best first. Of equals, shorter prefixes come first."""
    found = []
    for own, other, shared in _shared_keys(_likely_wrappers(ours), _likely_wrappers(theirs)):
        pairs = {own + key: other + key for key in shared}
        same_shapes = sum(ours[key] == theirs[counterpart] for key, counterpart in pairs.items())
        found.append(_PrefixMatch(own, other, pairs, same_shapes))
    found.sort(key=lambda m: (len(m.our_prefix + m.their_prefix), m.our_prefix, m.their_prefix))
    return sorted(found, key=lambda match: match.score, reverse=True)


def _likely_wrappers(keys: Iterable[str]) -> _KeysByPrefix:
    """Return the few prefixes that have the most keys below them, each with those keys."""
    below = _keys_by_prefix(sorted(keys))
    shallow = [prefix for prefix in below if prefix.count(".") <= _DEEPEST_WRAPPER]
    shallow.sort(key=lambda prefix: len(below[prefix]), reverse=True)
    return {prefix: below[prefix] for prefix in shallow[:_PREFIXES_TRIED]}


def _require_unambiguous(best: _PrefixMatch, matches: list[_PrefixMatch], base_name: str) -> None:
    """Raise if the keys of the best match fit another part of the base equally well."""
    if best.our_prefix == best.their_prefix:  # equal names settle it
        return
    for match in matches:
        fits_as_well = match.score == best.score and match.pairs.keys() == best.pairs.keys()
        if fits_as_well and match.pairs != best.pairs:
            first, second = (m.their_prefix.rstrip(".") or "(top level)" for m in (best, match))
            raise MismatchError(
                f"The inputs fit both {first!r} and {second!r} in the base, {base_name}. Say which "
                "to use with --section NAME (in a recipe, average.section)."
            )
