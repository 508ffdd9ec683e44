"""A training that was resumed: joining its segments into one series, or noticing an overlap."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from avgtasks.discovery.series import Listed, Series
from avgtasks.errors import InputError, listing


@dataclass
class Segment:
    """The checkpoints of one run or one folder of a training, and what messages call them."""

    name: str
    listed: list[Listed]

    @property
    def steps(self) -> set[int]:
        return {listed.step for listed in self.listed if listed.step is not None}


def replaced_by(name: str) -> str:
    """Return the reason for leaving out a checkpoint that a later segment has replaced."""
    return f"{name} resumed the training before it, and replaces it"


def join(all_series: Sequence[Series], segments: Sequence[Segment]) -> Series:
    """Join segments, given oldest first, into one series.

    Each segment replaces the checkpoints of the earlier ones from its own first step on.
    """
    joined = Series(order_is_fixed=all(series.order_is_fixed for series in all_series))
    for series in all_series:
        if series.ambiguities:  # joining needs the steps
            raise series.ambiguities[0]
        joined.skipped += series.skipped
        joined.other_files += series.other_files
        joined.notices += series.notices
    segments = [segment for segment in segments if segment.listed]
    for segment in segments:
        if not segment.steps and len(segments) > 1:
            raise InputError(
                f"source.resumed needs steps, and the checkpoints of {segment.name} show none, as "
                f"in {segment.listed[0].uri}. Set source.step_format, or remove resumed."
            )
        start = min(segment.steps, default=math.inf)
        replaced = [listed for listed in joined.listed if (listed.step or 0) >= start]
        joined.skip(replaced, replaced_by(segment.name))
        joined.listed += segment.listed
        if segment.steps:
            joined.skip(joined.unplaced(), "it has no step")
    orderings = dict.fromkeys(
        series.ordered_by for series in all_series if series.listed and series.ordered_by
    )
    joined.ordered_by = " and ".join(orderings) or None
    return joined


def check_order_of_folders(segments: Sequence[Segment]) -> None:
    """Raise if the steps contradict an order that only the folders' names gave."""
    for earlier, later in itertools.pairwise(segment for segment in segments if segment.steps):
        are_from_one_path = earlier.listed[0].typed_at == later.listed[0].typed_at
        if are_from_one_path and min(later.steps) < min(earlier.steps):
            raise InputError(
                f"By their names {later.name} resumed {earlier.name}, but it starts at an earlier "
                "step. List the folders in source.paths, oldest first."
            )


def overlaps(segments: Sequence[Segment]) -> list[str]:
    """Return a notice if two segments cover the same steps, which would then count twice."""
    steps = {segment.name: segment.steps for segment in segments if segment.steps}
    by_start = sorted(steps.items(), key=lambda named: min(named[1]))
    for (one, before), (other, after) in itertools.pairwise(by_start):
        low, high = max(min(before), min(after)), min(max(before), max(after))
        if low <= high:
            shared = listing(sorted(step for step in before | after if low <= step <= high))
            return [
                f"{one[0].upper()}{one[1:]} and {other} overlap in steps ({shared}), and the "
                "checkpoints of both count. If one resumed the other, set source.resumed: true."
            ]
    return []
