"""One average, computed in shards on machines that share no disk."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from avgtasks.engine import digests, loop, outputs
from avgtasks.engine.names import weights_of
from avgtasks.engine.plan import Job, Plan
from avgtasks.formats.tensors import StoredTensor
from avgtasks.recipe import Recipe
from avgtasks.records import Ref, Selection
from avgtasks.stages import fetching
from avgtasks.stages.searching import Spread
from avgtasks.storage.scratch import workspace
from avgtasks.tracking import artifacts, results

_FEWEST_SHARDS = 16
_LARGEST_SHARD_BYTES = 2 * 2**30


@dataclasses.dataclass(frozen=True)
class Shard:
    mailbox: str
    file: str
    names: tuple[str, ...]


def _split(plan: Plan) -> list[list[str]]:
    """Neighbouring weights go together, and tied ones always do."""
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


def average_shard(recipe: Recipe, selection: Selection, shard: Shard) -> list[dict[str, str]]:
    """Leave a shard's average in the mailbox. Returns its tensors' hashes in each input."""
    refs = selection.checkpoints
    with workspace.in_use(), artifacts.reading():
        plan = fetching.plan_for(recipe, refs).only(shard.names)
        inputs = [digests.tensors_in(fetching.named_weights(recipe, ref)) for ref in refs]
        inputs = [{name: own[name] for name in shard.names if name in own} for own in inputs]
        seen = digests.Digests(tensor for own in inputs for tensor in own.values())
        file = workspace.new_folder() / shard.file
        weights = [ref.weight for ref in refs]
        outputs.write(plan, weights, file, "bare torch", loop.Pass(digests=seen))
        results.upload_model(shard.mailbox, file.parent)
        return [seen.of_tensors(own) for own in inputs]


@contextmanager
def computed_in_shards(
    recipe: Recipe, selection: Selection, plan: Plan, spread: Spread
) -> Iterator[tuple[Plan, Sequence[Ref]]]:
    """A plan that only gathers the shards, and the inputs with their digests."""
    with results.mailbox(recipe.registry.experiment) as mailbox:
        shards = [Shard(mailbox, f"{i}.pt", tuple(names)) for i, names in enumerate(_split(plan))]
        hashes = spread(average_shard, selection, shards)
        refs = []
        for member, ref in enumerate(selection.checkpoints):
            known = {name: value for shard in hashes for name, value in shard[member].items()}
            own = digests.tensors_in(fetching.named_weights(recipe, ref))
            known |= digests.Digests().of_tensors({n: t for n, t in own.items() if n not in known})
            refs.append(dataclasses.replace(ref, digest=digests.combine(own, known)))
        gathered: dict[str, StoredTensor] = {}
        for shard in shards:
            stored = artifacts.open_checkpoint(f"models:/{mailbox}/{shard.file}")
            gathered |= zip(
                shard.names, digests.tensors_in(weights_of(stored, None)).values(), strict=True
            )
        yield plan.with_results(gathered), refs
