"""Finding, for each weight of a fine-tune, the tensor of the base that it started from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from avgtasks.engine import names
from avgtasks.engine.key_prefixes import pair_names
from avgtasks.engine.tied_weights import declared_in_config, group_by_storage
from avgtasks.errors import MismatchError, listing
from avgtasks.formats.checkpoint import Checkpoint, Weight
from avgtasks.formats.sections import is_extra_state
from avgtasks.formats.tensors import StoredTensor

Tensors = Mapping[str, StoredTensor]
# A base must match this share of the tensors of the smaller side, and of the inputs' elements.
# They are low because a fine-tune may add large parts, or keep only a part of its base.
_FEWEST_TENSORS = 0.25
_FEWEST_ELEMENTS = 0.02
_RIGHT_BASE = "Give the model that the inputs were fine-tuned from as the base."


def base_weights(base: Checkpoint, section: str | None) -> dict[str, Weight]:
    """Return a base's weights by flat name: those of the section if it has that, and else all."""
    chosen = names.matching(base, section) if section else None
    return names.named_weights(chosen or base.sections, base.name)


def floats_in(weights: Mapping[str, Weight]) -> dict[str, StoredTensor]:
    """Return the tensors that a merge can apply to."""
    return {
        name: weight
        for name, weight in weights.items()
        if isinstance(weight, StoredTensor) and weight.elements and not is_extra_state(name)
        if weight.dtype.is_floating_point or weight.dtype.is_complex
    }


@dataclass
class ModelTensors:
    """A checkpoint, and those of its tensors that take part in a merge."""

    checkpoint: Checkpoint
    tensors: Tensors

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}


def model_tensors(checkpoint: Checkpoint, section: str | None = None) -> ModelTensors:
    return ModelTensors(checkpoint, floats_in(base_weights(checkpoint, section)))


def counterparts(
    model: ModelTensors, base: ModelTensors, tied: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """Map each of a model's weights that the base has to the base's name, whatever their shapes.

    `tied` has, for each name, all the names of that weight. They get one counterpart.
    """
    direct = pair_names(model.shapes, base.shapes, base.checkpoint.name)
    pairs = {}
    for name in model.tensors:
        if found := [direct[twin] for twin in tied.get(name, [name]) if twin in direct]:
            pairs[name] = found[0]
    unused = base.tensors.keys() - pairs.values()
    for name in [name for name in model.tensors if name not in pairs]:
        if twin := find_tied_counterpart(name, model.tensors[name].shape, base, unused):
            pairs |= dict.fromkeys(tied.get(name, [name]), twin)
    return pairs


def find_tied_counterpart(
    name: str, shape: tuple[int, ...], base: ModelTensors, unused: set[str]
) -> str | None:
    """Return the base's name for a token head or embedding that it stores under another name.

    `unused` has the base's names that no weight of the model is paired with yet.
    """
    if len(shape) != 2:
        return None
    same_shape = {other: tensor for other, tensor in base.tensors.items() if tensor.shape == shape}
    # transformers calls some heads `lm_head` in memory, and `embed_out` on disk.
    heads = list(filter(_is_lm_head, same_shape))
    if _is_lm_head(name) and len(heads) == 1:
        return heads[0]
    if declared_in_config(base.checkpoint) is False:
        return None

    def may_be_tied(other: str) -> bool:
        embedding, head = (name, other) if names.is_embedding(name) else (other, name)
        is_head = names.is_token_head(head) or names.is_head(head)
        if not (names.is_embedding(embedding) and is_head):
            return False
        # Without a config, the only sign of a tie is that each side has one of the two names.
        has_config = base.checkpoint.config is not None
        return other in unused or (has_config and names.is_token_head(name))

    groups = group_by_storage({n: tensor for n, tensor in same_shape.items() if may_be_tied(n)})
    return groups[0][0] if len(groups) == 1 else None


def _is_lm_head(name: str) -> bool:
    return name.endswith(("lm_head.weight", "embed_out.weight"))


def align(
    model: ModelTensors, base: ModelTensors, tied: Mapping[str, Sequence[str]], *, strict: bool
) -> dict[str, str]:
    """Map each of a model's weights to the base's name for it. Raises if the base does not fit.

    A head with another number of rows is new, and is left out. Unless `strict`, so is any tensor of
    another shape. Another size of vocabulary is always refused.
    """
    pairs = counterparts(model, base, tied)
    misfits = [
        name for name, other in pairs.items() if not _fits(model.tensors[name], base.tensors[other])
    ]

    def described(name: str) -> str:
        own, other = model.tensors[name], base.tensors[pairs[name]]
        return (
            f"{name!r} is {own.dtype.name} {own.shape} in {model.checkpoint.name}, and "
            f"{other.dtype.name} {other.shape} in the base, {base.checkpoint.name}"
        )

    def differs_only_in_rows(name: str) -> bool:
        own, other = model.tensors[name].shape, base.tensors[pairs[name]].shape
        return own != other and own[1:] == other[1:]

    resized = list(filter(differs_only_in_rows, misfits))
    vocab_size = (base.checkpoint.config or {}).get("vocab_size")
    for name in resized:
        has_row_per_token = base.tensors[pairs[name]].shape[:1] == (vocab_size,)
        if names.has_token_rows(name) or (has_row_per_token and not names.is_head(name)):
            raise MismatchError(
                f"The vocabularies differ: {described(name)}. No row is cut or made up, even for "
                "padding. Resize the embeddings to one vocabulary first."
            )
    new_heads = _heads_among(resized, model.tensors)
    if strict and (wrong := [name for name in misfits if name not in new_heads]):
        more = f" Others that differ: {listing(wrong[1:], 4)}." if wrong[1:] else ""
        raise MismatchError(f"{described(wrong[0])}.{more} {_RIGHT_BASE}")
    for name in misfits:
        del pairs[name]
    _require_enough(pairs, model, base)
    return pairs


def unmatched(
    ours: Tensors, theirs: Tensors, pairs: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Return the names of the weights that only a model has, and those that only its base has."""
    used = {theirs[name].identity() for name in pairs.values()}
    new = [name for name in ours if name not in pairs and not names.is_running_statistic(name)]
    return new, [name for name, tensor in theirs.items() if tensor.identity() not in used]


def both_have_more(new: Sequence[str], dropped: Sequence[str]) -> bool:
    """Whether each side has weights that the other lacks, besides the heads for their tasks."""

    def is_in_body(name: str) -> bool:
        return not (names.is_head(name) or names.is_token_head(name) or "pooler" in name)

    return any(map(is_in_body, new)) and any(map(is_in_body, dropped))


def _fits(a: StoredTensor, b: StoredTensor) -> bool:
    """Whether one tensor can be subtracted from the other."""
    return (a.shape, a.dtype.is_complex) == (b.shape, b.dtype.is_complex)


def _heads_among(resized: Sequence[str], tensors: Tensors) -> set[str]:
    """Return the output layers among the tensors that differ only in their number of rows.

    A layer with another name counts if it is the only one, and has a bias, unlike an embedding.
    """
    modules = {name.rpartition(".")[0] for name in resized}
    if len(modules) == 1 and f"{min(modules)}.bias".lstrip(".") in tensors:
        return set(resized)
    return set(filter(names.is_head, resized))


def _require_enough(pairs: Mapping[str, str], model: ModelTensors, base: ModelTensors) -> None:
    """Raise if so little matches that the base must be another model."""
    matched = sum(model.tensors[name].elements for name in pairs)
    elements = sum(tensor.elements for tensor in model.tensors.values())
    fewest = max(1, _FEWEST_TENSORS * min(len(model.tensors), len(base.tensors)))
    if len(pairs) < fewest or matched < _FEWEST_ELEMENTS * elements:
        lacking = (name for name in model.tensors if name not in pairs)
        raise MismatchError(
            f"The base, {base.checkpoint.name}, matches {len(pairs)} of the {len(model.tensors)} "
            f"weights of {model.checkpoint.name}. It lacks {listing(lacking, 3)}, and has "
            f"{listing(base.tensors, 3)}. {_RIGHT_BASE}"
        )
