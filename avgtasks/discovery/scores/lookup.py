"""Looking up each checkpoint's score at its step, also where a step was logged more than once."""

from collections.abc import Sequence

from avgtasks.discovery.scores.evidence import (
    Evidence,
    MetricHistory,
    MetricPoint,
    Rewind,
    Save,
    even_sample,
    is_near,
)

# MLflow stores an infinity as the largest float.
_INFINITE = 1.79e308
# How many checkpoints are asked for their time, to see whether they were saved after a restart.
_RESTART_SAMPLE = 4
# With scores closer together than this, the files' times are too coarse to show a late save.
_MIN_PERIOD_SECONDS = 1


def unexplained_restart(steps: Sequence[int | None], evidence: Evidence) -> Rewind | None:
    """Return where the logged steps started over, unless the saves are seen to have done so too."""
    history = evidence.history
    saved = sorted({step for step in steps if step is not None})
    restarts = [rewind for rewind in history.rewinds if rewind.to_start]
    if not restarts or not saved:
        return None
    # With saves beyond every score, even one value logged again is no mere correction.
    awaited_steps = 0 if evidence.finished else history.stride
    if saved[-1] > history.steps[-1] + awaited_steps:
        return restarts[0]
    restart = next((rewind for rewind in _resumes(evidence) if rewind.to_start), None)
    if restart is None:
        return None
    current_step = history.points[-1].step
    redone = [
        (save, step)
        for save, step in zip(evidence.saves, steps, strict=True)
        if step is not None and step <= current_step and step in history.values
    ]
    points = [
        _point_logged_with(save, step, evidence)
        for save, step in even_sample(redone, _RESTART_SAMPLE)
    ]
    were_saved_again = any(point and point.time >= restart.time for point in points)
    return None if were_saved_again else restart


def read_scores(steps: Sequence[int | str], evidence: Evidence, metric: str) -> list[float | str]:
    """Return each save's score at its step, or the reason why it has none.

    A step that is text is such a reason already, and is passed on.
    """
    history = evidence.history
    resumed_at = min((rewind.step for rewind in _resumes(evidence)), default=None)
    # Where a resumed run is at work, a file and a score may each be the old one or the new one.
    current_step = history.points[-1].step
    next_step = next((step for step in history.steps if step > current_step), None)
    saved_again = _save_awaiting_new_score(steps, evidence)

    def score(save: Save, step: int) -> float | str:
        if not (points := history.at(step)):
            return f"no {metric} was logged at step {step}"
        if step == 0 and history.step_zero_is_unreliable:
            return f"the {metric} at step 0 may be a baseline or a summary, and not its own"
        if save is saved_again:
            return f"it was saved again after the {metric} of step {step} was logged"
        if resumed_at is None or step < resumed_at:
            return finite(metric, _latest_own_point(points, history).value)
        has_one_value = len({point.value for point in points}) == 1
        if has_one_value and (evidence.finished or step != next_step):
            return finite(metric, points[-1].value)
        if point := _point_logged_with(save, step, evidence):
            return finite(metric, point.value)
        return f"step {step} was trained twice, and which {metric} is this file's is unknown"

    return [
        step if isinstance(step, str) else score(save, step)
        for save, step in zip(evidence.saves, steps, strict=True)
    ]


def finite(metric: str, value: float) -> float | str:
    """Return a score if it is finite, or else the reason to leave its checkpoint unscored."""
    return value if abs(value) < _INFINITE else f"its {metric} is not finite"


def _latest_own_point(points: Sequence[MetricPoint], history: MetricHistory) -> MetricPoint:
    """Return a step's latest point, unless the trainer reloaded its best model and scored that."""
    latest = points[-1]
    if len(points) > 1 and latest is history.points[-1]:
        elsewhere = (value for step, value in history.values.items() if step != latest.step)
        return points[-2] if latest.value in elsewhere else latest
    return latest


def _resumes(evidence: Evidence) -> list[Rewind]:
    """Return the rewinds, except one value that a finished run logged again to correct it."""

    def is_correction(rewind: Rewind) -> bool:
        return rewind.is_single_step and rewind.repeats and evidence.finished

    return [rewind for rewind in evidence.history.rewinds if not is_correction(rewind)]


def _point_logged_with(save: Save, step: int, evidence: Evidence) -> MetricPoint | None:
    """Return the one among a step's points that was logged when the save was made."""
    if not evidence.saved_in_training or (saved_at := save.saved_at) is None:
        return None
    for point in reversed(evidence.history.at(step)):
        if is_near(saved_at, point, evidence.period):
            return point
    return None


def _save_awaiting_new_score(steps: Sequence[int | str], evidence: Evidence) -> Save | None:
    """Return the newest save, if it came long after its step's score, unlike the first save."""
    first_step, last_step, history = steps[0], steps[-1], evidence.history
    if evidence.finished or evidence.period < _MIN_PERIOD_SECONDS:
        return None
    if isinstance(first_step, str) or isinstance(last_step, str) or not history.at(last_step):
        return None
    if not _point_logged_with(evidence.saves[0], first_step, evidence):
        return None
    newest = evidence.saves[-1]
    is_late = (newest.saved_at or 0) > history.at(last_step)[-1].time + evidence.period
    return newest if is_late else None
