"""Choosing a mix of checkpoints by scoring few of them. The scores come from a callback."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

from avgtasks.records import Mix, Trial
from avgtasks.search.merges import FixedMerge, MergeSearch
from avgtasks.search.trials import LineSearch, Measure, ScoreMixes, Trials
from avgtasks.settings.evaluation import Constraint, Mode, SearchMethod
from avgtasks.settings.merge import METHODS
from avgtasks.settings.options import normalised, shares

# How many of the likeliest checkpoints are scored alone, where scoring all would cost too much.
_SHORT_LIST = 3
# Window sizes grow by about a quarter, so that this many steps double one.
_STEPS_TO_DOUBLE = 3
# An `auto` search gives up on a greedy soup after this many checkpoints in a row do not help.
_GREEDY_PATIENCE = 3
# An input's weight is searched in units, of which an even share has this many. The steps follow.
_EVEN_SHARE, _WEIGHT_STEPS = 8, (4, 2, 1)


@dataclasses.dataclass(frozen=True)
class SearchSettings:
    """How to search. `budget` is the largest number of candidates to score."""

    method: SearchMethod
    mode: Mode
    budget: int
    # Whether BatchNorm can be refreshed.
    refresh: bool = False
    # The merge settings that the user gave. None if there is no base.
    given: FixedMerge | None = None
    constraints: Sequence[Constraint] = ()


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """The checkpoints to choose from, oldest first. Each is known by its position."""

    labels: Sequence[str]
    # Whether they are from one training run, so that their order means something.
    one_run: bool
    # The positions, best first by their logged scores. Empty if those tell nothing.
    by_logged_score: Sequence[int] = ()
    # What the evaluator has already said of some of them alone.
    known: Mapping[int, Measure] = dataclasses.field(default_factory=dict)


def single(position: int, labels: Sequence[str]) -> Mix:
    """Return the mix that is one checkpoint alone."""
    weights = tuple(float(other == position) for other in range(len(labels)))
    return Mix(weights, label=labels[position])


def search(
    space: SearchSpace, settings: SearchSettings, score: ScoreMixes
) -> tuple[Trial, list[Trial]]:
    """Return the winner, and every trial in the order tried. See docs/methods.md for the steps."""
    trials = Trials(score, settings.mode, settings.budget, settings.constraints)
    return _Search(space, settings, trials).run(), trials.all()


class _Search:
    """The state of one search: single checkpoints, windows, a greedy soup, merges and weights."""

    def __init__(self, space: SearchSpace, settings: SearchSettings, trials: Trials) -> None:
        self._space, self._settings, self._trials = space, settings, trials
        self._count = len(space.labels)
        # Best first, as far as is known without scoring them.
        self._likeliest = list(space.by_logged_score or reversed(range(self._count)))
        self._refreshing = False
        self._fixed = settings.given or FixedMerge()
        self._method = METHODS[self._fixed.merge.method]
        self._searches_merges = settings.given is not None and settings.method == "auto"
        are_fine_tunes = not space.one_run and self._count > 1
        self._searches_weights = (
            settings.method == "auto" and are_fine_tunes and self._method.takes_weights
        )
        for position, measure in space.known.items():
            trials.add_known(self._single(position), measure)

    def run(self) -> Trial:
        trials = self._trials
        # If no checkpoint can win as it is, a mix comes first, so that any budget has a result.
        if not self._is_allowed(self._single(0)):
            count = int(min(self._count, self._method.most_inputs))
            label = f"all {count}" if count > 1 else self._space.labels[self._likeliest[0]]
            trials.run([self._mix(self._likeliest[:count], label)])
        self._score_singles()
        steps = [self._choose_members]
        if self._searches_merges:
            steps.append(self._choose_merge)
        if self._searches_weights:
            steps.append(self._choose_weights)
        for_refresh = int(self._settings.refresh and trials.budget_left > 2)
        for done, step in enumerate(steps):
            with trials.at_most((trials.budget_left - for_refresh) // (len(steps) - done)):
                step()
        if self._settings.refresh:
            self._try_the_other_statistics()
        if len(self._leader().members) == 1:  # then another one may be better still
            trials.run(map(self._single, self._likeliest))
            trials.run(self._merged_alone(self._ranked()[:1]))
        return trials.winner(self._is_allowed)

    def _is_allowed(self, mix: Mix) -> bool:
        return self._fixed.allows(mix.merge)

    def _leader(self) -> Mix:
        return self._trials.winner(self._is_allowed).candidate

    def _choose_members(self) -> None:
        method = self._settings.method
        self._trials.run(self._merged_alone(self._ranked()[:1]))
        if self._method.most_inputs == 1:
            self._trials.run(self._merged_alone(self._ranked()[:_SHORT_LIST]))
            return
        if method != "greedy":
            self._windows()
        if method == "greedy" or (method == "auto" and not self._trials.is_flat()):
            self._greedy()

    def _merged_alone(self, positions: Sequence[int]) -> list[Mix]:
        """Return each checkpoint alone under the user's merge, if that merge changes it."""
        if self._method.fewest_inputs > 1 or self._is_allowed(self._single(0)):
            return []
        return [self._mix([at], self._space.labels[at]) for at in positions]

    def _choose_merge(self) -> None:
        MergeSearch(self._trials, self._fixed).run(self._starts_for_merge_search())

    def _starts_for_merge_search(self) -> list[Mix]:
        """Return the leading mix, and a wider one that may have lost only for its scale."""
        leader, usable = self._leader(), self._usable()
        if not 1 < len(usable) <= self._method.most_inputs:
            return [leader]
        if not self._space.one_run:
            return list(dict.fromkeys([leader, self._mix(usable, f"all {len(usable)}")]))
        mixes = [t.candidate for t in self._trials.all() if len(t.candidate.members) > 1]
        return list(dict.fromkeys([leader, self._trials.best(mixes or [leader])]))

    def _score_singles(self) -> None:
        """Score every checkpoint alone if that is cheap, and otherwise the likeliest."""
        logged, is_greedy = self._space.by_logged_score, self._settings.method == "greedy"
        # Without an order, the ranking is all that a search has to go by, so it may cost more.
        needs_ranking = is_greedy or not self._space.one_run
        affordable = max(1, self._settings.budget // (2 if needs_ranking else 3))
        short_list = self._likeliest[: min(_SHORT_LIST, affordable)]
        if logged and not is_greedy:
            self._trials.run(map(self._single, short_list))
            first, *others = map(self._single, short_list)
            if not any(self._trials.beats(other, first) for other in others):
                return  # the evaluator agrees with the logged scores
        if self._count <= affordable:
            short_list = sorted(self._likeliest)
        elif needs_ranking and not logged:
            short_list = self._likeliest[:affordable]
        self._trials.run(map(self._single, short_list))

    def _usable(self) -> list[int]:
        """Return the positions, without those that were scored alone and got no finite score."""
        trials, singles = self._trials, map(self._single, range(self._count))
        return [at for at, mix in enumerate(singles) if mix not in trials or trials.has_score(mix)]

    def _ranked(self) -> list[int]:
        """Return the usable positions: those with a score, best first, and then the likeliest."""
        usable = set(self._usable())
        likeliest = [at for at in self._likeliest if at in usable]
        return sorted(likeliest, key=lambda at: self._trials.rank(self._single(at)), reverse=True)

    def _windows(self) -> None:
        """Search for the best number of checkpoints to take from the start of each order."""
        orders = self._window_orders()
        if not orders or len(self._usable()) < 2:
            return
        line_searches: list[LineSearch] = []
        for name, order in orders.items():
            if line_searches and self._trials.is_flat():
                return
            line_searches.append(self._window_search(name, order, is_first=not line_searches))
            line_searches[-1].coarse()
        if self._trials.is_flat():
            return
        line_searches.sort(key=lambda search: self._trials.rank(search.best), reverse=True)
        line_searches[0].fine()
        if self._method.takes_weights and not self._searches_weights:
            self._reweight(line_searches[0].best)
        for line_search in line_searches[1:]:
            if not self._trials.beats(line_searches[0].best, line_search.best):
                line_search.fine()

    def _window_orders(self) -> dict[str, list[int]]:
        """Return each order whose first k checkpoints make a window, the likeliest first."""
        orders = {}
        if self._space.one_run or self._settings.method == "window":
            orders["last"] = self._usable()[::-1]
        are_scored = all(self._single(at) in self._trials for at in range(self._count))
        if are_scored or self._space.by_logged_score or not orders:
            orders["best"] = self._ranked()
        return orders

    def _window_search(self, name: str, order: list[int], is_first: bool) -> LineSearch:
        """Return a search over the sizes of the windows in one order."""
        sizes = _sizes_up_to(len(order))
        # Along a run, about the last third is best. Fine-tunes of one base mostly all help.
        likeliest = len(order) / 3 if self._space.one_run else len(order)
        start = min(range(len(sizes)), key=lambda at: abs(sizes[at] - likeliest))

        def window(size: float) -> Mix:
            return self._mix(order[: int(size)], f"{name} {int(size)}")

        if is_first and self._settings.refresh:
            # A refresh changes which window is best, so whether it helps is settled first.
            plain = window(sizes[start])
            self._trials.run([plain, refreshed := dataclasses.replace(plain, refreshed=True)])
            self._refreshing = self._trials.rank(refreshed) > self._trials.rank(plain)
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
        """Make a greedy soup: add the checkpoints best first, and keep each one that helps."""
        trials, ranked, failures = self._trials, self._ranked(), 0
        if not ranked:
            return
        # Where a method needs two, the first pair has no score to beat.
        soup, so_far = ranked[:1], dataclasses.replace(self._mix(ranked[:1], ""), refreshed=False)
        for member in ranked[1:]:
            label = f"soup of {len(soup)} + {self._space.labels[member]}"
            trials.run([candidate := self._mix([*soup, member], label)])
            failures += 1
            if trials.rank(candidate) > trials.rank(so_far):
                soup, so_far, failures = [*soup, member], candidate, 0
            if failures == _GREEDY_PATIENCE and self._settings.method == "auto":
                return

    def _choose_weights(self) -> None:
        """Raise or lower each input's weight while that helps, in ever smaller steps."""
        trials = self._trials
        tried = (trial.candidate for trial in trials.all())
        mixes = [mix for mix in tried if len(mix.members) > 1 and self._is_allowed(mix)]
        mixes = [mix for mix in mixes if METHODS[mix.merge.method].takes_weights]
        if not mixes or trials.is_flat():
            return
        leader = trials.best(mixes)
        units = [round(weight * len(leader.members) * _EVEN_SHARE) for weight in leader.weights]
        for step in _WEIGHT_STEPS:
            is_flat = True
            for at, change in itertools.product(self._ranked(), (step, -step)):
                while trials.budget_left and units[at] + change >= 0:
                    changed = [*units[:at], units[at] + change, *units[at + 1 :]]
                    if not any(changed):
                        break
                    trials.run([mix := _with_units(leader, changed)])
                    is_flat &= not (trials.beats(mix, leader) or trials.beats(leader, mix))
                    if trials.rank(mix) <= trials.rank(leader):
                        break
                    leader, units = mix, changed
            if is_flat:
                return

    def _try_the_other_statistics(self) -> None:
        """Try the leading mix with a refresh if it had none, and the other way round."""
        tried = [t.candidate for t in self._trials.all() if self._is_allowed(t.candidate)]
        leader = self._trials.best([mix for mix in tried if len(mix.members) > 1] or tried)
        self._trials.run([dataclasses.replace(leader, refreshed=not leader.refreshed)])

    def _single(self, position: int) -> Mix:
        return single(position, self._space.labels)

    def _mix(self, members: Sequence[int], label: str, scheme: str = "uniform") -> Mix:
        """Return the mix of these positions, weighted by a scheme such as "linear"."""
        weights = normalised(shares(scheme, len(members)))
        share_of = dict(zip(sorted(members), weights, strict=True))
        weights = tuple(share_of.get(at, 0.0) for at in range(self._count))
        merge = self._fixed.initial(len(members), searches_scale=self._searches_merges)
        return Mix(weights, self._refreshing, label, merge)


def _with_units(mix: Mix, units: Sequence[int]) -> Mix:
    """Return a mix with weights in these proportions, and a name such as "weights 3:2:2"."""
    divisor, total = math.gcd(*units), sum(units)
    label = "weights " + ":".join(str(count // divisor) for count in units)
    return dataclasses.replace(mix, weights=tuple(count / total for count in units), label=label)


def _sizes_up_to(largest: int) -> list[int]:
    """Return 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, ... and the largest."""
    sizes = [2]
    while sizes[-1] < largest:
        sizes.append(min(largest, sizes[-1] + max(1, sizes[-1] // 4)))
    return sizes
