"""Choosing a mix of checkpoints by trying some. Pure: scores come from a callback."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from avgtasks.errors import InputError
from avgtasks.options import normalised, shares
from avgtasks.records import Mix, Mode, Trial

# Scores several candidates, so that a cluster can take them at once.
Scorer = Callable[[Sequence[Mix]], Sequence[float]]
_SCHEMES = ("linear", "sqrt", "ema:0.8")
_WINDOWS_REWEIGHTED = 2


def check_budget(checkpoints: int, budget: int) -> None:
    if budget <= checkpoints:
        raise InputError(
            f"A search of {checkpoints} checkpoints scores each one alone first, so "
            f"average.budget ({budget}) must be higher. Raise it, or select fewer."
        )


def single(position: int, labels: Sequence[str]) -> Mix:
    """The mix that is one checkpoint alone."""
    weights = tuple(float(other == position) for other in range(len(labels)))
    return Mix(weights, label=labels[position])


class Search:
    """`known` has the scores, by position, of the checkpoints that were scored alone before."""

    def __init__(
        self,
        labels: Sequence[str],
        score: Scorer,
        mode: Mode,
        budget: int,
        refresh: bool,
        known: Mapping[int, float] | None = None,
    ) -> None:
        self._labels, self._score, self._refresh = labels, score, refresh
        self._sign = 1 if mode == "max" else -1
        self._budget, self._count = budget, len(labels)
        self._trials: dict[Mix, Trial] = {}
        check_budget(self._count, budget)
        for position, known_score in (known or {}).items():
            mix = single(position, labels)
            self._trials[mix] = Trial(mix, known_score)

    def run(self, method: str, one_run: bool) -> tuple[Trial, list[Trial]]:
        """The winner and every trial, in the order tried."""
        singles = [single(position, self._labels) for position in range(self._count)]
        self._try(singles)
        usable = [i for i, mix in enumerate(singles) if self._merit(mix) > -math.inf]
        ranked = sorted(reversed(usable), key=lambda i: -self._merit(singles[i]))
        spare = self._budget - self._count
        for_refresh = min(spare // 3, self._count) if self._refresh else 0
        self._budget -= for_refresh
        if method != "greedy":
            for_greedy = min(len(ranked) - 1, (spare - for_refresh) // 2) if method == "auto" else 0
            self._budget -= for_greedy
            self._windows(usable if one_run or method == "window" else [], ranked)
            self._budget += for_greedy
        if method != "window" and ranked:
            self._greedy(ranked)
        self._budget += for_refresh
        if self._refresh:
            self._refreshed(max(for_refresh, 1))
        return self._trials[self._leaders()[0]], list(self._trials.values())

    def _windows(self, in_order: list[int], ranked: list[int]) -> None:
        # Doubling sizes come first, so that a small budget still spans the range.
        sizes = sorted(range(2, len(ranked) + 1), key=lambda k: (_fineness(k, len(ranked)), k))
        windows: dict[Mix, list[int]] = {}
        for size in sizes:
            for name, members in (("last", in_order[-size:]), ("best", sorted(ranked[:size]))):
                if members:
                    windows.setdefault(self._mix(members, f"{name} {size}"), members)
        room = self._budget - len(self._trials)
        for_schemes = min(room // 3, len(_SCHEMES) * _WINDOWS_REWEIGHTED)
        self._try(list(windows)[: room - for_schemes])
        leaders = [candidate for candidate in self._leaders() if candidate in windows]
        self._try(
            self._mix(windows[leader], f"{leader.label}, {scheme}", scheme)
            for leader in leaders[:_WINDOWS_REWEIGHTED]
            for scheme in _SCHEMES
        )

    def _greedy(self, ranked: list[int]) -> None:
        soup = ranked[:1]
        for member in ranked[1:]:
            candidate = self._mix([*soup, member], f"soup of {len(soup)} + {self._labels[member]}")
            self._try([candidate])
            if self._merit(candidate) > self._merit(self._mix(soup, "")):
                soup.append(member)

    def _refreshed(self, count: int) -> None:
        mixes = [c for c in self._leaders() if len(c.members) > 1] or self._leaders()
        self._try(Mix(c.weights, True, f"{c.label}, BatchNorm refreshed") for c in mixes[:count])

    def _mix(self, members: Sequence[int], label: str, scheme: str = "uniform") -> Mix:
        share_of = dict(zip(members, normalised(shares(scheme, len(members))), strict=True))
        return Mix(tuple(share_of.get(i, 0.0) for i in range(self._count)), label=label)

    def _try(self, candidates: Iterable[Mix]) -> None:
        """Score those that are new, as far as the budget goes."""
        new = [mix for mix in dict.fromkeys(candidates) if mix not in self._trials]
        room = max(0, self._budget - len(self._trials))
        if new := new[:room]:
            for candidate, score in zip(new, self._score(new), strict=True):
                self._trials[candidate] = Trial(candidate, score)

    def _merit(self, candidate: Mix) -> float:
        trial = self._trials.get(candidate)
        return self._sign * trial.score if trial and math.isfinite(trial.score) else -math.inf

    def _leaders(self) -> list[Mix]:
        """Best first. A tie goes to the simpler candidate, and then to the newer."""

        def order(c: Mix) -> tuple[object, ...]:
            uneven = len(set(filter(None, c.weights))) > 1
            age = [-weight for weight in reversed(c.weights)]
            return -self._merit(c), len(c.members), c.refreshed, uneven, age

        return sorted(self._trials, key=order)


def _fineness(size: int, largest: int) -> int:
    """How late a size is tried: 0 for 2, 4, 8... and the largest; 1 for 3, 6...; 2 for 5, 7..."""
    if size == largest:
        return 0
    while size % 2 == 0:
        size //= 2
    return size.bit_length() - 1
