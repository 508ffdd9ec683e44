"""Handing work to a cluster, and computing one average there in shards, without a shared disk."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from avgtasks.engine import loop, outputs
from avgtasks.engine.digests import Digests, combine, tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.engine.plan import Job, Plan
from avgtasks.formats.checkpoint import Weight
from avgtasks.formats.tensors import StoredTensor
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import Selection
from avgtasks.tracking.results import Results

# Prepares a machine once, and gives the function that does one item there.
WorkerSetup = Callable[
    [Session, AverageConfig, Selection], AbstractContextManager[Callable[[Any], Any]]
]
# Gives the function that does a batch of items, somewhere, and returns their results in order.
Dispatcher = Callable[
    [WorkerSetup, Selection], AbstractContextManager[Callable[[Sequence[Any]], list[Any]]]
]
# The hash of each of a shard's tensors, in each input and then in the base.
Hashes = list[dict[str, str]]
_FEWEST_SHARDS = 16
_LARGEST_SHARD_BYTES = 2 * 2**30


@dataclasses.dataclass(frozen=True)
class Shard:
    mailbox: str
    file: str
    names: tuple[str, ...]


def _split(plan: Plan) -> list[list[str]]:
    """The names in each shard. Neighbouring weights go together, and tied ones always do."""
    groups: dict[object, list[Job]] = {}
    for entry in plan.entries.values():
        if isinstance(entry, Job):
            groups.setdefault(entry.tensors[-1].identity(), []).append(entry)
    total = sum(group[0].tensors[-1].nbytes for group in groups.values())
    target = min(total / _FEWEST_SHARDS, _LARGEST_SHARD_BYTES)
    shards: list[list[str]] = []
    filled = target
    for group in groups.values():
        if filled >= target:
            shards.append([])
            filled = 0
        shards[-1] += [job.name for job in group]
        filled += group[0].tensors[-1].nbytes
    return shards


def _read_by(plan: Plan, weights: Sequence[Mapping[str, Weight]]) -> list[dict[str, StoredTensor]]:
    """Those of each checkpoint's tensors that go into a plan, under its own names for them."""
    jobs = [entry for entry in plan.entries.values() if isinstance(entry, Job)]
    in_base = [plan.in_base[job.name] for job in jobs if job.name in plan.in_base]
    read = {tensor.identity() for tensor in (*in_base, *(t for job in jobs for t in job.tensors))}
    return [
        {name: t for name, t in tensors_in(named).items() if t.identity() in read}
        for named in weights
    ]


@contextmanager
def average_shard(
    session: Session, config: AverageConfig, selection: Selection
) -> Iterator[Callable[[Shard], Hashes]]:
    """Open the checkpoints, and give the function that leaves a shard's average in its mailbox."""

    def average(shard: Shard) -> Hashes:
        with session.downloading():
            plan = session.checkpoints.plan(selection, config.average.options).only(shard.names)
            weights = session.checkpoints.weights(selection, config.average.section)
            inputs = _read_by(plan, weights)
            digests = Digests(tensor for tensors in inputs for tensor in tensors.values())
            file = session.scratch.new_folder() / shard.file
            outputs.write(plan, file, "entries", loop.Pass(digests=digests))
            results = Results(session.connection, config.register.experiment)
            results.upload_model(shard.mailbox, file.parent)
            file.unlink()
            return [digests.of_tensors(tensors) for tensors in inputs]

    yield average


@contextmanager
def computed(
    session: Session, config: AverageConfig, selection: Selection, plan: Plan, spread: Dispatcher
) -> Iterator[tuple[Plan, Selection]]:
    """Have the shards computed. Gives a plan that gathers them, and the inputs with digests."""
    with Results(session.connection, config.register.experiment).mailbox() as mailbox:
        shards = [Shard(mailbox, f"{i}.pt", tuple(names)) for i, names in enumerate(_split(plan))]
        with spread(average_shard, selection) as average:
            hashes: list[Hashes] = average(shards)
        hashed, weights = {}, session.checkpoints.weights(selection, config.average.section)
        for member, ref in enumerate(selection.with_base):
            known = {name: value for shard in hashes for name, value in shard[member].items()}
            tensors = tensors_in(weights[member])
            unshared = {name: tensor for name, tensor in tensors.items() if name not in known}
            known |= Digests().of_tensors(unshared)
            hashed[ref] = dataclasses.replace(ref, digest=combine(tensors, known))
        gathered: dict[str, StoredTensor] = {}
        for shard in shards:
            stored = session.checkpoints.open(f"models:/{mailbox}/{shard.file}")
            gathered |= zip(shard.names, tensors_in(weights_of(stored, None)).values(), strict=True)
        yield plan.with_results(gathered), selection.map_refs(hashed.__getitem__)
