"""Whose files those in a run's folder are, where other runs have saved there too."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from mlflow.entities import Run

from avgtasks.discovery.series import OPENING_THREADS, Listed
from avgtasks.errors import listing
from avgtasks.tracking import runs
from avgtasks.tracking.series import RunSeries

# A file's time comes from a coarser clock than a run's.
_TICK = 0.01
# A trainer may save its final model just after it has ended its run.
_AFTERMATH = 60.0


class Rival(NamedTuple):
    """Another run that may have saved to the folder."""

    run: Run
    # Whether its own placeholders lead there, and not only a path that is the same for all.
    is_known: bool


def started_at(run: Run) -> float:
    return float(run.info.start_time or 0) / 1000


def ended_at(run: Run) -> float:
    has_ended = run.info.end_time and not runs.is_running(run)
    return float(run.info.end_time) / 1000 if has_ended else math.inf


def precedes(time: float, run: Run) -> bool:
    """Whether a file was saved before a run began. Object stores round down to seconds."""
    return time + (1 if time == int(time) else _TICK) < started_at(run)


def is_during(time: float, run: Run) -> bool:
    return not precedes(time, run) and time <= ended_at(run)


def save_times(listed: Sequence[Listed]) -> dict[Listed, float]:
    with ThreadPoolExecutor(OPENING_THREADS) as pool:
        times = zip(listed, pool.map(Listed.saved_at, listed), strict=True)
        return {saved: time for saved, time in times if time is not None}


def skip_those_of_rivals(
    series: RunSeries, times: Mapping[Listed, float], find_rivals: Callable[[], list[Rival]]
) -> None:
    """Leave out the files that another run saved, before this one began or after it."""
    first, last = series.all_runs[0], series.run
    outside = any(precedes(time, first) or time > ended_at(last) for time in times.values())
    if not (outside or series.running):
        return
    rivals = sorted(find_rivals(), key=lambda rival: -started_at(rival.run))
    by_saver = defaultdict(list)
    for listed, time in times.items():
        if saver := next((r.run for r in rivals if _has_saved(r, time, first, last)), None):
            by_saver[runs.title(saver)].append(listed)
    for saver_title, foreign in by_saver.items():
        series.skip(foreign, f"it was saved by {saver_title}, which used the same folder")
        series.notices.append(
            f"Left out, as {saver_title} saved them: {listing((f.uri for f in foreign), 3)}. "
            "If one run resumed the other, give both and set source.resumed: true."
        )


def _has_saved(rival: Rival, time: float, first: Run, last: Run) -> bool:
    if precedes(time, first):
        is_earlier = started_at(rival.run) < started_at(first)
        return is_earlier and (rival.is_known or is_during(time, rival.run))
    is_later = started_at(rival.run) > started_at(last) and is_during(time, rival.run)
    # A run that was killed never ends.
    return is_later and (time > ended_at(last) or (rival.is_known and runs.is_running(last)))


def skip_leftovers(series: RunSeries, times: Mapping[Listed, float]) -> None:
    """Leave out old files that the run has yet to overwrite, and mention any other odd times."""
    first, last = series.all_runs[0], series.run
    timed = [listed for listed in series.listed if listed in times]
    own = [listed.place for listed in timed if listed.place and is_during(times[listed], last)]
    old = [listed for listed in timed if precedes(times[listed], first)]
    leftovers = [listed for listed in old if own and listed.place and listed.place >= min(own)]
    if leftovers:
        series.skip(leftovers, "it is from before the run, which has since saved an earlier step")
        series.notices.append(
            f"Left out, as they are from before {runs.title(first)} began: "
            f"{listing((listed.uri for listed in leftovers), 3)}."
        )
    old = [listed for listed in old if listed not in leftovers]
    late = [listed for listed in timed if times[listed] > ended_at(last) + _AFTERMATH]
    for odd, when in (
        (old, f"before {runs.title(first)} began"),
        (late, f"after {runs.title(last)} ended"),
    ):
        if odd:
            series.notices.append(
                f"Written {when}: {listing((listed.uri for listed in odd), 3)}. They are taken for "
                "its checkpoints, with its scores. If another training saved them, move them away."
            )
