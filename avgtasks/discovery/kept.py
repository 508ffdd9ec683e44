"""The record of a followed training, which lies in the folder of its kept copies.

It lists the training's saves in order, whether or not their files still exist. `core/follow.py`
writes it, and a recipe's lister reads it to offer the copies beside the trainer's own files.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from avgtasks import storage
from avgtasks.discovery import ordering, paths
from avgtasks.discovery.file_tree import Node
from avgtasks.discovery.names import parse
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.unfinished import is_recent, require_filled
from avgtasks.engine.digests import first_values, tensors_in
from avgtasks.errors import ChangedError, DamagedError, InputError, NoWeightsError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.settings.sources import SourceSettings
from avgtasks.storage.atomic import staged
from avgtasks.storage.failures import MissingError
from avgtasks.storage.source import parse_json

RECORD = ".avgtasks-follow.json"
_SCHEMA = 1
# A longer gap suggests that the usual one is not the trainer's interval.
_MOST_MISSED = 50
_ABANDONED = "the training was resumed from an earlier step"


@dataclass
class Save:
    """One checkpoint that the trainer has saved."""

    step: int
    # Its path below the source, by which logged scores are matched to it.
    path: str
    saved_at: float | None
    # A hash of the first values of each tensor. It tells a new save from a file that was touched.
    sample: str
    # How many weight files or subfolders it has, and how many configs and the like.
    parts: int
    small_files: int
    run_id: str | None = None
    # For each evaluator, the score of each window that ends here.
    scores: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def content(self) -> str:
        """What a copy must have been made of, to be a copy of this save."""
        return f"{self.step}-{self.sample}-{self.small_files}"


@dataclass
class Copy:
    """A file or a folder that we have written, and so may delete."""

    name: str
    # The size of each of its files.
    files: dict[str, int]


@dataclass
class KeptFolder:
    """A folder of copies, and what is known of the training that they are from."""

    folder: Path
    # The training's first path, and its run. Either may be unknown.
    place: str | None
    run: str | None
    saves: list[Save] = field(default_factory=list)
    # By the `content` of their saves.
    copies: dict[str, Copy] = field(default_factory=dict)
    # When the training last went back. Later steps that were saved before then are left over.
    resumed_at: float = 0.0

    @classmethod
    def of(cls, source: SourceSettings, run_values: Mapping[str, str] | None = None) -> Self:
        """Return the record in a source's `kept` folder. Raise if it is another training's.

        `run_values` are the values of the placeholders, if the source has a run.
        """
        assert source.kept
        folder, values = Path(source.kept), run_values or {}
        run_name = values.get("run_id")
        if source.resumed and source.has_runs:
            run_name = source.experiment or source.runs[0]
        elif source.experiment and run_name:  # its latest run changes
            folder /= run_name
        has_places = source.paths and values.keys() >= set(source.placeholders)
        ours = cls(folder, paths.places_of(source, values)[0] if has_places else None, run_name)
        if (found := ours.as_stored()) is ours:
            return ours
        have_runs = found.run and ours.run
        is_same = found.run == ours.run if have_runs else found.place == ours.place
        if not is_same:
            raise found.another_training_error(found.run or found.place)
        return found

    def another_training_error(self, name: str | None) -> InputError:
        return InputError(
            f"{self.folder} has the copies of another training ({name}). Keep this one's in "
            "another folder. If it resumed the other, name both in a recipe's source, oldest "
            "first, with resumed: true."
        )

    def as_stored(self) -> Self:
        """Return the record that is in the folder now, or this one if there is none yet."""
        file = self.folder / RECORD
        if not file.is_file():
            return self
        stored = parse_json(file.read_bytes(), str(file))
        if stored.pop("schema") > _SCHEMA:
            raise InputError(f"{self.folder} was written by a later avgtasks. Upgrade this one.")
        stored["saves"] = [Save(**save) for save in stored["saves"]]
        stored["copies"] = {key: Copy(**copy) for key, copy in stored["copies"].items()}
        return type(self)(self.folder, **stored)

    def store(self) -> None:
        document = dataclasses.asdict(self) | {"schema": _SCHEMA}
        del document["folder"]
        with staged(self.folder / RECORD, find_replaced=lambda _: []) as staging:
            staging.create().write(0, memoryview(json.dumps(document).encode()))

    def copy_of(self, save: Save) -> Path | None:
        """Return the path of a save's copy, if there is one."""
        copy = self.copies.get(save.content)
        return self.folder / copy.name if copy and (self.folder / copy.name).exists() else None

    def catch_up(self, series: Series) -> dict[int, Listed]:
        """Add a series' new saves to this object, and return the file of each save that has one.

        A file is taken by its step, and by whether it was written after the last save on record:

            a later step                   new, unless it is left over from before a resume
            a known step, same weights     the save on record
            an earlier step, written later training was resumed; it replaces the later saves
            a step that was missed         it has come late, and is left out
        """
        _give_steps(series)
        live, by_step = {}, {save.step: save for save in self.saves}
        left_over, missed = ordering.left_by_a_resume(series.placed()), self.missed_steps()
        for listed in series.placed():
            assert listed.step is not None
            try:
                time = listed.saved_at()
            except (MissingError, ChangedError, FileNotFoundError):
                series.skip([listed], "it has just been deleted")
                continue
            known, last = by_step.get(listed.step), self.saves[-1] if self.saves else None
            if known and known is not last and time == known.saved_at:
                live[listed.step] = listed
                continue
            if last is None or listed.step > last.step:
                is_left_over = listed in left_over or (time is not None and time < self.resumed_at)
            else:
                is_left_over = not (known or _is_later(time, last.saved_at))
            if is_left_over:
                series.skip([listed], _ABANDONED)
            elif last and listed.step < last.step and listed.step in missed:
                series.skip([listed], "it came after a later save")
            elif found := _read_if_finished(listed, time, series):
                if known and not _replaces(found, known, last):
                    if found.sample != known.sample:
                        series.skip([listed], "it has changed since it was kept")
                        continue
                    known.saved_at = time
                else:
                    self._add(found)
                    by_step = {save.step: save for save in self.saves}
                live[listed.step] = listed
        return live

    def missed_steps(self) -> list[int]:
        """Return the steps that the usual gap between saves puts between those on record."""
        steps = [save.step for save in self.saves]
        gaps = [later - step for step, later in itertools.pairwise(sorted({0, *steps}))]
        usual = min(statistics.multimode(gaps), default=1)
        even = [pair for pair in itertools.pairwise(steps) if (pair[1] - pair[0]) % usual == 0]
        even = [(step, later) for step, later in even if later - step <= _MOST_MISSED * usual]
        return [missed for step, later in even for missed in range(step + usual, later, usual)]

    def _add(self, save: Save) -> None:
        if self.saves and save.step <= self.saves[-1].step:
            self.saves = [earlier for earlier in self.saves if earlier.step < save.step]
            self.resumed_at = save.saved_at or self.resumed_at
        self.saves.append(save)


def _is_later(time: float | None, other: float | None) -> bool:
    return time is not None and other is not None and time > other


def _replaces(found: Save, known: Save, last: Save | None) -> bool:
    """Whether a file at a known step is a new save, and not the old one with small changes."""
    assert last
    if known is last and (found.parts, found.small_files) > (known.parts, known.small_files):
        return True  # nothing shows that a training's first save is still being written
    is_saved_again = _is_later(found.saved_at, last.saved_at) or found.saved_at is None
    return is_saved_again and found.parts == known.parts and found.sample != known.sample


def _give_steps(series: Series) -> None:
    """Give a lone file the step in its header, unless its name says which number is the step."""
    if len(series.listed) == 1 and not series.order_is_fixed:
        (lone,) = series.listed
        name = parse(lone.label())
        if not (name.has_step or name.is_only_a_step):
            lone.set_step(None)
    if series.listed and not series.placed():
        ordering.place_by_headers(series)


def sample_of(checkpoint: Checkpoint) -> str:
    """Return a hash of the first values of a checkpoint's weights."""
    sections = (tensors_in(checkpoint.sections[path]) for path in sorted(checkpoint.sections))
    tensors = [section[key] for section in sections for key in sorted(section)]
    return hashlib.sha256(first_values(tensors)).hexdigest()[:16]


def _read_if_finished(listed: Listed, time: float | None, series: Series) -> Save | None:
    """Return what identifies a save, or None if it is being written or deleted, or is damaged."""
    assert listed.step is not None
    try:
        checkpoint = listed.open()
        if listed.follows:
            require_filled(listed, listed.follows)
        sample = sample_of(checkpoint)
    except (DamagedError, NoWeightsError, MissingError, ChangedError, FileNotFoundError) as error:
        if not is_recent(listed.node):
            series.notices.append(f"Step {listed.step} cannot be used: {error}")
        return None
    counts = len(checkpoint.parts), len(checkpoint.sidecars)
    return Save(listed.step, listed.path, time, sample, *counts)


def add_copies(
    series: Series, kept: KeptFolder, checkpoints: OpenCheckpoints, of_runs: Collection[str] = ()
) -> None:
    """Put a training's copies into its series, in place of any files that the trainer still has.

    With `of_runs`, only the saves of those runs count.
    """
    if of_runs:
        kept.saves = [save for save in kept.saves if save.run_id in of_runs]
    if not kept.saves:
        return
    live = kept.catch_up(series)
    training = series.listed[0].training if series.listed else str(kept.folder)
    for save in kept.saves:
        if path := kept.copy_of(save):
            if save.step in live:
                series.skip([live[save.step]], "its copy in follow.keep is used")
            uri = storage.literal(str(path))
            node = Node.of(checkpoints.open_uri(uri), save.path)
            opener = functools.partial(checkpoints.open, uri, node.locate)
            series.listed.append(Listed(uri, save.path, opener, save.step, node))
    for listed in series.listed:
        listed.set_step(listed.step)
        listed.training, listed.is_in_series = training, True
    series.sort()
    series.ordered_by, series.order_is_fixed = "the steps that `follow` has recorded", True
