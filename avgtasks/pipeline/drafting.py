"""Finding the source for a new recipe: a run's artifacts, its trainer's folder, or given paths."""

import os
from collections.abc import Sequence

from avgtasks import storage
from avgtasks.discovery import globs
from avgtasks.errors import InputError, listing
from avgtasks.pipeline.discover import discover_in as discover
from avgtasks.pipeline.discover.paths import series_without_a_run
from avgtasks.pipeline.discover.runs import RunFinder
from avgtasks.pipeline.session import Session
from avgtasks.recipe import SourceSection
from avgtasks.recipe.drafts import Training, draft
from avgtasks.recipe.placeholders import escaped, names_in
from avgtasks.storage.failures import DeniedError, NoDriverError
from avgtasks.storage.uris import refuse_secrets
from avgtasks.tracking import ownership, runs
from avgtasks.tracking.folders import likely_sources, logged_folders, names_output
from avgtasks.tracking.runs import Run
from avgtasks.tracking.scores import match_scores
from avgtasks.tracking.series import RunSeries

_GENERIC_NAMES = {"checkpoints", "checkpoint", "ckpt", "ckpts", "output", "outputs", "out", "saved"}


def draft_for_paths(session: Session, paths: Sequence[str]) -> str:
    """The text of a recipe for some paths, which asks no server."""
    source = _source(paths, None)
    (series,) = series_without_a_run(session, source, apart=False)
    first = globs.plain(source.places({})[0])
    if not series.listed:
        raise InputError(f"{first} holds no checkpoints. Check the folder, or name the files.")
    folders = series.listed[0].uri.removesuffix(series.listed[0].path).split("/")
    name = next((n for n in reversed(folders) if n and n.lower() not in _GENERIC_NAMES), "")
    found = [listed.path for listed in series.listed]
    return _draft(session, Training(source, f"the checkpoints in {first}", name, [], found))


def draft_for_run(session: Session, run: Run, paths: Sequence[str]) -> str:
    """The text of a recipe for a run, whose checkpoints are at these paths or are looked for."""
    source = _source(paths, run) if paths else _where_it_saved(session, run)
    found = RunFinder(session, source).find(all_matching=False)
    fullest = max(found, key=lambda series: len(series.listed))
    training = Training(
        source,
        f"the run {run.info.run_name}",
        runs.experiment_name(session.connection, run),
        list(fullest.metrics),
        [listed.path for listed in fullest.listed],
        is_sweep=sum(bool(series.listed) for series in found) > 1,
    )
    return _draft(session, training)


def _draft(session: Session, training: Training) -> str:
    def find_offset(source: SourceSection, metric: str) -> int | None:
        found = RunFinder(session, source).find(all_matching=False)
        return match_scores(found[0], metric, None).offset if len(found) == 1 else None

    return draft(
        training,
        lambda *sections: discover(session, *sections).checkpoints,
        session.checkpoints.chosen,
        find_offset,
    )


def _source(paths: Sequence[str], run: Run | None) -> SourceSection:
    """The source for paths as they are typed here, which holds wherever the recipe is saved."""
    written = tuple(_written(path, run) for path in paths)
    for path in written:
        refuse_secrets(path)
    if (names := [name for path in written for name in names_in(path)]) and not run:
        raise InputError(f"{{{names[0]}}} needs a run. Give its id, and the paths after --paths.")
    may_be_relative = any(path.startswith("{") for path in written)
    return SourceSection(
        runs=(run.info.run_id,) if run else (),
        paths=written,
        relative_to=os.getcwd() if may_be_relative else None,
    )


def _written(path: str, run: Run | None) -> str:
    """A path as absolute, with placeholders for the run's id and name."""
    if not path:
        raise InputError("A path is empty. Give a file, a folder, a glob or a URI.")
    text = escaped(path) if os.path.lexists(path) else path
    if not (text.startswith(("{params.", "{tags.")) or storage.is_absolute(text)):
        text = f"{escaped(os.getcwd())}/{text.removeprefix('./')}"
    if run is None:
        return text
    *above, last = text.replace(run.info.run_id, "{run_id}").split("/")
    return "/".join("{run_name}" if name == run.info.run_name else name for name in (*above, last))


def _where_it_saved(session: Session, run: Run) -> SourceSection:
    """The first source with a series: the run's artifacts, or else a folder that it points to."""
    source = SourceSection(runs=(run.info.run_id,))
    finder = RunFinder(session, source)
    found = finder.find(all_matching=False)
    best, most = source, _count(found)
    if most > 1:
        return source
    trial = found[-1].run  # a sweep's parent saves nothing itself
    refusal = ""
    for candidate in likely_sources(trial, session.connection.address.tracking_uri):
        candidate = candidate.model_copy(update={"runs": source.runs})
        try:
            found = RunFinder(session, candidate).find(all_matching=False)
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
    later = " If it has yet to save any, try later." if runs.is_running(trial) else ""
    raise InputError(
        f"MLflow holds no checkpoints of {runs.title(run)}, and their folder was not found."
        f"{tried}{refusal} Name it: avgtasks init {run.info.run_id} --paths FOLDER_OR_URI.{later}"
    )


def _is_output(source: SourceSection, found: Sequence[RunSeries]) -> bool:
    """Whether a run wrote what is at a guessed path. It may as well have read it."""
    return any(map(names_output, source.placeholders)) or any(
        not ownership.precedes(time, series.run)
        for series in found
        for time in ownership.save_times(series.listed).values()
    )


def _count(found: Sequence[RunSeries]) -> int:
    return sum(len(series.listed) for series in found)
