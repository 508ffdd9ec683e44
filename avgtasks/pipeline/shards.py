"""Computing one average on a cluster, in shards, without a shared disk.

Each worker averages some of the tensors, and uploads them to a temporary logged model in MLflow,
the mailbox. The flow then gathers them from there.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from avgtasks.engine import loop, outputs
from avgtasks.engine.digests import Digests, combine, tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.engine.plan import Job, Plan
from avgtasks.engine.tied_weights import group_by_storage
from avgtasks.formats.checkpoint import Weight
from avgtasks.formats.tensors import StoredTensor
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import Selection
from avgtasks.tracking.results import Results

# Prepares a worker once, and yields the function that handles one item there: a shard or a mix.
WorkerSetup = Callable[
    [Session, AverageConfig, Selection], AbstractContextManager[Callable[[Any], Any]]
]
# Yields the function that sends a batch of items to the workers, and returns the results in order.
Dispatcher = Callable[
    [WorkerSetup, Selection], AbstractContextManager[Callable[[Sequence[Any]], list[Any]]]
]
# The hash of each of a shard's tensors, in each input and then in the base.
Hashes = list[dict[str, str]]
# Shards are many enough to keep a cluster busy, and small enough for a worker's disk.
_FEWEST_SHARDS = 16
_LARGEST_SHARD_BYTES = 2 * 2**30


@dataclasses.dataclass(frozen=True)
class Shard:
    """The names of some weights, and the file in the mailbox that their average goes to."""

    mailbox: str
    file: str
    names: tuple[str, ...]


def _split(plan: Plan) -> list[list[str]]:
    """Return the names in each shard. Neighbouring weights go together, and tied ones must."""
    jobs = [entry for entry in plan.entries.values() if isinstance(entry, Job)]
    tensors = {job.name: job.tensors[-1] for job in jobs}
    groups = group_by_storage(tensors)
    total = sum(tensors[group[0]].nbytes for group in groups)
    target = min(total / _FEWEST_SHARDS, _LARGEST_SHARD_BYTES)
    shards: list[list[str]] = []
    filled = target
    for group in groups:
        if filled >= target:
            shards.append([])
            filled = 0
        shards[-1] += group
        filled += tensors[group[0]].nbytes
    return shards


def _tensors_read_by(
    plan: Plan, weights: Sequence[Mapping[str, Weight]]
) -> list[dict[str, StoredTensor]]:
    """Return each input's tensors that go into a plan, under that input's own names for them."""
    jobs = [entry for entry in plan.entries.values() if isinstance(entry, Job)]
    in_base = [plan.in_base[job.name] for job in jobs if job.name in plan.in_base]
    in_checkpoints = [tensor for job in jobs for tensor in job.tensors]
    read = {tensor.identity() for tensor in (*in_base, *in_checkpoints)}
    return [
        {name: t for name, t in tensors_in(named).items() if t.identity() in read}
        for named in weights
    ]


@contextmanager
def average_shard(
    session: Session, config: AverageConfig, selection: Selection
) -> Iterator[Callable[[Shard], Hashes]]:
    """Prepare a worker, and yield the function that averages and uploads one shard."""

    def average(shard: Shard) -> Hashes:
        with session.downloading():
            plan = session.workspace.plan(selection, config.average.options).only(shard.names)
            weights = session.workspace.weights(selection, config.average.section)
            inputs = _tensors_read_by(plan, weights)
            digests = Digests(tensor for tensors in inputs for tensor in tensors.values())
            file = session.scratch.new_folder() / shard.file
            outputs.write(plan, file, "entries", loop.Pass(digests=digests))
            results = Results(session.connection, config.register.experiment)
            results.upload_model(shard.mailbox, file.parent)
            file.unlink()
            return [digests.of_tensors(tensors) for tensors in inputs]

    yield average


@contextmanager
def average_in_shards(
    session: Session, config: AverageConfig, selection: Selection, plan: Plan, dispatch: Dispatcher
) -> Iterator[tuple[Plan, Selection]]:
    """Have the cluster compute the shards.

    Yield a plan that only gathers them, and the selection with its digests.
    """
    with Results(session.connection, config.register.experiment).mailbox() as mailbox:
        shards = [Shard(mailbox, f"{i}.pt", tuple(names)) for i, names in enumerate(_split(plan))]
        with dispatch(average_shard, selection) as average:
            hashes: list[Hashes] = average(shards)
        hashed = _with_digests(session, config, selection, hashes)
        gathered: dict[str, StoredTensor] = {}
        for shard in shards:
            stored = session.workspace.open(f"models:/{mailbox}/{shard.file}")
            gathered |= zip(shard.names, tensors_in(weights_of(stored, None)).values(), strict=True)
        yield plan.with_results(gathered), hashed


def _with_digests(
    session: Session, config: AverageConfig, selection: Selection, by_shard: Sequence[Hashes]
) -> Selection:
    """Combine the workers' hashes into each input's digest. What no shard read is hashed here."""
    weights = session.workspace.weights(selection, config.average.section)
    hashed = {}
    for position, ref in enumerate(selection.with_base):
        hashes = {name: value for shard in by_shard for name, value in shard[position].items()}
        tensors = tensors_in(weights[position])
        unread = {name: tensor for name, tensor in tensors.items() if name not in hashes}
        hashes |= Digests().of_tensors(unread)
        hashed[ref] = dataclasses.replace(ref, digest=combine(tensors, hashes))
    return selection.map_refs(hashed.__getitem__)
