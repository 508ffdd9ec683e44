"""Reading each checkpoint's step from its path, by comparing the path with its siblings'.

Paths that differ only in their numbers are a *family*. Its numbers make a table, with a row for
each path and a column for each place that has a number. The column that varies is the step.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from avgtasks.discovery.names import (
    COUNTS_RUNS,
    COUNTS_TRAINING,
    MAY_COUNT_SAVES,
    ONE_DAY,
    ONE_MONTH,
    ONE_YEAR,
    Label,
    Name,
    Number,
    NumberStyle,
    are_indices,
    parse,
    step_in,
)
from avgtasks.discovery.step_format import StepSpan

# Digits that may be one number with underscores between its thousands, as `1_500` may.
_GROUPED_DIGITS = re.compile(r"(?<![\d.])\d{1,3}(?:_\d{3})+(?![\d.]\d|\d)")
# A number of three digits on its own, as a series has before it reaches `1_000`.
_HUNDREDS = re.compile(r"(?<!\d)(?<!\d_)\d{3}(?!\d|_\d)")
# Steps that went on to look like a date, as 20010101 does, would have been at least this large.
_MIN_STEP_NEAR_DATES = 10**6

# A date such as 01-02-2026, which may have the day first or the month first.
_YEAR_LAST_DATE = re.compile(r"\d\d?[-_.]\d\d?[-_.](19|20)\d\d(?!\d)")
# Dates without a year are taken as they stand if they span less than half a year, and as running
# over the new year if they then span only a few months.
_HALF_A_YEAR_MONTHS, _HALF_A_YEAR_DAYS = 6, 183
_MOST_MONTHS_OVER_NEW_YEAR = 3
_PLAUSIBLE_YEARS = range(2000, 2050)
# The year of a date that names none. It is a leap year, so that 29 February parses.
_NO_YEAR = 2000
# The ways to read several plain numbers as one date. Of two that fit equally, the first counts.
_CLOCKS = (" %H%M", " %H%M%S")
_DATE_FORMATS = (
    "%Y %m",
    *(day + clock for day in ("%y%m%d", "%m%d") for clock in _CLOCKS),
    *(day + clock for day in ("%d%m%Y", "%m%d%Y") for clock in ("", *_CLOCKS)),
    *(day + clock for day in ("%d%m%y", "%m%d%y") for clock in _CLOCKS),
)


class Unit(NamedTuple):
    """What a step counts. Only steps in the same unit can be compared."""

    # STEP, EPOCH, DATE or NONE.
    label: Label
    # How many unlabelled numbers vary: `ckpt_3` counts epochs, and `ckpt_3_900` updates.
    # It is 0 for a step that starts again in each epoch.
    width: int = 1


@dataclass(frozen=True)
class Position:
    """One path's position in training."""

    # It sorts by this, among the paths of its unit.
    key: tuple[float, ...]
    span: StepSpan
    unit: Unit
    # Its other numbers that tell one series in a folder from another, such as a seed.
    settings: tuple[float, ...] = ()
    # Why its family's order is uncertain, if it is, and the numbers that may then be its step.
    problem: str | None = None
    candidates: tuple[StepSpan, ...] = ()

    @property
    def step(self) -> int | None:
        """Its key, if that is a single whole number."""
        return self.key[0] if len(self.key) == 1 and isinstance(self.key[0], int) else None


def positions_of(paths: Sequence[str]) -> list[Position | None]:
    """Return the position that each path shows, if it has a number that may be a step."""
    parsed = _parse_paths(paths)
    positions: list[Position | None] = [None] * len(paths)
    families = sorted(_families(parsed), key=len, reverse=True)
    for family in families:
        if counter := _counter_of([_from_first_number(parsed[index]) for index in family]):
            for row, index in enumerate(family):
                positions[index] = counter.position(paths[index], row)

    # A path without siblings is read as the longest family is.
    longest = next((family for family in families if positions[family[0]]), [])
    example = positions[longest[0]] if longest else None
    numbers = [{n.value for name in parsed[index] for n in name.numbers} for index in longest]
    constants = set.intersection(*numbers) if numbers else set()
    for index, path in enumerate(parsed):
        if not positions[index] and (counter := _counter_of_one(path, example, constants)):
            positions[index] = counter.position(paths[index], 0)
    return positions


def steps_of(paths: Sequence[str]) -> list[int | None]:
    """Return each path's step, if it has one in the unit that most of them have."""
    positions = positions_of(paths)
    units = [position.unit for position in positions if position]
    usual = max(dict.fromkeys(units), key=units.count, default=None)
    return [each.step if each and each.unit == usual else None for each in positions]


def own_names(paths: Sequence[str]) -> list[list[str]]:
    """Split each path into names, without the folders that all share, unless those show a step."""
    split = [path.split("/") for path in paths]
    shared = len(os.path.commonprefix([names[:-1] for names in split]))
    if shared and parse(split[0][shared - 1]).is_only_a_step:
        shared -= 1
    elif len(set(paths)) == 1 and not parse(split[0][-1]).numbers:  # as in `500/model.pt`
        shared = max(shared - 1, 0)
    return [names[shared:] for names in split]


def _parse_paths(paths: Sequence[str]) -> list[list[Name]]:
    """Parse the paths' own names, in the style that makes the fewest families of them."""
    split = own_names(paths)

    def parsed_as(style: NumberStyle) -> list[list[Name]]:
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


def _from_first_number(path: list[Name]) -> list[Name]:
    """Return a path from its first name that has a number, or else only its last name."""
    start = next((index for index, name in enumerate(path) if name.numbers), -1)
    return path[start:]


def _families(parsed: Sequence[list[Name]]) -> list[list[int]]:
    """Return the indices of the paths, grouped where the paths differ only in numbers."""
    families = defaultdict(list)
    for index, path in enumerate(parsed):
        families[tuple(name.shape for name in _from_first_number(path))].append(index)
    return list(families.values())


@dataclass(eq=False)
class _Column:
    """The number at one place in each of a family's paths."""

    # Which name of the path it is in, counted back from the last, which is -1.
    level: int
    numbers: Sequence[Number]

    @functools.cached_property
    def label(self) -> Label:
        labels = {number.label for number in self.numbers}
        if len(labels) == 1:
            return labels.pop()
        never_a_step = (Label.PART, Label.SCORE, Label.NOISE)
        return next((label for label in never_a_step if label in labels), Label.NONE)

    @functools.cached_property
    def values(self) -> list[float]:
        """The values to sort by. Dates are YYYYMMDD, and then hhmmss if any has a time."""
        if self.label is not Label.DATE:
            # Among plain numbers, 20010101 only looks like a date.
            return [n.value // ONE_DAY if n.label is Label.DATE else n.value for n in self.numbers]
        dates = [number.value for number in self.numbers]
        if _months_spanned(dates) > _MOST_MONTHS_OVER_NEW_YEAR and _fit_over_new_year(dates):
            dates = _over_new_year(dates)
        any_has_time = any(date % ONE_DAY for date in dates)
        return dates if any_has_time else [date // ONE_DAY for date in dates]

    @property
    def varies(self) -> bool:
        return len(set(self.values)) > 1

    @property
    def is_distinct(self) -> bool:
        return len(set(self.values)) == len(self.values)

    @property
    def digits(self) -> list[str]:
        """Each number as it is written, with its leading zeros."""
        return [str(number.value).zfill(number.end - number.start) for number in self.numbers]

    def rises_with(self, other: "_Column") -> bool:
        values = [value for _, value in sorted(zip(other.values, self.values, strict=True))]
        return values == sorted(values)

    def span(self, path: str, row: int) -> StepSpan:
        """Return where the path of a row has this number."""
        offset = sum(len(name) + len("/") for name in path.split("/")[: self.level])
        return StepSpan(path, offset + self.numbers[row].start, offset + self.numbers[row].end)


@dataclass
class _Counter:
    """The columns by which a family is ordered."""

    column: _Column
    # The column to sort by first, if `column` starts again in each epoch.
    outer: _Column | None = None
    # The remaining fields are as in `Position` and `Unit`.
    settings: list[_Column] = field(default_factory=list)
    problem: str | None = None
    candidates: list[_Column] = field(default_factory=list)
    width: int = 1

    def key(self, row: int) -> tuple[float, ...]:
        return tuple(column.values[row] for column in (self.outer, self.column) if column)

    def position(self, path: str, row: int) -> Position:
        label = self.column.label
        has_unit = label in (*COUNTS_TRAINING, Label.DATE)
        return Position(
            key=self.key(row),
            span=self.column.span(path, row),
            unit=Unit(label if has_unit else Label.NONE, 0 if self.outer else self.width),
            settings=tuple(column.values[row] for column in self.settings),
            problem=self.problem,
            candidates=tuple(column.span(path, row) for column in self.candidates),
        )


def _counter_of(family: Sequence[Sequence[Name]]) -> _Counter | None:
    """Return the columns that order a family, or None if no number that varies can be a step."""
    columns = []
    for level in range(-len(family[0]), 0):
        rows = (path[level].numbers for path in family)
        columns += [_Column(level, numbers) for numbers in zip(*rows, strict=True)]
    varying = [column for column in columns if column.varies]
    if any(column.label in COUNTS_TRAINING for column in varying):
        counter = _counter_by_label(varying)
    elif unlabelled := [column for column in varying if _may_be_the_step(column, columns)]:
        counter = _counter_without_label(unlabelled, family[0])
    else:
        return None
    others = [column for column in varying if column not in (counter.column, counter.outer)]
    counter.settings = [column for column in others if _is_setting(column, counter, columns)]
    return counter


def _may_be_the_step(column: _Column, columns: list[_Column]) -> bool:
    """Whether an unlabelled column may be the step. In `0/epoch_9.pt`, it numbers trainings."""
    if column.label not in MAY_COUNT_SAVES:
        return False
    precedes_a_step = any(c.label in COUNTS_TRAINING for c in columns[columns.index(column) :])
    return not (precedes_a_step and (column.label is Label.DATE or are_indices(column.values)))


def _is_setting(column: _Column, counter: _Counter, columns: list[_Column]) -> bool:
    """Whether the values of a column that varies stand for different series, as a seed's do."""
    step, rows = counter.column, range(len(column.values))
    steps_repeat = len(set(map(counter.key, rows))) < len(rows)
    comes_first = columns.index(column) < columns.index(step)
    if column.label in (*COUNTS_TRAINING, Label.BATCH):
        return False
    if column.label is Label.SCORE:  # a fraction that comes twice on average is rather a decay
        return steps_repeat and 2 * len(set(column.values)) <= len(rows)
    if column.label in COUNTS_RUNS:
        is_decaying_rate = not comes_first and all(0 < value < 1 for value in column.values)
        return steps_repeat or not is_decaying_rate
    if column.label is Label.DATE:  # when its training began, unless it is when it was saved
        return steps_repeat or not column.rises_with(step)
    numbers_phases = comes_first and step.label in COUNTS_TRAINING and not column.is_distinct
    return steps_repeat or numbers_phases  # as in `task0_ep9` and `task1_ep0`


def _counter_by_label(varying: list[_Column]) -> _Counter:
    """Return the counter of a family in which a labelled step or epoch varies."""
    labelled = [column for column in varying if column.label in COUNTS_TRAINING]
    innermost = [column for column in labelled if column.level == labelled[-1].level]
    inner = next((c for c in reversed(innermost) if c.label is Label.STEP), innermost[-1])
    epochs = [column for column in labelled if column.label is Label.EPOCH]
    if inner.label is Label.EPOCH and not inner.is_distinct:
        # There are several saves in an epoch, as in `epoch_1_batch_500`.
        inner = next(filter(_may_count_batches, varying[varying.index(inner) :]), inner)
    if not epochs or inner is epochs[-1]:
        return _Counter(inner)
    epoch = epochs[-1]
    pairs = set(zip(epoch.values, inner.values, strict=True))
    each_step_has_one_epoch = len(pairs) == len(set(inner.values))
    if inner.rises_with(epoch) and each_step_has_one_epoch:
        return _Counter(inner)
    last_epoch, last_step = max(pairs)
    steps_restart = any(step >= last_step for its_epoch, step in pairs if its_epoch < last_epoch)
    if steps_restart and not epoch.is_distinct:
        return _Counter(inner, outer=epoch)
    problem = "the epochs in their names give one order, and the steps another"
    return _Counter(inner, outer=epoch, problem=problem, candidates=[inner, epoch])


def _may_count_batches(column: _Column) -> bool:
    if column.label is Label.NONE:
        return not are_indices(column.values)
    return column.label is Label.BATCH


def _counter_without_label(unlabelled: list[_Column], path: Sequence[Name]) -> _Counter:
    """Return the counter where only numbers that are not labelled as a step vary."""
    columns = [column for column in unlabelled if column.level == unlabelled[-1].level]
    first, last = columns[0], columns[-1]
    rising = [column for column in columns if column.rises_with(first)]
    if first.label is Label.DATE and first.is_distinct and rising != columns:
        columns = rising = [first]
    give_one_order = rising == columns
    texts = [" ".join(row) for row in zip(*(column.digits for column in columns), strict=True)]
    sort_as_dates = _sort_in_order_of_time(texts)
    if sort_as_dates:  # as in `241231_0900`
        return _Counter(last, outer=first)

    counter = _Counter(rising[-1], width=len(columns))
    has_year_last = not give_one_order and _YEAR_LAST_DATE.search(path[last.level].text)
    if sort_as_dates is False or has_year_last:
        counter.problem = "their dates may have the day first, or run into another year"
    elif not give_one_order:
        if distinct := [column for column in columns if column.is_distinct]:
            counter.problem = "the numbers in their names give different orders"
            counter.column, counter.candidates = distinct[0], distinct
        else:
            counter.column = last
    elif last.label is not Label.DATE and _mixes_dates_and_steps(last):
        counter.problem = "some of their numbers are dates, and the others are not"
    elif last.label is Label.DATE and _year_is_unclear([number.value for number in last.numbers]):
        counter.problem = "their dates have no year"
        counter.candidates = [last]
    return counter


def _counter_of_one(
    path: list[Name], example: Position | None, constants: set[float]
) -> _Counter | None:
    """Return the counter of a path that has no sibling with another step.

    `example` is of the longest family, and `constants` are in each of its paths, as the 16 is in
    each `vit_b_16_N`.
    """
    preferred = [example.unit.label] if example and example.unit.label is not Label.NONE else []
    innermost_first = range(-1, -len(path) - 1, -1)
    for level in innermost_first:
        for label in (*preferred, *COUNTS_TRAINING):
            if number := path[level].last(label):
                return _Counter(_Column(level, [number]))
    for level in innermost_first:
        numbers = [n for n in path[level].numbers if n.label in MAY_COUNT_SAVES and not n.in_word]
        if numbers := [number for number in numbers if number.value not in constants]:
            return _Counter(_Column(level, numbers[-1:]), width=len(numbers) if example else 1)
    return None


def _mixes_dates_and_steps(column: _Column) -> bool:
    """Whether some numbers are dates, and the rest far too small to be steps that led to them."""
    others = [value for value in column.values if not parse(str(value)).last(Label.DATE)]
    return 0 < len(others) < len(column.numbers) and max(others) < _MIN_STEP_NEAR_DATES


def _over_new_year(dates: list[float]) -> list[float]:
    """Return dates that have no year, with January to June moved after December."""
    july = 7 * ONE_MONTH
    return [date + 12 * ONE_MONTH if date < july else date for date in dates]


def _fit_over_new_year(dates: list[float]) -> bool:
    return _months_spanned(_over_new_year(dates)) <= _MOST_MONTHS_OVER_NEW_YEAR


def _months_spanned(dates: list[float]) -> float:
    return max(dates) // ONE_MONTH - min(dates) // ONE_MONTH


def _year_is_unclear(dates: list[float]) -> bool:
    have_no_year = max(dates) < ONE_YEAR
    are_close = _months_spanned(dates) < _HALF_A_YEAR_MONTHS or _fit_over_new_year(dates)
    return have_no_year and not are_close


def _sort_in_order_of_time(texts: Sequence[str]) -> bool | None:
    """Whether sorting texts such as `241231 0900` puts them in the order of time.

    Return None if they are not dates. Of several ways to read them, the one that spans the least
    time counts, since a training seldom takes years. Dates without a year must lie close.
    """
    ordered = sorted(texts)
    readings = [dates for form in _DATE_FORMATS if (dates := _parse_dates(ordered, form))]
    if not readings:
        return None
    dates = min(readings, key=lambda dates: max(dates) - min(dates))
    days = (max(dates) - min(dates)).days
    may_cross_new_year = dates[0].year == _NO_YEAR and days > _HALF_A_YEAR_DAYS
    return dates == sorted(dates) and not may_cross_new_year


def _parse_dates(texts: Sequence[str], form: str) -> list[datetime]:
    """Return the dates, or [] unless every text has exactly this form and they are plausible."""
    has_year = "%y" in form.lower()
    if not has_year:
        texts = [f"{_NO_YEAR} {text}" for text in texts]
        form = f"%Y {form}"
    try:
        dates = [datetime.strptime(text, form) for text in texts]
    except ValueError:
        return []
    is_exact = [date.strftime(form) for date in dates] == list(texts)
    is_plausible = all(date.year in _PLAUSIBLE_YEARS for date in dates)
    return dates if is_exact and is_plausible else []
