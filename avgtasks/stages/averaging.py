"""Average: from chosen checkpoints to one result in scratch space."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from avgtasks.discovery.selection import best_first
from avgtasks.engine import loop, outputs
from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.lane import resolve_device
from avgtasks.engine.plan import Job, Plan
from avgtasks.errors import InputError
from avgtasks.evaluation.search import check_budget
from avgtasks.formats.tensors import InMemory
from avgtasks.progress import progress_line
from avgtasks.recipe import Recipe
from avgtasks.records import Average, Ref, Selection
from avgtasks.stages import fetching, identity, models, searching, sharding
from avgtasks.stages.searching import Spread
from avgtasks.storage.scratch import workspace
from avgtasks.tracking import artifacts, lineage, registry


def validate(recipe: Recipe, selection: Selection) -> Selection:
    """Everything that metadata can tell, before any weights are read."""
    if not selection.checkpoints:
        raise InputError(f"There are no checkpoints to average. {selection.waiting or ''}".strip())
    selection = fetching.validate(recipe, selection)
    if recipe.average.search != "none" and not recipe.select.rescore:
        check_budget(len(selection.checkpoints), recipe.average.budget)
    models.check_buildable(recipe, artifacts.open_ref(selection.checkpoints[-1]))
    return selection


def recall(recipe: Recipe, selection: Selection) -> Average | None:
    """The registered result of these very files, found without reading them."""
    return _registered(recipe, identity.of_files(recipe, selection.checkpoints))


def _registered(recipe: Recipe, seen: tuple[str, ...], key: str | None = None) -> Average | None:
    version = registry.find(recipe.registry.name, key, seen)
    return dataclasses.replace(lineage.read(version), seen=seen) if version else None


def average(recipe: Recipe, selection: Selection, spread: Spread | None = None) -> Average:
    """The result; or the registered version, if these weights and settings already have one."""
    resolve_device(recipe.average.device)
    seen = identity.of_files(recipe, selection.checkpoints)
    with artifacts.reading():
        if recipe.select.rescore or recipe.average.search != "none":
            selection = fetching.fetch(recipe, selection, wait=True)
            seen += identity.of_weights(recipe, selection.checkpoints)
            if found := _registered(recipe, seen):
                return found
        if recipe.select.rescore:
            selection = searching.rescored(recipe, selection, spread)
        build = _plain if recipe.average.search == "none" else _searched
        result = build(recipe, selection, spread)
    return _registered(recipe, seen, result.key) or dataclasses.replace(result, seen=seen)


def _plain(recipe: Recipe, selection: Selection, spread: Spread | None) -> Average:
    refs: Sequence[Ref] = selection.checkpoints
    plan, refresh = fetching.plan_for(recipe, refs), recipe.average.refresh_batchnorm is not None
    if spread and not plan.newest.adapter_config:
        with sharding.computed_in_shards(recipe, selection, plan, spread) as (gathering, refs):
            path = _write(recipe, gathering, refs, refresh)
    else:
        unhashed = (fetching.named_weights(recipe, ref) for ref in refs if not ref.digest)
        digests = Digests(tensor for own in unhashed for tensor in tensors_in(own).values())
        path = _write(recipe, plan, refs, refresh, digests)
        refs = fetching.with_digests(recipe, refs, digests)
    mode = (
        searching.evaluation_of(recipe).direction
        if recipe.select.rescore
        else recipe.select.direction
    )
    best = [*(best_first(refs, mode) if mode else ()), refs[-1]][0]
    selection = dataclasses.replace(selection, checkpoints=tuple(refs))
    key = identity.result_key(recipe, refs, refresh)
    return Average(key, str(path), selection, best, refreshed=refresh)


def _searched(recipe: Recipe, selection: Selection, spread: Spread | None) -> Average:
    selection = searching.without_non_finite(recipe, selection)
    winner, trials = searching.search(recipe, selection, spread)
    refs = [
        dataclasses.replace(ref, weight=weight)
        for ref, weight in zip(selection.checkpoints, winner.candidate.weights, strict=True)
    ]
    used, refreshed = [ref for ref in refs if ref.weight], winner.candidate.refreshed
    path = _write(recipe, fetching.plan_for(recipe, used), used, refreshed)

    # The first trials are the single checkpoints.
    singles = {
        dataclasses.replace(r, metric=t.score): r for r, t in zip(refs, trials, strict=False)
    }
    finite = [single for single in singles if math.isfinite(single.metric or 0)]
    ranked = best_first(finite, searching.evaluation_of(recipe).direction)
    selection = dataclasses.replace(selection, checkpoints=tuple(refs))
    if not (recipe.promote and recipe.promote.function):
        selection = fetching.noted(
            selection,
            "Warning: the search is judged on the data that it searched, so its score is "
            "optimistic. Set promote.function to an evaluator on held-out data.",
        )
    best = singles[ranked[0]] if ranked else refs[-1]
    key = identity.result_key(recipe, used, refreshed)
    return Average(key, str(path), selection, best, refreshed=refreshed, trials=tuple(trials))


def _write(
    recipe: Recipe, plan: Plan, refs: Sequence[Ref], refresh: bool, digests: Digests | None = None
) -> Path:
    weights = [ref.weight for ref in refs]
    if refresh:
        if plan.newest.adapter_config:
            raise InputError("An adapter has no BatchNorm. Remove average.refresh_batchnorm.")
        host = models.required_host(recipe, artifacts.open_ref(refs[-1]))
        state = outputs.in_memory(plan, weights, loop.Pass(digests=digests))
        state |= searching.refreshed_statistics(recipe, host, state)
        stored = InMemory("the average")
        jobs = (name for name, entry in plan.entries.items() if isinstance(entry, Job))
        plan = plan.with_results({name: stored(state[name]) for name in jobs})

    kind: outputs.Kind
    if plan.newest.shards and recipe.average.section is None:
        kind, name = "folder", "adapter" if plan.newest.adapter_config else "model"
    elif all(isinstance(e, Job) and e.dtype != torch.complex128 for e in plan.entries.values()):
        kind, name = "safetensors", "weights.safetensors"
    else:
        kind, name = "bare torch", "weights.pt"
    path = workspace.new_folder() / name
    with progress_line("Averaging") as progress:
        outputs.write(plan, weights, path, kind, loop.Pass(progress=progress, digests=digests))
    return path
