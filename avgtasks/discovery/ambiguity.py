"""Where the paths can be read two ways, and the `step_format` that settles it."""

import enum
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from avgtasks.discovery.names import Label, parse
from avgtasks.discovery.step_format import format_for
from avgtasks.discovery.steps import Position, epoch_in, natural_order
from avgtasks.errors import InputError, listing

_OFFERS = 4


class About(enum.Enum):
    """What is uncertain. Each is refused only where the result depends on it."""

    # Whether a folder is one checkpoint or holds several.
    LEVEL = enum.auto()
    # Which of the series in one folder is meant.
    SERIES = enum.auto()
    # Which number is the step.
    STEPS = enum.auto()
    # Which training is the newest, though each one's steps are clear.
    RUNS = enum.auto()
    # Whether series that follow on from each other are one training. This is only mentioned.
    JOINED = enum.auto()


@dataclass(frozen=True)
class Ambiguity:
    about: About
    problem: str
    formats: tuple[str, ...] = ()
    # Whether using every checkpoint would mix series, and not only make a soup of single ones.
    mixes_series: bool = False

    def refusal(self, otherwise: str) -> InputError:
        """The error, with the formats that settle it, and what else the user can do."""
        if not self.formats:
            return InputError(f"{self.problem} {otherwise}.")
        offers = " or ".join(f"'{text}'" for text in self.formats)
        return InputError(
            f"{self.problem} {otherwise}, or set step_format (--step-format; in a recipe, "
            f"source.step_format) to {offers}."
        )


def offers(formats: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(itertools.islice(dict.fromkeys(filter(None, formats)), _OFFERS))


def separate_series(places: Sequence[Position]) -> list[list[Position]]:
    """The places by series, each oldest first. A lone file beside a series counts as its own."""
    found: dict[tuple[object, ...], list[Position]] = defaultdict(list)
    for place in sorted(places, key=lambda place: place.key):
        found[place.folder, place.unit, place.series].append(place)
    groups = sorted(found.values(), key=len, reverse=True)
    longest: dict[object, list[Position]] = {}
    kept = []
    for group in groups:
        host = longest.setdefault((group[0].folder, group[0].unit), group)
        if host is group or len(group) > 1 or len(host) == 1:
            kept.append(group)
    return sorted(kept, key=lambda group: group[0].key)


def without_side_saves(groups: list[list[Position]]) -> list[list[Position]]:
    """The series, less those that the longest covers: one model's saves on another schedule.

    Both must show the epoch, as fairseq's `checkpoint3` and `checkpoint_3_900` do.
    """
    main = max(groups, key=lambda group: (len(group), group[0].unit[1]), default=[])

    def is_covered(group: list[Position]) -> bool:
        own, leader = group[-1], main[-1]
        is_alike = (own.folder, own.series) == (leader.folder, leader.series)
        if not is_alike or own.unit == leader.unit:
            return False
        epoch, reached = _epoch_of(own), _epoch_of(leader)
        is_same_kind = (own.unit[0] is Label.NONE) == (leader.unit[0] is Label.NONE)
        return is_same_kind and epoch is not None and reached is not None and epoch <= reached + 1

    return [group for group in groups if not is_covered(group)]


def _epoch_of(place: Position) -> float | None:
    if place.unit == (Label.NONE, 1):
        return place.step
    if place.unit == (Label.NONE, 2):
        before = parse(place.spot.before.rpartition("/")[2]).numbers
        return before[-1].value if before else None
    return epoch_in(place.spot.path)


def about_the_newest(
    series: Sequence[Position], places: Sequence[Position], paths: Sequence[str]
) -> list[Ambiguity]:
    """The doubt, if any, about a lone file such as `epoch_12_oom` that would be the newest."""
    last = series[-1]
    comparable = [place for place in places if place.unit == last.unit]
    newest = max(comparable, key=lambda place: place.key)
    if newest.key == last.key or set(newest.series.split()) <= set(last.series.split()):
        return []
    problem = (
        f"{newest.spot.path} has the highest step, but its name is unlike the others', such as "
        f"{last.spot.path}, so it may be no regular checkpoint."
    )
    formats = (format_for([place.spot for place in some], paths) for some in (series, comparable))
    return [Ambiguity(About.RUNS, problem, offers(formats))]


def continue_each_other(groups: Sequence[Sequence[Position]], *, vouched: bool) -> bool:
    """Whether the series read as one training. `vouched` says that the user calls them one."""
    if len({group[0].unit for group in groups}) > 1:
        return False
    if vouched:
        keys = [key for group in groups for key in {place.key for place in group}]
        return len(keys) == len(set(keys))
    for earlier, later in itertools.pairwise(groups):
        if earlier[-1].key >= later[0].key or later[0].is_variant:
            return False
        names = [f"{group[0].folder}/{group[0].series}" for group in (earlier, later)]
        if len({re.sub(r"\d+", "0", name) for name in names}) == 1:  # version_0, version_1
            if natural_order(names[0]) > natural_order(names[1]):
                return False
        elif len(earlier) > 1 or len(later) > 1:
            return False
    return True


def rivalry(groups: Sequence[Sequence[Position]], paths: Sequence[str]) -> Ambiguity:
    """The doubt about series that do not continue each other."""
    by_name = sorted(groups, key=lambda group: natural_order(group[-1].spot.path))
    likeliest = sorted(reversed(by_name), key=len, reverse=True)[:_OFFERS]
    formats = [format_for([place.spot for place in group], paths) for group in likeliest]
    examples = listing((group[-1].spot.path for group in by_name), _OFFERS)
    count = "two" if len(groups) == 2 else len(groups)
    folders = [group[0].folder for group in groups if len(group) > 1]
    if len(set(folders)) < len(folders) or len({group[0].unit for group in groups}) > 1:
        problem = f"There are {count} series of checkpoints, as in {examples}."
        return Ambiguity(About.SERIES, problem, offers(formats), mixes_series=True)
    problem = f"The checkpoints seem to be from {count} trainings, as in {examples}."
    return Ambiguity(About.RUNS, problem, offers(formats), mixes_series=bool(folders))
