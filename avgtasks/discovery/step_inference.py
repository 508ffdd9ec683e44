"""Inferring which number is the step, among paths that differ only in their numbers.

Such paths are a *family*. Their numbers make a table, with a row for each path and a `Column`
for each place that has a number. `step_counter_of` picks the column that gives the order.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from avgtasks.discovery.names import (
    COUNTS_TRAINING,
    ONE_DAY,
    ONE_MONTH,
    ONE_YEAR,
    Label,
    Name,
    Number,
    are_indices,
    parse,
)

_NEVER_A_STEP = (Label.PART, Label.SCORE, Label.NOISE)
# These number whole trainings, and not the saves within one.
COUNTS_RUNS = (Label.RUN, Label.VARIANT)
# Steps that went on to look like a date, as 20010101 does, would have been at least this large.
_MIN_STEP_NEAR_DATES = 10**6

# A date such as 01-02-2026, which may have the day first or the month first.
_YEAR_LAST_DATE = re.compile(r"\d\d?[-_.]\d\d?[-_.](19|20)\d\d(?!\d)")
# Dates without a year are taken as they stand if they span less than half a year, and as running
# over the new year if they then span only a few months.
_HALF_A_YEAR_MONTHS, _HALF_A_YEAR_DAYS = 6, 183
_MOST_MONTHS_OVER_NEW_YEAR = 3
_PLAUSIBLE_YEARS = range(2000, 2050)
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
    width: int


@dataclass(eq=False)
class Column:
    """The number at one place in each of a family's paths."""

    # Which name of the path it is in, counted back from the last, which is -1.
    level: int
    numbers: Sequence[Number]

    @functools.cached_property
    def label(self) -> Label:
        labels = {number.label for number in self.numbers}
        if len(labels) == 1:
            return labels.pop()
        return next((label for label in _NEVER_A_STEP if label in labels), Label.NONE)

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

    def ordered_by(self, other: "Column") -> list[float]:
        """Return its values, in the order of another column's."""
        return [value for _, value in sorted(zip(other.values, self.values, strict=True))]

    def rises_with(self, other: "Column") -> bool:
        values = self.ordered_by(other)
        return values == sorted(values)


@dataclass
class StepCounter:
    """The columns by which a family is ordered."""

    column: Column
    # The column to sort by first, if `column` starts again in each epoch.
    outer: Column | None = None
    # The columns that tell one series in the family from another.
    series_columns: list[Column] = field(default_factory=list)
    # Why this order is uncertain, if it is, and the columns that may then be the step.
    problem: str | None = None
    candidates: list[Column] = field(default_factory=list)
    # How many unlabelled numbers vary.
    width: int = 1

    @property
    def unit(self) -> Unit:
        has_unit = self.column.label in (*COUNTS_TRAINING, Label.DATE)
        return Unit(self.column.label if has_unit else Label.NONE, 0 if self.outer else self.width)

    def key(self, row: int) -> tuple[float, ...]:
        """Return what one of the family's paths sorts by."""
        return tuple(column.values[row] for column in (self.outer, self.column) if column)


def step_counter_of(family: Sequence[Sequence[Name]]) -> StepCounter | None:
    """Return the columns that order a family, or None if none of its numbers can be a step."""
    columns = []
    for level in range(-len(family[0]), 0):
        rows = (path[level].numbers for path in family)
        columns += [Column(level, numbers) for numbers in zip(*rows, strict=True)]
    labelled = [column for column in columns if column.label in COUNTS_TRAINING]
    # These vary, and nothing says whether they are a step or not.
    unknown = [
        column
        for column in columns
        if column.varies and column.label not in (*_NEVER_A_STEP, *COUNTS_TRAINING)
    ]
    if labelled_and_varying := [column for column in labelled if column.varies]:
        counter = _counter_by_label(labelled_and_varying, unknown, columns)
    elif labelled and unknown:
        counter = _counter_beside_constant(_innermost(labelled), unknown, columns, family[0])
    elif unknown:
        counter = _counter_without_label(unknown, family[0])
    else:
        return None
    counter.series_columns = _series_columns(counter, unknown, columns)
    return counter


def _series_columns(
    counter: StepCounter, unknown: list[Column], columns: list[Column]
) -> list[Column]:
    """Return the columns whose values stand for different series, as a seed's do."""
    row_count = len(counter.column.values)
    steps_repeat = len({counter.key(row) for row in range(row_count)}) < row_count

    def separates_series(column: Column) -> bool:
        if not steps_repeat and _is_decaying_rate(column, counter.column, columns):
            return False
        is_start_date = column.label is Label.DATE and not column.rises_with(counter.column)
        if is_start_date or column.label in COUNTS_RUNS:
            return True
        if _counts_restarts(column, counter, columns):
            return True
        # A fraction that comes twice or more on average is a setting, such as a decay.
        is_setting = column.label is Label.SCORE and 2 * len(set(column.values)) <= row_count
        return steps_repeat and (column in unknown or is_setting)

    others = [column for column in columns if column not in (counter.column, counter.outer)]
    return [column for column in others if column.varies and separates_series(column)]


def _counts_restarts(column: Column, counter: StepCounter, columns: list[Column]) -> bool:
    """Whether a column numbers phases in which the step starts anew, as in `task1_ep0`."""
    is_index = column.label is Label.NONE and not column.is_distinct and are_indices(column.values)
    step = counter.outer or counter.column
    precedes_step = columns.index(column) < columns.index(step)
    return is_index and precedes_step and not counter.problem and not column.rises_with(step)


def _is_decaying_rate(column: Column, step: Column, columns: list[Column]) -> bool:
    """Whether a column follows the step and falls with it, as in `ep9_lr0.1` and `ep10_lr0.01`."""
    rates = column.ordered_by(step)
    are_rates = column.label is Label.VARIANT and all(0 < rate < 1 for rate in rates)
    follows_step = columns.index(column) > columns.index(step)
    return are_rates and follows_step and rates == sorted(rates, reverse=True)


def _innermost(labelled: list[Column]) -> Column:
    """Return the step, or else the epoch, of the innermost name that has either."""
    innermost = [column for column in labelled if column.level == labelled[-1].level]
    steps = [column for column in innermost if column.label is Label.STEP]
    return (steps or innermost)[-1]


def _counter_by_label(
    labelled: list[Column], unknown: list[Column], columns: list[Column]
) -> StepCounter:
    """Return the counter of a family in which a labelled step or epoch varies."""
    inner = _innermost(labelled)
    epochs = [column for column in labelled if column.label is Label.EPOCH]
    if inner.label is Label.EPOCH and not inner.is_distinct:
        # There are several saves in an epoch, as in `epoch_1_batch_500`.
        later = [column for column in unknown if columns.index(column) > columns.index(inner)]
        inner = next(filter(_may_count_batches, later), inner)
    if not epochs or inner is epochs[-1]:
        return StepCounter(inner)
    epoch = epochs[-1]
    pairs = set(zip(epoch.values, inner.values, strict=True))
    each_step_has_one_epoch = len(pairs) == len(set(inner.values))
    if inner.rises_with(epoch) and each_step_has_one_epoch:
        return StepCounter(inner)
    last_epoch, last_step = max(pairs)
    steps_restart = any(step >= last_step for its_epoch, step in pairs if its_epoch < last_epoch)
    if steps_restart and not epoch.is_distinct:
        return StepCounter(inner, outer=epoch)
    problem = "the epochs in their names give one order, and the steps another"
    return StepCounter(inner, outer=epoch, problem=problem, candidates=[inner, epoch])


def _may_count_batches(column: Column) -> bool:
    if column.label is Label.NONE:
        return not are_indices(column.values)
    return column.label is Label.BATCH


def _counter_beside_constant(
    constant: Column, unknown: list[Column], columns: list[Column], path: Sequence[Name]
) -> StepCounter:
    """Return the counter where every name has the same epoch or step, which may be a setting."""
    unknown = [
        column
        for column in unknown
        if column.label not in COUNTS_RUNS and column.level >= constant.level
    ]
    if path[constant.level].is_only_a_step:  # in `epoch_3/model_1.pt`, 1 numbers a part
        unknown = [
            column
            for column in unknown
            if column.level == constant.level or not are_indices(column.values)
        ]
    if not unknown:
        return StepCounter(constant)
    last = unknown[-1]
    if columns.index(last) < columns.index(constant) and are_indices(last.values):
        problem = f"their names all have one {constant.label.name.lower()}"
        return StepCounter(constant, problem=problem, candidates=[last])
    return _counter_without_label(unknown, path)


def _counter_without_label(unknown: list[Column], path: Sequence[Name]) -> StepCounter:
    """Return the counter where only numbers that are not labelled as a step vary."""
    unknown = [column for column in unknown if column.label not in COUNTS_RUNS] or unknown
    unknown = [column for column in unknown if column.level == unknown[-1].level]
    first, last = unknown[0], unknown[-1]
    rising = [column for column in unknown if column.rises_with(first)]
    if first.label is Label.DATE and first.is_distinct and rising != unknown:
        unknown = rising = [first]
    give_one_order = rising == unknown
    texts = [" ".join(row) for row in zip(*(column.digits for column in unknown), strict=True)]
    sort_as_dates = _sort_in_order_of_time(texts)
    if sort_as_dates and not give_one_order:  # as in `241231_0900`
        return StepCounter(last, outer=first)

    counter = StepCounter(rising[-1], width=len(unknown))
    has_year_last = not give_one_order and _YEAR_LAST_DATE.search(path[last.level].text)
    if sort_as_dates is False or has_year_last:
        counter.problem = "their dates may have the day first or the month first"
    elif not give_one_order:
        if distinct := [column for column in unknown if column.is_distinct]:
            counter.problem = "the numbers in their names give different orders"
            counter.column, counter.candidates = distinct[0], distinct
        else:
            counter.column = last
    elif last.label is not Label.DATE and _mixes_dates_and_steps(last):
        counter.problem = "some of their numbers are dates, and the others are not"
    elif last.label is Label.VARIANT or (last.label is Label.RUN and last.level < -1):
        # `version_3.pt` may be a save, but `version_3/model.pt` is a training.
        counter.problem = "the numbers in their names count trainings, not steps"
        counter.candidates = [last]
    elif last.label is Label.DATE and _year_is_unclear([number.value for number in last.numbers]):
        counter.problem = "their dates have no year"
        counter.candidates = [last]
    return counter


def _mixes_dates_and_steps(column: Column) -> bool:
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
    time counts, since a training seldom takes years.
    """
    ordered = sorted(texts)
    readings = [dates for form in _DATE_FORMATS if (dates := _parse_dates(ordered, form))]
    if not readings:
        return None
    dates = min(readings, key=lambda dates: max(dates) - min(dates))
    return dates == sorted(dates)


def _parse_dates(texts: Sequence[str], form: str) -> list[datetime]:
    """Return the dates, or [] unless every text has exactly this form and they are plausible."""
    has_year = "%y" in form.lower()
    if not has_year:
        texts = [f"2000 {text}" for text in texts]  # a leap year, so that 29 February parses
        form = f"%Y {form}"
    try:
        dates = [datetime.strptime(text, form) for text in texts]
    except ValueError:
        return []
    is_exact = [date.strftime(form) for date in dates] == list(texts)
    is_plausible = all(date.year in _PLAUSIBLE_YEARS for date in dates)
    may_cross_new_year = not has_year and (max(dates) - min(dates)).days > _HALF_A_YEAR_DAYS
    return dates if is_exact and is_plausible and not may_cross_new_year else []
