"""What a set of paths says about each one's place in training."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from avgtasks.discovery.names import (
    COUNTS_TRAINING,
    LABELS,
    MOMENTS,
    Label,
    Name,
    Number,
    Style,
    parse,
    words_in,
)
from avgtasks.discovery.step_format import Spot
from avgtasks.discovery.step_inference import Column, Counter, counter_of, unit_of

_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}((?:_\d{3})+)(?![\d.]\d|\d)")
# These differ between the callbacks that save one series.
_FILLERS = frozenset("val valid eval global".split()) | MOMENTS
_Path = list[Name]


@dataclass(frozen=True)
class Position:
    """One path's place in training."""

    # It sorts by this, among the paths of its unit.
    key: tuple[float, ...]
    # None where no single whole number gives the order.
    step: int | None
    spot: Spot
    unit: tuple[Label, int]
    # The same for the paths of one series: their folder, and what else their names share.
    folder: str
    series: str
    # Whether its name has a seed or the like that others lack, so that it continues none of them.
    is_variant: bool = False


@dataclass
class StepOrder:
    """A place for each path that has one, and what is uncertain about them."""

    places: list[Position | None]
    # The unit of the longest series. Steps in another cannot be compared with its steps.
    unit: tuple[Label, int] | None = None
    doubt: str | None = None
    # With a doubt, each way to read the longest series.
    candidates: list[list[Spot]] = field(default_factory=list)

    @property
    def steps(self) -> list[int | None]:
        return [place.step if place and place.unit == self.unit else None for place in self.places]


def natural_order(name: str) -> list[tuple[int, str]]:
    """Return a sort key that compares numbers by value, so that `9` comes before `10`."""
    pieces = re.findall(r"(\d{1,18})|(\D+)", name)
    return [(int(digits), "") if digits else (-1, text) for digits, text in pieces]


def may_be_from_a_shell(paths: Sequence[str]) -> bool:
    """Whether paths are sorted as a shell sorts a glob's. Most locales ignore case and signs."""
    plain = [re.sub(r"[\W_]", "", path).lower() for path in paths]
    return any(list(texts) == sorted(texts) for texts in (paths, plain, [p.lower() for p in paths]))


def epoch_in(path: str) -> int | None:
    """Return the last number that a path labels as an epoch, as in `epoch=3`."""
    return _last_labelled(path, Label.EPOCH)


def step_in(path: str) -> int | None:
    """Return the last number that a path labels as a step, as in `step=30` or `iter_30`."""
    return _last_labelled(path, Label.STEP)


def _last_labelled(path: str, label: Label) -> int | None:
    style = Style(thousands="_000" in path)
    numbers = [number for name in path.split("/") for number in parse(name, style).numbers]
    values = [n.value for n in numbers if n.label is label and isinstance(n.value, int)]
    return values[-1] if values else None


def steps_of(paths: Sequence[str]) -> list[int | None]:
    """Return each path's step, where its name gives one."""
    return read_paths(paths).steps


def own_names(paths: Sequence[str]) -> list[list[str]]:
    """Each path's names, less the folders that all share and that say nothing of a step."""
    split = [path.split("/") for path in paths]
    shared = len(os.path.commonprefix([names[:-1] for names in split]))
    if shared and parse(split[0][shared - 1]).is_only_a_step:
        shared -= 1
    elif len(set(paths)) == 1 and not parse(split[0][-1]).numbers:
        shared = max(shared - 1, 0)
    return [names[shared:] for names in split]


def families_of(paths: Sequence[str]) -> list[list[int]]:
    """The positions of the paths, grouped where they differ only in numbers."""
    return _families(_parsed(paths))


def read_paths(paths: Sequence[str], *, named: bool = False) -> StepOrder:
    """Position each path by its names. With `named`, they are as the user or a shell gave them."""
    reading, parsed = StepOrder([None] * len(paths)), _parsed(paths)
    counted: list[tuple[list[int], Counter]] = []
    alone: list[int] = []
    for family in _families(parsed):
        if counter := counter_of([_from_first_number(parsed[member]) for member in family]):
            counted.append((family, counter))
        else:
            alone += family
    counted.sort(key=lambda found: _precedence(parsed[found[0][0]], *found))
    for family, counter in counted:
        for row, member in enumerate(family):
            reading.places[member] = _place(paths[member], parsed[member], counter, row)

    main = counted[0][0] if counted else list(range(len(paths)))
    constants = _shared_values([parsed[member] for member in main]) if len(main) > 1 else set()
    if counted:
        counter = counted[0][1]
        reading.unit, reading.doubt = counter.unit, counter.doubt
        reading.candidates = [
            [_spot(paths[at], column, row) for row, at in enumerate(main)]
            for column in counter.candidates
        ]
    for member in alone:
        if lone := _lone_counter(parsed[member], reading.unit, constants):
            reading.places[member] = _place(paths[member], parsed[member], lone, 0)
    if counted:
        _fit_to_main(reading, main, alone, named, named and not may_be_from_a_shell(paths))
    elif units := [place.unit for place in reading.places if place]:
        reading.unit = max(units, key=lambda unit: (unit[0] is not Label.NONE, units.count(unit)))
    return reading


def _parsed(paths: Sequence[str]) -> list[_Path]:
    """The paths' names, in the style that makes the fewest families of them."""
    split = own_names(paths)

    def parsed_as(style: Style) -> list[_Path]:
        return [[parse(name, style) for name in names] for names in split]

    styles = [Style(), Style(clock=False), Style(dates=False)]
    plain = parsed_as(Style(dates=False))
    if len(_families(plain)) == 1 and sum(len(name.numbers) for name in plain[0]) == 1:
        return plain  # a single number rises as a date would
    grouped = [match for names in split for match in _THOUSANDS.finditer("/".join(names))]
    # `1_000` is a thousand, but `3_900` may be an epoch and a step, and `16_000` a size and a step.
    if grouped and all(match[0].endswith("0") for match in grouped):
        are_round = any("000" in match[0] for match in grouped)
        rise = len({match[0].partition("_")[0] for match in grouped}) > 1
        hundreds = any(re.search(r"(?<!\d)(?<!\d_)\d{3}(?!\d|_\d)", names[-1]) for names in split)
        if (are_round and rise) or all(step_in(match.string) is not None for match in grouped):
            styles.insert(0, Style(thousands=True))
        elif are_round or hundreds:
            styles.append(Style(thousands=True))
    elif any("_000" in match[0] for match in grouped):
        styles.append(Style(thousands=True))
    return min(map(parsed_as, styles), key=lambda parsed: len(_families(parsed)))


def _from_first_number(path: _Path) -> _Path:
    return path[next((at for at, name in enumerate(path) if name.numbers), -1) :]


def _families(parsed: Sequence[_Path]) -> list[list[int]]:
    families = defaultdict(list)
    for position, path in enumerate(parsed):
        families[tuple(name.shape for name in _from_first_number(path))].append(position)
    return list(families.values())


def _precedence(path: _Path, family: list[int], counter: Counter) -> tuple[bool, int, int]:
    """Sorts the main series first."""
    return any(MOMENTS.intersection(name.words) for name in path), -len(family), counter.width


def _shared_values(paths: Sequence[_Path]) -> set[float]:
    """The numbers in every path, as is the 16 in each `vit_b_16_N`."""
    return set.intersection(*({n.value for name in path for n in name.numbers} for path in paths))


def _lone_counter(
    path: _Path, unit: tuple[Label, int] | None, constants: set[float]
) -> Counter | None:
    """The counter of a path that has no like to be compared with."""
    wanted = [unit[0]] if unit and unit[0] is not Label.NONE else []
    for level in range(-1, -len(path) - 1, -1):
        for label in (*wanted, *COUNTS_TRAINING):
            if number := path[level].last(label):
                return Counter(Column(level, [number]))
    for level in range(-1, -len(path) - 1, -1):
        if numbers := [
            n for n in path[level].numbers if _may_count(n) and n.value not in constants
        ]:
            return Counter(Column(level, numbers[-1:]), width=len(numbers) if unit else 1)
    return None


def _may_count(number: Number) -> bool:
    return number.label in (Label.NONE, Label.CHECKPOINT, Label.DATE) and not number.in_word


def _spot(path: str, column: Column, row: int) -> Spot:
    offset = sum(len(name) + 1 for name in path.split("/")[: column.level])
    return Spot(path, offset + column.numbers[row].start, offset + column.numbers[row].end)


def _place(path: str, names: _Path, counter: Counter, row: int) -> Position:
    level, key = counter.column.level, counter.key(row)
    whole = not counter.outer and isinstance(key[0], int)
    folders = []
    for name in names[:level]:
        number = name.last(*COUNTS_TRAINING, Label.CHECKPOINT)
        own_folder = name.is_only_a_step or (number and number.value in key)
        if (not own_folder and not set(name.words) <= MOMENTS) or not name.words:
            folders.append(name.text)
    inside = [name.text for name in names[len(names) + level + 1 :]]
    splits = [str(c.values[row]) for c in counter.splitting if c.level == level]
    series = " ".join([*_telling_words(names[level].shape), *splits, *inside])
    spot = _spot(path, counter.column, row)
    step = int(key[0]) if whole else None
    is_variant = any(column.label is Label.VARIANT for column in counter.splitting)
    return Position(key, step, spot, counter.unit, "/".join(folders), series, is_variant)


def _telling_words(text: str) -> list[str]:
    """The words that tell one series from another."""
    text = re.sub(r"(=|loss_?)(nan|inf)", "", text)  # a score all the same
    return [word for word in words_in(text) if word not in LABELS and word not in _FILLERS]


def _fit_to_main(
    reading: StepOrder, main: list[int], alone: list[int], named: bool, typed: bool
) -> None:
    """Let `best_5` join the main series, and take the place from a stranger such as `vgg_16`."""
    leaders = [place for member in main if (place := reading.places[member])]
    leader, keys = leaders[0], {place.key for place in leaders}
    in_main, lone = set(main), set(alone)
    for member, place in enumerate(reading.places):
        if place is None or member in in_main:
            continue
        same_unit = place.unit == leader.unit
        if MOMENTS.intersection(words_in(place.spot.path.rpartition("/")[2])):
            unlabelled = Label.NONE in (unit_of(place.unit[0]), unit_of(leader.unit[0]))
            joins = same_unit or (unlabelled and place.key in keys)
            joined = Position(
                place.key, place.step, place.spot, leader.unit, place.folder, leader.series
            )
            reading.places[member] = joined if joins else None
        elif member in lone:
            # What a shell may have named is not thereby the newest.
            trusted = typed or (named and place.key < max(keys))
            if not (same_unit and (trusted or _start(place) == _start(leader))):
                reading.places[member] = None


def _start(place: Position) -> list[str]:
    return _telling_words(place.spot.before.rpartition("/")[2])
