"""What a checkpoint's name says about its place in training."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from avgtasks.formats.filenames import stem

_ABBREVIATED_NUMBER = re.compile(r"(?<![\d.])(\d{1,9}(?:\.\d{1,3})?)([kKM])(?![A-Za-z])")
_MULTIPLIERS = {"k": 1e3, "K": 1e3, "M": 1e6}
_WHOLE_NUMBER = r"[=_\-. ]?(\d{1,18})(?!\d|\.\d)"
_STEP = re.compile(
    rf"(?<![a-z])(?:global_?)?(?:step|iter|iteration|update|ba)s?{_WHOLE_NUMBER}", re.I
)
_EPOCH = re.compile(rf"(?<![a-z])(?:epoch|ep){_WHOLE_NUMBER}", re.I)
# Scores, Lightning's version suffix, shard and rank numbers and dtypes are not steps.
_NOT_A_STEP = re.compile(
    r"\d+\.\d+(e-?\d+)?|-v\d+$|\d+-of-\d+|rank[_-]?\d+|(fp|bf|float|int)(8|16|32|64)(?!\d)", re.I
)
# The 7 of `run_7` or `ckpt7`, but not the 50 of `resnet50`.
_STANDALONE_NUMBER = re.compile(
    r"(?:(?<![a-z\d])|checkpoint|ckpt|model)(\d{1,18})(?![a-z\d])", re.I
)
_DIGITS = re.compile(r"\d+")

# The number at one place in a family's names, for each of those names.
_Column = tuple[str, ...]


def natural_order(name: str) -> list[tuple[int, str]]:
    """Return a sort key that compares numbers by value, so that `9` comes before `10`."""
    pieces = re.findall(r"(\d{1,18})|(\D+)", name)
    return [(int(digits), "") if digits else (-1, text) for digits, text in pieces]


def epoch_in(path: str) -> int | None:
    """Return the last number that a path labels as an epoch, as in `epoch=3`."""
    found = _EPOCH.findall(path)
    return int(found[-1]) if found else None


def step_in(path: str) -> int | None:
    """Return the last number that a path labels as a step, as in `step=30` or `iter_30`."""
    found = _STEP.findall(path)
    return int(found[-1]) if found else None


def steps_of(paths: Sequence[str]) -> list[int | None]:
    """Return each path's step: from its own name, or else from the nearest folder that differs."""
    split_paths = [
        [_expand_numbers(stem(part)) for part in PurePosixPath(path).parts] for path in paths
    ]
    deepest = max(map(len, split_paths), default=0)
    for level in range(1, deepest + 1):
        names = [parts[-level] if len(parts) >= level else "" for parts in split_paths]
        if len(paths) > 1 and len(set(names)) == 1:
            continue
        steps = _steps_in_names(names)
        if any(step is not None for step in steps):
            return steps
    return [None] * len(paths)


def _expand_numbers(name: str) -> str:
    """Write `750k` as 750000, and `1.5M` as 1500000."""

    def in_full(match: re.Match[str]) -> str:
        number, suffix = match.groups()
        return str(round(float(number) * _MULTIPLIERS[suffix]))

    return _ABBREVIATED_NUMBER.sub(in_full, name)


def _steps_in_names(names: Sequence[str]) -> list[int | None]:
    """Return each name's step: a labelled number if those differ, or else an inferred one."""
    steps = [step_in(name) for name in names]
    epochs = [epoch_in(name) for name in names]
    if _restart_each_epoch(steps, epochs):
        return [None] * len(names)
    for labelled in (steps, epochs):
        if len(set(labelled) - {None}) > 1:
            return labelled

    found = _infer_steps([_NOT_A_STEP.sub("", name) for name in names])
    for index, (step, epoch) in enumerate(zip(steps, epochs, strict=True)):
        if step is not None:
            found[index] = step
        elif epoch is not None:
            found[index] = epoch
    return found


def _restart_each_epoch(steps: Sequence[int | None], epochs: Sequence[int | None]) -> bool:
    """Tell whether a later epoch has a lower step, in which case the steps order nothing."""
    pairs = [
        (epoch or 0, step) for epoch, step in zip(epochs, steps, strict=True) if step is not None
    ]
    steps_by_epoch = [step for _, step in sorted(pairs)]
    return steps_by_epoch != sorted(steps_by_epoch)


def _infer_steps(names: Sequence[str]) -> list[int | None]:
    """Return each name's step, judging by which unlabelled numbers vary.

    Names that differ only in their numbers are a family. The largest family is the main series,
    and the others get a step only if they seem to count the same thing.
    """
    families: dict[str, list[str]] = defaultdict(list)
    for name in names:
        families[_DIGITS.sub("0", name)].append(name)
    varying = {shape: _varying_columns(family) for shape, family in families.items()}
    main_shape = max(families, key=lambda shape: (len(families[shape]), -len(varying[shape])))
    main_counters = len(varying[main_shape])
    # The 16 of `vit_b_16_init` is no step, as it is in the name of every `vit_b_16_N`.
    constants = _shared_numbers(families[main_shape]) if main_counters else set()

    steps: dict[str, int] = {}
    for shape, family in families.items():
        if not varying[shape]:
            for name in family:
                numbers = _standalone_numbers(name, excluding=constants)
                if len(numbers) == 1 or (numbers and main_counters != 1):
                    steps[name] = numbers[-1]
        # `checkpoint3` counts epochs, and `checkpoint_2_2000` beside it counts updates.
        elif len(varying[shape]) == main_counters:
            counter = _step_column(varying[shape])
            steps.update(zip(family, map(int, counter), strict=True))
    return [steps.get(name) for name in names]


def _varying_columns(family: Sequence[str]) -> list[_Column]:
    """Return the columns of numbers that differ within a family."""
    columns = zip(*(_DIGITS.findall(name) for name in family), strict=True)
    return [column for column in columns if len(set(column)) > 1]


def _shared_numbers(family: Sequence[str]) -> set[str]:
    """Return the numbers that are in every name of a family."""
    return set.intersection(*(set(_DIGITS.findall(name)) for name in family))


def _standalone_numbers(name: str, excluding: set[str]) -> list[int]:
    """Return the numbers in a name that are not part of a word."""
    return [int(digits) for digits in _STANDALONE_NUMBER.findall(name) if digits not in excluding]


def _step_column(columns: list[_Column]) -> _Column:
    """Return the last column that rises with the first, as in `ckpt_EPOCH_UPDATES`."""
    rows = sorted(tuple(map(int, row)) for row in zip(*columns, strict=True))
    rising = []
    for place, column in enumerate(columns):
        numbers = [row[place] for row in rows]
        if numbers == sorted(numbers):
            rising.append(column)
    return rising[-1]
