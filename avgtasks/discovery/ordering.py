"""Ordering checkpoints by their headers, and checking an order against headers and save times."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from avgtasks.discovery.names import SAVED_AGAIN, names_a_training, parse
from avgtasks.discovery.one_series import read_series
from avgtasks.discovery.series import OPENING_THREADS, AmbiguousError, Listed, Series
from avgtasks.discovery.step_format import StepFormat, format_for, steps_at
from avgtasks.discovery.steps import own_names

_OPTIMIZER_STEP = "the optimizer's step"
# The counters in a header. Where two disagree, the first counts: `step` may start again in each
# epoch, and an optimizer may be made anew.
_MOST_RELIABLE_FIRST = ("global_step", "epoch", "step", "iteration", "iter", _OPTIMIZER_STEP)
_FINEST_FIRST = ("global_step", "step", "iteration", "iter", "epoch")
# The times of files that are copied together differ by fewer seconds than this.
_SAME_TIME = 1.0
# With fewer files, a copy in random order looks like an abandoned branch too often.
_MIN_TIMES_TO_REFUSE = 7


def put_in_order(series: Series, step_format: StepFormat | None) -> None:
    """Sort a series by its names. If several numbers may be the step, the headers may tell."""
    read_series(series, step_format)
    if len(series.ambiguities) == 1 and series.ambiguities[0].only_order:
        placed = Series(listed=series.placed())
        formats = [StepFormat(text) for text in series.ambiguities[0].formats]
        readings = [each for each in formats if all(each.find(one.path) for one in placed.listed)]
        confirmed = [each for each in readings if _headers_confirm(placed.listed, each)]
        if len(readings) > 1 and len(confirmed) == 1:
            read_series(placed, confirmed[0])
            series.ambiguities = placed.ambiguities
            series.ordered_by = "the numbers in the names that the saved counters confirm"
            series.sort()
    _skip_earlier_saves(series)


def _headers_confirm(members: Sequence[Listed], step_format: StepFormat) -> bool:
    """Whether a counter in a few headers is the step by this format, counted from 0 or from 1."""
    spans = [span for listed in members if (span := step_format.find(listed.path))]
    steps, sample = steps_at(spans), sorted({0, len(members) // 2, len(members) - 1})
    for counter in _MOST_RELIABLE_FIRST:
        values = [counters_of(members[index]).get(counter) for index in sample]
        for offset in (0, -1, 1):
            if values == [steps[index] + offset for index in sample]:
                return True
    return False


def _skip_earlier_saves(series: Series) -> None:
    """Leave out `epoch=3.ckpt` if a resumed run has saved `epoch=3-v1.ckpt` in its place."""

    def step_and_name(listed: Listed) -> object:
        return listed.sort_key, SAVED_AGAIN.sub("", listed.path)

    def version(listed: Listed) -> int:
        return max(map(int, SAVED_AGAIN.findall(listed.path)), default=0)

    found = [listed for listed in series.placed() if not listed.named]
    latest = {step_and_name(listed): listed for listed in sorted(found, key=version)}
    earlier = [listed for listed in found if latest[step_and_name(listed)] is not listed]
    series.skip(earlier, "its step was saved again later")
    if not earlier or version(highest := series.placed()[-1]):
        return
    resaved_time = latest[step_and_name(earlier[-1])].known_time()
    highest_time = highest.known_time()
    # A resumed run goes on to the highest step, which takes longer than copying a file does.
    seconds_later = highest_time - resaved_time if highest_time and resaved_time else 0
    problem = (
        f"The step of {earlier[-1].uri} was saved again, and that of {highest.uri} was not. "
        "If training started anew and stopped sooner, the highest steps are the old run's."
    )
    if seconds_later <= -_SAME_TIME and not series.order_is_fixed:
        paths = [listed.path for listed in (*series.listed, *earlier)]
        again = [each.step_span for each in series.listed if each.step_span and version(each)]
        every = [each.step_span for each in (*series.listed, *earlier) if each.step_span]
        formats = [format_for(spans, paths) for spans in (again, every)]
        series.ambiguities.append(AmbiguousError(problem, formats))
    elif seconds_later < _SAME_TIME:
        series.notices.append(problem)


def place_beside_the_numbered(series: Series) -> None:
    """Give the likes of `last.ckpt` a step, from the counter that the other names show."""
    placed = series.placed()
    unplaced = [each for each in series.unplaced() if not parse(each.label()).own_words]
    if not (placed and unplaced):
        return
    for counter in _FINEST_FIRST:
        if all(end.counters().get(counter, -1) == end.step for end in (placed[0], placed[-1])):
            for listed in unplaced:
                listed.set_step(counters_of(listed).get(counter))
                if listed.sort_key:
                    listed.outlier_reason = None
            if any(listed.sort_key for listed in unplaced):
                break
    # Of two copies the later is kept, so the numbered one.
    series.listed.sort(key=set(placed).__contains__)
    series.sort()


def is_saved_later(listed: Listed, other: Listed) -> bool:
    """Whether a checkpoint's header shows that it comes after another."""
    return bool(_check_headers([listed, other]).objection)


def place_by_headers(series: Series) -> None:
    """Order one training's checkpoints by a counter that they hold, if there is one."""
    if _are_of_several_trainings(series.listed):
        return  # the training that stopped latest is not the newest
    if not any(map(counters_of, series.listed[:2] + series.listed[-1:])):  # spare opening them all
        return
    with ThreadPoolExecutor(OPENING_THREADS) as pool:
        headers = dict(zip(series.listed, pool.map(counters_of, series.listed), strict=True))
    for counter in (*_FINEST_FIRST, _OPTIMIZER_STEP):
        holders = {listed: header for listed, header in headers.items() if counter in header}
        by_epoch = sorted((header.get("epoch", 0), header[counter]) for header in holders.values())
        values = [value for _, value in by_epoch]
        rises_with_epoch = values == sorted(values)
        tells_them_apart = len(set(values)) >= min(2, len(headers))
        if rises_with_epoch and tells_them_apart:
            for listed, header in holders.items():
                listed.set_step(header[counter])
            series.ordered_by = _describe(counter)
            series.sort()
            return


def _are_of_several_trainings(members: Sequence[Listed]) -> bool:
    """Whether checkpoints have seeds or the like, or lie in folders with names of their own."""
    if len(members) < 2:
        return False
    names = own_names([listed.path for listed in members])
    numbered = {tuple(own) for own in names if names_a_training("/".join(own))}
    folders = {tuple(own[:-1]) for own in names if any(parse(n).own_words for n in own[:-1])}
    return len(numbered) > 1 or len(folders) > 1


def counters_of(listed: Listed) -> dict[str, int]:
    """Return the counters in a checkpoint's header, and its optimizer's step."""
    header = listed.header()
    if header is None or header.is_average:  # an average has the counters of its newest input
        return {}
    if header.optimizer_step is None:
        return header.counters
    return header.counters | {_OPTIMIZER_STEP: header.optimizer_step}


def finest_counter(listed: Listed) -> str | None:
    """Return the counter in a checkpoint's header that counts most finely, if it has any."""
    counters = counters_of(listed)
    return next((name for name in (*_FINEST_FIRST, _OPTIMIZER_STEP) if name in counters), None)


def _describe(counter: str) -> str:
    return counter if counter == _OPTIMIZER_STEP else f"the saved `{counter}`"


@dataclass
class OrderCheck:
    """What the headers and the save times say of an order, in sentences for the user."""

    evidence: list[str] = field(default_factory=list)
    # What speaks against the order strongly enough to refuse it.
    objection: str | None = None
    # What speaks against it only enough for a notice.
    remark: str | None = None


def check_order(ordered: Sequence[Listed], chosen: Sequence[Listed]) -> OrderCheck:
    """Check an order. Besides the chosen, this opens both ends and the one before the chosen."""
    to_open = set(chosen)
    first_chosen = next((index for index, listed in enumerate(ordered) if listed in to_open), 0)
    to_open |= {ordered[0], ordered[max(first_chosen - 1, 0)], ordered[-1]}
    headers = _check_headers([listed for listed in ordered if listed in to_open])
    times = _check_times(ordered)
    return OrderCheck(
        headers.evidence + times.evidence, headers.objection or times.objection, times.remark
    )


def _check_headers(sample: Sequence[Listed]) -> OrderCheck:
    with_counters = [(listed, counters) for listed in sample if (counters := counters_of(listed))]
    agreeing: list[str] = []
    for (older, before), (newer, after) in itertools.pairwise(with_counters):
        if older.sort_key and older.sort_key == newer.sort_key:
            continue
        shared = [counter for counter in _MOST_RELIABLE_FIRST if counter in before.keys() & after]
        deciding = next((counter for counter in shared if before[counter] != after[counter]), None)
        if deciding and before[deciding] > after[deciding]:
            problem = (
                f"{newer.uri} comes after {older.uri}, but {_describe(deciding)} goes back from "
                f"{before[deciding]} to {after[deciding]}."
            )
            return OrderCheck(objection=problem)
        agreeing += [counter for counter in shared if before[counter] < after[counter]]
    if not agreeing:
        return OrderCheck(["The headers have no counter to check it by."])
    names = ", ".join(map(_describe, dict.fromkeys(agreeing)))
    return OrderCheck([f"In the {len(with_counters)} headers read, these agree: {names}."])


def _check_times(ordered: Sequence[Listed]) -> OrderCheck:
    timed = [(listed, time) for listed in ordered if (time := listed.known_time()) is not None]
    times = [time for _, time in timed]
    if len(times) < 2 or max(times) - min(times) < _SAME_TIME:
        return OrderCheck(["The save times are unknown or all alike, as after a copy."])
    if _never_go_back(times):
        return OrderCheck(["The save times agree."])
    times_by_name = [time for _, time in sorted(timed, key=lambda pair: pair[0].path)]
    if _never_go_back(times_by_name) or not (resaved := _saved_after_the_rest(times)):
        return OrderCheck(["The save times are in another order, as after a copy."])
    if resaved == range(1):
        return OrderCheck(["The save times agree, but for the oldest file's."])
    problem = (
        f"{timed[resaved[-1]][0].uri} was saved after {timed[-1][0].uri}, as if training went back "
        "to an earlier checkpoint and abandoned the later ones."
    )
    if len(resaved) > 1 and len(times) >= _MIN_TIMES_TO_REFUSE:
        return OrderCheck(objection=problem)
    return OrderCheck(remark=problem)


def left_by_a_resume(ordered: Sequence[Listed]) -> list[Listed]:
    """Return the last checkpoints, if their times show that training went back to before them."""
    check = _check_times(ordered)
    if not (check.objection or check.remark):
        return []
    times = [listed.known_time() or 0 for listed in ordered]
    return list(ordered[times.index(max(times)) + 1 :])


def _never_go_back(times: Sequence[float]) -> bool:
    latest_so_far = itertools.accumulate(times, max)
    return all(high - time < _SAME_TIME for time, high in zip(times, latest_so_far, strict=True))


def _saved_after_the_rest(times: Sequence[float]) -> range | None:
    """Return the indices of consecutive saves that came last, if all else is in order."""
    later = [index for index, time in enumerate(times) if time - times[-1] >= _SAME_TIME]
    if not later:
        return None
    start, end = later[0], later[-1] + 1
    are_consecutive = end - start == len(later)
    moved_to_the_end = [*times[:start], *times[end:], *times[start:end]]
    return range(start, end) if are_consecutive and _never_go_back(moved_to_the_end) else None
