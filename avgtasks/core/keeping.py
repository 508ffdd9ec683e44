"""Keeping copies of a training's latest saves, before the trainer deletes them."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from avgtasks import storage
from avgtasks.core.select import AFTER_A_DELETION, again_if_deleted, with_remedies
from avgtasks.core.workspace import Workspace
from avgtasks.discovery.choosing import SelectionRequest
from avgtasks.discovery.kept import RECORD, Copy, KeptFolder, Save, sample_of
from avgtasks.discovery.listers import Lister, Listing
from avgtasks.discovery.runs.series import RunSeries
from avgtasks.discovery.series import AmbiguousError, Listed, Series
from avgtasks.errors import InputError, listing
from avgtasks.formats import filenames, opening, without_optimizer
from avgtasks.settings.job import Rules, Settings
from avgtasks.storage import globs
from avgtasks.storage.atomic import files_below, staged
from avgtasks.storage.disk import pooled_handle
from avgtasks.storage.scratch import folder_lock, owned_folder, sweep

# Yields the function that opens the source's URIs, for one piece of work.
Stores = Callable[[], AbstractContextManager[storage.OpenUri]]
# These take every save. A range demands a whole step of each, and `every` an order beyond doubt.
_ALL_BY_STEP = Settings(rules=Rules(steps="0:", every=1))
_TRASH_PREFIX = ".avgtasks-old-"


class AlreadyFollowedError(InputError):
    """Another process is keeping its copies in this folder."""


def list_saves(workspace: Workspace, lister: Lister) -> Listing:
    """List one training's saves in order, as they are now."""
    try:
        found = again_if_deleted(lambda: lister.list(workspace, SelectionRequest(_ALL_BY_STEP)))
    except AmbiguousError as error:
        raise with_remedies(error, workspace, lister, _ALL_BY_STEP) from None
    found.series = [series for series in found.series if series.listed] or found.series[-1:]
    trainings = {ref.origin for ref in found.refs.values()}
    if len(found.series) > 1 or len(trainings) > 1:
        raise InputError(
            "The source has several trainings, and follow takes one. Name one run or one folder, "
            "or set source.resumed if they are parts of one."
        )
    return found


@contextmanager
def workspace_in(stores: Stores) -> Iterator[Workspace]:
    """Yield a new workspace, and then close every file, so that a deleted one frees its space."""
    with stores() as open_uri, ExitStack() as cleanup:
        cleanup.callback(pooled_handle.cache_clear)
        cleanup.callback((workspace := Workspace(open_uri)).clear)
        yield workspace


@contextmanager
def claimed(kept: KeptFolder) -> Iterator[KeptFolder]:
    """Make the folder for the copies, lock it, and yield its record."""
    folder = kept.folder
    place = kept.place and not storage.scheme_of(kept.place) and Path(globs.plain(kept.place))
    if place and folder.resolve().is_relative_to(place.resolve()):
        raise _among_the_saves_error(folder)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(folder_lock(folder, wait=False))
        except BlockingIOError:
            raise AlreadyFollowedError(
                f"Another `avgtasks follow` is using {folder}. Stop it, or keep these elsewhere."
            ) from None
        except OSError as error:
            raise InputError(
                f"{folder} cannot be used: {error.strerror}. Keep elsewhere."
            ) from None
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
        theirs = [e.name for e in entries if e.is_dir() or filenames.has_weight_suffix(e.name)]
        if theirs and not (folder / RECORD).exists():
            raise InputError(
                f"{folder} holds {listing(sorted(theirs), 3)}, and no record of this training. "
                "Keep the copies in a new folder."
            )
        sweep(folder, _TRASH_PREFIX)
        yield kept.as_stored()


def _among_the_saves_error(folder: Path) -> InputError:
    return InputError(
        f"The copies in {folder} would be taken for the trainer's saves. Keep them beside its "
        "folder, not in it."
    )


class Keeper:
    """What keeps the record of a training's saves up to date, with copies of the last `count`.

    `notify` gets what a user should know. `run_id` is for saves whose source names no run. Hold
    `lock` to use the record while another thread calls `look`.
    """

    def __init__(
        self,
        kept: KeptFolder,
        count: int,
        lister: Lister,
        stores: Stores,
        notify: Callable[[str], None],
        run_id: str | None,
    ) -> None:
        # There are never more copies than the widest window, so more means that it was narrowed.
        if (copies := sum(bool(kept.copy_of(save)) for save in kept.saves)) > count:
            raise InputError(
                f"{kept.folder} has {copies} copies, and a widest window of {count} would delete "
                f"the oldest {copies - count}. Add {copies} to the windows, or delete them "
                "yourself."
            )
        self.kept, self.run_id, self.lock = kept, run_id, threading.RLock()
        self._count, self._lister, self._stores, self._notify = count, lister, stores, notify
        # The URI of each step that the trainer still had at the last look.
        self._live: dict[int, str] = {}

    def uri_of(self, save: Save) -> str | None:
        """Return where a save's weights were last seen, if anywhere."""
        copy = self.kept.copy_of(save)
        return storage.literal(str(copy)) if copy else self._live.get(save.step)

    def look(self) -> float:
        """Take in the trainer's new saves. Return how many seconds the listing took."""
        with workspace_in(self._stores) as workspace:
            started = time.monotonic()
            live = self._catch_up(list_saves(workspace, self._lister))
            seconds = time.monotonic() - started
            wanted = self.kept.saves[-self._count :]
            due = [save for save in wanted if save.step in live and not self.kept.copy_of(save)]
            for save in due:  # all at once, since the oldest may go while another is copied
                with suppress(*AFTER_A_DELETION):
                    workspace.hold([live[save.step].open()])
            self._delete_all_but(wanted)
            for save in due:
                self._copy(save, live[save.step])
        return seconds

    def _catch_up(self, found: Listing) -> dict[int, Listed]:
        """Add a listing's new saves to the record, and return the files of all that it has."""
        (series,), kept = found.series, self.kept
        if any(Path(listed.uri).is_relative_to(kept.folder) for listed in series.listed):
            raise _among_the_saves_error(kept.folder)
        with self.lock:
            before = list(kept.saves)
            live = kept.catch_up(series, series.started_at if isinstance(series, RunSeries) else 0)
            self._live = {step: listed.uri for step, listed in live.items()}
            self.run_id = found.runs[-1].run_id if found.runs else self.run_id
            old = set(map(id, before))
            if new := [save for save in kept.saves if id(save) not in old]:
                # A run that resumes another in the same folder starts from one of its saves.
                earlier_run = before[-1].run_id if before else None
                is_another_run = self.run_id and earlier_run not in (None, self.run_id)
                if is_another_run and not found.runs and len(new) == len(live):
                    kept.saves = before
                    raise kept.another_training_error(earlier_run)
                for save in new:
                    save.run_id = found.refs[live[save.step]].run_id or self.run_id
                kept.store()
        for notice in (*series.notices, *_what_changed(kept, before, new)):
            self._notify(notice)
        if not kept.saves:
            _check_steps(series)
        return live

    def _copy(self, save: Save, listed: Listed) -> None:
        checkpoint, kept = listed.open(), self.kept
        path = kept.folder / f"step_{save.step}{without_optimizer.suffix_of(checkpoint)}"
        try:
            with staged(path) as staging:
                without_optimizer.copy(checkpoint, staging)
                _check_and_date(staging.root, save)
                # On record first, so that no kill leaves a copy that we cannot prove to be ours.
                with self.lock:
                    kept.copies[save.copy_key] = Copy(path.name, _sizes_in(staging.root))
                    kept.store()
        except AFTER_A_DELETION:
            self._notify(f"Missed step {save.step}: it was deleted or replaced while being copied.")

    def _delete_all_but(self, wanted: Sequence[Save]) -> None:
        kept = self.kept
        for key in kept.copies.keys() - {save.copy_key for save in wanted}:
            copy = kept.copies[key]
            if (path := kept.folder / copy.name).exists() and _sizes_in(path) != copy.files:
                self._notify(f"{path} has changed since it was copied, so it is not deleted.")
            elif path.exists():
                with owned_folder(kept.folder, _TRASH_PREFIX) as trash:
                    path.rename(trash / copy.name)  # so that no one finds half of it
            with self.lock:
                del kept.copies[key]
                kept.store()


def _check_and_date(copy: Path, save: Save) -> None:
    """Raise unless a copy has the weights of its save, and give its files that one's time."""
    files = [copy / name for name in _sizes_in(copy)]
    for file in files if save.saved_at else ():
        os.utime(file, (save.saved_at or 0, save.saved_at or 0))
    if sample_of(opening.open_checkpoint(storage.open(str(copy)))) != save.sample:
        raise InputError(
            f"The weights of step {save.step} cannot be told from its optimizer's state. Have the "
            "trainer save them apart."
        )


def _sizes_in(path: Path) -> dict[str, int]:
    """Return the size of each file in a folder. A file alone has the name ""."""
    names = map(str, files_below(path)) if path.is_dir() else [""]
    return {name: (path / name).lstat().st_size for name in names}


def _check_steps(series: Series) -> None:
    """Raise if there are finished saves, and none of them has a step."""
    if not series.placed() and (readable := [each.uri for each in series.listed if each.header()]):
        raise InputError(
            f"There is no step in the name or the header of {listing(readable, 3)}. Save it with "
            "a `step` or an `epoch` entry, or set step_format if its name has one."
        )


def _what_changed(kept: KeptFolder, before: Sequence[Save], new: Sequence[Save]) -> list[str]:
    """Return a notice if the training went back, and one for any gaps before its new saves."""
    if not (before and new):
        return []
    notices = []
    if new[0].step < before[-1].step:
        notices.append(
            f"The training went back from step {before[-1].step} to {new[0].step}. What came "
            "later is dropped."
        )
    elif new[0].step == before[-1].step and new[0].saved_at != before[-1].saved_at:
        notices.append(f"Step {new[0].step} was saved again, and replaces its earlier save.")
    since = max((save.step for save in kept.saves[: -len(new)]), default=0)
    if missed := [step for step in kept.missed_steps() if step > since]:
        notices.append(
            f"Missed step {listing(missed, 4)}, going by the usual gap between saves. The windows "
            "there reach further back."
        )
    return notices
