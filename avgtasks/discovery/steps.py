"""Reading each checkpoint's position in training from a set of paths.

`read_paths` groups the paths into families, which differ only in their numbers. The longest
family is the main series, and the other paths are fitted to it where they can be.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from avgtasks.discovery.names import (
    BEST_OR_LAST,
    COUNTS_TRAINING,
    LABELS,
    Label,
    Name,
    Number,
    NumberStyle,
    parse,
    words_in,
)
from avgtasks.discovery.step_format import StepSpan
from avgtasks.discovery.step_inference import Column, StepCounter, Unit, step_counter_of

# Digits that may be one number with underscores between its thousands, as `1_500` may.
_GROUPED_DIGITS = re.compile(r"(?<![\d.])\d{1,3}(?:_\d{3})+(?![\d.]\d|\d)")
# A number of three digits on its own, as a series has before it reaches `1_000`.
_HUNDREDS = re.compile(r"(?<!\d)(?<!\d_)\d{3}(?!\d|_\d)")
# These words differ between the callbacks that save one series.
_CALLBACK_WORDS = frozenset("val valid eval global".split()) | BEST_OR_LAST

_ParsedPath = list[Name]


@dataclass(frozen=True)
class Position:
    """One path's position in training."""

    # It sorts by this, among the paths of its unit.
    key: tuple[float, ...]
    # None where no single whole number gives the order.
    step: int | None
    span: StepSpan
    unit: Unit
    # These two are the same for the paths of one series: their folder, and the rest of their names.
    folder: str
    series: str
    # Whether its name has a seed or the like that others lack, so that it continues none of them.
    is_variant: bool = False


@dataclass
class StepOrder:
    """The order that a set of paths shows, and what is uncertain about it."""

    # For each path, its position if it has one.
    positions: list[Position | None]
    # The unit of the main series. Steps in another unit cannot be compared with its steps.
    unit: Unit | None = None
    # Why the order is uncertain, if it is, and then each way to read the main series.
    problem: str | None = None
    candidates: list[list[StepSpan]] = field(default_factory=list)

    @property
    def steps(self) -> list[int | None]:
        """Each path's step, if it has one in the unit of the main series."""
        return [
            position.step if position and position.unit == self.unit else None
            for position in self.positions
        ]


def natural_order(name: str) -> list[tuple[int, str]]:
    """Return a sort key that compares numbers by value, so that `9` comes before `10`."""
    pieces = re.findall(r"(\d{1,18})|(\D+)", name)
    return [(int(digits), "") if digits else (-1, text) for digits, text in pieces]


def may_be_from_a_shell(paths: Sequence[str]) -> bool:
    """Whether paths are sorted as a shell sorts a glob's. Most locales ignore case and signs."""
    in_lower_case = [path.lower() for path in paths]
    without_signs = [re.sub(r"[\W_]", "", path).lower() for path in paths]
    return any(list(texts) == sorted(texts) for texts in (paths, in_lower_case, without_signs))


def epoch_in(path: str) -> int | None:
    """Return the last number that a path labels as an epoch, as in `epoch=3`."""
    return _last_labelled(path, Label.EPOCH)


def step_in(path: str) -> int | None:
    """Return the last number that a path labels as a step, as in `step=30` or `iter_30`."""
    return _last_labelled(path, Label.STEP)


def _last_labelled(path: str, label: Label) -> int | None:
    style = NumberStyle(thousands="_000" in path)
    numbers = [number for name in path.split("/") for number in parse(name, style).numbers]
    values = [n.value for n in numbers if n.label is label and isinstance(n.value, int)]
    return values[-1] if values else None


def steps_of(paths: Sequence[str]) -> list[int | None]:
    """Return each path's step, where its name gives one."""
    return read_paths(paths).steps


def own_names(paths: Sequence[str]) -> list[list[str]]:
    """Split each path into names, without the folders that all share, unless those show a step."""
    split = [path.split("/") for path in paths]
    shared = len(os.path.commonprefix([names[:-1] for names in split]))
    if shared and parse(split[0][shared - 1]).is_only_a_step:
        shared -= 1
    elif len(set(paths)) == 1 and not parse(split[0][-1]).numbers:  # as in `500/model.pt`
        shared = max(shared - 1, 0)
    return [names[shared:] for names in split]


def families_of(paths: Sequence[str]) -> list[list[int]]:
    """Return the indices of the paths, grouped where the paths differ only in numbers."""
    return _families(_parse_paths(paths))


def read_paths(paths: Sequence[str], *, named: bool = False) -> StepOrder:
    """Return the order that paths show. `named` says that the user or a shell gave each one."""
    parsed = _parse_paths(paths)
    counted: list[tuple[list[int], StepCounter]] = []
    lone: list[int] = []
    for family in _families(parsed):
        if counter := step_counter_of([_from_first_number(parsed[index]) for index in family]):
            counted.append((family, counter))
        else:
            lone += family
    counted.sort(key=lambda found: _main_series_first(parsed, *found))

    order = StepOrder([None] * len(paths))
    for family, counter in counted:
        for row, index in enumerate(family):
            order.positions[index] = _position(paths[index], parsed[index], counter, row)
    main = list(range(len(paths)))
    if counted:
        main, counter = counted[0]
        order.unit, order.problem = counter.unit, counter.problem
        order.candidates = [
            [_span(paths[index], column, row) for row, index in enumerate(main)]
            for column in counter.candidates
        ]

    constants = _shared_values([parsed[index] for index in main]) if len(main) > 1 else set()
    for index in lone:
        if counter := _counter_of_lone_path(parsed[index], order.unit, constants):
            order.positions[index] = _position(paths[index], parsed[index], counter, 0)
    if counted:
        typed_by_hand = named and not may_be_from_a_shell(paths)
        _fit_to_main_series(order, main, set(lone), named=named, typed_by_hand=typed_by_hand)
    elif units := [position.unit for position in order.positions if position]:
        order.unit = max(units, key=lambda unit: (unit.label is not Label.NONE, units.count(unit)))
    return order


def _parse_paths(paths: Sequence[str]) -> list[_ParsedPath]:
    """Parse the paths' own names, in the style that makes the fewest families of them."""
    split = own_names(paths)

    def parsed_as(style: NumberStyle) -> list[_ParsedPath]:
        return [[parse(name, style) for name in names] for names in split]

    without_dates = parsed_as(NumberStyle(dates=False))
    is_one_family = len(_families(without_dates)) == 1
    if is_one_family and sum(len(name.numbers) for name in without_dates[0]) == 1:
        return without_dates  # a single number rises as a date would
    return min(map(parsed_as, _styles(split)), key=lambda parsed: len(_families(parsed)))


def _styles(split_paths: Sequence[Sequence[str]]) -> list[NumberStyle]:
    """Return the styles in which these paths may write numbers, the likeliest first."""
    usual = [NumberStyle(), NumberStyle(clock=False), NumberStyle(dates=False)]
    thousands = NumberStyle(thousands=True)
    # `1_000` is a thousand, but `3_900` may be an epoch and a step, and `16_000` a size and a step.
    matches = [m for names in split_paths for m in _GROUPED_DIGITS.finditer("/".join(names))]
    groups = [match[0] for match in matches]
    if not groups or not all(group.endswith("0") for group in groups):
        return [*usual, thousands] if any("_000" in group for group in groups) else usual
    some_are_round = any("000" in group for group in groups)
    thousands_vary = len({group.partition("_")[0] for group in groups}) > 1
    if (some_are_round and thousands_vary) or all(step_in(m.string) is not None for m in matches):
        return [thousands, *usual]
    if some_are_round or any(_HUNDREDS.search(names[-1]) for names in split_paths):
        return [*usual, thousands]
    return usual


def _from_first_number(path: _ParsedPath) -> _ParsedPath:
    """Return a path from its first name that has a number, or else only its last name."""
    start = next((index for index, name in enumerate(path) if name.numbers), -1)
    return path[start:]


def _families(parsed: Sequence[_ParsedPath]) -> list[list[int]]:
    families = defaultdict(list)
    for index, path in enumerate(parsed):
        families[tuple(name.shape for name in _from_first_number(path))].append(index)
    return list(families.values())


def _main_series_first(
    parsed: Sequence[_ParsedPath], family: list[int], counter: StepCounter
) -> tuple[bool, int, int]:
    """Return a sort key for a family. The longest leads, unless it is a series of `best_N`."""
    is_best_or_last = any(BEST_OR_LAST.intersection(name.words) for name in parsed[family[0]])
    return is_best_or_last, -len(family), counter.width


def _shared_values(paths: Sequence[_ParsedPath]) -> set[float]:
    """Return the numbers that are in every path, as the 16 is in each `vit_b_16_N`."""
    return set.intersection(*({n.value for name in path for n in name.numbers} for path in paths))


def _counter_of_lone_path(
    path: _ParsedPath, main_unit: Unit | None, constants: set[float]
) -> StepCounter | None:
    """Return the counter of a path that has no family to be compared with."""
    preferred = [main_unit.label] if main_unit and main_unit.label is not Label.NONE else []
    innermost_first = range(-1, -len(path) - 1, -1)
    for level in innermost_first:
        for label in (*preferred, *COUNTS_TRAINING):
            if number := path[level].last(label):
                return StepCounter(Column(level, [number]))
    for level in innermost_first:
        numbers = [n for n in path[level].numbers if _may_be_step(n) and n.value not in constants]
        if numbers:
            return StepCounter(Column(level, numbers[-1:]), width=len(numbers) if main_unit else 1)
    return None


def _may_be_step(number: Number) -> bool:
    return number.label in (Label.NONE, Label.CHECKPOINT, Label.DATE) and not number.in_word


def _span(path: str, column: Column, row: int) -> StepSpan:
    offset = sum(len(name) + len("/") for name in path.split("/")[: column.level])
    return StepSpan(path, offset + column.numbers[row].start, offset + column.numbers[row].end)


def _position(path: str, names: _ParsedPath, counter: StepCounter, row: int) -> Position:
    """Return the position of the path that is one row of a counter's family."""
    level, key = counter.column.level, counter.key(row)
    above, (own, *below) = names[:level], names[level:]
    folders = [name.text for name in above if _may_name_a_training(name, key)]
    series_values = [str(c.values[row]) for c in counter.series_columns if c.level == level]
    series = [*_series_words(own.shape), *series_values, *(name.text for name in below)]
    has_whole_step = not counter.outer and isinstance(key[0], int)
    return Position(
        key=key,
        step=int(key[0]) if has_whole_step else None,
        span=_span(path, counter.column, row),
        unit=counter.unit,
        folder="/".join(folders),
        series=" ".join(series),
        is_variant=any(column.label is Label.VARIANT for column in counter.series_columns),
    )


def _may_name_a_training(folder: Name, key: tuple[float, ...]) -> bool:
    """Whether a folder above a checkpoint tells trainings apart, unlike `epoch_3` or `best`."""
    if not folder.words:
        return True
    number = folder.last(*COUNTS_TRAINING, Label.CHECKPOINT)
    repeats_the_step = number is not None and number.value in key
    return not (folder.is_only_a_step or repeats_the_step or set(folder.words) <= BEST_OR_LAST)


def _series_words(text: str) -> list[str]:
    """Return the words in a name that tell one series from another."""
    text = re.sub(r"(=|loss_?)(nan|inf)", "", text)  # these are scores, and not words
    return [word for word in words_in(text) if word not in LABELS and word not in _CALLBACK_WORDS]


def _fit_to_main_series(
    order: StepOrder, main: list[int], lone: set[int], *, named: bool, typed_by_hand: bool
) -> None:
    """Let `best_5` join the main series, and take the position from the likes of `vgg_16`."""
    members = [position for index in main if (position := order.positions[index])]
    example, keys = members[0], {position.key for position in members}
    in_main = set(main)
    for index, position in enumerate(order.positions):
        if position is None or index in in_main:
            continue
        same_unit = position.unit == example.unit
        if BEST_OR_LAST.intersection(words_in(position.span.path.rpartition("/")[2])):
            either_is_unlabelled = Label.NONE in (position.unit.label, example.unit.label)
            joins = same_unit or (either_is_unlabelled and position.key in keys)
            joined = replace(position, unit=example.unit, series=example.series, is_variant=False)
            order.positions[index] = joined if joins else None
        elif index in lone:
            # A file that a shell's glob may have named must not thereby become the newest.
            is_trusted = typed_by_hand or (named and position.key < max(keys))
            starts_alike = _words_before_step(position) == _words_before_step(example)
            if not (same_unit and (is_trusted or starts_alike)):
                order.positions[index] = None


def _words_before_step(position: Position) -> list[str]:
    return _series_words(position.span.before.rpartition("/")[2])
