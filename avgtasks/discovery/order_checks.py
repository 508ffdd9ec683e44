"""Checking an order against the counters in the headers, the optimizer's step and save times."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from avgtasks.discovery.series import Listed, Series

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
