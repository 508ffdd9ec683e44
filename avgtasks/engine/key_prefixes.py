"""Pairing the names of two models that differ in their wrappers, or in the age of their keys."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from avgtasks.errors import MismatchError
from avgtasks.formats.boxes import Shape

Shapes = Mapping[str, Shape]
_DEEPEST, _PREFIXES_TRIED = 5, 12
# Two unrelated heads may well have a few layers with the same names and shapes.
_FEWEST_IN_A_FURTHER_PART = 8
# Each ending, what it is called otherwise, and the sibling that shows it to be that.
_OTHER_NAMES = (
    ("gamma", "weight", "beta"),
    ("beta", "bias", "gamma"),
    ("weight_g", "parametrizations.weight.original0", "weight_v"),
    ("weight_v", "parametrizations.weight.original1", "weight_g"),
    ("weight_orig", "weight", "weight_orig"),
    ("parametrizations.weight.original", "weight", "parametrizations.weight.original"),
)
_ENDINGS = tuple(ending for ending, _, _ in _OTHER_NAMES)


class _Match(NamedTuple):
    """The names that agree once a prefix is taken from each side."""

    ours: str
    theirs: str
    pairs: dict[str, str]
    # How many of them agree in shape too, and how many there are.
    score: tuple[int, int]


def pair_names(ours: Shapes, theirs: Shapes, base_name: str) -> dict[str, str]:
    """For each of our names that the base has in some form, the base's name."""
    own, other = _by_usual_name(ours), _by_usual_name(theirs)
    pairs = _pair(
        {usual: ours[name] for usual, name in own.items()},
        {usual: theirs[name] for usual, name in other.items()},
        base_name,
    )
    return {own[name]: other[counterpart] for name, counterpart in pairs.items()}


def _by_usual_name(names: Collection[str]) -> dict[str, str]:
    """Each name, by the one that it has in today's torch and transformers."""
    found = {}
    for name in names:
        usual = name
        for ending, new, sibling in _OTHER_NAMES if name.endswith(_ENDINGS) else ():
            module = name.removesuffix(ending)
            is_leaf = f".{name}".endswith(f".{ending}")
            if is_leaf and module + sibling in names and module + new not in names:
                usual = module + new
        found[usual] = name
    return found


def _pair(ours: Shapes, theirs: Shapes, base_name: str) -> dict[str, str]:
    if ours.keys() <= theirs.keys():
        return {name: name for name in ours}
    matches = _matches(ours, theirs)
    if not matches:
        return {}
    best = matches[0]
    _require_no_rival(best, matches, base_name)
    pairs = dict(best.pairs)
    # A model's EMA, or a second tower, has the same base as the first.
    for match in matches:
        is_copy = match.theirs == best.theirs and match.score[0] >= best.score[0] > 1
        if is_copy and pairs.keys().isdisjoint(match.pairs):
            pairs |= match.pairs
    # What is left may lie outside the wrapper, as a head does, or in another one.
    while True:
        used = set(pairs.values())
        left = {name: shape for name, shape in ours.items() if name not in pairs}
        unused = {name: shape for name, shape in theirs.items() if name not in used}
        further = next(filter(_is_a_further_part, _matches(left, unused)), None)
        if further is None:
            return pairs
        pairs |= further.pairs


def _is_a_further_part(match: _Match) -> bool:
    if match.ours == match.theirs:
        return True
    is_numbered = any(part.isdigit() for part in f"{match.ours}{match.theirs}".split("."))
    return match.score[0] >= _FEWEST_IN_A_FURTHER_PART and not is_numbered


def _matches(ours: Shapes, theirs: Shapes) -> list[_Match]:
    """What each likely pair of prefixes matches, the best first; of equals, the shortest."""
    found, below_theirs = [], _below_prefixes(theirs)
    for own, rests in _below_prefixes(ours).items():
        for other, other_rests in below_theirs.items():
            shared = rests & other_rests
            if own and other:  # any two layers have a `weight`
                shared = {rest for rest in shared if "." in rest}
            pairs = {own + rest: other + rest for rest in shared}
            alike = sum(ours[name] == theirs[counterpart] for name, counterpart in pairs.items())
            if pairs:
                found.append(_Match(own, other, pairs, (alike, len(pairs))))
    found.sort(key=lambda match: (len(match.ours + match.theirs), match.ours, match.theirs))
    return sorted(found, key=lambda match: match.score, reverse=True)


def _below_prefixes(names: Collection[str]) -> dict[str, set[str]]:
    """The commonest prefixes, the empty one among them, each with the rest of its names."""
    counts: Counter[str] = Counter()
    for name in sorted(names):
        parts = name.split(".")[:-1][:_DEEPEST]
        counts.update("".join(f"{p}." for p in parts[:depth]) for depth in range(len(parts) + 1))
    return {
        prefix: {name[len(prefix) :] for name in names if name.startswith(prefix)}
        for prefix, _ in counts.most_common(_PREFIXES_TRIED)
    }


def _require_no_rival(best: _Match, matches: list[_Match], base_name: str) -> None:
    """Raise if the same names fit another part of the base equally well."""
    for match in matches:
        is_rival = match.score == best.score and match.pairs.keys() == best.pairs.keys()
        if is_rival and match.pairs != best.pairs and best.ours != best.theirs:
            first, second = (m.theirs.rstrip(".") or "(top level)" for m in (best, match))
            raise MismatchError(
                f"The inputs fit both {first!r} and {second!r} in the base, {base_name}. Say which "
                "to use with --section NAME (in a recipe, average.section)."
            )
