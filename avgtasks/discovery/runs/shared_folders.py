"""A run's checkpoints at `source.paths`, in a folder where other runs may have saved too."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from avgtasks.discovery import paths, unfinished
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.runs.series import (
    RunSeries,
    skip_those_without_steps,
    take_steps_from_headers,
)
from avgtasks.discovery.runs.tracker import Run, Tracker
from avgtasks.discovery.series import OPENING_THREADS, Listed
from avgtasks.errors import listing, suggestion
from avgtasks.settings.sources import SourceSettings

# A file's time comes from a coarser clock than a run's.
_CLOCK_TICK_SECONDS = 0.01
# A trainer may save its final model just after it has ended its run.
_LATE_SAVE_SECONDS = 60.0


class OtherRun(NamedTuple):
    """Another run that may have saved to the folder."""

    run: Run
    # Whether its own params or tags lead there. A path without placeholders fits every run.
    has_same_placeholders: bool


def precedes(time: float, run: Run) -> bool:
    """Whether a file was saved before a run began."""
    is_whole_second = time == int(time)  # object stores round down to seconds
    resolution = 1 if is_whole_second else _CLOCK_TICK_SECONDS
    return time + resolution < run.started_at


def is_during(time: float, run: Run) -> bool:
    """Whether a file was saved while a run was going."""
    return not precedes(time, run) and time <= run.ended_at


def save_times(listed: Sequence[Listed]) -> dict[Listed, float]:
    """Return when each checkpoint was saved, where its store knows that."""
    with ThreadPoolExecutor(OPENING_THREADS) as pool:
        times = zip(listed, pool.map(Listed.saved_at, listed), strict=True)
        return {saved: time for saved, time in times if time is not None}


def _skip_saves_of_other_runs(
    series: RunSeries, times: Mapping[Listed, float], find_others: Callable[[], list[OtherRun]]
) -> None:
    """Leave out the files that another run saved, before this one began or after it."""
    first, last = series.all_runs[0], series.run
    outside = any(precedes(time, first) or time > last.ended_at for time in times.values())
    if not (outside or series.running):
        return
    others = sorted(find_others(), key=lambda other: -other.run.started_at)
    by_saver = defaultdict(list)
    for listed, time in times.items():
        savers = (other.run for other in others if _has_saved(other, time, first, last))
        if saver := next(savers, None):
            by_saver[saver.title].append(listed)
    for saver_title, foreign in by_saver.items():
        series.skip(foreign, f"it was saved by {saver_title}, which used the same folder")
        series.notices.append(
            f"Left out, as {saver_title} saved them: {listing((f.uri for f in foreign), 3)}. "
            "If one run resumed the other, give both and set source.resumed: true."
        )


def _has_saved(other: OtherRun, time: float, first: Run, last: Run) -> bool:
    """Whether another run saved the file of this time, and none of our runs `first` to `last`."""
    if precedes(time, first):
        is_earlier = other.run.started_at < first.started_at
        return is_earlier and (other.has_same_placeholders or is_during(time, other.run))
    is_later = other.run.started_at > last.started_at and is_during(time, other.run)
    # A run that was killed never ends in MLflow. A later run in its very folder suggests that.
    may_be_killed = other.has_same_placeholders and last.is_running
    return is_later and (time > last.ended_at or may_be_killed)


def _skip_leftovers(series: RunSeries, times: Mapping[Listed, float]) -> None:
    """Leave out the files from before the run, unless all are that old. Mention other odd times."""
    first, last = series.all_runs[0], series.run
    timed = [listed for listed in series.listed if listed in times and not listed.named]
    old = [listed for listed in timed if precedes(times[listed], first)]
    if old and len(old) < len(timed):
        series.skip(old, "it is from before the run")
        series.notices.append(
            f"Left out, as they are from before {first.title} began: "
            f"{listing((listed.uri for listed in old), 3)}."
        )
        old = []
    late = [listed for listed in timed if times[listed] > last.ended_at + _LATE_SAVE_SECONDS]
    for odd, when in ((old, f"before {first.title} began"), (late, f"after {last.title} ended")):
        if odd:
            series.notices.append(
                f"Written {when}: {listing((listed.uri for listed in odd), 3)}. They are taken for "
                "its checkpoints, with its scores. If another training saved them, move them away."
            )


class RunPaths:
    """A recipe's `source.paths`, filled in and listed for each of its runs."""

    def __init__(
        self, tracker: Tracker, checkpoints: OpenCheckpoints, source: SourceSettings
    ) -> None:
        self._tracker, self._checkpoints, self._source = tracker, checkpoints, source
        self._lock = threading.Lock()
        self._neighbours: dict[str, list[Run]] = {}

    def places(self, run: Run) -> tuple[str, ...]:
        """Return the paths for a run, or () if it lacks a placeholder's value."""
        values = run.placeholder_values()
        has_all = all(name in values for name in self._source.placeholders)
        return paths.places_of(self._source, values) if has_all else ()

    def series_of(self, sharing: Sequence[Run]) -> RunSeries:
        """Return the checkpoints of a run, or of resumed runs that all saved to one place."""
        source, checkpoints = self._source, self._checkpoints
        *earlier, run = sharing
        series = RunSeries(run=run, earlier=earlier, tracker=self._tracker)
        if not (places := self.places(run)):
            series.missing = [self._lacking_value(run)]
            return series
        step_format = paths.step_format_of(source)
        series.missing = paths.add_checkpoints_at(
            series, places, checkpoints, step_format, pattern=source.pattern, of_recipe=True
        )
        # No other run has a folder that is named after this one.
        is_private = all(run.id in place for place in places)
        times = {} if is_private else save_times(series.listed)
        if times:
            _skip_saves_of_other_runs(series, times, lambda: self._other_runs(sharing))
            _skip_leftovers(series, times)
        paths.order_inputs(series, step_format)
        if series.listed:
            take_steps_from_headers(series)
        skip_those_without_steps(series)
        series.unfinished = unfinished.saves_just_begun(series, checkpoints.open_uri)
        series.unfinished += unfinished.mark_as_watched(series, series.running)
        return series

    def _lacking_value(self, run: Run) -> str:
        """Return the sentence that names the first placeholder that a run has no value for."""
        values = run.placeholder_values()
        name = next(name for name in self._source.placeholders if name not in values)
        hint = suggestion(name, values).strip()
        return f"{{{name}}} is empty or was not logged" + (f" ({hint})" if hint else "")

    def _other_runs(self, sharing: Sequence[Run]) -> list[OtherRun]:
        """Return the experiment's other runs for which the paths lead to the same place."""
        experiment, places = sharing[-1].experiment_id, self.places(sharing[-1])
        with self._lock:
            if experiment not in self._neighbours:
                self._neighbours[experiment] = self._tracker.neighbours(sharing[-1])
        family = {id for run in sharing for id in (run.id, run.parent_id)}
        others = []
        for other in self._neighbours[experiment]:
            is_related = other.id in family or other.parent_id == sharing[-1].id
            if other.metrics and not is_related and self.places(other) == places:
                others.append(OtherRun(other, bool(self._source.placeholders)))
        return others
