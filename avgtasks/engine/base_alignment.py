"""Finding, for each weight of a fine-tune, the tensor of the base that it started from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from avgtasks.engine import names
from avgtasks.engine.key_prefixes import pair_names
from avgtasks.errors import MismatchError, listing
from avgtasks.formats.checkpoint import Checkpoint, Weight
from avgtasks.formats.sections import is_extra_state
from avgtasks.formats.tensors import StoredTensor

Tensors = Mapping[str, StoredTensor]
# A base must match this share of the tensors of the smaller side, and of the inputs' elements.
_FEWEST_TENSORS, _FEWEST_ELEMENTS = 0.25, 0.02
_RIGHT_BASE = "Give the model that the inputs were fine-tuned from as the base."


def base_weights(base: Checkpoint, section: str | None) -> dict[str, Weight]:
    """A base's weights by flat name: the section's if it has that section, and else all."""
    chosen = names.matching(base, section) if section else None
    return names.named_weights(chosen or base.sections, base.name)


def floats_in(weights: Mapping[str, Weight]) -> dict[str, StoredTensor]:
    """The tensors that a merge can apply to."""
    return {
        name: weight
        for name, weight in weights.items()
        if isinstance(weight, StoredTensor) and weight.elements and not is_extra_state(name)
        if weight.dtype.is_floating_point or weight.dtype.is_complex
    }


@dataclass
class Side:
    """A checkpoint, and those of its tensors that are lined up."""

    checkpoint: Checkpoint
    tensors: Tensors


def counterparts(model: Side, base: Side, tied: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The base's name for each of a model's weights that it has, whatever their shapes.

    `tied` has, for each name, all the names of that weight. They get one counterpart.
    """
    shapes = ({name: t.shape for name, t in side.tensors.items()} for side in (model, base))
    direct = pair_names(next(shapes), next(shapes), base.checkpoint.name)
    pairs = {}
    for name in model.tensors:
        if found := [direct[twin] for twin in tied.get(name, [name]) if twin in direct]:
            pairs[name] = found[0]
    unused = base.tensors.keys() - pairs.values()
    for name in [name for name in model.tensors if name not in pairs]:
        if twin := stored_once(name, model.tensors[name].shape, base, unused):
            pairs |= dict.fromkeys(tied.get(name, [name]), twin)
    return pairs


def stored_once(name: str, shape: tuple[int, ...], base: Side, unused: set[str]) -> str | None:
    """The name under which the base has a token head or embedding that it lacks by this name."""
    config = base.checkpoint.config
    # transformers calls some heads otherwise in memory than on disk, as `lm_head` and `embed_out`.
    heads = [other for other, t in base.tensors.items() if t.shape == shape and _is_lm_head(other)]
    if len(shape) == 2 and _is_lm_head(name) and len(heads) == 1:
        return heads[0]
    if len(shape) != 2 or (config is not None and config.get("tie_word_embeddings") is False):
        return None

    def is_twin(other: str) -> bool:
        embedding, head = (name, other) if names.is_embedding(name) else (other, name)
        if not (
            names.is_embedding(embedding) and (names.is_token_head(head) or names.is_head(head))
        ):
            return False
        # Without a config, the only sign of a tie is that each side has one of the two names.
        return other in unused or (config is not None and names.is_token_head(name))

    twins = [other for other, t in base.tensors.items() if t.shape == shape and is_twin(other)]
    return twins[0] if len({base.tensors[other].identity() for other in twins}) == 1 else None


def _is_lm_head(name: str) -> bool:
    return name.endswith(("lm_head.weight", "embed_out.weight"))


def line_up(
    model: Side, base: Side, tied: Mapping[str, Sequence[str]], *, strict: bool
) -> dict[str, str]:
    """Like `counterparts`, without new heads. Raises if the base does not fit.

    Unless `strict`, any tensor of another shape counts as new, except a vocabulary's.
    """
    pairs = counterparts(model, base, tied)
    misfits = [
        name for name, other in pairs.items() if not fits(model.tensors[name], base.tensors[other])
    ]

    def described(name: str) -> str:
        own, other = model.tensors[name], base.tensors[pairs[name]]
        return (
            f"{name!r} is {own.dtype.name} {own.shape} in {model.checkpoint.name}, and "
            f"{other.dtype.name} {other.shape} in the base, {base.checkpoint.name}"
        )

    resized = [
        name
        for name in misfits
        if model.tensors[name].shape[1:] == base.tensors[pairs[name]].shape[1:]
        and model.tensors[name].shape != base.tensors[pairs[name]].shape
    ]
    tokens = (base.checkpoint.config or {}).get("vocab_size")
    for name in resized:
        is_table = base.tensors[pairs[name]].shape[:1] == (tokens,) and not names.is_head(name)
        if is_table or names.has_token_rows(name):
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


def fits(a: StoredTensor, b: StoredTensor) -> bool:
    """Whether one tensor can be taken from the other."""
    return (a.shape, a.dtype.is_complex) == (b.shape, b.dtype.is_complex)


def _heads_among(resized: Sequence[str], tensors: Tensors) -> set[str]:
    """Of the tensors that differ only in their number of rows, those of output layers.

    A layer with another name counts if it is the only one, and has a bias, unlike an embedding.
    """
    modules = {name.rpartition(".")[0] for name in resized}
    if len(modules) == 1 and f"{min(modules)}.bias".lstrip(".") in tensors:
        return set(resized)
    return set(filter(names.is_head, resized))


def _require_enough(pairs: Mapping[str, str], model: Side, base: Side) -> None:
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
