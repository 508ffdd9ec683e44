"""Giving a base and its fine-tunes one vocabulary, where some of them only appended tokens.

A model that lacks a token gets the mean row of the inputs that have it. So that row is no
difference from the base, and a merge neither shrinks it nor mixes it with an untrained row.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from avgtasks.engine import base_alignment, live, names, vocabularies
from avgtasks.engine.base_alignment import ModelTensors
from avgtasks.engine.lora.substitution import substituted
from avgtasks.engine.model_folders import has_vocabulary, with_files_of
from avgtasks.engine.values import read_box
from avgtasks.errors import MismatchError
from avgtasks.formats.boxes import Box
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.tensors import StoredTensor
from avgtasks.utils.lazy import torch


def with_one_vocabulary(
    models: Sequence[Checkpoint], base: Checkpoint
) -> tuple[list[Checkpoint], Checkpoint]:
    """Return the inputs and the base, each with a row for every token that any input appended.

    They are returned as they are if there is no such token, or if that cannot be known.
    """
    everyone = [*models, base]
    are_described = all(each.config and has_vocabulary(each) for each in everyone)
    if not are_described or not any(
        vocabularies.token_difference(m, base.sidecars) for m in models
    ):
        return list(models), base
    tokens = [vocabularies.tokens_in(each.sidecars) for each in everyone]
    # Of equals, the newest.
    fullest, most = max(
        reversed(list(zip(models, tokens, strict=False))), key=lambda pair: len(pair[1])
    )
    if len(most) <= len(tokens[-1]) or tokens[-1].items() - most.items():
        return list(models), base  # the merge names the difference
    for model, own in zip(models, tokens, strict=False):
        if difference := vocabularies.row_difference(own, most, shared_only=True):
            raise MismatchError(
                f"{model.name} and {fullest.name} have added different tokens: {difference.text}. "
                "Give both one tokenizer and one order of rows first."
            )

    counts = [max(own, default=-1) + 1 for own in tokens]
    tensors = [_tensors_of(each) for each in everyone]
    longest = _tensors_of(fullest)
    pairs = [base_alignment.counterparts(longest, own, {}) for own in tensors]
    new: list[dict[StoredTensor, StoredTensor]] = [{} for _ in everyone]
    for name, tensor in longest.tensors.items():
        if not (names.has_token_rows(name) and tensor.shape[:1] >= (max(counts),)):
            continue
        tables = [
            own.tensors.get(paired.get(name, ""))
            for own, paired in zip(tensors, pairs, strict=True)
        ]
        tail = _new_rows(tensor, tables, counts)
        for table, count, replaced in zip(tables, counts, new, strict=True):
            if table and table.unbroken and (count, table.shape) != (max(counts), tensor.shape):
                replaced[table] = _extended(table, count, tail[count - min(counts) :])
    *inputs, base = (
        _with_vocabulary_of(fullest, substituted(each, replaced))
        if count < max(counts) or replaced
        else each
        for each, replaced, count in zip(everyone, new, counts, strict=True)
    )
    return inputs, base


def _tensors_of(checkpoint: Checkpoint) -> ModelTensors:
    return ModelTensors(checkpoint, base_alignment.floats_in(names.weights_of(checkpoint, None)))


def _new_rows(
    longest: StoredTensor, tables: Sequence[StoredTensor | None], counts: Sequence[int]
) -> np.ndarray:
    """Return the rows from the first appended token on. Any padding is the longest table's."""
    first = min(counts)
    rows = _rows_of(longest, first, longest.shape[0])
    sums, having = np.zeros_like(rows), np.zeros(len(rows))
    for table, count in zip(tables, counts, strict=True):
        if table and first < count <= table.shape[0]:
            sums[: count - first] += _rows_of(table, first, count)
            having[: count - first] += 1
    known = having > 0
    rows[known] = (sums[known].T / having[known]).T
    return rows


def _rows_of(tensor: StoredTensor, start: int, end: int) -> np.ndarray:
    width, shape = tensor.elements // tensor.shape[0], (end - start, *tensor.shape[1:])
    box = Box((start, *(0 for _ in shape[1:])), shape, shape[0] * width, start * width)
    return np.array(read_box(tensor, box), dtype=np.float64).reshape(shape)


def _extended(table: StoredTensor, count: int, rows: np.ndarray) -> StoredTensor:
    """Return a table's first `count` rows, and then some others."""
    (own,) = table.views
    tail = live.InMemory("the added tokens")(torch.from_numpy(rows).to(live.to_torch(table.dtype)))
    corner = (count, *(0 for _ in table.shape[1:]))
    views = [own._replace(shape=(count, *table.shape[1:])), tail.views[0]._replace(corner=corner)]
    return StoredTensor(table.dtype, (count + len(rows), *table.shape[1:]), views)


def _with_vocabulary_of(fullest: Checkpoint, model: Checkpoint) -> Checkpoint:
    """Return a model with another's tokenizer, and its size of vocabulary in the config."""
    sizes = {k: v for k, v in (fullest.config or {}).items() if k in ("vocab_size", "text_config")}
    return with_files_of(dataclasses.replace(model, config=(model.config or {}) | sizes), fullest)
