"""A run's checkpoints at `source.paths`, in a folder where other runs may have saved too."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from avgtasks.discovery import paths, unfinished
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.runs.series import RunSeries, keep_the_numbered, number_the_rest
from avgtasks.discovery.runs.tracker import Run, Tracker
from avgtasks.discovery.series import OPENING_THREADS, Listed
from avgtasks.errors import listing, suggestion
from avgtasks.settings.sources import SourceSettings

# A file's time comes from a coarser clock than a run's.
_TICK = 0.01
# A trainer may save its final model just after it has ended its run.
_AFTERMATH = 60.0


class OtherRun(NamedTuple):
    """Another run that may have saved to the folder."""

    run: Run
    # Whether its own placeholders lead there, and not only a path that is the same for all.
    is_known: bool


def precedes(time: float, run: Run) -> bool:
    """Whether a file was saved before a run began. Object stores round down to seconds."""
    return time + (1 if time == int(time) else _TICK) < run.started_at


def is_during(time: float, run: Run) -> bool:
    return not precedes(time, run) and time <= run.ended_at


def save_times(listed: Sequence[Listed]) -> dict[Listed, float]:
    with ThreadPoolExecutor(OPENING_THREADS) as pool:
        times = zip(listed, pool.map(Listed.saved_at, listed), strict=True)
        return {saved: time for saved, time in times if time is not None}


def skip_those_of_rivals(
    series: RunSeries, times: Mapping[Listed, float], find_rivals: Callable[[], list[OtherRun]]
) -> None:
    """Leave out the files that another run saved, before this one began or after it."""
    first, last = series.all_runs[0], series.run
    outside = any(precedes(time, first) or time > last.ended_at for time in times.values())
    if not (outside or series.running):
        return
    rivals = sorted(find_rivals(), key=lambda rival: -rival.run.started_at)
    by_saver = defaultdict(list)
    for listed, time in times.items():
        if saver := next((r.run for r in rivals if _has_saved(r, time, first, last)), None):
            by_saver[saver.title].append(listed)
    for saver_title, foreign in by_saver.items():
        series.skip(foreign, f"it was saved by {saver_title}, which used the same folder")
        series.notices.append(
            f"Left out, as {saver_title} saved them: {listing((f.uri for f in foreign), 3)}. "
            "If one run resumed the other, give both and set source.resumed: true."
        )


def _has_saved(rival: OtherRun, time: float, first: Run, last: Run) -> bool:
    if precedes(time, first):
        is_earlier = rival.run.started_at < first.started_at
        return is_earlier and (rival.is_known or is_during(time, rival.run))
    is_later = rival.run.started_at > last.started_at and is_during(time, rival.run)
    # A run that was killed never ends.
    return is_later and (time > last.ended_at or (rival.is_known and last.is_running))


def skip_leftovers(series: RunSeries, times: Mapping[Listed, float]) -> None:
    """Leave out old files that the run has yet to overwrite, and mention any other odd times."""
    first, last = series.all_runs[0], series.run
    timed = [listed for listed in series.listed if listed in times]
    own = [listed.place for listed in timed if listed.place and is_during(times[listed], last)]
    old = [listed for listed in timed if precedes(times[listed], first)]
    leftovers = [listed for listed in old if own and listed.place and listed.place >= min(own)]
    if leftovers:
        series.skip(leftovers, "it is from before the run, which has since saved an earlier step")
        series.notices.append(
            f"Left out, as they are from before {first.title} began: "
            f"{listing((listed.uri for listed in leftovers), 3)}."
        )
    old = [listed for listed in old if listed not in leftovers]
    late = [listed for listed in timed if times[listed] > last.ended_at + _AFTERMATH]
    for odd, when in (
        (old, f"before {first.title} began"),
        (late, f"after {last.title} ended"),
    ):
        if odd:
            series.notices.append(
                f"Written {when}: {listing((listed.uri for listed in odd), 3)}. They are taken for "
                "its checkpoints, with its scores. If another training saved them, move them away."
            )


class RunPaths:
    """Follows runs to their folders."""

    def __init__(
        self, tracker: Tracker, checkpoints: OpenCheckpoints, source: SourceSettings
    ) -> None:
        self._tracker, self._checkpoints, self._source = tracker, checkpoints, source
        self._lock = threading.Lock()
        self._neighbours: dict[str, list[Run]] = {}

    def places(self, run: Run) -> tuple[str, ...]:
        """The paths for a run; none if it lacks a placeholder's value."""
        values = run.placeholder_values()
        has_all = all(name in values for name in self._source.placeholders)
        return paths.places_of(self._source, values) if has_all else ()

    def series_of(self, sharing: Sequence[Run]) -> RunSeries:
        """The checkpoints of a run, or of a resumed job's runs that all saved to one place."""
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
            skip_those_of_rivals(series, times, lambda: self._rivals(sharing))
        paths.order_inputs(series, step_format)
        if series.listed:
            number_the_rest(series)
        keep_the_numbered(series)
        skip_leftovers(series, times)
        series.unfinished = unfinished.begun(series, checkpoints.open_uri)
        series.unfinished += unfinished.watch(series, series.running)
        return series

    def _lacking_value(self, run: Run) -> str:
        values = run.placeholder_values()
        name = next(name for name in self._source.placeholders if name not in values)
        hint = suggestion(name, values).strip()
        return f"{{{name}}} is empty or was not logged" + (f" ({hint})" if hint else "")

    def _rivals(self, sharing: Sequence[Run]) -> list[OtherRun]:
        """The experiment's other runs that these paths lead to the same place."""
        experiment, places = sharing[-1].experiment_id, self.places(sharing[-1])
        with self._lock:
            if experiment not in self._neighbours:
                self._neighbours[experiment] = self._tracker.neighbours(sharing[-1])
        family = {id for run in sharing for id in (run.id, run.parent_id)}
        return [
            OtherRun(other, is_known=bool(self._source.placeholders))
            for other in self._neighbours[experiment]
            if other.id not in family and other.metrics
            if other.parent_id != sharing[-1].id
            if self.places(other) == places
        ]
