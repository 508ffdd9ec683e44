"""Which checkpoints to average. Pure: what needs a file is asked of a `Screen`."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from avgtasks.records import Ref, Skipped
from avgtasks.settings.evaluation import Mode
from avgtasks.settings.job import Rules
from avgtasks.settings.merge import PLAIN, Merge
from avgtasks.settings.options import Weighting, parse_steps


class Screen(Protocol):
    def prepare(self, refs: Sequence[Ref]) -> None:
        """Get ready to be asked about these."""

    def objection(self, ref: Ref, taken: Sequence[Ref]) -> str | None:
        """Why a checkpoint cannot join those already taken, or None."""


def best_first(refs: Sequence[Ref], mode: Mode) -> list[Ref]:
    """Those that have a score, best first. Of two equal ones, the newer comes first."""
    sign = 1 if mode == "min" else -1
    scored = [ref for ref in reversed(refs) if ref.metric is not None]
    return sorted(scored, key=lambda ref: sign * (ref.metric or 0))


def weighted(refs: Sequence[Ref], weighting: Weighting, merge: Merge = PLAIN) -> list[Ref]:
    """The checkpoints with their weights in a mean, or in another merge."""
    weights = merge.amounts(weighting, len(refs))
    return [dataclasses.replace(r, weight=w) for r, w in zip(refs, weights, strict=True)]


def at_one_step(one: Ref, other: Ref) -> bool:
    """Whether two checkpoints have one step, and are not known to be of two trainings."""
    are_of_two_trainings = one.origin and other.origin and one.origin != other.origin
    return one.step is not None and one.step == other.step and not are_of_two_trainings


class Chooser:
    """Narrows the checkpoints of each run, oldest first, and notes why each other one is out."""

    def __init__(self, rules: Rules, mode: Mode | None, screen: Screen | None = None) -> None:
        self._rules, self._mode, self._screen = rules, mode, screen
        self.skipped: list[Skipped] = []

    def in_range(self, run: Sequence[Ref]) -> list[Ref]:
        """Apply `steps` and `every` to one run."""
        rules, kept = self._rules, list(run)
        if rules.steps is not None:
            low, high = parse_steps(rules.steps)
            inside = [ref for ref in kept if ref.step is not None and low <= ref.step <= high]
            kept = self._keep(kept, inside, f"not within steps {rules.steps}")
        if rules.every:
            # Copies of one checkpoint share a step, and count as one.
            places = [ref.uri if ref.step is None else ref.step for ref in kept]
            newest_first = list(dict.fromkeys(places))[::-1]
            wanted = set(newest_first[:: rules.every])
            thinned = [ref for ref, place in zip(kept, places, strict=True) if place in wanted]
            kept = self._keep(kept, thinned, f"every: {rules.every} counts back from the newest")
        return kept

    def choose(self, runs: Sequence[Sequence[Ref]]) -> list[Ref]:
        """Apply `per_run`, then `best` or `last`."""
        rules = self._rules
        if rules.per_run:
            ranked = self._mode is not None
            runs = [self.take(run, rules.per_run, ranked, " of its run") for run in runs]
        pool = [ref for run in runs for ref in run]
        return self.take(pool, rules.best or rules.last, bool(rules.best))

    def take(self, refs: Sequence[Ref], count: int | None, ranked: bool, of: str = "") -> list[Ref]:
        """The best or the last `count` that the screen lets through, oldest first."""
        order = best_first(refs, self._mode) if ranked and self._mode else list(reversed(refs))
        self._keep(refs, order, "it has no score")
        if count is None:  # of two copies, the one with a step has the right place
            order.sort(key=lambda ref: ref.step is None)
        if self._screen:
            self._screen.prepare(order[:count])
        taken: list[Ref] = []
        for ref in order:
            reason = None
            if len(taken) == count:
                reason = f"not among the {'best' if ranked else 'last'} {count}{of}"
                # Where the cut falls within one step, a copy is harmless and a rival is not.
                if self._screen and not ranked and at_one_step(ref, taken[-1]):
                    reason = self._screen.objection(ref, taken) or reason
            elif self._screen:
                reason = self._screen.objection(ref, taken)
            if reason:
                self.skipped.append(Skipped(ref.uri, reason))
            else:
                taken.append(ref)
        chosen = set(taken)
        return [ref for ref in refs if ref in chosen]

    def _keep(self, refs: Sequence[Ref], kept: Sequence[Ref], reason: str) -> list[Ref]:
        wanted = set(kept)
        self.skipped += [Skipped(ref.uri, reason) for ref in refs if ref not in wanted]
        return [ref for ref in refs if ref in wanted]
