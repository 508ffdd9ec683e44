"""The average stage: from the chosen checkpoints to one result in scratch space.

A result that the registry already has is found by a cache key, and is not made again while that
version is current (`recheck.py`). The keys are tried from the cheapest on: those of the files'
versions, that of the weights' digests (before a search), and that of the result itself.
"""

import dataclasses
import functools
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from avgtasks.core.search import Scorer, SearchResult, keep_inputs, kept_scores, score_mix, search
from avgtasks.core.workspace import Workspace
from avgtasks.discovery.choosing import best_first
from avgtasks.engine.devices import describe_device, gpu_for_arithmetic
from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.parts import one_model
from avgtasks.engine.plan import Plan
from avgtasks.models.build import no_model
from avgtasks.pipeline import identity, shards
from avgtasks.pipeline.fetch import fetch, with_digests
from avgtasks.pipeline.session import Session
from avgtasks.pipeline.shards import Dispatcher
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import (
    Mix,
    Ref,
    RegisteredAverage,
    ScratchAverage,
    Selection,
)
from avgtasks.search.candidates import Candidate
from avgtasks.search.kept_scores import KeptScores
from avgtasks.search.trials import Measure
from avgtasks.settings.evaluation import Constraint
from avgtasks.tracking import lineage
from avgtasks.tracking.registry import Registry

# Returns a version if it is still the result, or else None. It is also given the result, if that
# has been computed.
Recheck = Callable[[RegisteredAverage, ScratchAverage | None], RegisteredAverage | None]
# Raises for a fault that would show only after a search, and returns the search's constraints.
BeforeSearch = Callable[[Selection], tuple[Constraint, ...]]


def file_cache_keys(config: AverageConfig, selection: Selection) -> tuple[str, ...]:
    """Return cache keys made from file versions, or () if a file has no version."""
    return identity.cache_keys_of_files(config.for_selection(selection), selection)


def find_version(
    session: Session,
    config: AverageConfig,
    cache_keys: tuple[str, ...],
    result: ScratchAverage | None = None,
) -> RegisteredAverage | None:
    """Return the version that is stored under one of these cache keys, even if it is pruned.

    A version that 0.1.0 pruned has other cache keys, or none, and is found only by its `result`.
    """
    registry = Registry(session.connection, config.register.name)
    if version := registry.with_cache_key(cache_keys):
        return dataclasses.replace(lineage.read(session.artifacts, version), cache_keys=cache_keys)
    wanted = cache_keys
    if result and registry.model().pruned:
        codes = {event.model_code for record in registry.read_all() for event in record.events}
        wanted += identity.cache_keys_of_old_result(result, filter(None, codes))
    record = registry.find_pruned(wanted, result.key if result else None)
    return record.as_average(registry.name, cache_keys) if record else None


def average(
    session: Session,
    config: AverageConfig,
    selection: Selection,
    recheck: Recheck,
    before_search: BeforeSearch,
    cluster: Dispatcher | None = None,
    force: bool = False,
) -> ScratchAverage | RegisteredAverage:
    """Compute the result, or return its version if the registry has one that is still current."""
    device = gpu_for_arithmetic(config.average.device)
    selection = selection.map_refs(lambda ref: _without_stale_digest(session, ref))
    cache_keys = file_cache_keys(config, selection)
    config = config.for_selection(selection)

    def current_version(result: ScratchAverage | None = None) -> RegisteredAverage | None:
        found = None if force else find_version(session, config, cache_keys, result)
        return found and recheck(found, result)

    with session.downloading():
        if config.settings.uses_evaluator:
            selection = fetch(session, config, selection, wait=True)
            cache_keys += (identity.cache_key_of_digests(config, selection),)
            if known := current_version():
                return known
            settings = dataclasses.replace(config.settings, constraints=before_search(selection))
            config = dataclasses.replace(config, settings=settings)
            searched = search_with_recipe(session, config, selection, cluster, force)
            if searched.winner:
                result = _average_of_winner(session, config, searched)
            else:
                result = _average_as_weighted(session, config, searched.selection, cluster)
        else:
            result = _average_as_weighted(session, config, selection, cluster)
        # This one comes first, since a search that was repeated may have found another result.
        cache_keys = (identity.cache_key_of_result(result), *cache_keys)
        if known := current_version(result):
            shutil.rmtree(Path(result.path).parent)
            return known
    where = "a Dask cluster" if cluster else describe_device(device)
    return dataclasses.replace(result, cache_keys=cache_keys, device=where, forced=force)


def search_with_recipe(
    session: Session,
    config: AverageConfig,
    selection: Selection,
    cluster: Dispatcher | None = None,
    force: bool = False,
) -> SearchResult:
    """Rescore and search with the recipe's evaluator. `force` drops the scores of earlier runs."""
    settings, spec = config.settings, config.search_evaluator
    kept = _kept_scores(session, config, selection)
    if force:
        kept.forget()
    if settings.rules.rescore:
        selection = selection.with_notices(f"Each checkpoint's {spec.metric} is from {spec.name}.")
    on_cluster = cluster and functools.partial(cluster, score_candidate)
    with open_scorer(session, session.workspace, config, selection) as scorer:
        return search(session.workspace, selection, settings, scorer, kept, on_cluster)


@contextmanager
def score_candidate(
    session: Session, config: AverageConfig, selection: Selection
) -> Iterator[Callable[[Mix], Measure]]:
    """Prepare a cluster's worker, and yield the function that scores one mix there."""
    config = config.for_selection(selection)
    keep_inputs(session.workspace, selection, config.settings)
    with open_scorer(session, session.workspace, config, selection) as scorer:
        yield functools.partial(score_mix, session.workspace, selection, config.settings, scorer)


@contextmanager
def open_scorer(
    session: Session, workspace: Workspace, config: AverageConfig, selection: Selection
) -> Iterator[Scorer]:
    """Yield the evaluator of the `evaluate` section, ready for mixes of these checkpoints."""
    spec, code = config.search_evaluator, session.code(config.code)
    newest = workspace.template(selection, config.average.options)
    with session.loader(config.model_spec, config.code, newest) as loader:
        if spec.command:
            yield Scorer(
                evaluate=spec.for_files(code), folder=session.scratch.path(), loader=loader
            )
        elif loader:
            yield Scorer(evaluate=spec.for_models(code, loader.device, newest), loader=loader)
        else:
            raise no_model(newest.name)


def _kept_scores(session: Session, config: AverageConfig, selection: Selection) -> KeptScores:
    # `module:name` may be other code in another project. The model's name stands for the project,
    # since its folder may be a new clone in each run.
    project = config.code.location if config.code.is_stored else config.register.name
    evaluator = [*identity.evaluator_settings(config), project]
    return kept_scores(session.workspace, selection, config.settings, evaluator)


def _without_stale_digest(session: Session, ref: Ref) -> Ref:
    """Drop a ref's digest if its files may have changed since it was taken."""
    if ref.stamp or session.workspace.is_open(ref):
        return ref
    return dataclasses.replace(ref, digest=None)


def _average_as_weighted(
    session: Session, config: AverageConfig, selection: Selection, cluster: Dispatcher | None
) -> ScratchAverage:
    """Write the average with the weights that the selection has, and hash its inputs."""
    section, refreshed = config.average.section, config.average.refresh_batchnorm is not None
    plan = session.workspace.plan(selection, config.average.options)
    if cluster and not plan.newest.adapter_config:
        in_shards = shards.average_in_shards(session, config, selection, plan, cluster)
        with in_shards as (gathering_plan, selection):
            path = _write(session, config, gathering_plan, refreshed)
    else:
        inputs = zip(
            selection.with_base, session.workspace.weights(selection, section), strict=True
        )
        # These are hashed as the average reads them, which saves a second pass.
        unhashed = [weights for ref, weights in inputs if not ref.digest]
        digests = Digests(tensor for weights in unhashed for tensor in tensors_in(weights).values())
        path = _write(session, config, plan, refreshed, digests)
        selection = with_digests(session, section, selection, digests)
    refs = selection.checkpoints
    settings = config.settings
    mode = settings.direction if settings.rules.rescore else settings.rules.direction
    ranked = best_first(refs, mode) if mode else []
    return ScratchAverage(
        path=path,
        key=identity.result_key(config, selection, refreshed),
        selection=selection,
        best_input=ranked[0] if ranked else None,
        refreshed=refreshed,
    )


def _average_of_winner(
    session: Session, config: AverageConfig, found: SearchResult
) -> ScratchAverage:
    """Write the mix that a search has chosen."""
    assert found.winner
    used = found.selection.only_used()
    refreshed = found.winner.candidate.refreshed
    plan = session.workspace.plan(used, config.average.options)
    return ScratchAverage(
        path=_write(session, config, plan, refreshed),
        key=identity.result_key(config, used, refreshed),
        selection=found.selection,
        best_input=found.best_input,
        refreshed=refreshed,
        trials=found.trials,
    )


def _write(
    session: Session,
    config: AverageConfig,
    plan: Plan,
    refreshed: bool = False,
    digests: Digests | None = None,
) -> str:
    """Compute a plan into a new file, and return its path."""
    one_model(plan)  # raises for shards, and for two copies of a model
    folder = session.results.new_folder()
    if not refreshed:
        return str(Candidate(plan, "the average").save(folder, digests))
    with session.loader(config.model_spec, config.code, plan.newest) as loader:
        if loader is None:
            raise no_model(plan.newest.name)
        candidate = Candidate(plan, "the average", loader, config.average.refresh_batchnorm)
        return str(candidate.save(folder, digests))
