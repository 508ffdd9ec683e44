"""Which run of a resumed job saved each checkpoint, by the logs and the save times."""

import itertools
import math
from collections.abc import Mapping, Sequence

from avgtasks.discovery.resuming import replaced_by
from avgtasks.discovery.runs.logged_scores import UnmatchedError, match_scores
from avgtasks.discovery.runs.series import RunSeries, first_step, metric_for_rewinds
from avgtasks.discovery.runs.shared_folders import precedes, save_times
from avgtasks.discovery.runs.tracker import Run
from avgtasks.discovery.series import Listed
from avgtasks.errors import InputError
from avgtasks.settings.job import Rules

# Two evaluations of the same weights differ by no more than float32's rounding.
_SAME_SCORE_TOLERANCE = 1e-6


class CheckpointOwners:
    """The run that saved each checkpoint of a series, and what later runs have replaced.

    `later` are the runs that resumed this series, and saved somewhere else.
    """

    def __init__(self, series: RunSeries, later: Sequence[Run], rules: Rules) -> None:
        self._series, self._runs = series, series.all_runs
        self._metric = metric_for_rewinds(series, rules.metric) or ""
        self._logged_at = self._logged_steps(rules) if later or series.earlier else {}
        self.owners: dict[Listed, Run] = dict.fromkeys(series.listed, series.run)
        # The reasons why some are left out, and why some others have no score.
        self.replaced: dict[Listed, str] = {}
        self.unscored: dict[Listed, str] = {}
        if series.earlier:
            self._assign_in_shared_folder()
        for listed, run in itertools.product(self._logged_at, later):
            if self._is_trained_again(listed, run):
                self.replaced.setdefault(listed, replaced_by(run.title))

    def _logged_steps(self, rules: Rules) -> Mapping[Listed, int]:
        """Return the step at which each checkpoint's score is, or would be, logged."""
        if not (self._metric and self._series.listed):
            return {}
        try:
            return match_scores(self._series, self._metric, rules.step_offset).logged_at
        except UnmatchedError:  # then only the files' own steps and times tell
            return {}

    def _values(self, run: Run) -> Mapping[int, float]:
        return self._series.history_of(run, self._metric).values

    def _first_step(self, run: Run) -> float:
        start = first_step(self._series.history_of(run, self._metric))
        return math.inf if start is None else start

    def _have_same_score(self, one: Run, other: Run, step: int) -> bool:
        """Whether two runs logged one score at a step, as when the later loads a checkpoint."""
        values = (self._values(run).get(step, math.nan) for run in (one, other))
        return math.isclose(*values, rel_tol=_SAME_SCORE_TOLERANCE)

    def _is_trained_again(self, listed: Listed, later: Run) -> bool:
        """Whether a later run trained past its step, with or without saving there."""
        step, start = self._logged_at[listed], self._first_step(later)
        if not any(self._values(later)):  # one value at step 0 may be a summary
            return False
        if step == start:
            return not self._have_same_score(self.owners[listed], later, step)
        return step > start

    def _assign_in_shared_folder(self) -> None:
        """Find the owners where several runs saved to one folder.

        Runs are counted by position. For each checkpoint, `scorer` is the last run that began at or
        before its step, and `saver` is the run that was going when it was written.
        """
        times = save_times(self._series.listed)
        by_time = self._owners_by_time(times)
        if not (by_time or self._logged_at) and self._steps_overlap():
            raise InputError(
                f"Run {self._series.run.id} went back over steps that an earlier run had "
                "trained, in the same folder, and neither the save times nor the logged steps "
                "show whose files are whose. Set select.metric and select.step_offset."
            )
        for listed in self._series.listed:
            step = self._logged_at.get(listed)
            if step is None:
                self.owners[listed] = self._runs[by_time.get(listed, -1)]
                continue
            reached = [at for at, run in enumerate(self._runs) if self._first_step(run) <= step]
            scorer = max(reached, default=0)
            saver = by_time.get(listed, scorer)
            self.owners[listed] = self._runs[saver]
            if saver < scorer and self._is_trained_again(listed, self._runs[scorer]):
                self.replaced[listed] = replaced_by(self._runs[scorer].title)
            elif saver > scorer:
                self.unscored[listed] = f"{self._runs[saver].title} has not scored its step"
            elif listed not in by_time and self._is_left_behind(step, scorer):
                self.replaced[listed] = replaced_by(self._runs[scorer].title)
        self._replace_those_out_of_turn(by_time)

    def _steps_overlap(self) -> bool:
        """Whether a run logged steps that the one before it had passed."""
        return bool(self._metric) and any(
            self._first_step(later) < max(self._values(earlier), default=-1)
            for earlier, later in itertools.pairwise(self._runs)
        )

    def _replace_those_out_of_turn(self, savers: Mapping[Listed, int]) -> None:
        """Mark each file as replaced that has a higher step than a file of a later run."""
        latest = 0
        for listed in self._series.placed():
            if listed not in savers:
                continue
            if savers[listed] < latest:
                self.replaced.setdefault(listed, replaced_by(self._runs[latest].title))
            latest = max(latest, savers[listed])

    def _is_left_behind(self, step: int, scorer: int) -> bool:
        """Whether an earlier run reached a step that the later one has not."""
        reached = [max(self._values(run), default=-1) for run in self._runs[: scorer + 1]]
        return reached[-1] < step <= max(reached)

    def _owners_by_time(self, times: Mapping[Listed, float]) -> dict[Listed, int]:
        """Return the position of the run that was going at each save.

        Return nothing if all the times fall in one run, since a copy may have reset them.
        """
        owners = {}
        for listed, time in times.items():
            begun = [at for at, run in enumerate(self._runs) if not precedes(time, run)]
            if begun:
                owners[listed] = max(begun)
        savers, last = set(owners.values()), len(self._runs) - 1
        has_yet_to_save = last not in savers and self._series.running
        return owners if len(savers) > 1 or has_yet_to_save else {}
