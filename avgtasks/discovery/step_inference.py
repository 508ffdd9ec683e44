"""Which of the numbers in a family of like names counts the training."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from avgtasks.discovery.names import COUNTS_TRAINING, Label, Name, Number, are_indices, parse

_NEVER_COUNTS = (Label.PART, Label.SCORE, Label.NOISE)
_OTHER_TRAINING = (Label.RUN, Label.VARIANT)
_MONTH, _YEAR = 10**8, 10**10
# Day first or month first: the name does not tell.
_LOCAL_DATE = re.compile(r"\d\d?[-_.]\d\d?[-_.](19|20)\d\d(?!\d)")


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
        return next((label for label in _NEVER_COUNTS if label in labels), Label.NONE)

    @functools.cached_property
    def values(self) -> list[float]:
        values = [number.value for number in self.numbers]
        if self.label is not Label.DATE:  # among plain numbers, 20010101 only looks like a date
            dates = [number.label is Label.DATE for number in self.numbers]
            return [v // 10**6 if is_date else v for v, is_date in zip(values, dates, strict=True)]
        if _months_spanned(over_new_year := _over_new_year(values)) <= 3 < _months_spanned(values):
            values = over_new_year
        has_clock = any(value % 10**6 for value in values)
        return values if has_clock else [value // 10**6 for value in values]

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

    def rises_with(self, other: "Column") -> bool:
        values = [value for _, value in sorted(zip(other.values, self.values, strict=True))]
        return values == sorted(values)


@dataclass
class Counter:
    """How a family is ordered: by `column`, within `outer` if it starts again in each epoch."""

    column: Column
    outer: Column | None = None
    # The columns that tell one series in the family from another.
    splitting: list[Column] = field(default_factory=list)
    # Why this reading is uncertain, and the columns that may be the step.
    doubt: str | None = None
    candidates: list[Column] = field(default_factory=list)
    # How many unlabelled numbers vary: `ckpt_3` counts epochs, and `ckpt_3_900` updates.
    width: int = 1

    @property
    def unit(self) -> tuple[Label, int]:
        """The same for counters whose numbers can be compared."""
        return unit_of(self.column.label), 0 if self.outer else self.width

    def key(self, member: int) -> tuple[float, ...]:
        return tuple(column.values[member] for column in (self.outer, self.column) if column)


def unit_of(label: Label) -> Label:
    return label if label in (*COUNTS_TRAINING, Label.DATE) else Label.NONE


def counter_of(family: Sequence[Sequence[Name]]) -> Counter | None:
    """The counter of paths that have one shape; None if nothing in them could be one."""
    columns = []
    for level in range(-len(family[0]), 0):
        rows = (path[level].numbers for path in family)
        columns += [Column(level, numbers) for numbers in zip(*rows, strict=True)]
    varying = [column for column in columns if column.varies]
    free = [c for c in varying if c.label not in (*_NEVER_COUNTS, *COUNTS_TRAINING)]
    labelled = [column for column in columns if column.label in COUNTS_TRAINING]
    counter: Counter | None
    if any(column.varies for column in labelled):
        counter = _labelled_counter([c for c in labelled if c.varies], free, columns)
    elif labelled and free:
        counter = _beside_a_constant(_step_or_epoch(labelled), free, columns, family[0])
    else:
        counter = _unlabelled_counter(free, family[0]) if free else None
    if counter:
        tied = len({counter.key(member) for member in range(len(family))}) < len(family)
        for column in varying:
            if column in (counter.column, counter.outer):
                continue
            # A fraction that comes again and again is a setting, such as a decay, and no score.
            is_setting = column.label is Label.SCORE and 2 * len(set(column.values)) <= len(family)
            out_of_turn = column.label is Label.DATE and not column.rises_with(counter.column)
            names_a_run = out_of_turn or column.label in _OTHER_TRAINING
            if not tied and _is_decaying_rate(column, counter.column, columns):
                continue
            if (
                names_a_run
                or _counts_restarts(column, counter, columns)
                or (tied and (column in free or is_setting))
            ):
                counter.splitting.append(column)
    return counter


def _counts_restarts(column: Column, counter: Counter, columns: list[Column]) -> bool:
    """Whether a column numbers stretches in which the counter starts anew, as `task1_ep0` does."""
    is_index = column.label is Label.NONE and not column.is_distinct and are_indices(column.values)
    inner = counter.outer or counter.column
    precedes = columns.index(column) < columns.index(inner)
    return is_index and precedes and not counter.doubt and not column.rises_with(inner)


def _is_decaying_rate(column: Column, counter: Column, columns: list[Column]) -> bool:
    """Whether a column follows the step and falls with it, as in `ep9_lr0.1` and `ep10_lr0.01`."""
    rates = [rate for _, rate in sorted(zip(counter.values, column.values, strict=True))]
    are_rates = column.label is Label.VARIANT and all(0 < rate < 1 for rate in rates)
    follows = columns.index(column) > columns.index(counter)
    return are_rates and follows and rates == sorted(rates, reverse=True)


def _step_or_epoch(labelled: list[Column]) -> Column:
    """The finest of the labelled numbers in the innermost name that has any."""
    innermost = [column for column in labelled if column.level == labelled[-1].level]
    return ([column for column in innermost if column.label is Label.STEP] or innermost)[-1]


def _labelled_counter(labelled: list[Column], free: list[Column], columns: list[Column]) -> Counter:
    inner = _step_or_epoch(labelled)
    epochs = [column for column in labelled if column.label is Label.EPOCH]
    if inner.label is Label.EPOCH and not inner.is_distinct:
        # Several saves in an epoch, as in `epoch_1_batch_500`.
        later = [c for c in free if columns.index(c) > columns.index(inner)]
        batches = [c for c in later if c.label is Label.BATCH or _counts_batches(c)]
        inner = batches[0] if batches else inner
    if not epochs or inner is epochs[-1]:
        return Counter(inner)
    epoch = epochs[-1]
    pairs = set(zip(epoch.values, inner.values, strict=True))
    if inner.rises_with(epoch) and len(pairs) == len(set(inner.values)):
        return Counter(inner)
    newest_epoch, newest_step = max(pairs)
    passed_before = any(step >= newest_step for at, step in pairs if at < newest_epoch)
    if passed_before and not epoch.is_distinct:
        return Counter(inner, outer=epoch)
    doubt = "the epochs in their names give one order, and the steps another"
    return Counter(inner, outer=epoch, doubt=doubt, candidates=[inner, epoch])


def _counts_batches(column: Column) -> bool:
    return column.label is Label.NONE and not are_indices(column.values)


def _beside_a_constant(
    constant: Column, free: list[Column], columns: list[Column], path: Sequence[Name]
) -> Counter:
    """The counter where every name has one epoch or step, which may be only a setting."""
    free = [c for c in free if c.label not in _OTHER_TRAINING and c.level >= constant.level]
    if path[constant.level].is_only_a_step:  # in `epoch_3/model_1.pt`, 1 numbers a part
        free = [c for c in free if c.level == constant.level or not are_indices(c.values)]
    if not free:
        return Counter(constant)
    if columns.index(free[-1]) < columns.index(constant) and are_indices(free[-1].values):
        doubt = f"their names all have one {constant.label.name.lower()}"
        return Counter(constant, doubt=doubt, candidates=free[-1:])
    return _unlabelled_counter(free, path)


def _unlabelled_counter(free: list[Column], path: Sequence[Name]) -> Counter:
    free = [column for column in free if column.label not in _OTHER_TRAINING] or free
    free = [column for column in free if column.level == free[-1].level]
    first, last = free[0], free[-1]
    rising = [column for column in free if column.rises_with(first)]
    if first.label is Label.DATE and first.is_distinct and rising != free:
        free = rising = [first]
    counter = Counter(rising[-1], width=len(free))
    texts = [" ".join(row) for row in zip(*(column.digits for column in free), strict=True)]
    in_order = are_dates_in_order(texts)
    if in_order and rising != free:
        return Counter(last, outer=first)
    if in_order is False or (rising != free and _LOCAL_DATE.search(path[last.level].text)):
        counter.doubt = "their dates may have the day first or the month first"
    elif rising != free and (distinct := [column for column in free if column.is_distinct]):
        counter.doubt = "the numbers in their names give different orders"
        counter.column, counter.candidates = distinct[0], distinct
    elif rising != free:
        counter.column = last
    elif last.label is not Label.DATE and _has_stray_dates(last):
        counter.doubt = "some of their numbers are dates, and the others are not"
    elif last.label is Label.VARIANT or (last.label is Label.RUN and last.level < -1):
        counter.doubt = "the numbers in their names count trainings, not steps"
        counter.candidates = [last]
    elif last.label is Label.DATE and _year_is_unclear([n.value for n in last.numbers]):
        counter.doubt, counter.candidates = "their dates have no year", [last]
    return counter


def _has_stray_dates(column: Column) -> bool:
    """Whether some numbers are dates, and the rest far too small to be steps that led to them."""
    others = [value for value in column.values if not parse(str(value)).last(Label.DATE)]
    return 0 < len(others) < len(column.numbers) and max(others) < 10**6


def _over_new_year(dates: list[float]) -> list[float]:
    """Dates without a year, as if they ran from one autumn into the next spring."""
    return [date + 12 * _MONTH if date < 7 * _MONTH else date for date in dates]


def _months_spanned(dates: list[float]) -> float:
    return max(dates) // _MONTH - min(dates) // _MONTH


def _year_is_unclear(dates: list[float]) -> bool:
    fits = _months_spanned(dates) < 6 or _months_spanned(_over_new_year(dates)) <= 3
    return max(dates) < _YEAR and not fits


_CLOCKS = (" %H%M", " %H%M%S")
_LARGEST_UNIT_FIRST = ("%Y %m", *(day + clock for day in ("%y%m%d", "%m%d") for clock in _CLOCKS))
_OTHER_FORMS = (
    *(day + clock for day in ("%d%m%Y", "%m%d%Y") for clock in ("", *_CLOCKS)),
    *(day + clock for day in ("%d%m%y", "%m%d%y") for clock in _CLOCKS),
)
_HALF_A_YEAR = 183


def are_dates_in_order(texts: Sequence[str]) -> bool | None:
    """Whether texts such as `241231 0900`, once sorted, are in the order of time.

    None if they are no dates. Of several ways to read them, the one that spans least time counts,
    since a training seldom takes years.
    """
    forms = (*_LARGEST_UNIT_FIRST, *_OTHER_FORMS)
    readings = [dates for form in forms if (dates := _read(sorted(texts), form))]
    if not readings:
        return None
    dates = min(readings, key=lambda dates: max(dates) - min(dates))
    return dates == sorted(dates)


def _read(texts: Sequence[str], form: str) -> list[datetime]:
    """The dates, if every text has exactly this form."""
    has_year = "%y" in form.lower()
    year, form = ("", form) if has_year else ("2000 ", f"%Y {form}")
    try:
        dates = [datetime.strptime(year + text, form) for text in texts]
    except ValueError:
        return []
    is_exact = [date.strftime(form) for date in dates] == [year + text for text in texts]
    is_plausible = all(2000 <= date.year < 2050 for date in dates)
    may_wrap = not has_year and (max(dates) - min(dates)).days > _HALF_A_YEAR
    return dates if is_exact and is_plausible and not may_wrap else []
