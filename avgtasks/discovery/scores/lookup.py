"""Reading each save's score at its step, also where a step was logged more than once."""

from collections.abc import Sequence

from avgtasks.discovery.scores.evidence import (
    Evidence,
    MetricHistory,
    MetricPoint,
    Rewind,
    Save,
    spread,
    stride,
)
from avgtasks.discovery.scores.matching import is_near

_INFINITE = 1.79e308  # MLflow stores an infinity as the largest float
_RESTART_SAMPLE = 4


def unexplained_restart(steps: Sequence[int | None], evidence: Evidence) -> Rewind | None:
    """Where the logged steps started over, unless the saves are seen to have done so too."""
    history = evidence.history
    saved = sorted({step for step in steps if step is not None})
    restarts = [rewind for rewind in history.rewinds if rewind.to_start]
    if not restarts or not saved:
        return None
    # With saves beyond every score, even one value logged again is no mere correction.
    if saved[-1] > history.steps[-1] + (0 if evidence.finished else history.stride):
        return restarts[0]
    restart = next((rewind for rewind in _resumes(evidence) if rewind.to_start), None)
    if restart is None:
        return None
    head = history.points[-1].step
    redone = [
        (save, step)
        for save, step in zip(evidence.saves, steps, strict=True)
        if step is not None and step <= head and step in history.values
    ]
    points = [_point_by_time(*pair, evidence) for pair in spread(redone, _RESTART_SAMPLE)]
    if any(point and point.time >= restart.time for point in points):
        return None
    some_are_newer = any(points) and not all(points)
    covers_all = head == history.steps[-1] >= saved[-1] and _is_regular(saved, head)
    return None if covers_all and not some_are_newer else restart


def read_scores(steps: Sequence[int | str], evidence: Evidence, metric: str) -> list[float | str]:
    """Each save's score at its step, or why it has none. A step that is text says why."""
    history = evidence.history
    resumed_at = min((rewind.step for rewind in _resumes(evidence)), default=None)
    saved = sorted({step for step in steps if isinstance(step, int)})
    replaces_all = _is_regular(saved, history.steps[-1] - (not evidence.finished))
    # Where a resumed run is at work, a file and a score may each be the old one or the new one.
    head = history.points[-1].step
    ahead = next((step for step in history.steps if step > head), None)
    in_progress = () if evidence.finished else (head, ahead)
    saved_again = _awaits_new_score(steps, evidence)

    def score(save: Save, step: int) -> float | str:
        if not (points := history.at(step)):
            return f"no {metric} was logged at step {step}"
        if step == 0 and history.zero_is_doubtful:
            return f"the {metric} at step 0 may be a baseline or a summary, and not its own"
        if save is saved_again:
            return f"it was saved again after the {metric} of step {step} was logged"
        if resumed_at is None or step < resumed_at:
            return finite(metric, _corrected(points, history).value)
        undisputed = len({point.value for point in points}) == 1
        if undisputed and (evidence.finished or step != ahead):
            return finite(metric, points[-1].value)
        if point := _point_by_time(save, step, evidence):
            return finite(metric, point.value)
        if replaces_all and step not in in_progress:
            return finite(metric, points[-1].value)
        return f"step {step} was trained twice, and which {metric} is this file's is unknown"

    return [
        step if isinstance(step, str) else score(save, step)
        for save, step in zip(evidence.saves, steps, strict=True)
    ]


def _corrected(points: Sequence[MetricPoint], history: MetricHistory) -> MetricPoint:
    """A step's latest point, unless a trainer reloaded its best model and scored that here."""
    latest = points[-1]
    if len(points) > 1 and latest is history.points[-1]:
        elsewhere = (value for step, value in history.values.items() if step != latest.step)
        return points[-2] if latest.value in elsewhere else latest
    return latest


def finite(metric: str, value: float) -> float | str:
    return value if abs(value) < _INFINITE else f"its {metric} is not finite"


def _resumes(evidence: Evidence) -> list[Rewind]:
    """The rewinds, but for one value that a finished run logged again: that is a correction."""
    rewinds = evidence.history.rewinds
    return [
        rewind for rewind in rewinds if not (rewind.lone and rewind.repeats and evidence.finished)
    ]


def _point_by_time(save: Save, step: int, evidence: Evidence) -> MetricPoint | None:
    """The one among a step's points that was logged when the save was made."""
    if not evidence.saved_in_training or (saved_at := save.saved_at) is None:
        return None
    newest_first = reversed(evidence.history.at(step))
    return next((p for p in newest_first if is_near(saved_at, p, evidence.period)), None)


def _awaits_new_score(steps: Sequence[int | str], evidence: Evidence) -> Save | None:
    """The newest save, if it came long after its step's score, though the first one did not."""
    first, last, history = steps[0], steps[-1], evidence.history
    if evidence.finished or evidence.period < 1 or isinstance(first, str) or isinstance(last, str):
        return None
    newest = evidence.saves[-1]
    if not history.at(last) or not _point_by_time(evidence.saves[0], first, evidence):
        return None
    is_late = (newest.saved_at or 0) > history.at(last)[-1].time + evidence.period
    return newest if is_late else None


def _is_regular(steps: Sequence[int], until: int) -> bool:
    """Whether sorted steps are evenly spaced and miss no turn. A final save may come early."""
    inner = steps[:-1] if len(steps) > 3 and steps[-1] - steps[-2] < stride(steps) else steps
    every = stride(inner)
    evenly = bool(inner) and list(inner) == list(range(inner[0], inner[-1] + 1, every))
    return evenly and steps[-1] + every > until
