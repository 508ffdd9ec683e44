"""Searching for the method, scale and density of a merge with a base, from coarse to fine."""

import dataclasses
from collections.abc import Sequence

from avgtasks.errors import InputError
from avgtasks.records import Mix
from avgtasks.search.trials import LineSearch, Trials
from avgtasks.settings.merge import METHODS, PLAIN, Merge

# The strengths to try, where 0 gives the base and 1 gives about the inputs' mean.
_STRENGTHS = (
    *(0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0),
    *(1.1, 1.25, 1.4, 1.6, 1.8, 2.0, 2.25, 2.5, 2.75, 3.0, 3.5, 4.0, 5.0, 6.0, 8.0),
)
_DENSITIES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
# How many of those values a coarse step covers.
_STRENGTH_STRIDE, _DENSITY_STRIDE = 3, 2


@dataclasses.dataclass(frozen=True)
class FixedMerge:
    """The merge settings that the user gave, which every candidate that can win must have."""

    merge: Merge = PLAIN
    # Whether the user chose the method. `merge` cannot tell, since `mean` is also the default.
    is_method_given: bool = False

    def initial(self, count: int, *, searches_scale: bool) -> Merge:
        """Return the merge that mixes of this many checkpoints are first tried with."""
        merge = self.merge
        if searches_scale and merge.scale is None and METHODS[merge.method].sums:
            merge = dataclasses.replace(merge, scale=_scale(merge.method, 1.0, count))
        return merge.canonical()

    def allows(self, merge: Merge) -> bool:
        """Whether a merge has every setting that the user gave."""
        own = self.merge
        named = [name for name in ("scale", "density", "seed") if getattr(own, name) is not None]
        return (
            (merge.method == own.method or not self.is_method_given)
            and merge.layers == own.layers
            and all(merge.value(name) == own.value(name) for name in named)
        )


def _scale(method: str, strength: float, count: int) -> float:
    """Return the scale that has this strength. A method that sums its inputs needs less."""
    return float(f"{strength / count:.3g}") if METHODS[method].sums else strength


class MergeSearch:
    """A search over merges of the same checkpoints. docs/merging.md describes the steps."""

    def __init__(self, trials: Trials, fixed: FixedMerge) -> None:
        self._trials, self._fixed = trials, fixed

    def run(self, starts: Sequence[Mix]) -> None:
        """Try merges of the mixes in `starts`, which has the likeliest first."""
        trials = self._trials
        leader = trials.best([self._along_scale(start) for start in starts])
        if trials.is_flat():
            return
        # Another method must beat the first at its best, and not by the luck of a coarse step.
        leader = self._along_scale(leader, fine=True)
        leader = trials.best([leader, *self._other_methods(leader)])
        for refine in (self._along_scale, self._along_density, self._along_scale):
            leader = refine(leader, fine=True)

    def _other_methods(self, leader: Mix) -> list[Mix]:
        """Try the other methods, and return the best mix of each.

        Task arithmetic needs no trial, since it is the mean at another scale.
        """
        if self._fixed.is_method_given:
            return [self._along_density(leader)]
        strength = leader.merge.value("scale") or 1.0
        tried = []
        if len(leader.members) > 1:
            tried += self._try(leader, "model_stock")
        elif strength < 1:
            tried += self._try(leader, "slerp", scale=strength)
        density = leader.merge.density
        for ties in self._try(leader, "ties", scale=1.0):
            tried.append(self._along_density(self._along_scale(ties)))
            density = tried[-1].merge.density
        if not METHODS[leader.merge.method].sums:
            strength = _scale("dare_ties", strength, len(leader.members))
        for method in ("dare_ties", "dare_linear"):
            tried += self._try(leader, method, strength, density)
        return tried

    def _try(
        self, like: Mix, method: str, scale: float | None = None, density: float | None = None
    ) -> list[Mix]:
        """Score the checkpoints of `like` under another method, and return that mix in a list.

        The list is empty if the method cannot take the user's settings.
        """
        own = self._fixed.merge
        scale = scale if own.scale is None else own.scale
        try:
            merge = Merge(method, scale, own.density or density, own.seed, own.layers).canonical()
        except InputError:
            return []
        mix = dataclasses.replace(like, merge=merge)
        is_uneven = len({like.weights[at] for at in like.members}) > 1
        if is_uneven and not METHODS[method].takes_weights:
            even = tuple(bool(weight) / len(like.members) for weight in like.weights)
            label = like.label.rpartition(",")[0]  # without the name of the weighting
            mix = dataclasses.replace(mix, weights=even, label=label)
        self._trials.run([mix])
        return [mix]

    def _along_scale(self, mix: Mix, *, fine: bool = False) -> Mix:
        scales = [_scale(mix.merge.method, strength, len(mix.members)) for strength in _STRENGTHS]
        return self._along(mix, "scale", scales, _STRENGTH_STRIDE, fine)

    def _along_density(self, mix: Mix, *, fine: bool = False) -> Mix:
        return self._along(mix, "density", _DENSITIES, _DENSITY_STRIDE, fine)

    def _along(
        self, mix: Mix, parameter: str, values: Sequence[float], stride: int, fine: bool
    ) -> Mix:
        """Return the best mix that differs from this one in one parameter, unless that is fixed."""
        now = mix.merge.value(parameter)
        if now is None or getattr(self._fixed.merge, parameter) is not None:
            self._trials.run([mix])
            return mix

        def with_value(value: float) -> Mix:
            return dataclasses.replace(mix, merge=mix.merge.with_value(parameter, value))

        values = sorted({*values, now})
        start = values.index(now)
        line_search = LineSearch(self._trials, values, with_value, start, stride)
        if not line_search.is_bracketed:
            line_search.coarse()
            if parameter == "scale" and mix.merge.method == "mean":
                # Whatever the scores above 1 say, a pull back toward the base is tried too.
                self._trials.run([line_search.mixes[max(start - stride, 0)]])
        if fine:
            line_search.fine(smooth=True)
        return line_search.best
