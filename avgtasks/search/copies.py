"""Finding a model's other copies in a checkpoint, such as the raw weights beside their EMA."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from avgtasks.engine import names
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.names import is_running_statistic
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint, SectionPath
from avgtasks.formats.sections import COPY_WORDS, words
from avgtasks.formats.tensors import StoredTensor

Tensors = Mapping[str, StoredTensor]


def copies_of(own: Tensors, path: SectionPath, checkpoint: Checkpoint) -> Iterator[Tensors]:
    """Each other copy of the section at `path`, with its tensors under that section's names.

    Raises if there is a copy whose tensors cannot be paired with the section's.
    """
    taken = {tensor.identity() for tensor in own.values()}
    for other, weights in checkpoint.sections.items():
        tensors = {k: t for k, t in tensors_in(weights).items() if t.identity() not in taken}
        by_name = []
        for prefix, copy in _by_prefix(own, tensors).items():
            place = (*other, prefix) if prefix else other
            # Beside it in one state dict, a critic or a frozen reference has the same keys too.
            is_marked = other != path[:-1] or _copy_words(path) != _copy_words(place)
            is_whole = 2 * len(copy) > len(_learned(own))
            if is_whole and is_marked and _are_rivals(path, own, place, copy):
                by_name.append(copy)
        yield from by_name
        is_beside = other != path[: len(other)] or (not other and len(tensors) == len(weights))
        if tensors and is_beside and not by_name and _are_rivals(path, own, other, tensors):
            yield _by_position(own, tensors, f"{'.'.join(other)!r} in {checkpoint.name}")


def _are_rivals(path: SectionPath, own: Tensors, other: SectionPath, theirs: Tensors) -> bool:
    return path != other and names.are_rivals(path, other, {path: {**own}, other: {**theirs}})


def _copy_words(path: SectionPath) -> set[str]:
    return words(" ".join(path)) & COPY_WORDS


def _by_prefix(own: Tensors, tensors: Tensors) -> dict[str, dict[str, StoredTensor]]:
    """The tensors whose names end in one of ours, grouped by what comes before that."""
    found: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for key, tensor in zip(names.clean_keys(tensors), tensors.values(), strict=True):
        parts = key.split(".")
        for cut in range(len(parts)):
            if (name := ".".join(parts[cut:])) in own and own[name].shape == tensor.shape:
                found[".".join(parts[:cut])][name] = tensor
    return found


def _by_position(own: Tensors, tensors: Tensors, where: str) -> Tensors:
    """Pair the parameters in their order, as an EMA that keeps a list or renames its keys does."""
    ours, theirs = _learned(own), _learned(tensors)
    if [t.shape for t in ours.values()] != [t.shape for t in theirs.values()]:
        raise InputError(
            f"{where} is another copy of the model, but its tensors cannot be paired with the "
            "chosen section's. An evaluator that reads it would not see the average. In a recipe, "
            "use evaluate.function; for `avgtasks average`, leave out --section."
        )
    return dict(zip(ours, theirs.values(), strict=True))


def _learned(tensors: Tensors) -> dict[str, StoredTensor]:
    """The tensors that may be parameters. A tied one counts once."""
    first: dict[object, str] = {}
    for name, tensor in tensors.items():
        if tensor.dtype.is_floating_point and tensor.shape and not is_running_statistic(name):
            first.setdefault(tensor.identity(), name)
    return {name: tensors[name] for name in first.values()}
