"""Finding runs, and the checkpoints among their artifacts and logged models."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlflow.entities import LoggedModel, Run
from mlflow.exceptions import MlflowException

from avgtasks.discovery.finding import (
    Found,
    find_checkpoints,
)
from avgtasks.discovery.steps import steps_of
from avgtasks.errors import InputError, listing, redact, suggestion
from avgtasks.formats import filenames, layout
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.recipe import Source as RecipeSource
from avgtasks.records import Skipped
from avgtasks.storage.source import Folder, Source
from avgtasks.tracking import artifacts, tags
from avgtasks.tracking.connection import client, explained, is_missing, tracking_uri


@dataclass(eq=False)
class Saved:
    """A checkpoint that a listing shows. It is opened only when something needs its header."""

    uri: str
    path: str
    locate: Callable[[], Source | Folder]
    step: int | None = None
    model: LoggedModel | None = None
    # The folder that holds this checkpoint's files and no other's.
    home: Folder | None = None
    _checkpoint: Checkpoint | None = None

    def open(self) -> Checkpoint:
        self._checkpoint = self._checkpoint or artifacts.open_fresh(self.uri, self.locate())
        return self._checkpoint

    def counters(self) -> dict[str, int]:
        try:
            return self.open().counters
        except InputError:  # reported if the checkpoint is chosen
            return {}


@dataclass
class Series:
    """One run's checkpoints, oldest first."""

    run: Run
    saved: list[Saved] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def running(self) -> bool:
        return self.run.info.status in ("RUNNING", "SCHEDULED")

    def skip(self, unwanted: Sequence[Saved], reason: str) -> None:
        self.skipped += [Skipped(saved.uri, reason) for saved in unwanted]
        gone = set(unwanted)
        self.saved = [saved for saved in self.saved if saved not in gone]


def every_page(search: Callable[..., Any], *args: Any, **options: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(*args, **options, page_token=token)
        yield from page
        if not (token := page.token):
            return


def get_run(run_id: str) -> Run:
    with explained(f"reading run {run_id}"):
        try:
            return client().get_run(run_id)
        except MlflowException as error:
            if not (is_missing(error) or error.error_code == "INVALID_PARAMETER_VALUE"):
                raise
    raise InputError(
        redact(
            f"There is no run {run_id} in {tracking_uri()}. Copy the run's id from the MLflow UI, "
            "and check MLFLOW_TRACKING_URI."
        )
    )


def experiment_name(run: Run) -> str:
    with explained("reading the run's experiment"):
        return str(client().get_experiment(run.info.experiment_id).name)


def find_runs(source: RecipeSource, all_matching: bool) -> list[Run]:
    if source.experiment is None:
        return [get_run(run_id) for run_id in dict.fromkeys(source.runs)]
    with explained(f"searching experiment {source.experiment!r}"):
        experiment = client().get_experiment_by_name(source.experiment)
        if experiment is None or experiment.lifecycle_stage != "active":
            known = [found.name for found in every_page(client().search_experiments)]
            raise InputError(
                f"There is no experiment {source.experiment!r}. Choose one of: {listing(known)}."
                + suggestion(source.experiment, known)
            )
        newest_first = every_page(
            client().search_runs,
            [experiment.experiment_id],
            source.filter or "",
            order_by=["attributes.start_time DESC"],
            max_results=1000 if all_matching else 20,
        )
        runs = []
        for run in newest_first:
            if tags.SCHEMA not in run.data.tags:  # our own results are no training runs
                runs.append(run)
                if not all_matching:
                    break
    if not runs:
        matching = f" that matches {source.filter!r}" if source.filter else ""
        raise InputError(
            f"Experiment {source.experiment!r} has no run{matching}. Check the name and the filter."
        )
    return runs[::-1]


def find_series(run: Run, pattern: str | None) -> Series:
    pattern = pattern and pattern.replace("\\", "/").removeprefix("./").strip("/")
    series = Series(run)
    files = _in_artifacts(run, pattern)
    models = [saved for saved in _logged_models(series) if _matches(saved.path, pattern)]
    series.saved = files + models
    if len(files) >= len(models):
        series.skip(models, "a logged model beside the run's checkpoints; see source.pattern")
        _number_files(series)
    else:
        series.skip(files, "a file beside the run's logged models; see source.pattern")
        _number_models(series)
    if any(saved.step is not None for saved in series.saved):
        series.skip([saved for saved in series.saved if saved.step is None], "it has no step")
        series.saved.sort(key=lambda saved: saved.step or 0)
        _skip_superseded(series)
    if series.running:
        _skip_partial(series)
    return series


def _matches(path: str, pattern: str | None) -> bool:
    parts = path.split("/")
    names = [*("/".join(parts[:end]) for end in range(1, len(parts) + 1)), parts[-1]]
    return not pattern or any(n == pattern or fnmatch.fnmatchcase(n, pattern) for n in names)


def _in_artifacts(run: Run, pattern: str | None) -> list[Saved]:
    root = folder = artifacts.root_folder(run.info.artifact_uri, f"runs:/{run.info.run_id}")
    prefix = ""
    for name in (pattern or "").split("/")[:-1]:  # list only what the pattern can reach
        if name not in folder.folders or layout.describes_itself(folder.folder(name)):
            break
        folder, prefix = folder.folder(name), f"{prefix}{name}/"
    found = []
    for entry in find_checkpoints(folder, prefix):
        is_folder = entry.parent.entries[entry.name] is None
        home = entry.parent.folder(entry.name) if is_folder else None
        if home and not _matches(entry.path, pattern):
            inside = [
                n for n in layout.weight_files(home) if _matches(f"{entry.path}/{n}", pattern)
            ]
            if not inside:
                continue
            if len(inside) == 1 and not layout.describes_itself(home):
                entry, home = Found(f"{entry.path}/{inside[0]}", home, inside[0]), None
        elif not _matches(entry.path, pattern):
            continue
        found.append(Saved(f"{root.name}/{entry.path}", entry.path, entry.open, home=home))
    return found


def _logged_models(series: Series) -> list[Saved]:
    info = series.run.info
    with explained(f"listing the models of run {info.run_id}"):
        owned = f"source_run_id = '{info.run_id}'"
        models = list(every_page(client().search_logged_models, [info.experiment_id], owned))
    found = []
    for model in sorted(models, key=lambda model: model.creation_timestamp):
        uri = f"models:/{model.model_id}"
        if str(model.status) == "READY":
            found.append(
                Saved(uri, model.name, _locator(model.artifact_location, uri), model=model)
            )
        else:
            series.skipped.append(Skipped(uri, f"its upload is {str(model.status).lower()}"))
    return found


def _locator(location: str, uri: str) -> Callable[[], Folder]:
    return lambda: artifacts.root_folder(location, uri)


def _number_files(series: Series) -> None:
    files = series.saved
    for saved, step in zip(files, steps_of([saved.path for saved in files]), strict=True):
        saved.step = step
    stepped = [saved for saved in files if saved.step is not None]
    if not (stepless := [saved for saved in files if saved.step is None]):
        return
    # `last.ckpt` gets its step from the counter that the other names show.
    for counter in ("global_step", "step", "iteration", "iter", "epoch"):
        witnesses = stepped[:1] + stepped[-1:]
        if all(saved.counters().get(counter) == saved.step for saved in witnesses):
            for saved in stepless:
                saved.step = saved.counters().get(counter)
            if any(saved.step is not None for saved in stepless):
                break
    series.saved = stepless + stepped  # of two copies, the later is kept


def declared_steps(series: Series) -> dict[str, int]:
    """The `step=` of each `log_model` call, by model id."""
    outputs = series.run.outputs or get_run(series.run.info.run_id).outputs
    return {output.model_id: output.step for output in (outputs and outputs.model_outputs) or ()}


def _number_models(series: Series) -> None:
    declared, models = declared_steps(series), [s.model for s in series.saved if s.model]
    choices: list[Sequence[int | None]] = [
        [declared.get(model.model_id) for model in models],
        steps_of([model.name for model in models]),
        [max((metric.step for metric in model.metrics or ()), default=None) for model in models],
    ]
    # Step 0 throughout is only MLflow's default.
    telling = (s for s in choices if any(s) and len(set(s) - {None}) >= min(2, len(models)))
    for saved, step in zip(series.saved, next(telling, ()), strict=False):
        saved.step = step


def _skip_superseded(series: Series) -> None:
    """A resumed run saves a step again, under the same name or as Lightning's `-v1`."""

    def identity(saved: Saved) -> tuple[object, ...]:
        return saved.step, re.sub(r"-v\d+(?=[./]|$)", "", saved.path)

    def version(saved: Saved) -> int:
        return max(map(int, re.findall(r"-v(\d+)(?=[./]|$)", saved.path)), default=0)

    latest = {identity(saved): saved for saved in sorted(series.saved, key=version)}
    earlier = [saved for saved in series.saved if latest[identity(saved)] is not saved]
    series.skip(earlier, "its step was saved again later")


def _skip_partial(series: Series) -> None:
    """A folder goes up a file at a time, so the newest may not have all of its files yet."""

    def files(saved: Saved) -> set[str]:
        names = saved.home.files if saved.home else [saved.path.rpartition("/")[2]]
        return {
            re.sub(r"\d+", "#", name) for name in names if not filenames.is_training_state(name)
        }

    if len(series.saved) > 1 and files(series.saved[-1]) < files(series.saved[-2]):
        series.skip(series.saved[-1:], "it is still being uploaded")
