"""Discover: from a recipe to the checkpoints that it means, and why not the others."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from avgtasks import limits
from avgtasks.discovery.selection import Chooser
from avgtasks.engine.digests import Fingerprint
from avgtasks.engine.names import weights_of
from avgtasks.errors import ChangedError, DamagedError, InputError, NoWeightsError, listing
from avgtasks.formats import filenames
from avgtasks.formats.sections import per_rank
from avgtasks.options import normalised, parse_weights, shares
from avgtasks.progress import status
from avgtasks.recipe import Recipe
from avgtasks.records import Ref, Selection, Skipped
from avgtasks.tracking import artifacts, discovery
from avgtasks.tracking.discovery import Saved, Series
from avgtasks.tracking.scores import UnmatchedError, match_scores

_RUN_THREADS = 4
_KEEP_MORE = (
    "To keep more checkpoints: ModelCheckpoint(save_top_k=-1) with MLFlowLogger(log_model='all') "
    "in Lightning; checkpoint_save_best_only=False in autolog; HF_MLFLOW_LOG_ARTIFACTS=1 for the "
    "Hugging Face Trainer; a new artifact path each time in a loop of your own."
)


def discover(recipe: Recipe) -> Selection:
    with status("Finding checkpoints"), artifacts.reading():
        return _Discovery(recipe).select()


def weighted(recipe: Recipe, refs: Sequence[Ref]) -> tuple[Ref, ...]:
    weights = normalised(shares(parse_weights(recipe.average.weights), len(refs)))
    return tuple(dataclasses.replace(r, weight=w) for r, w in zip(refs, weights, strict=True))


class _Discovery:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._select = recipe, recipe.select
        self._explicit = parse_weights(recipe.average.weights)
        self._saved: dict[str, Saved] = {}
        self._marks: dict[str, Fingerprint] = {}
        self._running: set[str] = set()
        self._skipped: list[Skipped] = []
        self._notices: list[str] = []
        self._unmatched: list[UnmatchedError] = []

    def select(self) -> Selection:
        source, select = self._recipe.source, self._select
        runs = [self._versions()] if source.models else self._runs()
        chooser = Chooser(select, select.direction, self._objection)
        pool = [chooser.in_range(run) for run in runs]
        if select.rescore:  # the evaluator narrows these later
            chosen = chooser.take([ref for run in pool for ref in run], None, ranked=False)
        else:
            chosen = chooser.choose(pool)
        # The first reason is the specific one.
        reasons = {s.uri: s for s in reversed(self._skipped + chooser.skipped)}
        used = {ref.uri for ref in chosen}
        skipped = tuple(s for s in reversed(reasons.values()) if s.uri not in used)
        if shortage := self._shortage(chosen, skipped):
            return Selection(skipped=skipped, waiting=shortage)
        limits.check("The selection", "the number of checkpoints", len(chosen), limits.INPUTS)
        if len(runs) > 1 and (unused := len(runs) - len({ref.run_id for ref in chosen})):
            self._notices.append(f"{unused} of the {len(runs)} runs gave no checkpoint.")
        opened = [self._opened(ref) for ref in chosen]
        return Selection(
            tuple(opened) if select.rescore else weighted(self._recipe, opened),
            skipped,
            tuple(dict.fromkeys(self._notices)),
            others=tuple(
                r for run in runs for r in run if r.metric is not None and r.uri not in used
            ),
        )

    def _versions(self) -> list[Ref]:
        if self._select.metric:
            raise InputError("Registered versions have no logged steps. Use select.rescore: true.")
        uris = list(dict.fromkeys(map(artifacts.pinned, self._recipe.source.models)))
        for uri in uris:
            self._saved[uri] = Saved(uri, uri, functools.partial(artifacts.open_uri, uri))
        return [Ref(uri, label=uri.removeprefix("models:/")) for uri in uris]

    def _runs(self) -> list[list[Ref]]:
        source = self._recipe.source
        runs = discovery.find_runs(source, all_matching=bool(self._select.per_run))
        with ThreadPoolExecutor(_RUN_THREADS) as pool:
            found = list(pool.map(lambda run: discovery.find_series(run, source.pattern), runs))
        return [self._refs(series, several=len(runs) > 1) for series in found]

    def _refs(self, series: Series, several: bool) -> list[Ref]:
        info, select = series.run.info, self._select
        self._skipped += series.skipped
        self._saved |= {saved.uri: saved for saved in series.saved}
        if series.running:
            self._running.add(info.run_id)
        if ranks := filenames.rank_siblings([saved.path for saved in series.saved]):
            raise per_rank(f"Run {info.run_id}", listing(ranks, 2))
        unordered = [saved.path for saved in series.saved if saved.step is None and not saved.model]
        by_age = select.last or (select.per_run and not (select.metric or select.rescore))
        if by_age and len(unordered) > by_age:
            raise InputError(
                f"The checkpoints of run {info.run_id} have no step in their names, so the newest "
                f"is unknown: {listing(unordered)}. Choose among them with source.pattern."
            )
        scores = self._scores(series) if select.metric and series.saved else {}
        refs = []
        for saved in series.saved:
            if isinstance(score := scores.get(saved), str):
                self._skipped += (
                    [Skipped(saved.uri, score)] if select.best or select.per_run else []
                )
                score = None
            label = _label(saved, info.run_name if several else None)
            refs.append(Ref(saved.uri, info.run_id, saved.step, score, label=label))
        return refs

    def _scores(self, series: Series) -> Mapping[Saved, float | str]:
        try:
            matched = match_scores(series, self._select.metric or "", self._select.step_offset)
        except UnmatchedError as error:
            too_early = series.running and not series.run.data.metrics
            if not too_early and (len(series.saved) > 1 or not series.running):
                self._unmatched.append(error)
            return dict.fromkeys(series.saved, str(error))
        self._notices.append(matched.rule)
        return matched.scores

    def _objection(self, ref: Ref, taken: Sequence[Ref]) -> str | None:
        try:
            checkpoint = self._saved[ref.uri].open()
        except NoWeightsError:
            if self._recipe.source.models:
                raise
            return "it holds no model weights"
        except (DamagedError, ChangedError) as error:
            if ref.run_id not in self._running:
                raise
            return f"it may still be uploading: {error}"
        if ref.uri not in self._marks:
            self._marks[ref.uri] = Fingerprint(weights_of(checkpoint, self._recipe.average.section))
        for other in () if isinstance(self._explicit, tuple) else taken:
            same_step = ref.step is not None and (ref.run_id, ref.step) == (
                other.run_id,
                other.step,
            )
            if self._marks[ref.uri].matches(self._marks[other.uri], trust_crcs=same_step):
                self._notices.append(
                    f"{ref.label} has the weights of {other.label}; it counts once."
                )
                return f"it has the same weights as {other.uri}"
            if same_step:
                raise InputError(
                    f"{ref.uri} and {other.uri} are both at step {ref.step}, with different "
                    "weights. Choose one series with source.pattern."
                )
        return None

    def _shortage(self, chosen: Sequence[Ref], skipped: Sequence[Skipped]) -> str | None:
        """Why there is nothing to average yet. Raises if waiting cannot help."""
        explicit = len(self._explicit) if isinstance(self._explicit, tuple) else None
        needed = self._select.best or self._select.last or explicit or 2
        unscored = self._select.metric and all(ref.metric is None for ref in chosen)
        if self._unmatched and (len(chosen) < needed or unscored) and len(self._saved) > 1:
            raise self._unmatched[-1]
        if len(chosen) >= needed:
            return None
        message = f"{needed} checkpoints are needed, and {len(chosen)} can be used"
        if self._running:
            return f"Nothing yet: {message} while training goes on."
        reasons = [f"{skip.uri}: {skip.reason}" for skip in skipped]
        pattern = self._recipe.source.pattern
        remedy = _KEEP_MORE if len(self._saved) < 2 else "Ask for fewer in select."
        if self._select.metric and len(self._saved) >= needed:
            remedy = "Ask for fewer in select, or rank them all with select.rescore: true."
        lines = [
            f"{message}.",
            *reasons[:10],
            *([f"Check source.pattern ({pattern})."] * bool(pattern)),
        ]
        raise InputError("\n  ".join(lines) + f"\n{remedy}")

    def _opened(self, ref: Ref) -> Ref:
        checkpoint = self._saved[ref.uri].open()
        return dataclasses.replace(ref, stamp=checkpoint.stamp, verified=checkpoint.verified)


def _label(saved: Saved, run_name: str | None) -> str:
    parts = [filenames.stem(part) for part in saved.path.split("/")]
    name = next((part for part in reversed(parts) if re.search(r"\d", part)), None)
    if name is None:
        name = parts[-1] if saved.step is None else f"{parts[-1]} (step {saved.step})"
    return f"{run_name}/{name}" if run_name else name
