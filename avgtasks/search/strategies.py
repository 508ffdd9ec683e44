"""Choosing a mix of checkpoints by trying few of them. Pure: scores come from a callback."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from avgtasks.records import Mix, Trial
from avgtasks.search.merges import FixedMerge, MergeSearch
from avgtasks.search.trials import LineSearch, Measure, ScoreMixes, Trials
from avgtasks.settings.evaluation import Mode, SearchMethod
from avgtasks.settings.merge import METHODS
from avgtasks.settings.options import normalised, shares

_SHORT_LIST = 3
# Window sizes grow by about a quarter, so that this many steps double one.
_STEPS_TO_DOUBLE = 3
# An `auto` search gives up on a greedy soup after this many checkpoints in a row do not help.
_GREEDY_PATIENCE = 3


@dataclasses.dataclass(frozen=True)
class SearchSettings:
    method: SearchMethod
    mode: Mode
    budget: int
    # Whether BatchNorm can be refreshed.
    refresh: bool = False
    # What the user has said of the merge, if there is a base.
    given: FixedMerge | None = None


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """The checkpoints to choose from, oldest first. Each is known by its position."""

    labels: Sequence[str]
    one_run: bool
    # The positions, best first by their logged scores. Empty if those tell nothing.
    by_logged_score: Sequence[int] = ()
    # What the evaluator has already said of some of them alone.
    known: Mapping[int, Measure] = dataclasses.field(default_factory=dict)


def single(position: int, labels: Sequence[str]) -> Mix:
    """The mix that is one checkpoint alone."""
    weights = tuple(float(other == position) for other in range(len(labels)))
    return Mix(weights, label=labels[position])


def search(
    pool: SearchSpace, settings: SearchSettings, score: ScoreMixes
) -> tuple[Trial, list[Trial]]:
    """The winner and every trial, in the order tried. docs/methods.md describes the steps."""
    trials = Trials(score, settings.mode, settings.budget)
    return _Search(pool, settings, trials).run(), trials.all()


class _Search:
    def __init__(self, pool: SearchSpace, settings: SearchSettings, trials: Trials) -> None:
        self._pool, self._settings, self._trials = pool, settings, trials
        self._count = len(pool.labels)
        # Best first, as far as is known without scoring them.
        self._likeliest = list(pool.by_logged_score or reversed(range(self._count)))
        self._refreshing = False
        self._given = settings.given or FixedMerge()
        self._method = METHODS[self._given.merge.method]
        self._searches_merges = settings.given is not None and settings.method == "auto"
        for position, measure in pool.known.items():
            trials.note(self._single(position), measure)

    def run(self) -> Trial:
        trials = self._trials
        if not self._is_allowed(self._single(0)):  # then even a budget of one must have a result
            count = int(min(self._count, self._method.most_inputs))
            label = f"all {count}" if count > 1 else self._pool.labels[self._likeliest[0]]
            trials.run([self._mix(self._likeliest[:count], label)])
        self._score_singles()
        # The last word on a refresh is kept back, whatever the other steps spend.
        kept_back = int(self._settings.refresh and trials.room > 2)
        trials.room -= kept_back
        for_merges = trials.room * 2 // 3 if self._searches_merges else 0
        trials.room -= for_merges
        self._choose_members()
        trials.room += for_merges
        if self._searches_merges:
            MergeSearch(trials, self._given).run(self._worth_merging())
        trials.room += kept_back
        if self._settings.refresh:
            self._try_the_other_statistics()
        if len(self._leader().members) == 1:  # then another one may be better still
            trials.run(map(self._single, self._likeliest))
            trials.run(self._alone(self._ranked()[:1]))
        return trials.winner(self._is_allowed)

    def _is_allowed(self, mix: Mix) -> bool:
        return self._given.allows(mix.merge)

    def _leader(self) -> Mix:
        return self._trials.winner(self._is_allowed).candidate

    def _choose_members(self) -> None:
        method = self._settings.method
        self._trials.run(self._alone(self._ranked()[:1]))
        if self._method.most_inputs == 1:
            self._trials.run(self._alone(self._ranked()[:_SHORT_LIST]))
            return
        if method != "greedy":
            self._windows()
        if method == "greedy" or (method == "auto" and not self._trials.is_flat()):
            self._greedy()

    def _alone(self, positions: Sequence[int]) -> list[Mix]:
        """Each of these by itself under the user's merge, if that differs from it as saved."""
        if self._method.fewest_inputs > 1 or self._is_allowed(self._single(0)):
            return []
        return [self._mix([at], self._pool.labels[at]) for at in positions]

    def _worth_merging(self) -> list[Mix]:
        """The leading mix, and a wider or more even one that may have lost only for its scale."""
        leader, usable = self._leader(), self._usable()
        if not 1 < len(usable) <= self._method.most_inputs:
            return [leader]
        if not self._pool.one_run:
            return list(dict.fromkeys([leader, self._mix(usable, f"all {len(usable)}")]))
        mixes = [t.candidate for t in self._trials.all() if len(t.candidate.members) > 1]
        return list(dict.fromkeys([leader, self._trials.best(mixes or [leader])]))

    def _score_singles(self) -> None:
        """Score them all if that is cheap and nothing else ranks them; or else the likeliest."""
        budget, logged = self._settings.budget, self._pool.by_logged_score
        short_list = self._likeliest[: min(_SHORT_LIST, max(1, budget // 6))]
        # Without an order, the ranking is all that a search has to go by.
        needs_ranking = self._settings.method == "greedy" or not self._pool.one_run
        are_cheap = self._count <= budget * (2 / 3 if needs_ranking else 1 / 3)
        if logged and self._settings.method != "greedy":
            self._trials.run(map(self._single, short_list))
            first, *others = map(self._single, short_list)
            if not any(self._trials.beats(other, first) for other in others):
                return
        if are_cheap:
            short_list = sorted(self._likeliest)
        elif needs_ranking and not logged:
            short_list = self._likeliest[: max(1, budget // 2)]
        self._trials.run(map(self._single, short_list))

    def _usable(self) -> list[int]:
        """The positions, less those whose own score is not finite."""
        singles, trials = map(self._single, range(self._count)), self._trials
        return [
            at for at, m in enumerate(singles) if m not in trials or trials.merit(m) > -math.inf
        ]

    def _ranked(self) -> list[int]:
        """The usable positions, best first: those that were scored, and then the likeliest."""
        usable = set(self._usable())
        likeliest = [at for at in self._likeliest if at in usable]
        return sorted(likeliest, key=lambda at: -self._trials.merit(self._single(at)))

    def _windows(self) -> None:
        families = self._families()
        if not families or len(self._usable()) < 2:
            return
        climbs: list[LineSearch] = []
        for name, order in families.items():
            if climbs and self._trials.is_flat():
                return
            climbs.append(self._climb(name, order, is_first=not climbs))
            climbs[-1].coarse()
        if self._trials.is_flat():
            return
        climbs.sort(key=lambda climb: -self._trials.merit(climb.best))
        climbs[0].fine()
        if self._method.takes_weights:
            self._reweight(climbs[0].best)
        for climb in climbs[1:]:
            if not self._trials.beats(climbs[0].best, climb.best):
                climb.fine()

    def _families(self) -> dict[str, list[int]]:
        """Orders whose first k make a window, the likeliest first."""
        families = {}
        if self._pool.one_run or self._settings.method == "window":
            families["last"] = self._usable()[::-1]
        are_scored = all(self._single(at) in self._trials for at in range(self._count))
        if are_scored or self._pool.by_logged_score or not families:
            families["best"] = self._ranked()
        return families

    def _climb(self, name: str, order: list[int], is_first: bool) -> LineSearch:
        sizes = _sizes_up_to(len(order))
        # Along a run, about the last third is best. Fine-tunes of one base mostly all help.
        likeliest = len(order) / 3 if self._pool.one_run else len(order)
        start = min(range(len(sizes)), key=lambda at: abs(sizes[at] - likeliest))

        def window(size: float) -> Mix:
            return self._mix(order[: int(size)], f"{name} {int(size)}")

        if is_first and self._settings.refresh:
            # A refresh changes which window is best, so whether it helps is settled first.
            plain = window(sizes[start])
            self._trials.run([plain, refreshed := dataclasses.replace(plain, refreshed=True)])
            self._refreshing = self._trials.merit(refreshed) > self._trials.merit(plain)
        return LineSearch(self._trials, sizes, window, start, _STEPS_TO_DOUBLE)

    def _reweight(self, window: Mix) -> None:
        """Try favouring the newer checkpoints, and one more scheme if that makes a difference."""
        linear, gentler, for_the_older = (
            self._mix(window.members, f"{window.label}, {scheme}", scheme)
            for scheme in ("linear", "ema:0.8", "sqrt")
        )
        self._trials.run([linear])
        if self._trials.beats(linear, window):
            self._trials.run([gentler])
        elif self._trials.beats(window, linear):
            self._trials.run([for_the_older])

    def _greedy(self) -> None:
        trials, ranked, failures = self._trials, self._ranked(), 0
        if not ranked:
            return
        # Where a method needs two, the first pair has no score to beat.
        soup, so_far = ranked[:1], dataclasses.replace(self._mix(ranked[:1], ""), refreshed=False)
        for member in ranked[1:]:
            label = f"soup of {len(soup)} + {self._pool.labels[member]}"
            trials.run([candidate := self._mix([*soup, member], label)])
            failures += 1
            if trials.merit(candidate) > trials.merit(so_far):
                soup, so_far, failures = [*soup, member], candidate, 0
            if failures == _GREEDY_PATIENCE and self._settings.method == "auto":
                return

    def _try_the_other_statistics(self) -> None:
        """Try the leading mix with a refresh if it had none, and the other way round."""
        tried = [t.candidate for t in self._trials.all() if self._is_allowed(t.candidate)]
        leader = self._trials.best([mix for mix in tried if len(mix.members) > 1] or tried)
        self._trials.run([dataclasses.replace(leader, refreshed=not leader.refreshed)])

    def _single(self, position: int) -> Mix:
        return single(position, self._pool.labels)

    def _mix(self, members: Sequence[int], label: str, scheme: str = "uniform") -> Mix:
        weights = normalised(shares(scheme, len(members)))
        share_of = dict(zip(sorted(members), weights, strict=True))
        weights = tuple(share_of.get(at, 0.0) for at in range(self._count))
        merge = self._given.first(len(members), searches_scale=self._searches_merges)
        return Mix(weights, self._refreshing, label, merge)


def _sizes_up_to(largest: int) -> list[int]:
    """2, 3, 4, 5, 6, 7, 8, 10, 12, 15, ... and the largest."""
    sizes = [2]
    while sizes[-1] < largest:
        sizes.append(min(largest, sizes[-1] + max(1, sizes[-1] // 4)))
    return sizes
