"""Putting a series in order, and checking that order.

The order comes from a `step_format`, from the names, or from the counters in the headers.
`check_order` then compares it with the headers and with the save times.
"""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from avgtasks.discovery import ambiguity
from avgtasks.discovery.ambiguity import MOST_EXAMPLES, Ambiguity, AmbiguityKind, formats_to_offer
from avgtasks.discovery.exclusions import set_aside_non_members
from avgtasks.discovery.names import SAVED_AGAIN, Label, parse
from avgtasks.discovery.series import OPENING_THREADS, Listed, Series
from avgtasks.discovery.step_format import StepFormat, StepSpan, format_for, steps_at
from avgtasks.discovery.step_inference import Unit
from avgtasks.discovery.steps import Position, StepOrder, may_be_from_a_shell, read_paths
from avgtasks.errors import listing
from avgtasks.formats import filenames
from avgtasks.formats.sections import per_rank_error

_ORDERED_BY = {
    Label.STEP: "the steps in the names",
    Label.EPOCH: "the epochs in the names",
    Label.DATE: "the dates in the names",
    Label.NONE: "the numbers in the names",
}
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
    """Give each checkpoint the place that its path shows, sort by it, and note any ambiguity."""
    if not series.listed:
        return
    paths = [listed.path for listed in series.listed]
    if ranks := filenames.rank_siblings(paths):
        raise per_rank_error(ranks[0], listing(ranks, 2))
    if step_format:
        spans = [span for path in paths if (span := step_format.find(path))]
        positions = _place_by_spans(series.listed, spans)
        series.ordered_by, series.order_is_fixed = f"step_format ({step_format.text})", True
    elif members := set_aside_non_members(series):
        positions = _place_by_names(series, members, paths)
    else:
        return
    _note_several_series(series, positions, paths)
    series.sort()
    skip_earlier_saves(series)


def _place_by_names(
    series: Series, members: list[Listed], all_paths: list[str]
) -> dict[Listed, Position]:
    """Give the members the steps that their names show, and return their positions."""
    all_named = all(listed.named for listed in members)
    order = read_paths([listed.path for listed in members], named=all_named)
    if order.problem and (confirmed := _place_by_confirmed_number(members, order)):
        series.ordered_by = "the numbers in the names that the saved counters confirm"
        return confirmed
    positions = {}
    for listed, position in zip(members, order.positions, strict=True):
        if position:
            positions[listed] = position
            if position.unit == order.unit:
                listed.step, listed.sort_key = position.step, position.key
                listed.step_span = position.span
    series.ordered_by = _ORDERED_BY[order.unit.label] if order.unit else None
    if order.problem:
        examples = listing((listed.uri for listed in members if listed.sort_key), MOST_EXAMPLES)
        formats = formats_to_offer(format_for(spans, all_paths) for spans in order.candidates)
        problem = f"The order of {examples} is unclear: {order.problem}."
        series.ambiguities.append(Ambiguity(AmbiguityKind.STEPS, problem, formats))
    return positions


def _place_by_confirmed_number(members: list[Listed], order: StepOrder) -> dict[Listed, Position]:
    """Place the members by the one candidate for the step that their headers have, if any."""
    by_path = {listed.path: listed for listed in members}
    confirmed = []
    for spans in order.candidates:
        checkpoints = [by_path[span.path] for span in spans]
        if _headers_confirm(checkpoints, steps_at(spans)):
            confirmed.append((checkpoints, spans))
    return _place_by_spans(*confirmed[0]) if len(confirmed) == 1 else {}


def _headers_confirm(checkpoints: Sequence[Listed], steps: Sequence[int]) -> bool:
    """Whether a counter in a few of the headers is these steps, counted from 0 or from 1."""
    sample = sorted({0, len(checkpoints) // 2, len(checkpoints) - 1})
    for counter in _MOST_RELIABLE_FIRST:
        values = [_counters(checkpoints[index]).get(counter) for index in sample]
        for offset in (0, -1, 1):
            if values == [steps[index] + offset for index in sample]:
                return True
    return False


def _place_by_spans(members: Sequence[Listed], spans: Sequence[StepSpan]) -> dict[Listed, Position]:
    """Give each member the step in its span, and return their positions."""
    positions = {}
    for listed, span, step in zip(members, spans, steps_at(spans), strict=True):
        listed.set_step(step)
        listed.step_span = span
        folder, _, start_of_name = span.before.rpartition("/")
        shape = parse(f"{start_of_name}0{span.after}".replace("/", " ")).shape
        positions[listed] = Position((step,), step, span, Unit(Label.NONE, 1), folder, shape)
    return positions


def _note_several_series(
    series: Series, position_of: dict[Listed, Position], paths: list[str]
) -> None:
    """Note an ambiguity if the positions are not plainly those of one series."""
    positions = list(position_of.values())
    all_named = all(listed.named for listed in position_of)
    groups = ambiguity.without_second_schedules(ambiguity.split_into_series(positions))
    if len(groups) < 2:
        for listed in series.unplaced():
            if listed in position_of:
                listed.outlier_reason = "it is numbered in another way than the longest series"
        chosen_by_user = series.order_is_fixed or (all_named and not may_be_from_a_shell(paths))
        must_check_newest = bool(groups) and not chosen_by_user
        if must_check_newest and (found := ambiguity.unusual_newest(groups[0], positions, paths)):
            series.ambiguities.append(found)
        return
    keys = [position.key for position in positions]
    typed_in_order = all_named and keys == sorted(keys)
    is_soup = all(len(group) == 1 for group in groups)
    have_one_unit = len({position.unit for position in positions}) == 1
    if typed_in_order and is_soup and have_one_unit:
        return
    is_soup_in_one_folder = is_soup and len({group[0].folder for group in groups}) == 1
    user_says_so = series.order_is_fixed or typed_in_order
    if not ambiguity.continue_each_other(groups, user_says_so=user_says_so):
        series.ambiguities.append(ambiguity.several_series(groups, paths))
    elif not series.order_is_fixed and not is_soup_in_one_folder:
        starts = listing((group[0].span.path for group in groups), MOST_EXAMPLES)
        problem = f"These are read as one training, since their steps follow on: {starts}."
        series.ambiguities.append(Ambiguity(AmbiguityKind.JOINED, problem))


def skip_earlier_saves(series: Series) -> None:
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
    if resaved_time is None or highest_time is None or highest_time - resaved_time < _SAME_TIME:
        series.notices.append(
            f"The step of {earlier[-1].uri} was saved again, and that of {highest.uri} was not. "
            "If training started anew and stopped sooner, the highest steps are the old run's."
        )


def place_beside_the_numbered(series: Series) -> None:
    """Give the likes of `last.ckpt` a step, from the counter that the other names show."""
    placed, unplaced = series.placed(), series.unplaced()
    if not (placed and unplaced):
        return
    for counter in _FINEST_FIRST:
        if all(end.counters().get(counter, -1) == end.step for end in (placed[0], placed[-1])):
            for listed in unplaced:
                listed.set_step(_counters(listed).get(counter))
            if any(listed.sort_key for listed in unplaced):
                break
    series.listed = unplaced + placed  # of two copies the later is kept, so the numbered one
    series.sort()


def place_by_headers(series: Series) -> None:
    """Order checkpoints whose names give no order by a counter that they hold, if there is one."""
    if not any(map(_counters, series.listed[:2] + series.listed[-1:])):  # spare opening them all
        return
    with ThreadPoolExecutor(OPENING_THREADS) as pool:
        headers = dict(zip(series.listed, pool.map(_counters, series.listed), strict=True))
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


def _counters(listed: Listed) -> dict[str, int]:
    """Return the counters in a checkpoint's header, and its optimizer's step."""
    header = listed.header()
    if header is None or header.is_average:  # an average has the counters of its newest input
        return {}
    if header.optimizer_step is None:
        return header.counters
    return header.counters | {_OPTIMIZER_STEP: header.optimizer_step}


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
    with_counters = [(listed, counters) for listed in sample if (counters := _counters(listed))]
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
