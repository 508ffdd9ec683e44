"""From a source to its runs' checkpoints: the latest, a sweep's children, a resumed job."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from avgtasks.discovery import globs
from avgtasks.errors import InputError, listing
from avgtasks.pipeline.discover.paths import RunPaths, missing_path
from avgtasks.pipeline.session import Session
from avgtasks.recipe import SourceSection
from avgtasks.records import ConsideredRun
from avgtasks.tracking import runs
from avgtasks.tracking.ownership import is_during, save_times, started_at
from avgtasks.tracking.runs import Run
from avgtasks.tracking.series import RunSeries, find_series

_RUN_THREADS = 4
_OLDER_RUNS_NAMED = 10
_PAGE = 20
_NO_TRAINING = "it holds no checkpoints of its own"


class RunFinder:
    """Finds the series of a source's runs, and notes the runs that it ignores."""

    def __init__(self, session: Session, source: SourceSection) -> None:
        self._session, self._source, self._connection = session, source, session.connection
        self._paths = RunPaths(session, source)
        self.ignored: list[ConsideredRun] = []
        self.notices: list[str] = []
        # The runs that stand for their children, by id.
        self.parents: dict[str, Run] = {}

    def find(self, all_matching: bool) -> list[RunSeries]:
        """The runs that the source names; or its experiment's latest, or all of its runs."""
        source = self._source
        if source.runs:
            named = [runs.get_run(self._connection, id) for id in dict.fromkeys(source.runs)]
            found = self._with_children(named)
        elif all_matching or source.resumed:
            matching = runs.newest_first(self._connection, source, runs.LARGEST_PAGE)
            found = self._with_children(list(matching)[::-1])
        else:
            found = self._latest()
        for series in found:
            self._check_missing(series)
        self._check_apart(found)
        return found

    def series_of(self, run: Run) -> RunSeries:
        source, session = self._source, self._session
        if source.paths:
            return self._paths.series_of([run])
        return find_series(
            session.artifacts, session.checkpoints, run, source.pattern, source.step_format
        )

    def _latest(self) -> list[RunSeries]:
        """The newest run that is going or holds checkpoints; failing that, every run."""
        candidates, empty = runs.newest_first(self._connection, self._source, _PAGE), []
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
            skipped = listing((runs.title(series.run) for series in empty), 3)
            self.notices.append(
                f"Took {runs.title(run)}; the later hold no checkpoints: {skipped}."
            )
        taken = {series.run.info.run_id for series in found} | set(self.parents)
        older = (other for other in candidates if other.info.run_id not in taken)
        for other in itertools.islice(older, _OLDER_RUNS_NAMED):
            self._ignore(other, "it is older; see select.per_run and source.resumed")
        return found

    def _with_children(self, given: Sequence[Run]) -> list[RunSeries]:
        """Each run's series, and in place of a sweep's parent those of its children."""
        known: dict[str, RunSeries] = {}
        ids = {run.info.run_id for run in given}
        with ThreadPoolExecutor(_RUN_THREADS) as pool:

            def expanded(some: Sequence[Run]) -> list[RunSeries]:
                new = [run for run in some if run.info.run_id not in known]
                known.update((s.run.info.run_id, s) for s in pool.map(self.series_of, new))
                own = [known[run.info.run_id] for run in new]
                found = []
                for series, children in zip(own, pool.map(self._children, own), strict=True):
                    if self._source.experiment and any(c.info.run_id in ids for c in children):
                        # The filter has chosen among them.
                        children = [child for child in children if child.info.run_id in ids]
                    below = expanded(children)
                    if any(self._is_trial(known[c.info.run_id], series) for c in children):
                        self.parents[series.run.info.run_id] = series.run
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
        """A run's children, unless it has a series that cannot be theirs."""
        if len(series.listed) > 1 and not self._source.placeholders:
            return []
        return runs.children(self._connection, series.run)

    def _is_trial(self, child: RunSeries, parent: RunSeries) -> bool:
        """Whether a nested run trains, unlike one that only evaluates its parent's checkpoints."""
        places = self._paths.places(parent.run)
        if parent.listed and places and places == self._paths.places(child.run):
            return False
        if child.listed or child.run.info.run_id in self.parents:
            return True
        return not parent.listed and (child.running or not parent.run.data.metrics)

    def _as_one_job(self, found: list[RunSeries]) -> list[RunSeries]:
        """The runs in the order in which they began, with one series for those of one folder."""
        trained = [series for series in found if self._has_trained(series)] or found
        for series in found:
            if series not in trained:
                self._ignore(series.run, _NO_TRAINING)
        found = sorted(trained, key=lambda series: started_at(series.run))
        if not self._source.paths:
            return found
        sharing = defaultdict(list)
        for series in found:
            sharing[self._paths.places(series.run) or series.run.info.run_id].append(series)
        return [
            self._paths.series_of([series.run for series in group]) if group[1:] else group[0]
            for group in sharing.values()
        ]

    def _has_trained(self, series: RunSeries) -> bool:
        """Whether a run has trained, unlike an evaluation or a false start."""
        is_named = series.run.info.run_id in self._source.runs
        if series.running or (is_named and series.missing):
            return True
        if not self._source.paths:
            return bool(series.listed)
        steps = (point.step for point in series.run.data.to_proto().metrics)
        if any(steps) or (series.listed and self._source.placeholders):
            return True
        # A path that is the same for every run says nothing of this one.
        return any(is_during(time, series.run) for time in save_times(series.listed).values())

    def _check_missing(self, series: RunSeries) -> None:
        """Raise for a path that leads nowhere, unless the run is going or only came in a search."""
        info = series.run.info
        has_crashed = self._source.resumed and info.status != "FINISHED"
        is_wanted = series.listed or (info.run_id in self._source.runs and not has_crashed)
        if series.missing and is_wanted and not series.running:
            raise missing_path(f"For {runs.title(series.run)}, {series.missing[0]}", self._source)

    def _check_apart(self, found: Sequence[RunSeries]) -> None:
        """Raise if the paths lead several runs to the same files."""
        if not self._source.paths or len(found) < 2:
            return
        claims: dict[str, RunSeries] = {}
        for series in found:
            for place in (*self._paths.places(series.run), *(each.uri for each in series.listed)):
                if (other := claims.setdefault(place, series)) is not series:
                    raise InputError(
                        f"source.paths leads both {runs.title(other.run)} and "
                        f"{runs.title(series.run)} to {globs.plain(place)}, so whose files they "
                        "are is unknown. Put a placeholder that differs, such as {run_id} or "
                        "{params.KEY}, in each path; or give one run; or, if one run resumed the "
                        "other, set source.resumed: true."
                    )

    def _ignore(self, run: Run, reason: str) -> None:
        self.ignored.append(ConsideredRun(run.info.run_id, run.info.run_name or "", reason))


def why_empty(series: RunSeries) -> str:
    """Why a run gave no checkpoint."""
    if series.missing and not series.listed:
        return f"it holds no checkpoints: {series.missing[0]}"
    return "none of its checkpoints is chosen" if series.listed else "it holds no checkpoints"
