"""`avgtasks init`, first half: finding the source for a new recipe.

That is a run's artifacts, its trainer's folder, or the paths that were given. `init_recipe.py` then
writes the recipe.
"""

import dataclasses
import os
from collections.abc import Sequence

from avgtasks import storage
from avgtasks.discovery.listers import PathLister
from avgtasks.discovery.paths import places_of
from avgtasks.discovery.runs import shared_folders
from avgtasks.discovery.runs.finder import RunFinder
from avgtasks.discovery.runs.guess_output_dir import likely_sources, logged_folders, names_output
from avgtasks.discovery.runs.logged_scores import match_scores
from avgtasks.discovery.runs.series import RunSeries
from avgtasks.discovery.runs.tracker import Run
from avgtasks.errors import InputError, listing
from avgtasks.pipeline.discover import discover
from avgtasks.pipeline.init_recipe import SourceSummary, draft
from avgtasks.pipeline.session import Session
from avgtasks.settings.sources import SourceSettings, escaped, names_in
from avgtasks.storage import globs
from avgtasks.storage.failures import DeniedError, NoDriverError
from avgtasks.storage.uris import refuse_secrets
from avgtasks.tracking.tracker import MlflowTracker

# A model is named after the nearest folder that has none of these names.
_GENERIC_NAMES = {"checkpoints", "checkpoint", "ckpt", "ckpts", "output", "outputs", "out", "saved"}


def draft_for_paths(session: Session, paths: Sequence[str]) -> str:
    """Return the text of a recipe for some paths. This needs no MLflow server."""
    source = _source_for_paths(paths, None)
    series = PathLister(source, of_recipe=True).unordered(session.workspace)
    first = globs.plain(places_of(source, {})[0])
    if not series.listed:
        raise InputError(f"{first} holds no checkpoints. Check the folder, or name the files.")
    folders = series.listed[0].uri.removesuffix(series.listed[0].path).split("/")
    specific = [folder for folder in folders if folder and folder.lower() not in _GENERIC_NAMES]
    name = specific[-1] if specific else ""
    found = [listed.path for listed in series.listed]
    return _draft(session, SourceSummary(source, f"the checkpoints in {first}", name, [], found))


def draft_for_run(session: Session, run_id: str, paths: Sequence[str]) -> str:
    """Return the text of a recipe for a run. Without paths, its checkpoints are looked for."""
    tracker = MlflowTracker(session.artifacts)
    try:
        run = tracker.run(run_id)
    except InputError as error:
        raise InputError(f"{error} Nor is {run_id} a file or a folder here.") from None
    source = _source_for_paths(paths, run) if paths else _find_source_of_run(session, run)
    found = _finder(session, source).find(all_matching=False)
    fullest = max(found, key=lambda series: len(series.listed))
    summary = SourceSummary(
        source,
        f"the run {run.name}",
        tracker.experiment_name(run),
        list(fullest.metrics),
        [listed.path for listed in fullest.listed],
        is_sweep=sum(bool(series.listed) for series in found) > 1,
    )
    return _draft(session, summary)


def _draft(session: Session, summary: SourceSummary) -> str:
    def find_offset(source: SourceSettings, metric: str) -> int | None:
        found = _finder(session, source).find(all_matching=False)
        return match_scores(found[0], metric, None).offset if len(found) == 1 else None

    return draft(
        summary,
        lambda source, settings: discover(session, source, settings).checkpoints,
        session.workspace.chosen,
        find_offset,
    )


def _source_for_paths(paths: Sequence[str], run: Run | None) -> SourceSettings:
    """Return a source for paths typed in this folder, which works wherever it is saved."""
    written = tuple(_as_recipe_path(path, run) for path in paths)
    for path in written:
        refuse_secrets(path)
    names = [name for path in written for name in names_in(path)]
    if names and not run:
        raise InputError(f"{{{names[0]}}} needs a run. Give its id, and the paths after --paths.")
    may_be_relative = any(path.startswith("{") for path in written)
    return SourceSettings(
        runs=(run.id,) if run else (),
        paths=written,
        relative_to=os.getcwd() if may_be_relative else None,
    )


def _as_recipe_path(path: str, run: Run | None) -> str:
    """Return a path as an absolute one, with placeholders for the run's id and name."""
    if not path:
        raise InputError("A path is empty. Give a file, a folder, a glob or a URI.")
    text = escaped(path) if os.path.lexists(path) else path
    if not (text.startswith(("{params.", "{tags.")) or storage.is_absolute(text)):
        text = f"{escaped(os.getcwd())}/{text.removeprefix('./')}"
    if run is None:
        return text
    names = text.replace(run.id, "{run_id}").split("/")
    return "/".join("{run_name}" if name == run.name else name for name in names)


def _find_source_of_run(session: Session, run: Run) -> SourceSettings:
    """Return the first source with a series: the run's artifacts, or else a guessed folder."""
    source = SourceSettings(runs=(run.id,))
    finder = _finder(session, source)
    found = finder.find(all_matching=False)
    best, most = source, _count(found)
    if most > 1:
        return source
    trial = found[-1].run  # a sweep's parent saves nothing itself
    refusal = ""
    for candidate in likely_sources(trial, session.connection.address.tracking_uri):
        candidate = dataclasses.replace(candidate, runs=source.runs)
        try:
            found = _finder(session, candidate).find(all_matching=False)
        except InputError as error:  # it is only a guess
            if isinstance(error, DeniedError | NoDriverError):
                refusal = f" {error}"
            continue
        count = _count(found) if _is_output(candidate, found) else 0
        if count > 1:
            return candidate
        if count > most:
            best, most = candidate, count
    if most:
        return best
    logged = listing(f"{name} = {value}" for name, value in logged_folders(trial).items())
    tried = f" From here, none are in what it logged: {logged}." if logged_folders(trial) else ""
    later = " If it has yet to save any, try later." if trial.is_running else ""
    raise InputError(
        f"MLflow holds no checkpoints of {run.title}, and their folder was not found."
        f"{tried}{refusal} Name it: avgtasks init {run.id} --paths FOLDER_OR_URI.{later}"
    )


def _is_output(source: SourceSettings, found: Sequence[RunSeries]) -> bool:
    """Whether a run wrote the checkpoints at a guessed path, and did not only read them."""
    if any(map(names_output, source.placeholders)):
        return True
    return any(
        not shared_folders.precedes(time, series.run)
        for series in found
        for time in shared_folders.save_times(series.listed).values()
    )


def _finder(session: Session, source: SourceSettings) -> RunFinder:
    return RunFinder(MlflowTracker(session.artifacts), session.workspace, source)


def _count(found: Sequence[RunSeries]) -> int:
    return sum(len(series.listed) for series in found)
