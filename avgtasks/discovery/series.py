"""The checkpoints of one training, and their order."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from avgtasks.discovery.steps import steps_of
from avgtasks.errors import InputError
from avgtasks.formats import filenames
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import Skipped
from avgtasks.storage.source import Folder

# Lightning's mark on a name that it has used before.
_SAVED_AGAIN = re.compile(r"-v(\d+)(?=[./]|$)")


@dataclass(eq=False)
class Listed:
    """A checkpoint that a listing shows. It is opened only when something needs its header."""

    uri: str
    path: str
    opener: Callable[[], Checkpoint]
    step: int | None = None
    # The folder that holds this checkpoint's files and no other's.
    folder: Folder | None = None
    _checkpoint: Checkpoint | None = None

    def open(self) -> Checkpoint:
        self._checkpoint = self._checkpoint or self.opener()
        return self._checkpoint

    def counters(self) -> dict[str, int]:
        try:
            return self.open().counters
        except InputError:  # reported if the checkpoint is chosen
            return {}

    def label(self) -> str:
        """A short name for reports: the last part of the path that has a number."""
        parts = [filenames.stem(part) for part in self.path.split("/")]
        if numbered := [part for part in parts if re.search(r"\d", part)]:
            return numbered[-1]
        return parts[-1] if self.step is None else f"{parts[-1]} (step {self.step})"


@dataclass(kw_only=True)
class Series:
    """Checkpoints, oldest first once `put_in_order` has run, and why the others are left out."""

    listed: list[Listed] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def skip(self, unwanted: Collection[Listed], reason: str) -> None:
        self.skipped += [Skipped(listed.uri, reason) for listed in unwanted]
        gone = set(unwanted)
        self.listed = [listed for listed in self.listed if listed not in gone]

    def number_by_names(self) -> None:
        """Give each file the step in its name, or else the one in its header."""
        steps = steps_of([listed.path for listed in self.listed])
        for listed, step in zip(self.listed, steps, strict=True):
            listed.step = step
        stepped = [listed for listed in self.listed if listed.step is not None]
        stepless = [listed for listed in self.listed if listed.step is None]
        if not stepless:
            return
        # `last.ckpt` gets its step from the counter that the other names show.
        witnesses = stepped[:1] + stepped[-1:]
        for counter in ("global_step", "step", "iteration", "iter", "epoch"):
            if all(witness.counters().get(counter) == witness.step for witness in witnesses):
                for listed in stepless:
                    listed.step = listed.counters().get(counter)
                if any(listed.step is not None for listed in stepless):
                    break
        self.listed = stepless + stepped  # of two copies, the later is kept

    def put_in_order(self) -> None:
        """Sort by step, if there are steps, and keep the latest save of each."""
        stepless = [listed for listed in self.listed if listed.step is None]
        if len(stepless) == len(self.listed):
            return
        self.skip(stepless, "it has no step")
        self.listed.sort(key=lambda listed: listed.step or 0)
        latest = {_save_slot(listed): listed for listed in sorted(self.listed, key=_times_saved)}
        earlier = [listed for listed in self.listed if latest[_save_slot(listed)] is not listed]
        self.skip(earlier, "its step was saved again later")

    def skip_partial_upload(self) -> None:
        """Leave out the newest folder if it lacks files that the one before it has."""
        if len(self.listed) > 1 and _file_kinds(self.listed[-1]) < _file_kinds(self.listed[-2]):
            self.skip(self.listed[-1:], "it is still being uploaded")


def _save_slot(listed: Listed) -> tuple[int | None, str]:
    """The same for a checkpoint and the one that a resumed run saved in its place."""
    return listed.step, _SAVED_AGAIN.sub("", listed.path)


def _times_saved(listed: Listed) -> int:
    return max(map(int, _SAVED_AGAIN.findall(listed.path)), default=0)


def _file_kinds(listed: Listed) -> set[str]:
    names = listed.folder.files if listed.folder else [listed.path.rpartition("/")[2]]
    return {re.sub(r"\d+", "#", name) for name in names if not filenames.is_training_state(name)}
