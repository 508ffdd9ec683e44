"""Finding the runs that a source means: the latest, a sweep's children, or a resumed job's."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.paths import missing_path_error
from avgtasks.discovery.runs.series import RunSeries, find_series
from avgtasks.discovery.runs.shared_folders import RunPaths, is_during, save_times
from avgtasks.discovery.runs.tracker import Run, Tracker
from avgtasks.errors import InputError, listing
from avgtasks.records import ConsideredRun
from avgtasks.settings.sources import SourceSettings
from avgtasks.storage import globs

_RUN_THREADS = 4
# An experiment may have thousands of runs, so a plan lists only this many that were too old.
_OLDER_RUNS_NAMED = 10
_NO_TRAINING = "it holds no checkpoints of its own"


class RunFinder:
    """A finder of the series of a source's runs. It notes each run that it ignores, and why."""

    def __init__(
        self, tracker: Tracker, checkpoints: OpenCheckpoints, source: SourceSettings
    ) -> None:
        self._tracker, self._checkpoints, self._source = tracker, checkpoints, source
        self._paths = RunPaths(tracker, checkpoints, source)
        self.ignored: list[ConsideredRun] = []
        self.notices: list[str] = []
        # The parents of sweeps, by id. Their children are taken in their place.
        self.parents: dict[str, Run] = {}

    def find(self, all_matching: bool, may_be_absent: bool = False) -> list[RunSeries]:
        """Return the series of the named runs, or of the experiment's latest run.

        With `all_matching`, return those of every run in the experiment that fits the filter.
        """
        source = self._source
        if source.runs:
            named = [self._tracker.run(id) for id in dict.fromkeys(source.runs)]
            found = self._with_children(named)
        elif all_matching or source.resumed:
            matching = self._newest_first(lazily=False)
            found = self._with_children(list(matching)[::-1])
        else:
            found = self._latest()
        for series in () if may_be_absent else found:
            self._check_missing(series)
        self._check_no_shared_files(found)
        return found

    def series_of(self, run: Run) -> RunSeries:
        """Return one run's checkpoints: those at `source.paths`, or else its artifacts."""
        source = self._source
        if source.paths:
            return self._paths.series_of([run])
        return find_series(
            self._tracker, self._checkpoints, run, source.pattern, source.step_format
        )

    def _newest_first(self, *, lazily: bool) -> Iterator[Run]:
        source = self._source
        return self._tracker.newest_first(source.experiment or "", source.filter, lazily=lazily)

    def _latest(self) -> list[RunSeries]:
        """Return the newest run that is going or holds checkpoints.

        If there is none, return the runs that were looked at, so that the error can name them.
        """
        candidates, empty = self._newest_first(lazily=True), []
        for run in candidates:
            found = self._with_children([run])
            if any(
                series.running or (series.listed and self._has_trained(series)) for series in found
            ):
                break
            empty += found
        else:
            return [series for series in empty if series.listed][:1] or empty[::-1]
        for series in empty:
            self._ignore(series.run, _NO_TRAINING if series.listed else why_empty(series))
        if empty:
            skipped = listing((series.run.title for series in empty), 3)
            self.notices.append(f"Took {run.title}; the later hold no checkpoints: {skipped}.")
        taken = {series.run.id for series in found} | set(self.parents)
        older = (other for other in candidates if other.id not in taken)
        for other in itertools.islice(older, _OLDER_RUNS_NAMED):
            self._ignore(other, "it is older; see select.per_run and source.resumed")
        return found

    def _with_children(self, given: Sequence[Run]) -> list[RunSeries]:
        """Return each run's series. A sweep's parent is replaced by its children."""
        known: dict[str, RunSeries] = {}
        ids = {run.id for run in given}
        with ThreadPoolExecutor(_RUN_THREADS) as pool:

            def expanded(some: Sequence[Run]) -> list[RunSeries]:
                new = [run for run in some if run.id not in known]
                known.update((series.run.id, series) for series in pool.map(self.series_of, new))
                own = [known[run.id] for run in new]
                found = []
                for series, children in zip(own, pool.map(self._children, own), strict=True):
                    if self._source.experiment and any(child.id in ids for child in children):
                        # `source.filter` has chosen among the children.
                        children = [child for child in children if child.id in ids]
                    below = expanded(children)
                    if any(self._is_trial(known[child.id], series) for child in children):
                        self.parents[series.run.id] = series.run
                        self._ignore(
                            series.run, "it is a sweep's parent; its children stand for it"
                        )
                        found += below
                    else:
                        found.append(series)
                return found

            found = expanded(given)
        return self._as_one_job(found) if self._source.resumed else found

    def _children(self, series: RunSeries) -> list[Run]:
        """Return a run's children, unless it has a series of its own that cannot be theirs."""
        if len(series.listed) > 1 and not self._source.placeholders:
            return []
        return self._tracker.children(series.run)

    def _is_trial(self, child: RunSeries, parent: RunSeries) -> bool:
        """Whether a nested run trains, unlike one that only evaluates its parent's checkpoints."""
        places = self._paths.places(parent.run)
        if parent.listed and places and places == self._paths.places(child.run):
            return False
        if child.listed or child.run.id in self.parents:
            return True
        return not parent.listed and (child.running or not parent.run.metrics)

    def _as_one_job(self, found: list[RunSeries]) -> list[RunSeries]:
        """Return the runs in the order in which they began, with one series for each folder."""
        trained = [series for series in found if self._has_trained(series)] or found
        for series in found:
            if series not in trained:
                self._ignore(series.run, _NO_TRAINING)
        found = sorted(trained, key=lambda series: series.run.started_at)
        if not self._source.paths:
            return found
        sharing = defaultdict(list)
        for series in found:
            sharing[self._paths.places(series.run) or series.run.id].append(series)
        return [
            group[0] if len(group) == 1 else self._paths.series_of([each.run for each in group])
            for group in sharing.values()
        ]

    def _has_trained(self, series: RunSeries) -> bool:
        """Whether a run has trained, unlike one that only evaluated or failed at its start."""
        is_named = series.run.id in self._source.runs
        if series.running or (is_named and series.missing):
            return True
        if not self._source.paths:
            return bool(series.listed)
        has_logged_steps = any(series.run.metric_steps().values())
        has_own_folder = series.listed and self._source.placeholders
        if has_logged_steps or has_own_folder:
            return True
        # The path is the same for every run, so only the save times tie its files to this one.
        return any(is_during(time, series.run) for time in save_times(series.listed).values())

    def _check_missing(self, series: RunSeries) -> None:
        """Raise for a path that leads nowhere, unless its run is still going or is not needed."""
        run = series.run
        has_crashed = self._source.resumed and run.status != "FINISHED"
        is_wanted = series.listed or (run.id in self._source.runs and not has_crashed)
        if series.missing and is_wanted and not series.running:
            raise missing_path_error(f"For {series.run.title}, {series.missing[0]}", self._source)

    def _check_no_shared_files(self, found: Sequence[RunSeries]) -> None:
        """Raise if the paths lead several runs to the same files."""
        if not self._source.paths or len(found) < 2:
            return
        claims: dict[str, RunSeries] = {}
        for series in found:
            for place in (*self._paths.places(series.run), *(each.uri for each in series.listed)):
                if (other := claims.setdefault(place, series)) is not series:
                    raise InputError(
                        f"source.paths leads both {other.run.title} and "
                        f"{series.run.title} to {globs.plain(place)}, so whose files they "
                        "are is unknown. Put a placeholder that differs, such as {run_id} or "
                        "{params.KEY}, in each path; or give one run; or, if one run resumed the "
                        "other, set source.resumed: true."
                    )

    def _ignore(self, run: Run, reason: str) -> None:
        self.ignored.append(ConsideredRun(run.id, run.name, reason))


def why_empty(series: RunSeries) -> str:
    """Return why a run gave no checkpoint."""
    if series.missing and not series.listed:
        return f"it holds no checkpoints: {series.missing[0]}"
    return "none of its checkpoints is chosen" if series.listed else "it holds no checkpoints"
