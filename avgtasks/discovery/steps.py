"""What a checkpoint's name says about its place in training."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from avgtasks.formats.filenames import stem

_THOUSANDS = re.compile(r"(?<![\d.])(\d{1,9}(?:\.\d{1,3})?)([kKM])(?![A-Za-z])")
_WHOLE = r"[=_\-. ]?(\d{1,18})(?!\d|\.\d)"
_STEP = re.compile(rf"(?<![a-z])(?:global_?)?(?:step|iter|iteration|update|ba)s?{_WHOLE}", re.I)
_EPOCH = re.compile(rf"(?<![a-z])(?:epoch|ep){_WHOLE}", re.I)
# Scores, Lightning's version suffix, shard and rank numbers and dtypes are not steps.
_NOT_A_STEP = re.compile(
    r"\d+\.\d+(e-?\d+)?|-v\d+$|\d+-of-\d+|rank[_-]?\d+|(fp|bf|float|int)(8|16|32|64)(?!\d)", re.I
)
_ALONE = re.compile(r"(?:(?<![a-z\d])|checkpoint|ckpt|model)(\d{1,18})(?![a-z\d])", re.I)


def natural_order(name: str) -> list[tuple[int, str]]:
    pieces = re.findall(r"(\d{1,18})|(\D+)", name)
    return [(int(digits), "") if digits else (-1, text) for digits, text in pieces]


def epoch_in(path: str) -> int | None:
    found = _EPOCH.findall(path)
    return int(found[-1]) if found else None


def step_in(path: str) -> int | None:
    found = _STEP.findall(path)
    return int(found[-1]) if found else None


def steps_of(paths: Sequence[str]) -> list[int | None]:
    """Each path's step: from its own name, or else from the nearest folder that differs."""
    parts = [[_spelt_out(stem(part)) for part in PurePosixPath(path).parts] for path in paths]
    steps: list[int | None] = [None] * len(paths)
    for depth in range(1, max(map(len, parts), default=0) + 1):
        names = [own[-depth] if len(own) >= depth else "" for own in parts]
        if len(paths) > 1 and len(set(names)) == 1:
            continue
        steps = _steps_in_names(names)
        if any(step is not None for step in steps):
            break
    return steps


def _spelt_out(name: str) -> str:
    return _THOUSANDS.sub(lambda m: str(round(float(m[1]) * (1e6 if m[2] == "M" else 1e3))), name)


def _steps_in_names(names: Sequence[str]) -> list[int | None]:
    plain = [_NOT_A_STEP.sub("", name) for name in names]
    labelled = [[step_in(name) for name in names], [epoch_in(name) for name in names]]
    for numbers in labelled:
        pairs = [(n, e) for n, e in zip(numbers, labelled[1], strict=True) if n is not None]
        # A step that starts again in each epoch orders nothing.
        by_epoch = [n for n, _ in sorted(pairs, key=lambda pair: (pair[1] or 0, pair[0]))]
        if by_epoch != sorted(by_epoch):
            return [None] * len(names)
        if len(set(by_epoch)) > 1:
            return numbers

    families = defaultdict(list)
    for index, name in enumerate(plain):
        families[re.sub(r"\d+", "#", name)].append(index)
    varying = {}
    for family, members in families.items():
        columns = zip(*(re.findall(r"\d+", plain[index]) for index in members), strict=True)
        varying[family] = [column for column in columns if len(set(column)) > 1]
    main = max(families, key=lambda family: (len(families[family]), -len(varying[family])))
    # The 16 of `vit_b_16_init` is in the name of every `vit_b_16_N`.
    constant = set.intersection(*(set(re.findall(r"\d+", plain[i])) for i in families[main]))
    steps: list[int | None] = [None] * len(names)
    for family, members in families.items():
        for position, index in enumerate(members):
            known = [numbers[index] for numbers in labelled if numbers[index] is not None]
            alone = [
                n for n in _ALONE.findall(plain[index]) if n not in constant or not varying[main]
            ]
            if known:
                steps[index] = known[0]
            # `checkpoint3` counts epochs, and `checkpoint_2_2000` beside it counts updates.
            elif varying[family] and len(varying[family]) == len(varying[main]):
                steps[index] = int(_counter(varying[family])[position])
            elif alone and not varying[family] and (len(alone) == 1 or len(varying[main]) != 1):
                steps[index] = int(alone[-1])
    return steps


def _counter(columns: list[tuple[str, ...]]) -> tuple[str, ...]:
    """Of several varying numbers, the last that rises with the first (`ckpt_EPOCH_UPDATES`)."""
    rows = sorted(tuple(map(int, row)) for row in zip(*columns, strict=True))
    rising = [
        column
        for column, ordered in zip(columns, zip(*rows, strict=True), strict=True)
        if list(ordered) == sorted(ordered)
    ]
    return rising[-1]
