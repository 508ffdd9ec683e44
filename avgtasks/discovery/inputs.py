"""From the paths that a user types to checkpoints, oldest first."""

import functools
import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from avgtasks import limits, storage
from avgtasks.discovery.finding import (
    find_checkpoints,
    holds_parts,
    holds_trainer_checkpoints,
)
from avgtasks.discovery.steps import natural_order, steps_of
from avgtasks.engine import names
from avgtasks.engine.digests import Fingerprint
from avgtasks.errors import InputError, listing
from avgtasks.formats import filenames, layout
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.files import read_file
from avgtasks.formats.sections import per_rank
from avgtasks.options import parse_steps
from avgtasks.storage.source import Folder, Source


@dataclass(eq=False)
class Input:
    item: Source | Folder
    step: int | None = None

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        return layout.open_checkpoint(self.item)

    @property
    def path(self) -> Path:
        return Path(self.item.name)


def expand(arguments: Sequence[str], output: Path | None = None) -> list[Input]:
    """Files, checkpoint folders, folders of checkpoints and globs, in the order given."""
    if not arguments:
        raise InputError("There are no inputs. Give checkpoint files, folders or globs.")
    limits.check("The input", "the number of checkpoints", len(arguments), limits.INPUTS)
    target = output and output.resolve()
    paths = [path for argument in arguments for path in _matches(argument, target)]
    items = []
    for path in paths:
        item = storage.open(path)
        if isinstance(item, Source) or _is_checkpoint(item, alone=len(paths) == 1):
            items.append(item)
            continue
        inside = [found.open() for found in find_checkpoints(item)]
        # An earlier result in the same folder is no input.
        if not (inside := [entry for entry in inside if Path(entry.name).resolve() != target]):
            raise InputError(f"{path} holds no checkpoints. Check the folder, or name the files.")
        items += inside
    limits.check("The input", "the number of checkpoints", len(items), limits.INPUTS)
    if ranks := filenames.rank_siblings([item.name for item in items]):
        raise per_rank(ranks[0], listing(ranks, 2))
    steps = steps_of([item.name for item in items])
    return [Input(item, step) for item, step in zip(items, steps, strict=True)]


def _matches(argument: str, output: Path | None) -> list[str]:
    argument = os.path.expanduser(argument)
    if os.path.lexists(argument) or not glob.has_magic(argument):
        return [argument]
    found = [
        path
        for path in sorted(glob.glob(argument, recursive=True), key=natural_order)
        if Path(path).resolve() != output
    ]
    # A loose pattern also matches logs and optimizer files.
    likely = [p for p in found if filenames.is_weight_file(Path(p).name) or _may_hold_weights(p)]
    if not found:
        raise InputError(f"Nothing matches {argument}. Check the pattern and the current folder.")
    return likely or found


def _may_hold_weights(path: str) -> bool:
    if not isinstance(folder := storage.open(path), Folder):
        return False
    return layout.describes_itself(folder) or bool(find_checkpoints(folder))


def _is_checkpoint(folder: Folder, alone: bool) -> bool:
    if layout.describes_itself(folder) or "model_index.json" in folder.entries:
        return not holds_trainer_checkpoints(folder)
    if not holds_parts(folder):
        return False
    if not alone:
        return True
    # `a.pt` and `b.pt` may be two checkpoints or two parts; their shapes tell.
    files = [read_file(folder.file(name)) for name in layout.weight_files(folder)]
    keys = [{key for weights in file.sections.values() for key in weights} for file in files]
    return steps_of([Path(folder.name).name]) != [None] and any(k != keys[0] for k in keys)


def oldest_first(inputs: Sequence[Input]) -> list[Input]:
    """Sort those with a step; the others keep their places."""
    stepped = iter(sorted((i for i in inputs if i.step is not None), key=lambda i: i.step or 0))
    return [entry if entry.step is None else next(stepped) for entry in inputs]


def choose(
    inputs: Sequence[Input],
    *,
    last: int | None,
    steps: str | None,
    section: str | None,
    keep_duplicates: bool,
    notices: list[str],
) -> list[Input]:
    if last is not None and last < 1:
        raise InputError(f"last is {last}; give a number from 1 up.")
    pool = oldest_first(inputs)
    stepped = [entry for entry in pool if entry.step is not None]
    if (steps is not None or (last and stepped)) and len(stepped) < len(pool):
        stepless = (entry.item.name for entry in pool if entry.step is None)
        notices.append(f"Left out, having no step in the name: {listing(stepless)}.")
        pool = stepped
    if steps is not None:
        low, high = parse_steps(steps)
        if not (pool := [entry for entry in pool if low <= (entry.step or 0) <= high]):
            found = listing(entry.step for entry in stepped)
            raise InputError(f"No input has a step in {steps}. The steps in their names: {found}.")

    kept: dict[Input, Fingerprint] = {}
    # Of two copies, the one with a step in its name has the right place in the order.
    for entry in sorted(reversed(pool), key=lambda entry: entry.step is None):
        if len(kept) == last:
            break
        mark = Fingerprint(names.weights_of(entry.checkpoint, section))
        copies = (other for other, theirs in kept.items() if mark.matches(theirs))
        if not keep_duplicates and (twin := next(copies, None)):
            notices.append(
                f"{entry.item.name} has the weights of {twin.item.name}; it counts once."
            )
        else:
            kept[entry] = mark
    if last and len(kept) < last:
        raise InputError(
            f"The last {last} checkpoints were asked for, but there are only {len(kept)} distinct "
            f"ones: {listing(entry.item.name for entry in kept)}. Ask for fewer."
        )
    if mixed := _two_series(pool if last else list(kept)):
        if last or steps is not None:
            raise InputError(f"{mixed} Choose one with a glob, or name the files and no range.")
        notices.append(f"{mixed} Both are averaged.")
    return [entry for entry in pool if entry in kept]


def _two_series(inputs: Sequence[Input]) -> str | None:
    """As `model_N.pt` beside `ema_N.pt`. One shared step is only a soup, or a copy."""
    by_step = defaultdict(list)
    for entry in inputs:
        if entry.step is not None and not re.search(r"best|last", entry.path.name):
            by_step[entry.path.parent, entry.step].append(entry.item.name)
    shared = [files for files in by_step.values() if len(files) > 1]
    if len(shared) < 2:
        return None
    return f"There are two series of checkpoints in one folder, as in {listing(shared[-1], 2)}."
