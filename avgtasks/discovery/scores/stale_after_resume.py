"""Finding the checkpoints that a run left behind when it was resumed from an earlier one."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from avgtasks.discovery.scores.evidence import TIME_SAMPLE, Evidence, Rewind, Save, even_sample

# How many of the highest checkpoints are asked for their time, at most. Each may take a request.
MOST_SAVES_SEARCHED = 64
# Times that are closer than this many seconds may be in either order.
_SAME_TIME = 1.0
# With fewer saves, there is no usual interval to compare a pause with.
_MIN_SAVES_FOR_TIMES = 3
# The shortest pause that suggests a resume, in usual intervals between two saves. In training,
# the first save after a resume takes about one interval. The files of one upload follow each other
# evenly in any order, so there it takes a pause that is clearly longer than one.
_PAUSE_IN_TRAINING = 0.5
_PAUSE_IN_UPLOAD = 2


class Branch(NamedTuple):
    """The saves from index `start` on, which are or may be from a branch that the run has left."""

    start: int
    # What shows it, as a clause for a message.
    reason: str
    certain: bool
    # The sign may only be a corrected score or a repeated upload.
    is_weak: bool = False


def abandoned_branch(evidence: Evidence, metric: str, by_age: bool, ranked: bool) -> Branch | None:
    """Return the saves that are, or may be, beyond the step where the run now is.

    `by_age` says that the newest checkpoints are wanted, and `ranked` that the best are. A weak
    sign is reported only where it could change that choice.
    """
    history = evidence.history
    if rewind := history.open_rewind:
        branch = _branch_by_metric(evidence, metric, rewind)
        return branch if branch and (by_age or not branch.is_weak) else None
    # Back at its highest step, a run may have yet to replace the saves at that step and after it.
    has_just_caught_up = history.rewinds and history.rewinds[-1].from_step == history.steps[-1]
    if by_age and has_just_caught_up and not evidence.finished:
        return _branch_by_metric(evidence, metric, history.rewinds[-1])
    # A resumed run may have saved a file again, but not yet logged its new score.
    may_be_misranked = ranked and not evidence.finished and evidence.period > _SAME_TIME
    return _branch_by_times(evidence) if by_age or may_be_misranked else None


def _branch_by_metric(evidence: Evidence, metric: str, rewind: Rewind) -> Branch | None:
    """Return the saves beyond the step where the run now is, given that a metric went back."""
    saves, history = evidence.saves, evidence.history
    current_step, highest_step = history.points[-1].step, history.steps[-1]
    name_steps = [save.step or 0 for save in saves]
    first_time = saves[0].saved_at
    highest_time = None if first_time is None else saves[-1].saved_at
    if first_time and highest_time and _names_went_on(first_time, highest_time, rewind, evidence):
        return None
    reason = (
        f"{metric} went back from step {highest_step} to {rewind.step}, and is at {current_step}"
    )
    same_unit = abs(name_steps[-1] - highest_step) <= history.stride
    # A finished run may have scored and uploaded its best checkpoint once more.
    may_be_final_evaluation = rewind.is_single_step and evidence.finished

    if highest_time is not None and (index := _last_saved_after(highest_time, saves)) is not None:
        resaved_time = saves[index].saved_at or 0
        rewind_lies_between = highest_time < rewind.time < resaved_time + evidence.period
        is_at_current_step = same_unit and abs(name_steps[index] - current_step) <= 1
        if rewind_lies_between or is_at_current_step:
            came_after_the_end = evidence.ended_at is not None and rewind.time > evidence.ended_at
            if may_be_final_evaluation and came_after_the_end:
                return None
            # An upload after training goes by name, so it too saves 9 after 10.
            was_saved_before = highest_time < rewind.time
            certain = was_saved_before and not rewind.is_single_step
            return Branch(index + 1, reason, certain, is_weak=rewind.is_single_step)
    resumed_after_the_saves = highest_step / 2 < name_steps[-1] < rewind.step - 1
    if may_be_final_evaluation or resumed_after_the_saves:
        return None
    if rewind.to_start and not same_unit and evidence.saved_in_training:
        return None  # the names went on, or the metric counts within epochs
    # Nothing shows which files were saved again, so this only serves the error's suggestion.
    share_redone = current_step / highest_step if highest_step > 0 else 1
    reached = current_step if same_unit else name_steps[-1] * share_redone
    start = min(sum(step <= reached for step in name_steps), len(saves) - 1)
    return Branch(start, reason, certain=False, is_weak=rewind.is_single_step or not rewind.repeats)


def _branch_by_times(evidence: Evidence) -> Branch | None:
    """Return an uncertain branch if lower steps were saved well after the highest one.

    It is never certain, because a copy of the files can look the same.
    """
    saves = evidence.saves
    if len(saves) < _MIN_SAVES_FOR_TIMES or (highest_time := saves[-1].saved_at) is None:
        return None
    indices = range(len(saves))
    sample = sorted({*even_sample(indices, TIME_SAMPLE // 2), *indices[-TIME_SAMPLE:]})
    times = {index: time for index in sample if (time := saves[index].saved_at) is not None}
    later = [index for index, time in times.items() if time > highest_time + _SAME_TIME]
    # A run may end by uploading its best checkpoint once more.
    later_saves_allowed = 1 if evidence.finished else 0
    later_times = [times[index] for index in later]
    if len(later) <= later_saves_allowed or later_times != sorted(later_times):
        return None

    intervals = [
        abs(times[high] - times[low]) / (high - low)
        for low, high in itertools.pairwise(times)
        if (low in later) == (high in later)
    ]
    usual_interval = statistics.median_low(intervals or [0])
    if evidence.saved_in_training:
        intervals_needed = _PAUSE_IN_TRAINING
    else:
        # Each file whose time was not read may have been uploaded during the pause.
        unread_count = len(saves) - len(times)
        intervals_needed = _PAUSE_IN_UPLOAD + unread_count
    pause = later_times[0] - max(time for index, time in times.items() if index not in later)
    if pause < intervals_needed * usual_interval:
        return None
    reason = f"step {saves[later[-1]].step} was saved after step {saves[-1].step}"
    return Branch(later[-1] + 1, reason, certain=False)


def _names_went_on(
    first_time: float, highest_time: float, rewind: Rewind, evidence: Evidence
) -> bool:
    """Whether the highest checkpoint was saved after the rewind, and not by a late upload."""
    saved_over_time = highest_time - first_time > max(evidence.period, _SAME_TIME)
    return saved_over_time and first_time < rewind.time < highest_time


def _last_saved_after(highest_time: float, saves: Sequence[Save]) -> int | None:
    """Return the index of the last checkpoint that was saved after the one at the highest step."""
    below_the_highest = range(len(saves) - 1)
    for index in reversed(below_the_highest[-MOST_SAVES_SEARCHED:]):
        if (saves[index].saved_at or highest_time) > highest_time + _SAME_TIME:
            return index
    return None
