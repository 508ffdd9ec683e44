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
from avgtasks.discovery.one_series import NO_STEP
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.unfinished import is_recent, require_filled
from avgtasks.engine.digests import first_values, tensors_in
from avgtasks.errors import ChangedError, DamagedError, InputError, NoWeightsError
from avgtasks.formats import filenames
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.settings.sources import SourceSettings
from avgtasks.storage.atomic import staged
from avgtasks.storage.failures import MissingError
from avgtasks.storage.source import parse_json

RECORD = ".avgtasks-follow.json"
_SCHEMA = 1
# No saves count as missed in a gap of more than this many usual intervals.
_MOST_MISSED = 50
# A file's time may be in whole seconds, and so a little before the start of its run.
_TIME_RESOLUTION_SECONDS = 1
_PARTLY_CHANGED = "it differs from the save on record, and is not wholly newer"
_LEFT_OVER = "the training has gone on without it, as after a resume"


@dataclass
class Save:
    """One checkpoint that the trainer has saved."""

    step: int
    # Its path below the source, by which logged scores are matched to it.
    path: str
    # When the last of its weight files was written.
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
    def copy_key(self) -> str:
        """What identifies this save among the copies. It changes if the save is written again."""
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
    # The first path that the trainer saves to, and the training's run. Either may be unknown.
    place: str | None
    run: str | None
    saves: list[Save] = field(default_factory=list)
    # By the `copy_key` of their saves.
    copies: dict[str, Copy] = field(default_factory=dict)
    # The entry of the headers that gives the steps, if the names did not when the first was seen.
    counter: str | None = None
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
        copy = self.copies.get(save.copy_key)
        return self.folder / copy.name if copy and (self.folder / copy.name).exists() else None

    def catch_up(self, series: Series, started_at: float = 0.0) -> dict[int, Listed]:
        """Add a series' new saves to this object, and return the file of each save that has one.

        `started_at` is when its run began, if it has one.
        """
        times = _save_times(series)
        if self.place and any(_is_later(time, started_at) for time in times.values()):
            # Now that the run has saves of its own, drop those that an earlier run left there.
            start = started_at - _TIME_RESOLUTION_SECONDS
            self.saves = [save for save in self.saves if not _is_later(start, save.saved_at)]
        self._give_steps(series, times)
        left_over, missed = ordering.left_by_a_resume(series.placed()), self.missed_steps()
        live, by_step = {}, {save.step: save for save in self.saves}
        for listed in series.placed():
            assert listed.step is not None
            known, last = by_step.get(listed.step), self.saves[-1] if self.saves else None
            # A save that was written again began after the one on record had ended. The last one
            # is always read, since it may still have been growing.
            if known and known is not last and not _is_later(times[listed], known.saved_at):
                live[listed.step] = listed
            elif not known and listed in left_over:
                series.skip([listed], _LEFT_OVER)
            elif listed.step in missed and last and listed.step < last.step:
                series.skip([listed], "it came after a later save")
            elif self._take(listed, known, series):
                live[listed.step] = listed
                by_step = {save.step: save for save in self.saves}
        return live

    def _take(self, listed: Listed, known: Save | None, series: Series) -> bool:
        """Read a file, add it if it is a new save, and return whether it is a save on record."""
        if not (found := _read_if_finished(listed, series)):
            return False
        last = self.saves[-1] if self.saves else None
        # A trainer may rewrite an old save's files one by one, so the oldest of them counts.
        files = [each for each in listed.open().sources if not filenames.is_plain_data(each.name)]
        begun_at = min(filter(None, (file.saved_at for file in files)), default=None)
        if last is None or found.step > last.step:
            is_new = not _is_later(self.resumed_at, begun_at)
        elif known is last and (found.parts > last.parts or found.small_files > last.small_files):
            self.saves.pop()  # nothing had shown that a first save was still being written
            is_new = True
        elif known and found.sample == known.sample:
            known.saved_at = found.saved_at
            return True
        else:
            is_new = _is_later(begun_at, last.saved_at)
            if is_new:  # training was resumed from an earlier step
                self.saves = [save for save in self.saves if save.step < found.step]
                self.resumed_at = begun_at or 0.0
        if is_new:
            self.saves.append(found)
            return True
        series.skip([listed], _PARTLY_CHANGED if known else _LEFT_OVER)
        if known and not is_recent(listed.node):
            series.notices.append(f"Left out, as {_PARTLY_CHANGED}: {listed.uri}.")
        return False

    def _give_steps(self, series: Series, times: Mapping[Listed, float | None]) -> None:
        """Take each step from the name, or each from the header, as was done for the first save.

        Otherwise a lone file and a pair of them could be counted in different units.
        """
        files = [listed for listed in series.listed if listed.node]
        named = [listed for listed in files if listed.step_span]
        if not self.saves:
            # One name alone may have a number that is no step, as `resnet50.pt` has.
            is_labelled = series.order_is_fixed or any(parse(n.label()).has_step for n in named)
            names_tell = len(named) > 1 or (named and is_labelled)
            self.counter = None if names_tell or not files else ordering.finest_counter(files[-1])
        if self.counter:
            on_record = {save.path: save for save in self.saves}
            for listed in files:
                save = on_record.get(listed.path)
                # Equal times show that a single file is unchanged, and spare reading its header.
                if save and save.saved_at and times[listed] == save.saved_at:
                    listed.set_step(save.step)
                else:
                    listed.set_step(ordering.counters_of(listed).get(self.counter))
            series.sort()
        elif not named:
            for listed in files:
                listed.set_step(None)

    def missed_steps(self) -> list[int]:
        """Return the steps that the usual gap between saves puts between those on record."""
        steps = [save.step for save in self.saves]
        gaps = [later - step for step, later in itertools.pairwise(sorted({0, *steps}))]
        usual = min(statistics.multimode(gaps), default=1)
        missed: list[int] = []
        for step, later in itertools.pairwise(steps):
            intervals, remainder = divmod(later - step, usual)
            if remainder == 0 and intervals <= _MOST_MISSED:
                missed += range(step + usual, later, usual)
        return missed


def _is_later(time: float | None, other: float | None) -> bool:
    return time is not None and other is not None and time > other


def _save_times(series: Series) -> dict[Listed, float | None]:
    """Return when each save's first weights were written. Leave out those that have just gone."""
    times = {}
    for listed in list(series.listed):
        try:
            times[listed] = listed.saved_at()
        except (MissingError, ChangedError, FileNotFoundError):
            series.skip([listed], "it has just been deleted")
    return times


def sample_of(checkpoint: Checkpoint) -> str:
    """Return a hash of the first values of a checkpoint's weights."""
    sections = (tensors_in(checkpoint.sections[path]) for path in sorted(checkpoint.sections))
    tensors = [section[key] for section in sections for key in sorted(section)]
    return hashlib.sha256(first_values(tensors)).hexdigest()[:16]


def _read_if_finished(listed: Listed, series: Series) -> Save | None:
    """Return what identifies a save, or None if it is being written or deleted, or is damaged."""
    assert listed.step is not None
    try:
        checkpoint = listed.open()
        if listed.previous_save:
            require_filled(listed, listed.previous_save)
        sample = sample_of(checkpoint)
    except (DamagedError, NoWeightsError, MissingError, ChangedError, FileNotFoundError) as error:
        if not is_recent(listed.node):
            series.notices.append(f"Step {listed.step} cannot be used: {error}")
        return None
    counts = len(checkpoint.parts), len(checkpoint.sidecars)
    return Save(listed.step, listed.path, checkpoint.saved_at, sample, *counts)


def add_copies(
    series: Series,
    kept: KeptFolder,
    checkpoints: OpenCheckpoints,
    started_at: float = 0.0,
    of_runs: Collection[str] = (),
) -> None:
    """Put a training's copies into its series, in place of any files that the trainer still has.

    With `of_runs`, only the saves of those runs count.
    """
    if of_runs:
        kept.saves = [save for save in kept.saves if save.run_id in of_runs]
    if not kept.saves:
        return
    live = kept.catch_up(series, started_at)
    training = series.listed[0].training if series.listed else str(kept.folder)
    for save in kept.saves:
        if path := kept.copy_of(save):
            if save.step in live:
                series.skip([live[save.step]], "its copy in follow.keep is used")
            uri = storage.literal(str(path))
            node = Node.of(checkpoints.open_uri(uri), save.path)
            opener = functools.partial(checkpoints.open, uri, node.locate)
            series.listed.append(Listed(uri, save.path, opener, save.step, node))
    series.skip([listed for listed in series.listed if listed.step is None], NO_STEP)
    for listed in series.listed:
        listed.set_step(listed.step)
        listed.training, listed.is_in_series = training, True
    series.sort()
    series.ordered_by, series.order_is_fixed = "the steps that `follow` has recorded", True
