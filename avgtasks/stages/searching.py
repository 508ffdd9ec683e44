"""Scoring checkpoints and mixes of them with the recipe's evaluator."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from torch import nn

from avgtasks.discovery.selection import Chooser
from avgtasks.engine import outputs
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.lora import plan_average
from avgtasks.engine.states import State, as_checkpoint, load_state
from avgtasks.errors import InputError, NonFiniteError
from avgtasks.evaluation import batchnorm
from avgtasks.evaluation.hosts import Host
from avgtasks.evaluation.scoring import Evaluator
from avgtasks.evaluation.search import Search
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.recipe import Evaluate, Recipe
from avgtasks.records import Candidate, Ref, Selection, Skipped, Trial
from avgtasks.stages import fetching, models
from avgtasks.stages.choosing import weighted
from avgtasks.storage.scratch import workspace

T = TypeVar("T")
_POOLS = "pools"


class Spread(Protocol):
    """Calls `work(recipe, selection, item)` for each item, here or on other machines."""

    def __call__(
        self,
        work: Callable[[Recipe, Selection, Any], T],
        selection: Selection,
        items: Sequence[Any],
    ) -> list[T]: ...


def evaluation_of(recipe: Recipe) -> Evaluate:
    if recipe.evaluate is None:
        raise InputError("The recipe has no evaluate section. Add one.")
    return recipe.evaluate


def _free_memory() -> int:
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    with suppress(OSError, ValueError):  # a container may have far less than its machine
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) // 2)
    return free


class _Pool:
    """A search's checkpoints, each read once and then held in memory if they all fit."""

    def __init__(self, recipe: Recipe, refs: Sequence[Ref]) -> None:
        self._recipe, self._refs = recipe, refs
        self._stored = fetching.open_all(refs)
        size = sum(t.nbytes for t in tensors_in(fetching.named_weights(recipe, refs[-1])).values())
        # A candidate and the model take room as well.
        self._fits = recipe.average.search != "none" and size * (len(refs) + 3) < _free_memory()
        self._held: dict[int, Checkpoint] = {}

    def _member(self, index: int) -> Checkpoint:
        stored = self._stored[index]
        if self._fits and index not in self._held:
            held = as_checkpoint(load_state(stored, self._recipe.average.section), stored.name)
            self._held[index] = dataclasses.replace(held, adapter_config=stored.adapter_config)
        return self._held.get(index, stored)

    def model(self, candidate: Candidate) -> nn.Module:
        members = [index for index, weight in enumerate(candidate.weights) if weight]
        weights = [candidate.weights[index] for index in members]
        options = self._recipe.average.options
        plan = plan_average(
            [self._member(index) for index in members],
            weights,
            dataclasses.replace(options, section=None) if self._fits else options,
            fetching.from_one_run([self._refs[index] for index in members]),
        )
        host = models.required_host(self._recipe, self._stored[-1])
        state = outputs.in_memory(plan, weights)
        model = host.load(state, candidate.label, plan.newest.adapter_config)
        if candidate.refreshed:
            batchnorm.refresh(model, self._recipe.average.refresh_batchnorm or "", host.device)
        return model


def score_candidate(recipe: Recipe, selection: Selection, candidate: Candidate) -> float:
    refs, evaluate = selection.checkpoints, evaluation_of(recipe)
    key = f"pool {recipe.model_dump_json()} {[(ref.uri, ref.digest) for ref in refs]}"
    pools: dict[str, _Pool] = workspace.kept(_POOLS, dict)
    if key not in pools:
        pools.clear()
        pools[key] = _Pool(recipe, refs)
    model = pools[key].model(candidate)
    evaluator = Evaluator(evaluate.function, evaluate.args, evaluate.metric)
    return evaluator(model, f"the candidate {candidate.label!r}").metrics[evaluator.metric]


def refreshed_statistics(recipe: Recipe, host: Host, state: State) -> State:
    """The entries of an average that a BatchNorm refresh replaces."""
    model = host.load(state, "the average")
    changed = batchnorm.refresh(model, recipe.average.refresh_batchnorm or "", host.device)
    names, own = host.names_for(state, "the average"), model.state_dict()
    return {names[key]: own[key].to("cpu", state[names[key]].dtype, copy=True) for key in changed}


def without_non_finite(recipe: Recipe, selection: Selection) -> Selection:
    refs, skipped = list(selection.checkpoints), list(selection.skipped)
    while True:
        try:
            outputs.dry_run(fetching.plan_for(recipe, refs), [1.0] * len(refs))
        except NonFiniteError as error:
            if len(refs) == 1:
                raise
            culprit = next(ref for ref in refs if ref.uri == error.checkpoint)
            refs.remove(culprit)
            skipped.append(
                Skipped(culprit.uri, str(error).removesuffix(" Leave this checkpoint out."))
            )
            selection = fetching.noted(selection, f"{culprit.label} is left out: it is not finite.")
        else:
            return dataclasses.replace(selection, checkpoints=tuple(refs), skipped=tuple(skipped))


def _scorer(
    recipe: Recipe, selection: Selection, spread: Spread | None
) -> Callable[[Sequence[Candidate]], list[float]]:
    if spread:
        return functools.partial(spread, score_candidate, selection)
    return lambda candidates: [score_candidate(recipe, selection, c) for c in candidates]


def rescored(recipe: Recipe, selection: Selection, spread: Spread | None = None) -> Selection:
    """Rank the checkpoints by the evaluator, and keep those that `select` asks for."""
    selection = without_non_finite(recipe, selection)
    refs, evaluate = selection.checkpoints, evaluation_of(recipe)
    singles = [
        Candidate(tuple(float(other is ref) for other in refs), label=ref.label) for ref in refs
    ]
    runs: dict[str | None, list[Ref]] = {}
    for ref, score in zip(refs, _scorer(recipe, selection, spread)(singles), strict=True):
        scored = dataclasses.replace(ref, metric=score if math.isfinite(score) else None)
        runs.setdefault(ref.run_id, []).append(scored)
    chooser = Chooser(recipe.select, evaluate.direction, lambda ref, taken: None)
    chosen = chooser.choose(list(runs.values()))
    if len(chosen) < (needed := recipe.select.best or recipe.select.last or 1):
        raise InputError(
            f"{needed} checkpoints are needed, and only {len(chosen)} have finite weights and a "
            f"finite {evaluate.metric}. Ask for fewer in select."
        )
    others = [ref for run in runs.values() for ref in run if ref not in chosen]
    return Selection(
        weighted(recipe, chosen),
        selection.skipped + tuple(chooser.skipped),
        (*selection.notices, f"Each checkpoint's {evaluate.metric} is from {evaluate.function}."),
        others=tuple(ref for ref in others if ref.metric is not None),
    )


def search(
    recipe: Recipe, selection: Selection, spread: Spread | None
) -> tuple[Trial, list[Trial]]:
    refs, average, evaluate = selection.checkpoints, recipe.average, evaluation_of(recipe)
    score = _scorer(recipe, selection, spread)
    known = {
        ref.label: ref.metric for ref in refs if recipe.select.rescore and ref.metric is not None
    }

    def score_new(candidates: Sequence[Candidate]) -> list[float]:
        """Rescoring has scored the single checkpoints already."""
        fresh = iter(score([candidate for candidate in candidates if candidate.label not in known]))
        return [known[c.label] if c.label in known else next(fresh) for c in candidates]

    labels = [ref.label for ref in refs]
    if len(set(labels)) < len(labels):
        labels, known = [f"{label} #{number}" for number, label in enumerate(labels, 1)], {}
    refresh = average.refresh_batchnorm is not None
    found = Search(labels, score_new, evaluate.direction, average.budget, refresh)
    try:
        return found.run(average.search, fetching.from_one_run(refs))
    finally:
        workspace.opened.pop(_POOLS, None)
