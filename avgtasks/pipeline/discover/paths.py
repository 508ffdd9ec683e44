"""The series at `source.paths`: alone, or as the checkpoints of a run."""

import threading
from collections.abc import Sequence

from avgtasks.discovery import unfinished
from avgtasks.discovery.inputs import order_inputs
from avgtasks.discovery.places import by_folder, list_places
from avgtasks.discovery.series import Series
from avgtasks.discovery.step_format import StepFormat
from avgtasks.errors import InputError, suggestion
from avgtasks.pipeline.session import Session
from avgtasks.recipe import SourceSection
from avgtasks.tracking import ownership, runs
from avgtasks.tracking.ownership import Rival
from avgtasks.tracking.runs import Run
from avgtasks.tracking.series import RunSeries, keep_the_numbered, number_the_rest


def missing_path(problem: str, source: SourceSection) -> InputError:
    remedy = "Check source.paths, and that this machine has that disk or bucket"
    if source.relative_to:
        remedy += f". A relative path starts at {source.relative_to}; see source.relative_to"
    return InputError(f"{problem}. {remedy}.")


def _step_format(source: SourceSection) -> StepFormat | None:
    return StepFormat(source.step_format) if source.step_format else None


def _list(
    session: Session,
    source: SourceSection,
    places: Sequence[str],
    series: Series,
    final_models: bool = False,
) -> list[str]:
    return list_places(
        series,
        places,
        source.pattern,
        _step_format(source),
        session.artifacts.open,
        session.checkpoints,
        final_models=final_models,
    )


def series_without_a_run(
    session: Session, source: SourceSection, apart: bool, has_base: bool = False
) -> list[Series]:
    """The series at some paths, not in order yet. With `apart`, one for each folder."""
    whole = Series()
    if missing := _list(session, source, source.places({}), whole, has_base and not apart):
        raise missing_path(f"In source.paths, {missing[0]}", source)
    if not (apart and whole.listed):
        return [whole]
    whole.listed, *others = by_folder(whole.listed).values()
    return [whole, *(Series(listed=listed) for listed in others)]


def prepare(session: Session, source: SourceSection, series: Series) -> list[str]:
    """Put a series without a run in order. Returns the URIs of the saves that have only begun."""
    order_inputs(series, _step_format(source))
    begun = unfinished.begun(series, session.artifacts.open)
    return begun + unfinished.watch(series, running=False)


class RunPaths:
    """Follows runs to their folders."""

    def __init__(self, session: Session, source: SourceSection) -> None:
        self._session, self._source = session, source
        self._lock = threading.Lock()
        self._neighbours: dict[str, list[Run]] = {}

    def places(self, run: Run) -> tuple[str, ...]:
        """The paths for a run; none if it lacks a placeholder's value."""
        values = runs.placeholder_values(run)
        has_all = all(name in values for name in self._source.placeholders)
        return self._source.places(values) if has_all else ()

    def series_of(self, sharing: Sequence[Run]) -> RunSeries:
        """The checkpoints of a run, or of a resumed job's runs that all saved to one place."""
        session, source, (*earlier, run) = self._session, self._source, sharing
        series = RunSeries(run=run, earlier=earlier, connection=session.connection)
        if not (places := self.places(run)):
            series.missing = [self._lacking_value(run)]
            return series
        series.missing = _list(session, source, places, series)
        # No other run has a folder that is named after this one.
        is_private = all(run.info.run_id in place for place in places)
        times = {} if is_private else ownership.save_times(series.listed)
        if times:
            ownership.skip_those_of_rivals(series, times, lambda: self._rivals(sharing))
        order_inputs(series, _step_format(source))
        if series.listed:
            number_the_rest(series)
        keep_the_numbered(series)
        ownership.skip_leftovers(series, times)
        series.unfinished = unfinished.begun(series, session.artifacts.open)
        series.unfinished += unfinished.watch(series, series.running)
        return series

    def _lacking_value(self, run: Run) -> str:
        values = runs.placeholder_values(run)
        name = next(name for name in self._source.placeholders if name not in values)
        hint = suggestion(name, values).strip()
        return f"{{{name}}} is empty or was not logged" + (f" ({hint})" if hint else "")

    def _rivals(self, sharing: Sequence[Run]) -> list[Rival]:
        """The experiment's other runs that these paths lead to the same place."""
        experiment, places = sharing[-1].info.experiment_id, self.places(sharing[-1])
        with self._lock:
            if experiment not in self._neighbours:
                self._neighbours[experiment] = runs.latest_in(self._session.connection, experiment)
        family = {run.info.run_id for run in sharing}
        family |= {run.data.tags.get(runs.PARENT) for run in sharing}
        return [
            Rival(other, is_known=bool(self._source.placeholders))
            for other in self._neighbours[experiment]
            if other.info.run_id not in family and other.data.metrics
            if other.data.tags.get(runs.PARENT) != sharing[-1].info.run_id
            if self.places(other) == places
        ]
