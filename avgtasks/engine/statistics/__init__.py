"""What merge methods need to know of whole tensors, found by streaming them, and kept."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import Any, TypeVar

from avgtasks.engine.formulas import Cutoff
from avgtasks.engine.statistics import largest, products
from avgtasks.formats.tensors import StoredTensor

T = TypeVar("T")
_HISTOGRAM_BYTES = 16 * 2**20


class Statistics:
    """Remembers what was found out about opened checkpoints, for any plan that is made of them.

    Results belong to tensors, not to a plan, so other settings and other subsets of the inputs
    reuse them. It keeps those checkpoints open. Threads may share it.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self._histograms: dict[Hashable, largest.Histogram] = {}
        self._histogram_bytes = 0

    def remember(self, key: Hashable, find: Callable[[], T]) -> T:
        """What `find` gives, which is called only if the key is new."""
        if key not in self._known:
            self._known[key] = find()
        found: T = self._known[key]
        return found

    def cutoff(
        self, tensor: StoredTensor, base: StoredTensor, density: float, wide: bool
    ) -> Cutoff:
        """What keeps this share of a tensor's differences from the base, the largest first."""
        pair = tensor.identity(), base.identity(), wide
        if pair[0] == pair[1]:
            return largest.ALL
        differences = largest.Differences(tensor, base, wide)
        kept = max(1, math.floor(density * differences.count))

        def histogram() -> largest.Histogram:
            """The first pass, which serves every density. It is kept while there is room."""
            found = self._histograms.get(pair) or differences.histogram()
            if pair not in self._histograms and self._histogram_bytes < _HISTOGRAM_BYTES:
                self._histograms[pair] = found
                self._histogram_bytes += found.bins.nbytes + found.counts.nbytes
            return found

        return self.remember(("cutoff", pair, kept), lambda: differences.cutoff(kept, histogram))

    def cosines(
        self, tensors: Sequence[StoredTensor], origin: StoredTensor | None = None
    ) -> list[float | None]:
        """The cosine of each pair of tensors, seen from the origin; None where one is zero."""
        start = origin.identity() if origin else None
        keys = {
            (i, j): ("product", frozenset((tensors[i].identity(), tensors[j].identity())), start)
            for i, j in itertools.combinations_with_replacement(range(len(tensors)), 2)
        }
        if missing := [pair for pair, key in keys.items() if key not in self._known]:
            found = products.inner_products(tensors, origin, missing)
            self._known.update({keys[pair]: value for pair, value in found.items()})
        known = {pair: self._known[key] for pair, key in keys.items()}
        return [
            _cosine(known[i, j], known[i, i] * known[j, j])
            for i, j in itertools.combinations(range(len(tensors)), 2)
        ]


def _cosine(product: Fraction, squares: Fraction) -> float | None:
    if not squares:
        return None
    size = math.sqrt(min(float(product * product / squares), 1.0))
    return size if product >= 0 else -size
