"""Tied weights: several names for one parameter, such as a token embedding and the output head.

Formats record a tie in different ways. A torch file stores the tensor once under both names, and
safetensors stores either two copies or only one of the names. Each question has one function:

- Which names share their bytes? `group_by_storage`, or `group_by_memory` for live tensors.
- Which ties does a checkpoint declare? `listed_in_metadata` and `declared_in_config`.
- Which stored weight stands in for a name that some inputs lack? `implied_ties` and `TieFinder`.
- Which names must a merge treat as one weight? `group_across_inputs`.
- Which results are computed and stored only once? `repeated_results` and `have_same_result`.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from avgtasks.engine.digests import first_values, tensors_in
from avgtasks.engine.jobs import Job
from avgtasks.engine.names import has_token_rows, is_embedding, is_token_head
from avgtasks.engine.statistics import Statistics
from avgtasks.engine.values import are_identical, is_constant, sample
from avgtasks.formats.checkpoint import Checkpoint, Weight, parsing
from avgtasks.formats.safetensors_file import TIES
from avgtasks.formats.sections import words
from avgtasks.formats.tensors import StoredTensor
from avgtasks.utils.lazy import torch

# Words in the names of the layers that models usually tie.
_TIED_WORDS = set("emb embed embedding embeddings wte shared head predictions".split())


def group_by_storage(tensors: Mapping[str, StoredTensor]) -> list[list[str]]:
    """Return the names, grouped by the stored bytes that they refer to. No data is read.

    Every name is in exactly one group. Groups and their members keep the order of `tensors`.
    """
    return _group(tensors, lambda name: tensors[name].identity())


def group_by_memory(state: Mapping[str, Any]) -> list[list[str]]:
    """Return the keys of a live state dict, grouped as `group_by_storage` groups stored ones."""

    def memory_of(key: str) -> object:
        value = state[key]
        if isinstance(value, torch.Tensor) and value.numel():
            return value.device, value.data_ptr(), value.shape, value.stride()
        return key  # extra state and empty tensors are tied to nothing

    return _group(state, memory_of)


def _group(names: Iterable[str], key_of: Callable[[str], object]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key_of(name)].append(name)
    return list(groups.values())


def listed_in_metadata(checkpoint: Checkpoint, names: Container[str]) -> list[tuple[str, str]]:
    """Return the pairs of `names` that avgtasks recorded as tied when it wrote this checkpoint.

    The second of a pair is the name that came first in the file. Another tool may have changed the
    values and kept the metadata, so compare the values before relying on a pair.
    """
    with parsing(checkpoint.name):
        pairs = json.loads(checkpoint.metadata.get(TIES, "{}")).items()
        return [(name, first) for name, first in pairs if name in names and first in names]


def declared_in_config(checkpoint: Checkpoint) -> bool | None:
    """Return whether a Hugging Face config ties the head to the embedding, or None if unstated."""
    config = checkpoint.config or {}
    # A model of text and images may say it for its language model alone.
    stated = (each.get("tie_word_embeddings") for each in (config, config.get("text_config") or {}))
    declared: bool | None = max((each for each in stated if each is not None), default=None)
    return declared


def implied_ties(
    checkpoints: Sequence[Checkpoint], named: Sequence[Mapping[str, Weight]]
) -> dict[str, str]:
    """Map each name that only some inputs store to the name that all of those tie it to.

    `named` has each checkpoint's weights by name. Names without such a tie are left out.
    """
    in_any = set().union(*named)
    in_all = in_any.intersection(*named)
    if in_any == in_all:
        return {}
    inputs = list(zip(checkpoints, named, strict=True))
    finders = [(weights, TieFinder(checkpoint, weights, in_all)) for checkpoint, weights in inputs]
    ties = {}
    for name in sorted(in_any - in_all):
        lacking = (checkpoint for checkpoint, weights in inputs if name not in weights)
        if any(declared_in_config(checkpoint) is False for checkpoint in lacking):
            continue
        first, *others = (finder.tied_to(name) for weights, finder in finders if name in weights)
        if agreed := [twin for twin in first if all(twin in found for found in others)]:
            ties[name] = agreed[0]
    return ties


class TieFinder:
    """A search among one checkpoint's `candidates` for those that another weight is tied to."""

    def __init__(
        self, checkpoint: Checkpoint, weights: Mapping[str, Weight], candidates: Collection[str]
    ) -> None:
        self._tensors = tensors_in(weights)
        self._is_tie_declared = declared_in_config(checkpoint)
        self._candidates = candidates
        groups = group_by_storage(self._tensors)
        self._sharing_storage = {name: group for group in groups for name in group}
        self._candidates_by_shape: dict[object, list[str]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            if name in candidates:
                self._candidates_by_shape[tensor.shape].append(name)

    def tied_to(self, name: str) -> list[str]:
        """Return the candidates that share a weight's storage, or else those that are its copy."""
        tensor = self._tensors.get(name)
        if tensor is None:
            return []
        if sharing := [other for other in self._sharing_storage[name] if other in self._candidates]:
            return sharing
        same_shape = self._candidates_by_shape[tensor.shape]
        return [
            other
            for other in same_shape
            if self._would_a_copy_be_a_tie(name, other, is_only_match=len(same_shape) == 1)
            and self._is_copy(tensor, self._tensors[other])
        ]

    def _would_a_copy_be_a_tie(self, name: str, other: str, *, is_only_match: bool) -> bool:
        """Whether equal values would be no accident. Norms and biases start from constants."""
        tensor = self._tensors[name]
        is_matrix = len(tensor.shape) == 2
        is_lone_bias = name.endswith("bias") and is_only_match
        if not (is_matrix or is_lone_bias):
            return False
        if _layer_name(name) == _layer_name(other):  # the same layer of two models
            return False
        if words(f"{_layer_name(name)} {_layer_name(other)}") & _TIED_WORDS:
            return True
        return is_only_match and not is_constant(tensor)

    def _is_copy(self, a: StoredTensor, b: StoredTensor) -> bool:
        # A declared tie needs only a sample, since transformers unties a head that differs.
        if self._is_tie_declared:
            first, second = sample(a), sample(b)
            if first is not None and second is not None:
                return np.array_equal(first, second)
        return are_identical([a, b])


def _layer_name(name: str) -> str:
    """Return the last two parts of a name, such as `lm_head.weight`."""
    return ".".join(name.split(".")[-2:])


def group_across_inputs(
    tensors: Mapping[str, Sequence[StoredTensor]], newest: Checkpoint, statistics: Statistics
) -> dict[str, list[str]]:
    """Map each name to all the names that are tied to it in every input, itself included.

    `tensors` has each name's tensor in each input. Copies are read to confirm them. A group starts
    with the embedding, which is the name that a file keeps if it keeps only one.
    """

    def are_same(a: StoredTensor, b: StoredTensor) -> bool:
        both = frozenset((a.identity(), b.identity()))
        return len(both) == 1 or statistics.remember(("same", both), lambda: are_identical([a, b]))

    in_newest = {name: per_input[-1] for name, per_input in tensors.items()}
    groups = {name: [name] for name in tensors}
    for first, *others in _possible_ties(in_newest, newest, statistics):
        for name in others:
            is_joined_already = groups[name] is groups[first]
            if is_joined_already or len(tensors[name]) != len(tensors[first]):
                continue
            if all(map(are_same, tensors[first], tensors[name])):
                joined = groups[first] + groups[name]
                joined.sort(key=lambda member: (not is_embedding(member), member))
                groups |= dict.fromkeys(joined, joined)
    return groups


def _possible_ties(
    tensors: Mapping[str, StoredTensor], checkpoint: Checkpoint, statistics: Statistics
) -> Iterator[Sequence[str]]:
    """Yield groups of names that share storage, are listed as tied, or look like copies."""
    by_storage = group_by_storage(tensors)
    yield from by_storage
    yield from listed_in_metadata(checkpoint, tensors)

    def start_of(name: str) -> bytes:
        read = functools.partial(first_values, [tensors[name]])
        return statistics.remember(("start", tensors[name].identity()), read)

    # Only token tables and their biases count as copies. Other layers may be equal by chance.
    table_shapes = {t.shape for n, t in tensors.items() if is_embedding(n) and len(t.shape) == 2}
    bias_shapes = {shape[:1] for shape in table_shapes}
    candidates = []
    for name, *_ in by_storage:
        shape = tensors[name].shape
        if shape in table_shapes or (shape in bias_shapes and is_token_head(name)):
            candidates.append(name)
    for same_shape in _group(candidates, lambda name: tensors[name].shape):
        if len(same_shape) == 1:
            continue
        for same_start in _group(same_shape, start_of):
            may_be_tied = len(same_start) > 1 and any(map(has_token_rows, same_start))
            if may_be_tied and not is_constant(tensors[same_start[0]]):
                yield same_start


def repeated_results(jobs: Mapping[str, Job]) -> dict[str, str]:
    """Map each name whose result is tied to that of an earlier name, to the earlier name.

    Two results are tied if the newest input shares their storage, and their values will be equal.
    """
    repeated = {}
    for first, *others in group_by_storage({name: job.tensors[-1] for name, job in jobs.items()}):
        distinct = [first]
        for name in others:
            equal = (earlier for earlier in distinct if have_same_result(jobs[name], jobs[earlier]))
            if (twin := next(equal, None)) is None:
                distinct.append(name)
            else:
                repeated[name] = twin
    return repeated


def have_same_result(a: Job, b: Job) -> bool:
    """Whether two jobs do the same arithmetic on the same values.

    Some formats store a tied tensor twice, so this may have to read and compare two copies.
    """
    if (a.rule, a.coefficients, a.merging) != (b.rule, b.coefficients, b.merging):
        return False
    pairs = zip(a.tensors, b.tensors, strict=True)
    return all(are_identical(pair, trust_crcs=False) for pair in pairs)
