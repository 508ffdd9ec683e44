"""An MLflow run as the plain evidence that `discovery/scores` weighs."""

import functools
import re

from avgtasks.discovery.scores.evidence import Evidence, MetricHistory
from avgtasks.discovery.scores.stale_after_resume import abandoned_branch
from avgtasks.discovery.series import Listed
from avgtasks.discovery.steps import step_in
from avgtasks.errors import ChangedError, InputError, listing
from avgtasks.recipe import Select
from avgtasks.tracking.series import RunSeries

_HELD_OUT = re.compile(r"(?i)val|eval|dev")


class _ListedSave:
    """A listed checkpoint, which is opened only when its header or its time is asked for."""

    def __init__(self, listed: Listed) -> None:
        self._listed, self.step = listed, listed.step

    @property
    def counts_batches(self) -> bool:
        return step_in(self._listed.path) is not None

    @functools.cached_property
    def counters(self) -> dict[str, int]:
        return self._listed.counters()

    @functools.cached_property
    def saved_at(self) -> float | None:
        try:
            return self._listed.open().saved_at
        except (InputError, ChangedError):  # reported if the checkpoint is chosen
            return None


def evidence_of(series: RunSeries, metric: str | None) -> Evidence:
    info = series.run.info
    return Evidence(
        [_ListedSave(listed) for listed in series.listed],
        series.history(metric) if metric else MetricHistory(()),
        finished=info.status == "FINISHED",
        ended_at=info.end_time / 1000 if info.end_time else None,
    )


def abandoned(series: RunSeries, select: Select, by_age: bool) -> tuple[list[Listed], str]:
    """The checkpoints beyond the step where a resumed run now is, and the reason to give.

    Raises if there may be some, unless `select.steps` says which to take. `by_age` is whether
    the newest are wanted: a slight doubt matters only then.
    """
    listed = series.listed
    if len(listed) < 2 or any(saved.step is None for saved in listed):
        return [], ""
    metric = telling_metric(series, select.metric)
    evidence = evidence_of(series, metric)
    if not (branch := abandoned_branch(evidence, metric or "", by_age, bool(select.metric))):
        return [], ""
    beyond = listed[branch.start :]
    if branch.certain:
        return beyond, f"it is from a branch that the run left: {branch.witness}"
    if select.steps is not None:
        series.settled = True  # so the same save times are no objection to the order either
        return [], ""
    first, last = listed[0].step, listed[-1].step
    head = listed[max(0, branch.start - 1)].step
    raise InputError(
        f"Run {series.run.info.run_id} may have been resumed from an earlier checkpoint: "
        f"{branch.witness}. Then {listing([saved.path for saved in beyond], 3)} would be from a "
        f'branch that it left. Set select.steps: "{first}:{head}" to leave that out, or '
        f'"{first}:{last}" to keep it.'
    )


def telling_metric(series: RunSeries, ranked_by: str | None) -> str | None:
    """The metric to look for a rewind in. Any shows it, and a held-out one has few points."""
    latest = [point for run in series.all_runs for point in run.data.to_proto().metrics]
    return min(
        # One that is only at step 0 is a summary.
        (str(point.key) for point in latest if point.step and not point.key.startswith("system/")),
        key=lambda name: (name != ranked_by, not _HELD_OUT.match(name), name),
        default=None,
    )
