"""Finding a model's other copies in a checkpoint, such as the raw weights beside their EMA."""

from collections.abc import Iterator, Mapping

from avgtasks.engine import names
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.key_prefixes import find_under_prefixes
from avgtasks.engine.tied_weights import group_by_storage
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint, SectionPath
from avgtasks.formats.sections import COPY_WORDS, words
from avgtasks.formats.tensors import StoredTensor

Tensors = Mapping[str, StoredTensor]


def copies_of(own: Tensors, path: SectionPath, checkpoint: Checkpoint) -> Iterator[Tensors]:
    """Yield each other copy of the section at `path`, with its tensors under that section's names.

    `own` has the section's tensors. Raises if a copy's tensors cannot be paired with them.
    """
    own_storage = {tensor.identity() for tensor in own.values()}
    for other, weights in checkpoint.sections.items():
        tensors = {k: t for k, t in tensors_in(weights).items() if t.identity() not in own_storage}
        if by_name := list(_copies_by_name(own, path, tensors, other)):
            yield from by_name
            continue
        encloses_own = other == path[: len(other)]
        is_separate_top_level = not other and len(tensors) == len(weights)
        is_separate = is_separate_top_level or not encloses_own
        if tensors and is_separate and _are_copies(path, own, other, tensors):
            yield _pair_by_position(own, tensors, f"{'.'.join(other)!r} in {checkpoint.name}")


def _copies_by_name(
    own: Tensors, path: SectionPath, tensors: Tensors, other: SectionPath
) -> Iterator[Tensors]:
    """Yield the copies in the section `other` that have the same names, under any prefix."""
    by_key = dict(zip(names.clean_keys(tensors), tensors.values(), strict=True))
    parameter_count = len(_parameters(own))
    for prefix, found in find_under_prefixes(own, by_key).items():
        same_name = {name: by_key[prefix + name] for name in sorted(found)}
        copy = {name: t for name, t in same_name.items() if t.shape == own[name].shape}
        copy_path = (*other, prefix.removesuffix(".")) if prefix else other
        # In one state dict, a critic or a frozen reference has the same keys too. So a copy
        # there needs a word such as "ema" to set it apart.
        is_in_same_state_dict = other == path[:-1]
        if is_in_same_state_dict and _copy_words(path) == _copy_words(copy_path):
            continue
        has_most_parameters = len(copy) > parameter_count / 2
        if has_most_parameters and _are_copies(path, own, copy_path, copy):
            yield copy


def _are_copies(path: SectionPath, own: Tensors, other: SectionPath, theirs: Tensors) -> bool:
    return path != other and names.are_copies(path, other, {path: {**own}, other: {**theirs}})


def _copy_words(path: SectionPath) -> set[str]:
    return words(" ".join(path)) & COPY_WORDS


def _pair_by_position(own: Tensors, tensors: Tensors, where: str) -> Tensors:
    """Pair the parameters in their order, as an EMA that keeps a list or renames its keys does."""
    ours, theirs = _parameters(own), _parameters(tensors)
    if [t.shape for t in ours.values()] != [t.shape for t in theirs.values()]:
        raise InputError(
            f"{where} is another copy of the model, but its tensors cannot be paired with the "
            "chosen section's. An evaluator that reads it would not see the average. In a recipe, "
            "use evaluate.function; for `avgtasks average`, leave out --section."
        )
    return dict(zip(ours, theirs.values(), strict=True))


def _parameters(tensors: Tensors) -> dict[str, StoredTensor]:
    """Return the tensors that may be parameters. A tied one counts once."""
    learned = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.dtype.is_floating_point and tensor.shape and not names.is_running_statistic(name)
    }
    return {first: learned[first] for first, *_ in group_by_storage(learned)}
