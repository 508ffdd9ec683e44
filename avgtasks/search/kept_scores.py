"""Finished scores, kept in the cache so that a later search need not repeat them."""

import dataclasses
import hashlib
import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from avgtasks.records import Mix, Ref
from avgtasks.search.trials import Measure, ScoreMixes
from avgtasks.settings.evaluation import SAME_SCORE_TOLERANCE
from avgtasks.settings.job import Settings
from avgtasks.storage.scratch import cache_files, cache_root

_KEPT_SECONDS = 90 * 24 * 3600
Result = TypeVar("Result")


class KeptScores:
    """The scores that one evaluator has given, under one set of options.

    `context` names the evaluator and the options. With None, nothing outlives this object.
    """

    def __init__(self, context: object) -> None:
        self._file = _file_for(context) if context else None
        self._earlier = self._read()
        self._now: dict[str, Measure] = {}
        # The candidates whose earlier scores were used, by their keys.
        self._reused: dict[str, Mix] = {}
        self._is_confirmed = False

    def forget(self) -> None:
        """Drop the scores of earlier searches."""
        self._earlier.clear()
        self._reused.clear()
        if self._file:
            self._file.unlink(missing_ok=True)
        self._keep(self._now)

    @property
    def notices(self) -> list[str]:
        if not self._reused:
            return []
        return [
            f"{len(self._reused)} of the scores were kept from an earlier search. The best of them "
            "was taken again, and came out the same."
        ]

    def run(
        self,
        choose: Callable[[ScoreMixes], Result],
        score: ScoreMixes,
        refs: Sequence[Ref],
        settings: Settings,
        *,
        in_batches: bool,
    ) -> Result:
        """Return what `choose` makes of mixes of `refs`, asking `score` only for new ones.

        The evaluator's code or data may have changed. So the best of the earlier scores that were
        used is taken again. If it differs, they are all dropped, and `choose` starts over.
        """

        def keeping(mixes: Sequence[Mix]) -> list[Measure]:
            keys = {mix: _key(mix, refs) for mix in mixes}
            new = [m for m in mixes if keys[m] not in self._now and keys[m] not in self._earlier]
            for batch in [new] if in_batches and new else [[mix] for mix in new]:
                self._keep(dict(zip(map(keys.__getitem__, batch), score(batch), strict=True)))
            self._reused |= {key: mix for mix, key in keys.items() if key not in self._now}
            return [self._now.get(keys[mix]) or self._earlier[keys[mix]] for mix in mixes]

        result = choose(keeping)
        if self._is_confirmed or not self._reused:
            return result
        best = min if settings.direction == "min" else max
        leader = best(self._reused, key=lambda key: self._earlier[key].score)
        (fresh,) = score([self._reused[leader]])
        guarded = [constraint.metric for constraint in settings.constraints]
        self._is_confirmed = _are_alike(fresh, self._earlier[leader], guarded)
        if self._is_confirmed:
            return result
        self._now[leader] = fresh
        self.forget()
        return choose(keeping)

    def _keep(self, measures: dict[str, Measure]) -> None:
        self._now |= measures
        if self._file is None:
            return
        lines = [
            json.dumps({"key": key, **dataclasses.asdict(measure)})
            for key, measure in measures.items()
            if math.isfinite(measure.score)  # a NaN may come from a fault that passes
        ]
        with suppress(OSError):  # a cache that cannot be written only costs time
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a") as file:
                file.write("".join(f"\n{line}" for line in lines))

    def _read(self) -> dict[str, Measure]:
        if self._file is None:
            return {}
        found = {}
        with suppress(OSError):
            for line in self._file.read_bytes().splitlines():
                # A kill may have cut the line short, and 0.1.0 wrote no metrics.
                with suppress(ValueError, KeyError):
                    entry = json.loads(line)
                    folds = tuple(entry["folds"])
                    found[entry["key"]] = Measure(entry["score"], folds, entry["metrics"])
        return found


def _are_alike(fresh: Measure, kept: Measure, guarded: Sequence[str]) -> bool:
    """Whether two measures have the same metrics, and the same values for those that count."""
    if fresh.metrics.keys() != kept.metrics.keys():
        return False
    pairs = [(fresh.score, kept.score), *((fresh.metrics[n], kept.metrics[n]) for n in guarded)]
    return all(math.isclose(one, other, rel_tol=SAME_SCORE_TOLERANCE) for one, other in pairs)


def _file_for(context: object) -> Path:
    """Where one context's scores are. Those of others go once they have long been unused."""
    folder = cache_root() / "scores-1"
    with suppress(OSError):
        for file in cache_files(folder):
            if file.stat().st_mtime < time.time() - _KEPT_SECONDS:
                file.unlink()
    return folder / _hash(context)


def _key(mix: Mix, refs: Sequence[Ref]) -> str:
    """The same for the same files in the same shares, wherever they stand among the others."""
    members = [(_identity(refs[at]), f"{mix.weights[at]:.12g}") for at in mix.members]
    return _hash([members, mix.refreshed, repr(mix.merge)])


def _identity(ref: Ref) -> object:
    return ref.uri, ref.stamp or ref.digest


def can_keep(refs: Sequence[Ref]) -> bool:
    """Whether a later search could tell that these checkpoints are still the same."""
    return all(ref.stamp or ref.digest for ref in refs)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
