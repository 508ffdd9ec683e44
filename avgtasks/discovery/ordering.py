"""Putting a series in order by its names, or by a `step_format`, and noting the doubts."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from avgtasks.discovery import ambiguity
from avgtasks.discovery.ambiguity import About, Ambiguity
from avgtasks.discovery.exclusions import set_aside_strangers
from avgtasks.discovery.names import SAVED_AGAIN, Label, parse
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import Spot, StepFormat, format_for, steps_at
from avgtasks.discovery.steps import Position, StepOrder, may_be_from_a_shell, read_paths
from avgtasks.errors import listing
from avgtasks.formats import filenames
from avgtasks.formats.sections import per_rank_error

_BASIS = {
    Label.STEP: "the steps in the names",
    Label.EPOCH: "the epochs in the names",
    Label.DATE: "the dates in the names",
    Label.NONE: "the numbers in the names",
}


def put_in_order(series: Series, step_format: StepFormat | None) -> None:
    """Give each checkpoint the place that its path shows, and sort by it."""
    if not series.listed:
        return
    if ranks := filenames.rank_siblings([listed.path for listed in series.listed]):
        raise per_rank_error(ranks[0], listing(ranks, 2))
    paths = [listed.path for listed in series.listed]
    if step_format:
        members = series.listed
        spots = [spot for listed in members if (spot := step_format.find(listed.path))]
        places = _place_at(members, spots)
        series.basis, series.settled = f"step_format ({step_format.text})", True
    elif members := set_aside_strangers(series):
        places = _place_by_names(series, members, paths)
    else:
        return
    _compare_series(series, places, paths)
    series.sort()
    skip_earlier_saves(series)


def skip_earlier_saves(series: Series) -> None:
    """Of a checkpoint and the one that a resumed run saved in its place, keep the later."""

    def slot(listed: Listed) -> object:
        return listed.place, SAVED_AGAIN.sub("", listed.path)

    def times_saved(listed: Listed) -> int:
        return max(map(int, SAVED_AGAIN.findall(listed.path)), default=0)

    found = [listed for listed in series.placed() if not listed.named]
    latest = {slot(listed): listed for listed in sorted(found, key=times_saved)}
    earlier = [listed for listed in found if latest[slot(listed)] is not listed]
    series.skip(earlier, "its step was saved again later")
    if not earlier or times_saved(newest := series.placed()[-1]):
        return
    again, highest = latest[slot(earlier[-1])].known_time(), newest.known_time()
    # A resumed run goes on to the highest step, which takes longer than copying a file does.
    if again is None or highest is None or highest - again < SAME_TIME:
        series.notices.append(
            f"The step of {earlier[-1].uri} was saved again, and that of {newest.uri} was not. "
            "If training started anew and stopped sooner, the highest steps are the old run's."
        )


def _place_by_names(
    series: Series, members: list[Listed], paths: list[str]
) -> dict[Listed, Position]:
    own_paths = [listed.path for listed in members]
    reading = read_paths(own_paths, named=all(listed.named for listed in members))
    if reading.doubt and (settled := _settled_by_headers(members, reading)):
        series.basis = "the numbers in the names that the saved counters confirm"
        return settled
    for listed, place, step in zip(members, reading.places, reading.steps, strict=True):
        if place and place.unit == reading.unit:
            listed.step, listed.place, listed.spot = step, place.key, place.spot
    series.basis = _BASIS[reading.unit[0]] if reading.unit else None
    if reading.doubt:
        examples = listing((listed.uri for listed in members if listed.place), 4)
        formats = ambiguity.offers(format_for(spots, paths) for spots in reading.candidates)
        problem = f"The order of {examples} is unclear: {reading.doubt}."
        series.doubts.append(Ambiguity(About.STEPS, problem, formats))
    return {listed: place for listed, place in zip(members, reading.places, strict=True) if place}


def _settled_by_headers(members: list[Listed], reading: StepOrder) -> dict[Listed, Position]:
    """The places by the one candidate for the step that the headers repeat, if there is one."""
    by_path = {listed.path: listed for listed in members}
    confirmed = []
    for spots in reading.candidates:
        listed = [by_path[spot.path] for spot in spots]
        if repeat(listed, steps_at(spots)):
            confirmed.append((listed, spots))
    return _place_at(*confirmed[0]) if len(confirmed) == 1 else {}


def _place_at(members: Sequence[Listed], spots: Sequence[Spot]) -> dict[Listed, Position]:
    places = {}
    for listed, spot, step in zip(members, spots, steps_at(spots), strict=True):
        listed.set_step(step)
        listed.spot = spot
        folder, _, start = spot.before.rpartition("/")
        rest = parse(f"{start}0{spot.after}".replace("/", " ")).shape
        places[listed] = Position((step,), step, spot, (Label.NONE, 1), folder, rest)
    return places


def _compare_series(series: Series, places: dict[Listed, Position], paths: list[str]) -> None:
    """Note a doubt if the places are those of several series, or a notice if they join up."""
    keys = [place.key for place in places.values()]
    named = all(listed.named for listed in places)
    groups = ambiguity.without_side_saves(ambiguity.separate_series(list(places.values())))
    if len(groups) < 2:
        for listed in series.unplaced():
            if listed in places:
                listed.oddity = "it is numbered in another way than the longest series"
        chosen_by_user = series.settled or (named and not may_be_from_a_shell(paths))
        if groups and not chosen_by_user:
            series.doubts += ambiguity.about_the_newest(groups[0], list(places.values()), paths)
        return
    typed_in_order = named and keys == sorted(keys)
    is_soup = all(len(group) == 1 for group in groups)
    if typed_in_order and is_soup and len({place.unit for place in places.values()}) == 1:
        return
    vouched = series.settled or typed_in_order
    if not ambiguity.continue_each_other(groups, vouched=vouched):
        series.doubts.append(ambiguity.rivalry(groups, paths))
    elif not series.settled and not (is_soup and len({group[0].folder for group in groups}) == 1):
        starts = listing((group[0].spot.path for group in groups), 4)
        problem = f"These are read as one training, since their steps follow on: {starts}."
        series.doubts.append(Ambiguity(About.JOINED, problem))


OPTIMIZER = "the optimizer's step"
# Where two disagree, the first counts: `step` may start again each epoch, and an optimizer anew.
_WITNESSES = ("global_step", "epoch", "step", "iteration", "iter", OPTIMIZER)
_FINEST_FIRST = ("global_step", "step", "iteration", "iter", "epoch")
_HEADER_THREADS = 4
# Files that are copied together differ by less.
SAME_TIME = 1.0
# With fewer files, a copy in random order looks like an abandoned branch too often.
_ENOUGH_TIMES = 7


@dataclass
class OrderCheck:
    """What the witnesses say of an order."""

    evidence: list[str] = field(default_factory=list)
    # What speaks against it: enough to refuse, or only to mention.
    objection: str | None = None
    remark: str | None = None


def _counts(listed: Listed) -> dict[str, int]:
    header = listed.header()
    if header is None or header.is_average:  # an average has the counters of its newest input
        return {}
    steps = {} if header.optimizer_step is None else {OPTIMIZER: header.optimizer_step}
    return header.counters | steps


def _title(witness: str) -> str:
    return witness if witness == OPTIMIZER else f"the saved `{witness}`"


def repeat(listed: Sequence[Listed], steps: Sequence[int]) -> bool:
    """Whether a counter in a few of the headers is these steps, counted from 0 or from 1."""
    sample = sorted({0, len(listed) // 2, len(listed) - 1})
    for witness in _WITNESSES:
        counts = [_counts(listed[at]).get(witness) for at in sample]
        for offset in (0, -1, 1):
            if counts == [steps[at] + offset for at in sample]:
                return True
    return False


def place_beside_the_numbered(series: Series) -> None:
    """Give `last.ckpt` its step from the counter that the other names show."""
    placed, unplaced = series.placed(), series.unplaced()
    if not (placed and unplaced):
        return
    for counter in _FINEST_FIRST:
        if all(end.counters().get(counter, -1) == end.step for end in (placed[0], placed[-1])):
            for listed in unplaced:
                listed.set_step(_counts(listed).get(counter))
            if any(listed.place for listed in unplaced):
                break
    series.listed = unplaced + placed  # of two copies, the later is kept
    series.sort()


def place_by_headers(series: Series) -> None:
    """Order checkpoints whose names give no order by the counters that they hold, if any."""
    if not any(map(_counts, series.listed[:2] + series.listed[-1:])):
        return
    with ThreadPoolExecutor(_HEADER_THREADS) as pool:
        counts = list(pool.map(_counts, series.listed))
    for witness in (*_FINEST_FIRST, OPTIMIZER):
        holders = [(at, own) for at, own in enumerate(counts) if witness in own]
        by_epoch = sorted((own.get("epoch", 0), own[witness]) for _, own in holders)
        values = [value for _, value in by_epoch]
        if values and values == sorted(values) and len(set(values)) >= min(2, len(counts)):
            for at, own in holders:
                series.listed[at].set_step(own[witness])
            series.basis = _title(witness)
            series.sort()
            return


def check_order(ordered: Sequence[Listed], chosen: Sequence[Listed]) -> OrderCheck:
    """Check an order. Besides the chosen, this opens both ends and the one before the chosen."""
    wanted = set(chosen)
    first = next((at for at, listed in enumerate(ordered) if listed in wanted), 0)
    wanted |= {ordered[0], ordered[max(first - 1, 0)], ordered[-1]}
    testimony = OrderCheck()
    _hear_headers([listed for listed in ordered if listed in wanted], testimony)
    _hear_times(ordered, testimony)
    return testimony


def _hear_headers(sample: Sequence[Listed], testimony: OrderCheck) -> None:
    heard = [(listed, counts) for listed in sample if (counts := _counts(listed))]
    agreeing: dict[str, bool] = {}
    for (older, before), (newer, after) in itertools.pairwise(heard):
        if older.place and older.place == newer.place:
            continue
        differing = [w for w in _WITNESSES if w in before and w in after and before[w] != after[w]]
        if differing and before[witness := differing[0]] > after[witness]:
            testimony.objection = (
                f"{newer.uri} comes after {older.uri}, but {_title(witness)} goes back from "
                f"{before[witness]} to {after[witness]}."
            )
            return
        agreeing |= {_title(w): True for w in differing if before[w] < after[w]}
    if agreeing:
        witnesses = ", ".join(agreeing)
        testimony.evidence.append(f"In the {len(heard)} headers read, these agree: {witnesses}.")
    else:
        testimony.evidence.append("The headers have no counter to check it by.")


def _hear_times(ordered: Sequence[Listed], testimony: OrderCheck) -> None:
    timed = [(listed, time) for listed in ordered if (time := listed.known_time()) is not None]
    times = [time for _, time in timed]
    if len(times) < 2 or max(times) - min(times) < SAME_TIME:
        testimony.evidence.append("The save times are unknown or all alike, as after a copy.")
        return
    if _rise(times):
        testimony.evidence.append("The save times agree.")
        return
    by_name = [time for _, time in sorted(timed, key=lambda pair: pair[0].path)]
    if _rise(by_name) or not (again := _saved_again(times)):
        testimony.evidence.append("The save times are in another order, as after a copy.")
        return
    problem = (
        f"{timed[again[-1]][0].uri} was saved after {timed[-1][0].uri}, as if training went back "
        "to an earlier checkpoint and abandoned the later ones."
    )
    if len(again) > 1 and len(times) >= _ENOUGH_TIMES:
        testimony.objection = testimony.objection or problem
    elif len(again) > 1 or again.start:
        testimony.remark = problem
    else:
        testimony.evidence.append("The save times agree, but for the oldest file's.")


def _rise(times: Sequence[float]) -> bool:
    latest = itertools.accumulate(times, max)
    return all(high - time < SAME_TIME for time, high in zip(times, latest, strict=True))


def _saved_again(times: Sequence[float]) -> range:
    """The one stretch that was saved in order after all the others, if the rest are in order."""
    later = [at for at, time in enumerate(times) if time - times[-1] >= SAME_TIME]
    if not later or later[-1] - later[0] != len(later) - 1:
        return range(0)
    start, end = later[0], later[-1] + 1
    return (
        range(start, end) if _rise([*times[:start], *times[end:], *times[start:end]]) else range(0)
    )
