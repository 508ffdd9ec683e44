"""Finished scores, kept in the cache so that a later search need not repeat them."""

import hashlib
import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from avgtasks.records import Mix, Ref
from avgtasks.search.trials import Measure, ScoreMixes
from avgtasks.storage.scratch import cache_files, cache_root

_KEPT_SECONDS = 90 * 24 * 3600


class KeptScores:
    """The scores that one evaluator has given, under one set of options.

    `context` is all that decides a score, except for the candidate. With None, nothing outlives
    this object. `named_files` are those that a command names: a score holds only while they are
    as they were, unless the command wrote to them. With `recheck`, the first earlier score to be
    used is taken again, and if it differs, none is used.
    """

    def __init__(
        self, context: object, named_files: Sequence[Path] = (), *, recheck: bool = False
    ) -> None:
        self._file = _file_for(context) if context else None
        self._named_files = named_files
        self._must_recheck = self._was_rechecked = recheck
        self._earlier = self._read()
        self._now: dict[str, Measure] = {}
        self._reused: set[str] = set()

    def forget(self) -> None:
        self._earlier.clear()
        if self._file:
            self._file.unlink(missing_ok=True)

    @property
    def notices(self) -> list[str]:
        if not self._reused:
            return []
        remedy = f"delete {self._file}" if self._was_rechecked else "run again with --force"
        return [
            f"{len(self._reused)} of the scores were kept from an earlier search. If the "
            f"evaluator's data or its installed packages have changed since, {remedy}."
        ]

    def around(self, score: ScoreMixes, refs: Sequence[Ref], *, in_batches: bool) -> ScoreMixes:
        """A scorer of mixes of `refs` that keeps each score, and asks `score` only for new ones."""

        def keeping(mixes: Sequence[Mix]) -> list[Measure]:
            keys = {mix: _key(mix, refs) for mix in mixes}
            if self._must_recheck and (
                kept := [mix for mix in mixes if keys[mix] in self._earlier]
            ):
                self._check(score, kept[0], keys[kept[0]])
            new = [m for m in mixes if keys[m] not in self._now and keys[m] not in self._earlier]
            for batch in [new] if in_batches and new else [[mix] for mix in new]:
                self._take(score, batch, [keys[mix] for mix in batch])
            self._reused.update(key for key in keys.values() if key not in self._now)
            return [self._now.get(keys[mix]) or self._earlier[keys[mix]] for mix in mixes]

        return keeping

    def _check(self, score: ScoreMixes, mix: Mix, key: str) -> None:
        before = self._states()
        (fresh,) = score([mix])
        self._must_recheck = False
        if not math.isclose(fresh.score, self._earlier[key].score, rel_tol=1e-9):
            self.forget()
        self._keep({key: fresh}, before)

    def _take(self, score: ScoreMixes, mixes: list[Mix], keys: list[str]) -> None:
        before = self._states()
        self._keep(dict(zip(keys, score(mixes), strict=True)), before)

    def _keep(self, measures: dict[str, Measure], before: dict[str, str]) -> None:
        read = {path: state for path, state in self._states().items() if before.get(path) == state}
        self._now |= measures
        if self._file is None:
            return
        lines = [
            json.dumps({"key": key, "score": measure.score, "folds": measure.folds, "read": read})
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
        found, states = {}, self._states()
        with suppress(OSError):
            for line in self._file.read_bytes().splitlines():
                with suppress(ValueError):  # a run was killed while it wrote this line
                    entry = json.loads(line)
                    if entry["read"].items() <= states.items():
                        found[entry["key"]] = Measure(entry["score"], tuple(entry["folds"]))
        return found

    def _states(self) -> dict[str, str]:
        states = {}
        for path in self._named_files:
            with suppress(OSError):
                status = path.stat()
                states[str(path)] = f"{status.st_size}-{status.st_mtime_ns}"
        return states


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
