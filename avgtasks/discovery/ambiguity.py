"""Layouts that can be read in two ways, and telling one series of checkpoints from another.

An `Ambiguity` is only noted when it is found. Whether it is refused depends on what is asked of
the checkpoints, and the error then offers the `step_format` values that settle it.
"""

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from avgtasks.discovery.names import Label, mask_digits, parse
from avgtasks.discovery.step_format import format_for
from avgtasks.discovery.step_inference import Unit
from avgtasks.discovery.steps import Position, epoch_in, natural_order
from avgtasks.errors import InputError, listing

# A message shows at most this many paths or formats.
MOST_EXAMPLES = 4


class AmbiguityKind(enum.Enum):
    """What is uncertain."""

    # Whether a folder is one checkpoint or holds several.
    LEVEL = enum.auto()
    # Which of the series in one folder is meant.
    SERIES = enum.auto()
    # Which number is the step.
    STEPS = enum.auto()
    # Which training is the newest, though each one's steps are clear.
    RUNS = enum.auto()
    # Whether series that follow on from each other are one training. This is never refused.
    JOINED = enum.auto()


@dataclass(frozen=True)
class Ambiguity:
    """Something that the files leave open."""

    kind: AmbiguityKind
    # A sentence for the user.
    problem: str
    # The values of `step_format` that would settle it.
    formats: tuple[str, ...] = ()
    # Whether using every checkpoint would mix series, and not only make a soup of single ones.
    mixes_series: bool = False

    def refusal(self, remedy: str) -> InputError:
        """Return the error to raise. `remedy` is what a user can do besides giving a format."""
        if not self.formats:
            return InputError(f"{self.problem} {remedy}.")
        formats = " or ".join(f"'{text}'" for text in self.formats)
        return InputError(
            f"{self.problem} {remedy}, or set step_format (--step-format; in a recipe, "
            f"source.step_format) to {formats}."
        )


def formats_to_offer(formats: Iterable[str | None]) -> tuple[str, ...]:
    """Return the first few distinct formats, without the Nones."""
    return tuple(itertools.islice(dict.fromkeys(filter(None, formats)), MOST_EXAMPLES))


def split_into_series(positions: Sequence[Position]) -> list[list[Position]]:
    """Group positions by series, each oldest first. A lone file beside a series is in no group."""
    by_series: dict[tuple[str, Unit, str], list[Position]] = defaultdict(list)
    for position in sorted(positions, key=lambda position: position.key):
        by_series[position.folder, position.unit, position.series].append(position)
    longest_in_folder: dict[tuple[str, Unit], list[Position]] = {}
    kept = []
    for group in sorted(by_series.values(), key=len, reverse=True):
        longest = longest_in_folder.setdefault((group[0].folder, group[0].unit), group)
        is_lone_beside_a_series = len(group) == 1 and len(longest) > 1
        if not is_lone_beside_a_series:
            kept.append(group)
    return sorted(kept, key=lambda group: group[0].key)


def without_second_schedules(groups: list[list[Position]]) -> list[list[Position]]:
    """Drop the series that are only the longest one's model, saved on another schedule.

    Both must show the epoch, as fairseq's `checkpoint3` and `checkpoint_3_900` do, and the
    shorter one may get at most one epoch further.
    """
    longest = max(groups, key=lambda group: (len(group), group[0].unit.width), default=[])

    def is_second_schedule(group: list[Position]) -> bool:
        own, main = group[-1], longest[-1]
        is_named_alike = (own.folder, own.series) == (main.folder, main.series)
        if not is_named_alike or own.unit == main.unit:
            return False
        if (own.unit.label is Label.NONE) != (main.unit.label is Label.NONE):
            return False
        own_epoch, main_epoch = _epoch_of(own), _epoch_of(main)
        return own_epoch is not None and main_epoch is not None and own_epoch <= main_epoch + 1

    return [group for group in groups if not is_second_schedule(group)]


def _epoch_of(position: Position) -> float | None:
    if position.unit == Unit(Label.NONE, width=1):  # `checkpoint3`
        return position.step
    if position.unit == Unit(Label.NONE, width=2):  # `checkpoint_3_900`
        numbers_before = parse(position.span.before.rpartition("/")[2]).numbers
        return numbers_before[-1].value if numbers_before else None
    return epoch_in(position.span.path)


def unusual_newest(
    series: Sequence[Position], positions: Sequence[Position], paths: Sequence[str]
) -> Ambiguity | None:
    """Return an ambiguity if a lone file beside a series, as `epoch_12_oom`, is the newest."""
    last = series[-1]
    comparable = [position for position in positions if position.unit == last.unit]
    newest = max(comparable, key=lambda position: position.key)
    has_no_other_words = set(newest.series.split()) <= set(last.series.split())
    if newest.key == last.key or has_no_other_words:
        return None
    problem = (
        f"{newest.span.path} has the highest step, but its name is unlike the others', such as "
        f"{last.span.path}, so it may be no regular checkpoint."
    )
    return Ambiguity(AmbiguityKind.RUNS, problem, _formats_for([series, comparable], paths))


def continue_each_other(groups: Sequence[Sequence[Position]], *, user_says_so: bool) -> bool:
    """Whether some series are one training. If the user says so, only their steps must differ."""
    if len({group[0].unit for group in groups}) > 1:
        return False
    if user_says_so:
        keys = [key for group in groups for key in {position.key for position in group}]
        return len(keys) == len(set(keys))
    return all(_continues(earlier, later) for earlier, later in itertools.pairwise(groups))


def _continues(earlier: Sequence[Position], later: Sequence[Position]) -> bool:
    if earlier[-1].key >= later[0].key or later[0].is_variant:
        return False
    first, second = (f"{group[0].folder}/{group[0].series}" for group in (earlier, later))
    if mask_digits(first) == mask_digits(second):  # as `version_0` and `version_1` are
        return natural_order(first) <= natural_order(second)
    return len(earlier) == len(later) == 1


def several_series(groups: Sequence[Sequence[Position]], paths: Sequence[str]) -> Ambiguity:
    """Return the ambiguity of series that do not continue each other."""
    by_name = sorted(groups, key=lambda group: natural_order(group[-1].span.path))
    # The longest is most likely the one that is meant, and of equal ones, the last by name.
    likeliest = sorted(reversed(by_name), key=len, reverse=True)[:MOST_EXAMPLES]
    formats = _formats_for(likeliest, paths)
    examples = listing((group[-1].span.path for group in by_name), MOST_EXAMPLES)
    count = "two" if len(groups) == 2 else len(groups)
    folders_of_series = [group[0].folder for group in groups if len(group) > 1]
    share_a_folder = len(set(folders_of_series)) < len(folders_of_series)
    differ_in_unit = len({group[0].unit for group in groups}) > 1
    if share_a_folder or differ_in_unit:
        problem = f"There are {count} series of checkpoints, as in {examples}."
        return Ambiguity(AmbiguityKind.SERIES, problem, formats, mixes_series=True)
    problem = f"The checkpoints seem to be from {count} trainings, as in {examples}."
    return Ambiguity(AmbiguityKind.RUNS, problem, formats, mixes_series=bool(folders_of_series))


def _formats_for(groups: Iterable[Sequence[Position]], paths: Sequence[str]) -> tuple[str, ...]:
    return formats_to_offer(
        format_for([position.span for position in group], paths) for group in groups
    )
