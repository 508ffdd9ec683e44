"""Finding the checkpoints that a run left behind when it was resumed from an earlier one."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from avgtasks.discovery.scores.evidence import Evidence, Rewind, Save, spread
from avgtasks.discovery.scores.matching import SAMPLE

# How many of the highest checkpoints are asked for their time, at most.
_SEARCHED = 64
# Times that are closer than this may be in either order.
_SAME_TIME = 1.0


class Branch(NamedTuple):
    """The saves from place `start` on are, or may be, from a branch that the run has left."""

    start: int
    witness: str
    certain: bool
    # The highest step may only have been overtaken by a correction or an upload.
    slight: bool = False


def abandoned_branch(evidence: Evidence, metric: str, by_age: bool, ranked: bool) -> Branch | None:
    """The saves that are, or may be, beyond the step where the run now is.

    `by_age` is whether the newest are wanted, and `ranked` whether the best are. A doubt is
    raised only where it bears on that.
    """
    history = evidence.history
    if rewind := history.open_rewind:
        branch = _by_metric(evidence, metric, rewind)
        return branch if branch and (by_age or not branch.slight) else None
    # A resumed run may have saved a file again, but not yet logged its new score.
    may_be_misranked = ranked and not evidence.finished and evidence.period > _SAME_TIME
    return _by_times(evidence) if by_age or may_be_misranked else None


def _by_metric(evidence: Evidence, metric: str, rewind: Rewind) -> Branch | None:
    """What lies beyond the step where the run now is, if a metric's steps went back."""
    saves, history = evidence.saves, evidence.history
    head, top = history.points[-1].step, history.steps[-1]
    names = [save.step or 0 for save in saves]
    first_at, top_at = saves[0].saved_at, None
    if first_at is not None:
        top_at = saves[-1].saved_at
    if first_at and top_at and _went_on(first_at, top_at, rewind, evidence):
        return None
    witness = f"{metric} went back from step {top} to {rewind.step}, and is at {head}"
    same_unit = abs(names[-1] - top) <= history.stride

    if top_at is not None and (place := _saved_after(top_at, saves)) is not None:
        around_the_rewind = top_at < rewind.time < (saves[place].saved_at or 0) + evidence.period
        if around_the_rewind or (same_unit and abs(names[place] - head) <= 1):
            # In a finished run, it may be the best checkpoint, scored and uploaded once more.
            once_more = rewind.lone and evidence.finished
            late = evidence.ended_at is not None and rewind.time > evidence.ended_at
            if once_more and late:
                return None
            return Branch(place + 1, witness, certain=not rewind.lone, slight=rewind.lone)
    if rewind.lone and evidence.finished:
        return None
    if rewind.to_start and not same_unit:  # the names went on, or the metric counts within epochs
        return None
    # Where the run is, in the names' unit.
    position = head if same_unit or top <= 0 else names[-1] * head / top
    start = sum(name <= position for name in names)
    if start == len(saves):
        return None
    certain = names[-1] == top and rewind.repeats and not (rewind.lone or rewind.to_start)
    return Branch(start, witness, certain, slight=rewind.lone or not rewind.repeats)


def _by_times(evidence: Evidence) -> Branch | None:
    """A doubt, if lower steps were saved well after the highest one. A copy can look the same."""
    saves = evidence.saves
    if len(saves) < 3 or (top_at := saves[-1].saved_at) is None:
        return None
    places = sorted({*spread(range(len(saves)), SAMPLE // 2), *range(len(saves))[-SAMPLE:]})
    times = {place: time for place in places if (time := saves[place].saved_at) is not None}
    later = [place for place, time in times.items() if time > top_at + _SAME_TIME]
    # A run may end by uploading its best checkpoint once more.
    if len(later) <= evidence.finished or not _rising([times[place] for place in later]):
        return None
    paces = [
        abs(times[high] - times[low]) / (high - low)
        for low, high in itertools.pairwise(times)
        if (low in later) == (high in later)
    ]
    # Files that are uploaded in one go come after the scores and follow each other evenly.
    turns = 0.5 if evidence.saved_in_training else 2 + len(saves) - len(times)
    pause = times[later[0]] - max(time for place, time in times.items() if place not in later)
    if pause < turns * statistics.median_low(paces or [0]):
        return None
    witness = f"step {saves[later[-1]].step} was saved after step {saves[-1].step}"
    return Branch(later[-1] + 1, witness, certain=False)


def _went_on(first_at: float, top_at: float, rewind: Rewind, evidence: Evidence) -> bool:
    """Whether the highest checkpoint was saved after the rewind, and not by a late upload."""
    saved_over_time = top_at - first_at > max(evidence.period, _SAME_TIME)
    return saved_over_time and first_at < rewind.time < top_at


def _saved_after(top_at: float, saves: Sequence[Save]) -> int | None:
    """The place of the highest checkpoint that was saved after the last one."""
    for place in range(len(saves) - 2, -1, -1)[:_SEARCHED]:
        if (saves[place].saved_at or top_at) > top_at + _SAME_TIME:
            return place
    return None


def _rising(times: Sequence[float]) -> bool:
    return all(earlier <= later for earlier, later in itertools.pairwise(times))
