"""Tied weights that only some inputs store under both names."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from avgtasks.engine import names
from avgtasks.engine.digests import first_values, tensors_in
from avgtasks.engine.statistics import Statistics
from avgtasks.engine.values import are_identical, is_constant, sample
from avgtasks.formats.checkpoint import Checkpoint, Weight, parsing
from avgtasks.formats.safetensors_file import TIES
from avgtasks.formats.sections import words
from avgtasks.formats.tensors import StoredTensor

_TIED_WORDS = set("emb embed embedding embeddings wte shared head predictions".split())


class Twins:
    """Finds which of some `candidates` a weight of one input is tied to."""

    def __init__(
        self, checkpoint: Checkpoint, weights: Mapping[str, Weight], candidates: Collection[str]
    ) -> None:
        self._tensors, self._declared = tensors_in(weights), _declares_tie(checkpoint)
        self._by_shape: dict[object, list[str]] = defaultdict(list)
        self._by_identity: dict[object, list[str]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            if name in candidates:
                self._by_shape[tensor.shape].append(name)
                self._by_identity[tensor.identity()].append(name)

    def of(self, name: str) -> list[str]:
        """The candidates that share this weight's storage, or else those that it is a copy of."""
        if (tensor := self._tensors.get(name)) is None:
            return []
        if sharing := self._by_identity.get(tensor.identity()):
            return sharing
        alike = self._by_shape[tensor.shape]
        # Other layers may be equal by chance: norms and biases start from constants.
        if len(tensor.shape) != 2 and not (name.endswith("bias") and len(alike) == 1):
            return []
        return [
            other
            for other in alike
            if _layer(name) != _layer(other)  # else they are one layer of two models
            and (_are_named_as_tied(name, other) or (len(alike) == 1 and not is_constant(tensor)))
            and self._is_copy(tensor, self._tensors[other])
        ]

    def _is_copy(self, a: StoredTensor, b: StoredTensor) -> bool:
        if self._declared:  # a sample will do; transformers unties a head that differs
            first, second = sample(a), sample(b)
            if first is not None and second is not None:
                return np.array_equal(first, second)
        return are_identical([a, b])


def _layer(name: str) -> str:
    return ".".join(name.split(".")[-2:])


def _are_named_as_tied(a: str, b: str) -> bool:
    """Whether one of two weights is called an embedding or a head."""
    return bool(words(f"{_layer(a)} {_layer(b)}") & _TIED_WORDS)


def _declares_tie(checkpoint: Checkpoint) -> bool | None:
    declared: bool | None = (checkpoint.config or {}).get("tie_word_embeddings")
    return declared


def implied(
    checkpoints: Sequence[Checkpoint], named: Sequence[Mapping[str, Weight]]
) -> dict[str, str]:
    """For each name that only some inputs store, the name that it is tied to in all of those."""
    partial = set().union(*named)
    everywhere = partial.intersection(*named)
    partial -= everywhere
    if not partial:
        return {}
    inputs = [
        (checkpoint, weights, Twins(checkpoint, weights, everywhere))
        for checkpoint, weights in zip(checkpoints, named, strict=True)
    ]
    ties = {}
    for name in sorted(partial):
        if any(name not in weights and _declares_tie(c) is False for c, weights, _ in inputs):
            continue
        first, *others = (twins.of(name) for _, weights, twins in inputs if name in weights)
        if agreed := [twin for twin in first if all(twin in found for found in others)]:
            ties[name] = agreed[0]
    return ties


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
                joined.sort(key=lambda member: (not names.is_embedding(member), member))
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
    embeddings = {t.shape for n, t in last.items() if names.is_embedding(n) and len(t.shape) == 2}
    shapes = embeddings | {shape[:1] for shape in embeddings}
    by_shape = defaultdict(list)
    for name, *_ in by_storage.values():
        shape = last[name].shape
        if shape in embeddings or (shape in shapes and names.is_token_head(name)):
            by_shape[shape].append(name)
    for alike in (group for group in by_shape.values() if len(group) > 1):
        by_start = defaultdict(list)
        for name in alike:
            by_start[_start(last[name], statistics)].append(name)
        for group in by_start.values():
            is_named = len(group) > 1 and any(map(names.has_token_rows, group))
            if is_named and not is_constant(last[group[0]]):
                yield group


def _start(tensor: StoredTensor, statistics: Statistics) -> bytes:
    return statistics.remember(("start", tensor.identity()), lambda: first_values([tensor]))
