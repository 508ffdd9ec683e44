"""Average: from chosen checkpoints to one result in scratch space."""

import dataclasses
import shutil
from pathlib import Path

from avgtasks.discovery.selection import best_first
from avgtasks.engine.devices import describe_device, gpu_for_arithmetic
from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.plan import Plan
from avgtasks.models.build import no_model
from avgtasks.pipeline import identity, shards
from avgtasks.pipeline.fetch import fetch, with_digests
from avgtasks.pipeline.scoring import Scoring
from avgtasks.pipeline.session import Session
from avgtasks.pipeline.shards import Spread
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import (
    Ref,
    RegisteredAverage,
    ScratchAverage,
    Selection,
)
from avgtasks.search.candidates import Candidate
from avgtasks.search.choice import SearchResult
from avgtasks.tracking import lineage, pruned
from avgtasks.tracking.registry import Registry


def file_marks(session: Session, config: AverageConfig, selection: Selection) -> tuple[str, ...]:
    """What stands for the result of these very files and this code, without reading the files."""
    return identity.marks_of_files(config, selection, _code_hashes(session, config))


def find_version(
    session: Session, config: AverageConfig, marks: tuple[str, ...], key: str | None = None
) -> RegisteredAverage | None:
    """The version that is known to be the result for one of these marks, even a pruned one."""
    registry = Registry(session.connection, config.register.name)
    if version := registry.with_mark(marks):
        return dataclasses.replace(lineage.read(session.artifacts, version), marks=marks)
    record = pruned.find(registry, marks, key)
    return record.as_average(registry.name, marks) if record else None


def average(
    session: Session,
    config: AverageConfig,
    selection: Selection,
    cluster: Spread | None = None,
    force: bool = False,
) -> ScratchAverage | RegisteredAverage:
    """The result; or its version, if these weights, settings and code are known to have one."""
    device = gpu_for_arithmetic(config.average.device)
    selection = selection.map_refs(lambda ref: _trusted(session, ref))
    marks = file_marks(session, config, selection)
    with session.downloading():
        if config.chooses:
            selection = fetch(session, config.average.section, selection, wait=True)
            code = _code_hashes(session, config)
            marks += identity.marks_of_weights(config, selection, code)
            if not force and (found := find_version(session, config, marks)):
                return found
            scoring = Scoring(session, config, selection, cluster, force)
            if config.select.rescore:
                scoring.rescore()
            selection = scoring.selection
        if config.searches:
            result = _best_mix(session, config, scoring.search())
        else:
            result = _as_given(session, config, selection, cluster)
    model_code = session.code_hash(config.code, config.model_parts)
    key_mark = identity.mark_of_key(result, model_code)
    if not force and (found := find_version(session, config, (key_mark,), result.key)):
        shutil.rmtree(Path(result.path).parent)
        return dataclasses.replace(found, marks=(*marks, key_mark))
    where = "a Dask cluster" if cluster else describe_device(device)
    return dataclasses.replace(
        result, marks=marks, device=where, model_code=model_code, forced=force
    )


def _code_hashes(session: Session, config: AverageConfig) -> list[str | None]:
    groups = config.model_parts, config.choosing_parts
    return [session.code_hash(config.code, parts) for parts in groups]


def _trusted(session: Session, ref: Ref) -> Ref:
    """Drop a digest that nothing ties to the bytes that this session will read."""
    if ref.stamp or session.checkpoints.is_open(ref):
        return ref
    return dataclasses.replace(ref, digest=None)


def _as_given(
    session: Session, config: AverageConfig, selection: Selection, cluster: Spread | None
) -> ScratchAverage:
    section, refreshed = config.average.section, config.average.refresh_batchnorm is not None
    plan = session.checkpoints.plan(selection, config.average.options)
    if cluster and not plan.newest.adapter_config:
        with shards.computed(session, config, selection, plan, cluster) as (gathering, selection):
            path = _write(session, config, gathering, refreshed)
    else:
        weights = zip(
            selection.with_base, session.checkpoints.weights(selection, section), strict=True
        )
        unhashed = [named for ref, named in weights if not ref.digest]
        digests = Digests(tensor for named in unhashed for tensor in tensors_in(named).values())
        path = _write(session, config, plan, refreshed, digests)
        selection = with_digests(session, section, selection, digests)
    refs = selection.checkpoints
    mode = config.required_evaluate.direction if config.select.rescore else config.select.direction
    ranked = best_first(refs, mode) if mode else []
    return ScratchAverage(
        path=path,
        key=identity.result_key(config, selection, refreshed),
        selection=selection,
        best_input=ranked[0] if ranked else refs[-1],
        refreshed=refreshed,
    )


def _best_mix(session: Session, config: AverageConfig, found: SearchResult) -> ScratchAverage:
    used = found.selection.with_checkpoints(found.selection.used)
    refreshed = found.winner.candidate.refreshed
    plan = session.checkpoints.plan(used, config.average.options)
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
    refreshed: bool,
    digests: Digests | None = None,
) -> str:
    folder = session.results.new_folder()
    if not refreshed:
        return str(Candidate(plan, "the average").save(folder, digests))
    with session.loader(config.model_spec, config.code, plan.newest) as loader:
        if loader is None:
            raise no_model(plan.newest.name)
        candidate = Candidate(plan, "the average", loader, config.average.refresh_batchnorm)
        return str(candidate.save(folder, digests))
