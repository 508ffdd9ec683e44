"""The names that stand for one weight in every input, however each file stores it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from avgtasks.engine.digests import first_values
from avgtasks.engine.lineup import roles
from avgtasks.engine.statistics import Statistics
from avgtasks.engine.values import are_identical, is_constant
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.safetensors_file import TIES
from avgtasks.formats.tensors import StoredTensor

Tensors = Mapping[str, Sequence[StoredTensor]]


def groups(tensors: Tensors, newest: Checkpoint, statistics: Statistics) -> dict[str, list[str]]:
    """For each name, the names of its weight. The first is the one that a file keeps if only one.

    `tensors` has each name's tensor in each input. Copies are read to confirm them.
    """

    def are_same(a: StoredTensor, b: StoredTensor) -> bool:
        both = frozenset((a.identity(), b.identity()))
        return len(both) == 1 or statistics.remember(("same", both), lambda: are_identical([a, b]))

    found = {name: [name] for name in tensors}
    for first, *others in _suspected(tensors, newest, statistics):
        for name in others:
            is_new = found[name] is not found[first] and len(tensors[name]) == len(tensors[first])
            if is_new and all(map(are_same, tensors[first], tensors[name])):
                joined = found[first] + found[name]
                joined.sort(key=lambda member: (not roles.is_embedding(member), member))
                found |= dict.fromkeys(joined, joined)
    return found


def _suspected(tensors: Tensors, newest: Checkpoint, statistics: Statistics) -> Iterator[list[str]]:
    """Names that share storage in the newest, that it lists as tied, or that look like copies."""
    last = {name: own[-1] for name, own in tensors.items()}
    by_storage = defaultdict(list)
    for name, tensor in last.items():
        by_storage[tensor.identity()].append(name)
    yield from by_storage.values()
    with parsing(newest.name):
        listed = json.loads(newest.metadata.get(TIES, "{}")).items()
        yield from ([a, b] for a, b in listed if a in last and b in last)

    # Other layers may be equal by chance, as norms and biases start from constants.
    embeddings = {t.shape for n, t in last.items() if roles.is_embedding(n) and len(t.shape) == 2}
    shapes = embeddings | {shape[:1] for shape in embeddings}
    by_shape = defaultdict(list)
    for name, *_ in by_storage.values():
        shape = last[name].shape
        if shape in embeddings or (shape in shapes and roles.is_token_head(name)):
            by_shape[shape].append(name)
    for alike in (names for names in by_shape.values() if len(names) > 1):
        by_start = defaultdict(list)
        for name in alike:
            by_start[_start(last[name], statistics)].append(name)
        for names in by_start.values():
            is_named = len(names) > 1 and any(map(roles.has_token_rows, names))
            if is_named and not is_constant(last[names[0]]):
                yield names


def _start(tensor: StoredTensor, statistics: Statistics) -> bytes:
    return statistics.remember(("start", tensor.identity()), lambda: first_values([tensor]))
