"""What the logs and the save times say about where one run of a resumed job takes over."""

import itertools
import math
from collections.abc import Mapping, Sequence

from avgtasks.discovery.resuming import replaced_by
from avgtasks.discovery.runs.logged_scores import UnmatchedError, match_scores
from avgtasks.discovery.runs.series import RunSeries, first_step, telling_metric
from avgtasks.discovery.runs.shared_folders import precedes, save_times
from avgtasks.discovery.runs.tracker import Run
from avgtasks.discovery.series import Listed
from avgtasks.settings.job import Rules


class CheckpointOwners:
    """The owner of each checkpoint in a series, and those that a later run has replaced."""

    def __init__(self, series: RunSeries, later: Sequence[Run], rules: Rules) -> None:
        self._series, self._runs = series, series.all_runs
        self._metric = telling_metric(series, rules.metric) or ""
        self._logged_at = self._logged_steps(rules) if later or series.earlier else {}
        self.owners: dict[Listed, Run] = dict.fromkeys(series.listed, series.run)
        # The reasons why some are left out, and why some others have no score.
        self.replaced: dict[Listed, str] = {}
        self.unscored: dict[Listed, str] = {}
        if series.earlier:
            self._share_the_folder()
        for listed, run in itertools.product(self._logged_at, later):
            if self._is_trained_again(listed, run):
                self.replaced.setdefault(listed, replaced_by(run.title))

    def _logged_steps(self, rules: Rules) -> Mapping[Listed, int]:
        if not (self._metric and self._series.listed):
            return {}
        try:
            return match_scores(self._series, self._metric, rules.step_offset).logged_at
        except UnmatchedError:  # then only the files' own steps and times tell
            return {}

    def _values(self, run: Run) -> Mapping[int, float]:
        return self._series.history_of(run, self._metric).values

    def _start(self, run: Run) -> float:
        start = first_step(self._series.history_of(run, self._metric))
        return math.inf if start is None else start

    def _agree(self, one: Run, other: Run, step: int) -> bool:
        """Whether two runs scored the same weights there, as one does on loading a checkpoint."""
        values = (self._values(run).get(step, math.nan) for run in (one, other))
        return math.isclose(*values, rel_tol=1e-6)

    def _is_trained_again(self, listed: Listed, later: Run) -> bool:
        """Whether a later run went over its step, though it may have kept no checkpoint there."""
        step, start = self._logged_at[listed], self._start(later)
        if not any(self._values(later)):  # one value at step 0 may be a summary
            return False
        return step > start or (step == start and not self._agree(self.owners[listed], later, step))

    def _share_the_folder(self) -> None:
        times = save_times(self._series.listed)
        by_time = self._owners_by_time(times)
        for listed in self._series.listed:
            step = self._logged_at.get(listed)
            if step is None:
                self.owners[listed] = self._runs[by_time.get(listed, -1)]
                continue
            reached = [at for at, run in enumerate(self._runs) if self._start(run) <= step]
            scorer = max(reached, default=0)
            saver = by_time.get(listed, scorer)
            self.owners[listed] = self._runs[saver]
            if saver < scorer and self._is_trained_again(listed, self._runs[scorer]):
                self.replaced[listed] = replaced_by(self._runs[scorer].title)
            elif saver > scorer:
                self.unscored[listed] = f"{self._runs[saver].title} has not scored its step"
            elif listed not in by_time and self._is_left_behind(step, scorer):
                self.replaced[listed] = replaced_by(self._runs[scorer].title)
        if by_time:  # in the order of steps, each run's files come after those of the one before
            highest = 0
            for listed in (listed for listed in self._series.placed() if listed in by_time):
                if by_time[listed] < highest:
                    self.replaced.setdefault(listed, replaced_by(self._runs[highest].title))
                highest = max(highest, by_time[listed])

    def _is_left_behind(self, step: int, scorer: int) -> bool:
        """Whether an earlier run reached a step that the later one has not."""
        reached = [max(self._values(run), default=-1) for run in self._runs[: scorer + 1]]
        return reached[-1] < step <= max(reached)

    def _owners_by_time(self, times: Mapping[Listed, float]) -> dict[Listed, int]:
        """The place of the run that was going at each save; nothing if a copy reset the times."""
        owners = {}
        for listed, time in times.items():
            begun = [at for at, run in enumerate(self._runs) if not precedes(time, run)]
            if begun:
                owners[listed] = max(begun)
        savers, last = set(owners.values()), len(self._runs) - 1
        has_yet_to_save = last not in savers and self._series.running
        return owners if len(savers) > 1 or has_yet_to_save else {}
