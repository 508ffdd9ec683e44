"""Average: from chosen checkpoints to one result in scratch space."""

import dataclasses
import shutil
from pathlib import Path

from avgtasks import identity
from avgtasks.discovery.selection import best_first
from avgtasks.engine.devices import describe_device, gpu_for_arithmetic
from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.plan import Plan
from avgtasks.models.build import no_model
from avgtasks.recipe.needs import Making
from avgtasks.records import (
    Ref,
    RegisteredAverage,
    ScratchAverage,
    Selection,
)
from avgtasks.search.candidates import Candidate
from avgtasks.search.choice import Found
from avgtasks.session import Session
from avgtasks.stages.average import shards
from avgtasks.stages.average.scoring import Scoring
from avgtasks.stages.average.spread import Spread
from avgtasks.stages.fetch import fetch, with_digests
from avgtasks.tracking import lineage, pruned
from avgtasks.tracking.registry import Registry


def file_marks(session: Session, making: Making, selection: Selection) -> tuple[str, ...]:
    """What stands for the result of these very files and this code, without reading the files."""
    return identity.marks_of_files(making, selection, _code_hashes(session, making))


def recall(
    session: Session, making: Making, marks: tuple[str, ...], key: str | None = None
) -> RegisteredAverage | None:
    """The version that is known to be the result for one of these marks, even a pruned one."""
    registry = Registry(session.connection, making.register.name)
    if version := registry.with_mark(marks):
        return dataclasses.replace(lineage.read(session.artifacts, version), marks=marks)
    record = pruned.find(registry, marks, key)
    return record.as_average(registry.name, marks) if record else None


def average(
    session: Session,
    making: Making,
    selection: Selection,
    cluster: Spread | None = None,
    force: bool = False,
) -> ScratchAverage | RegisteredAverage:
    """The result; or its version, if these weights, settings and code are known to have one."""
    device = gpu_for_arithmetic(making.average.device)
    selection = selection.map_refs(lambda ref: _trusted(session, ref))
    marks = file_marks(session, making, selection)
    with session.downloading():
        if making.chooses:
            selection = fetch(session, making.average.section, selection, wait=True)
            code = _code_hashes(session, making)
            marks += identity.marks_of_weights(making, selection, code)
            if not force and (found := recall(session, making, marks)):
                return found
            scoring = Scoring(session, making, selection, cluster, force)
            if making.select.rescore:
                scoring.rescore()
            selection = scoring.selection
        if making.searches:
            result = _best_mix(session, making, scoring.search())
        else:
            result = _as_given(session, making, selection, cluster)
    model_code = session.code_hash(making.code, making.model_parts)
    key_mark = identity.mark_of_key(result, model_code)
    if not force and (found := recall(session, making, (key_mark,), result.key)):
        shutil.rmtree(Path(result.path).parent)
        return dataclasses.replace(found, marks=(*marks, key_mark))
    where = "a Dask cluster" if cluster else describe_device(device)
    return dataclasses.replace(
        result, marks=marks, device=where, model_code=model_code, forced=force
    )


def _code_hashes(session: Session, making: Making) -> list[str | None]:
    groups = making.model_parts, making.choosing_parts
    return [session.code_hash(making.code, parts) for parts in groups]


def _trusted(session: Session, ref: Ref) -> Ref:
    """Drop a digest that nothing ties to the bytes that this session will read."""
    if ref.stamp or session.checkpoints.is_open(ref):
        return ref
    return dataclasses.replace(ref, digest=None)


def _as_given(
    session: Session, making: Making, selection: Selection, cluster: Spread | None
) -> ScratchAverage:
    section, refreshed = making.average.section, making.average.refresh_batchnorm is not None
    plan = session.checkpoints.plan(selection, making.average.options)
    if cluster and not plan.newest.adapter_config:
        with shards.computed(session, making, selection, plan, cluster) as (gathering, selection):
            path = _write(session, making, gathering, refreshed)
    else:
        weights = zip(
            selection.with_base, session.checkpoints.weights(selection, section), strict=True
        )
        unhashed = [named for ref, named in weights if not ref.digest]
        digests = Digests(tensor for named in unhashed for tensor in tensors_in(named).values())
        path = _write(session, making, plan, refreshed, digests)
        selection = with_digests(session, section, selection, digests)
    refs = selection.checkpoints
    mode = making.required_evaluate.direction if making.select.rescore else making.select.direction
    ranked = best_first(refs, mode) if mode else []
    return ScratchAverage(
        path=path,
        key=identity.result_key(making, selection, refreshed),
        selection=selection,
        best_input=ranked[0] if ranked else refs[-1],
        refreshed=refreshed,
    )


def _best_mix(session: Session, making: Making, found: Found) -> ScratchAverage:
    used = found.selection.with_checkpoints(found.selection.used)
    refreshed = found.winner.candidate.refreshed
    plan = session.checkpoints.plan(used, making.average.options)
    return ScratchAverage(
        path=_write(session, making, plan, refreshed),
        key=identity.result_key(making, used, refreshed),
        selection=found.selection,
        best_input=found.best_input,
        refreshed=refreshed,
        trials=found.trials,
    )


def _write(
    session: Session, making: Making, plan: Plan, refreshed: bool, digests: Digests | None = None
) -> str:
    folder = session.results.new_folder()
    if not refreshed:
        return str(Candidate(plan, "the average").save(folder, digests))
    with session.loader(making.model_spec, making.code, plan.newest) as loader:
        if loader is None:
            raise no_model(plan.newest.name)
        candidate = Candidate(plan, "the average", loader, making.average.refresh_batchnorm)
        return str(candidate.save(folder, digests))
