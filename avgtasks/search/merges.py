"""With a base: choosing a merge's method, scale and density, coarse to fine."""

import dataclasses
from collections.abc import Sequence

from avgtasks.errors import InputError
from avgtasks.records import Mix
from avgtasks.search.trials import LineSearch, Trials
from avgtasks.settings.merge import METHODS, PLAIN, Merge

# How far to go, where 0 is the base and 1 is about the inputs' mean.
_REACHES = (
    *(0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0),
    *(1.1, 1.25, 1.4, 1.6, 1.8, 2.0, 2.25, 2.5, 2.75, 3.0, 3.5, 4.0, 5.0, 6.0, 8.0),
)
_DENSITIES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
_REACH_STRIDE, _DENSITY_STRIDE = 3, 2
_KEPT_FOR_REFINING = 3


@dataclasses.dataclass(frozen=True)
class FixedMerge:
    """The user's settings. Whatever they name is the same in every candidate that can win."""

    merge: Merge = PLAIN
    # The method `mean` is also what a merge has when none is named.
    names_method: bool = False

    def first(self, count: int, *, searches_scale: bool) -> Merge:
        """The merge that mixes of this many checkpoints are first tried with."""
        merge = self.merge
        if searches_scale and merge.scale is None and METHODS[merge.method].sums:
            merge = dataclasses.replace(merge, scale=_scale(merge.method, 1.0, count))
        return merge.settled()

    def allows(self, merge: Merge) -> bool:
        """Whether a merge has all that the user named."""
        own = self.merge
        named = [name for name in ("scale", "density", "seed") if getattr(own, name) is not None]
        return (
            (merge.method == own.method or not self.names_method)
            and merge.layers == own.layers
            and all(merge.value(name) == own.value(name) for name in named)
        )


def _scale(method: str, reach: float, count: int) -> float:
    return float(f"{reach / count:.3g}") if METHODS[method].sums else reach


class MergeSearch:
    """Tries other merges of the same checkpoints. docs/merging.md describes the steps."""

    def __init__(self, trials: Trials, given: FixedMerge) -> None:
        self._trials, self._given = trials, given

    def run(self, starts: Sequence[Mix]) -> None:
        """`starts` are the mixes that are worth it, the likeliest first."""
        trials = self._trials
        leader = trials.best([self._along_scale(start) for start in starts])
        if trials.is_flat():
            return
        # Another method must beat the first at its best, and not by the luck of a coarse step.
        leader = self._along_scale(leader, fine=True)
        kept_back = min(_KEPT_FOR_REFINING, trials.room // 3)
        trials.room -= kept_back
        leader = trials.best([leader, *self._other_methods(leader)])
        trials.room += kept_back
        for refine in (self._along_scale, self._along_density, self._along_scale):
            leader = refine(leader, fine=True)

    def _other_methods(self, leader: Mix) -> list[Mix]:
        """The best of each. Task arithmetic needs no trial: it is the mean at another scale."""
        if self._given.names_method:
            return [self._along_density(leader)]
        if not (reach := leader.merge.value("scale")):
            reach = 1.0
        tried = []
        if len(leader.members) > 1:
            tried += self._try(leader, "model_stock")
        elif reach < 1:
            tried += self._try(leader, "slerp", scale=reach)
        density = leader.merge.density
        for ties in self._try(leader, "ties", scale=1.0):
            tried.append(self._along_density(self._along_scale(ties)))
            density = tried[-1].merge.density
        if not METHODS[leader.merge.method].sums:
            reach = _scale("dare_ties", reach, len(leader.members))
        for method in ("dare_ties", "dare_linear"):
            tried += self._try(leader, method, reach, density)
        return tried

    def _try(
        self, like: Mix, method: str, scale: float | None = None, density: float | None = None
    ) -> list[Mix]:
        """Score the same checkpoints under a method, unless it cannot take the user's settings."""
        own = self._given.merge
        scale = scale if own.scale is None else own.scale
        try:
            merge = Merge(method, scale, own.density or density, own.seed, own.layers).settled()
        except InputError:
            return []
        mix = dataclasses.replace(like, merge=merge)
        if not METHODS[method].takes_weights and len({like.weights[at] for at in like.members}) > 1:
            even = tuple(bool(weight) / len(like.members) for weight in like.weights)
            mix = dataclasses.replace(mix, weights=even, label=like.label.rpartition(",")[0])
        self._trials.run([mix])
        return [mix]

    def _along_scale(self, mix: Mix, *, fine: bool = False) -> Mix:
        scales = [_scale(mix.merge.method, reach, len(mix.members)) for reach in _REACHES]
        return self._along(mix, "scale", scales, _REACH_STRIDE, fine)

    def _along_density(self, mix: Mix, *, fine: bool = False) -> Mix:
        return self._along(mix, "density", _DENSITIES, _DENSITY_STRIDE, fine)

    def _along(
        self, mix: Mix, parameter: str, values: Sequence[float], stride: int, fine: bool
    ) -> Mix:
        """The best mix that differs from this one only in a parameter, if that is free."""
        now = mix.merge.value(parameter)
        if now is None or getattr(self._given.merge, parameter) is not None:
            self._trials.run([mix])
            return mix

        def with_value(value: float) -> Mix:
            return dataclasses.replace(mix, merge=mix.merge.with_value(parameter, value))

        values = sorted({*values, now})
        climb = LineSearch(self._trials, values, with_value, start := values.index(now), stride)
        if not climb.is_bracketed:
            climb.coarse()
            if parameter == "scale" and mix.merge.method == "mean":
                # Whatever the scores above 1 say, a pull back toward the base is tried too.
                self._trials.run([climb.mixes[max(start - stride, 0)]])
        if fine:
            climb.fine(smooth=True)
        return climb.best
