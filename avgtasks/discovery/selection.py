"""Which checkpoints to average. Pure: what needs a file is asked through `objection`."""

from collections.abc import Callable, Sequence

from avgtasks.options import parse_steps
from avgtasks.recipe import Select
from avgtasks.records import Mode, Ref, Skipped

# Why a checkpoint cannot join those already taken, or None.
Objection = Callable[[Ref, Sequence[Ref]], str | None]


def best_first(refs: Sequence[Ref], mode: Mode) -> list[Ref]:
    """Those that have a score. Of two equal ones, the newer comes first."""
    sign = 1 if mode == "min" else -1
    scored = [ref for ref in reversed(refs) if ref.metric is not None]
    return sorted(scored, key=lambda ref: sign * (ref.metric or 0))


class Chooser:
    """Narrows the checkpoints of each run, oldest first, and notes why each other one is out."""

    def __init__(self, select: Select, mode: Mode | None, objection: Objection) -> None:
        self._select, self._mode, self._objection = select, mode, objection
        self.skipped: list[Skipped] = []

    def in_range(self, run: Sequence[Ref]) -> list[Ref]:
        select, kept = self._select, list(run)
        if select.steps is not None:
            low, high = parse_steps(select.steps)
            inside = [ref for ref in kept if ref.step is not None and low <= ref.step <= high]
            kept = self._keep(kept, inside, f"not within steps {select.steps}")
        if select.every:
            # Copies of one checkpoint share a step, and count as one.
            places = [ref.uri if ref.step is None else ref.step for ref in kept]
            wanted = set(list(dict.fromkeys(places))[:: -select.every])
            thinned = [ref for ref, place in zip(kept, places, strict=True) if place in wanted]
            kept = self._keep(kept, thinned, f"every: {select.every} counts back from the newest")
        return kept

    def choose(self, runs: Sequence[Sequence[Ref]]) -> list[Ref]:
        select = self._select
        if select.per_run:
            ranked = self._mode is not None
            runs = [self.take(run, select.per_run, ranked, " of its run") for run in runs]
        pool = [ref for run in runs for ref in run]
        return self.take(pool, select.best or select.last, bool(select.best))

    def take(self, refs: Sequence[Ref], count: int | None, ranked: bool, of: str = "") -> list[Ref]:
        order = best_first(refs, self._mode) if ranked and self._mode else list(reversed(refs))
        self._keep(refs, order, "it has no score")
        taken: list[Ref] = []
        for ref in order:
            if len(taken) == count:
                reason: str | None = f"not among the {'best' if ranked else 'last'} {count}{of}"
            else:
                reason = self._objection(ref, taken)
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
