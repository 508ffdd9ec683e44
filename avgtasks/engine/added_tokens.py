"""Giving a base and its fine-tunes one vocabulary, where some of them only appended tokens.

A model that lacks a token gets the mean row of the inputs that have it. So that row is no
difference from the base, and a merge neither shrinks it nor mixes it with an untrained row.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from avgtasks.engine import base_alignment, live, names, vocabularies
from avgtasks.engine.base_alignment import model_tensors
from avgtasks.engine.lora.substitution import substituted
from avgtasks.engine.model_folders import has_vocabulary, with_files_of
from avgtasks.engine.values import read_box
from avgtasks.errors import MismatchError
from avgtasks.formats.boxes import Box
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.tensors import StoredTensor
from avgtasks.utils.lazy import torch


@dataclasses.dataclass(eq=False)
class _Member:
    """An input or the base, with its tokens and its tensors that get other rows."""

    model: Checkpoint
    tokens: vocabularies.Rows
    replaced: dict[StoredTensor, StoredTensor] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def count(self) -> int:
        """The number of rows that stand for its tokens. Any further ones are padding."""
        return max(self.tokens, default=-1) + 1


def with_one_vocabulary(
    models: Sequence[Checkpoint], base: Checkpoint
) -> tuple[list[Checkpoint], Checkpoint]:
    """Return the inputs and the base, each with a row for every token that any input appended.

    They are returned as they are if there is no such token, or if that cannot be known.
    """
    are_described = all(each.config and has_vocabulary(each) for each in (*models, base))
    if not (are_described and any(vocabularies.token_difference(m, base.sidecars) for m in models)):
        return list(models), base
    members = [_Member(each, vocabularies.tokens_in(each.sidecars)) for each in (*models, base)]
    fullest = max(reversed(members[:-1]), key=lambda member: member.count)  # of equals, the newest
    if fullest.count <= members[-1].count or members[-1].tokens.items() - fullest.tokens.items():
        return list(models), base  # the merge names the difference
    for member in members:
        if found := vocabularies.row_difference(member.tokens, fullest.tokens, shared_only=True):
            raise MismatchError(
                f"{member.model.name} and {fullest.model.name} have added different tokens: "
                f"{found.text}. Give both one tokenizer and one order of rows first."
            )
    _add_rows(members, fullest)
    result = [
        _with_vocabulary_of(fullest.model, substituted(each.model, each.replaced))
        for each in members
    ]
    return result[:-1], result[-1]


def _add_rows(members: Sequence[_Member], fullest: _Member) -> None:
    """Fill in `replaced`, for each tensor that has a row for each token."""
    longest, first = model_tensors(fullest.model), min(member.count for member in members)
    tables: dict[str, dict[_Member, StoredTensor]] = {
        name: {}
        for name, tensor in longest.tensors.items()
        if names.has_token_rows(name) and tensor.shape and tensor.shape[0] >= fullest.count
    }
    for member in members:
        own = model_tensors(member.model)
        for name, other in base_alignment.counterparts(longest, own, {}).items():
            if name in tables:
                tables[name][member] = own.tensors[other]
    for name, by_member in tables.items():
        rows = _new_rows(longest.tensors[name], by_member, first)
        for member, table in by_member.items():
            if (member.count, table.shape) == (fullest.count, longest.tensors[name].shape):
                continue
            if not table.unbroken or table.shape[0] < member.count:
                raise MismatchError(
                    f"{member.model.name} lacks tokens that {fullest.model.name} has added, and "
                    f"its {name!r} cannot be given more rows. Make it a Hugging Face folder first."
                )
            member.replaced[table] = _extended(table, member.count, rows[member.count - first :])


def _new_rows(
    longest: StoredTensor, tables: Mapping[_Member, StoredTensor], first: int
) -> np.ndarray:
    """Return the mean of each row from `first` on. Padding stays as it is in `longest`."""
    rows = _rows_of(longest, first, longest.shape[0])
    sums, having = np.zeros_like(rows), np.zeros(len(rows))
    for member, table in tables.items():
        if first < member.count <= table.shape[0]:
            sums[: member.count - first] += _rows_of(table, first, member.count)
            having[: member.count - first] += 1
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
