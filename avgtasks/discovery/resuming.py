"""A job that was resumed: joining its stretches into one series, or noticing that it may be one."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from avgtasks.discovery.ambiguity import About
from avgtasks.discovery.series import Listed, Series
from avgtasks.errors import InputError, listing


@dataclass
class Segment:
    """The checkpoints of one run or one folder, and what to call that in a message."""

    name: str
    listed: list[Listed]

    @property
    def steps(self) -> set[int]:
        return {listed.step for listed in self.listed if listed.step is not None}


def replaced_by(name: str) -> str:
    return f"{name} resumed the training before it, and replaces it"


def join(all_series: Sequence[Series], stretches: Sequence[Segment]) -> Series:
    """One series of the stretches, oldest first. Each replaces the earlier from its first step."""
    joined = Series(settled=all(series.settled for series in all_series))
    for series in all_series:
        for doubt in series.doubts:
            if doubt.about is not About.JOINED:
                raise doubt.refusal("source.resumed needs the steps. Set source.pattern")
        joined.skipped += series.skipped
        joined.other_files += series.other_files
        joined.notices += series.notices
    stretches = [stretch for stretch in stretches if stretch.listed]
    for stretch in stretches:
        if not stretch.steps and len(stretches) > 1:
            raise InputError(
                f"source.resumed needs steps, and the checkpoints of {stretch.name} show none, as "
                f"in {stretch.listed[0].uri}. Set source.step_format, or remove resumed."
            )
        start = min(stretch.steps, default=math.inf)
        behind = [listed for listed in joined.listed if (listed.step or 0) >= start]
        joined.skip(behind, replaced_by(stretch.name))
        joined.listed += stretch.listed
        if stretch.steps:
            joined.skip(joined.unplaced(), "it has no step")
    bases = dict.fromkeys(series.basis for series in all_series if series.listed and series.basis)
    joined.basis = " and ".join(bases) or None
    return joined


def overlaps(stretches: Sequence[Segment]) -> list[str]:
    """The notice, if needed, that some steps count twice."""
    steps = {s.name: s.steps for s in stretches if s.steps}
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
