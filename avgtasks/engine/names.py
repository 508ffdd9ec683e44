"""One flat name for each weight, the same whatever wrapper or container it was saved in."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping

from avgtasks.errors import InputError, listing, suggestion
from avgtasks.formats.checkpoint import Checkpoint, SectionPath, Weight
from avgtasks.formats.sections import CONTAINERS, COPY_WORDS, words
from avgtasks.formats.tensors import StoredTensor

Sections = dict[SectionPath, dict[str, Weight]]
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


def clean_keys(keys: Collection[str]) -> list[str]:
    """The keys without what torch.compile and DataParallel add."""
    cleaned = [_COMPILED.sub("", key) if "_orig_mod" in key else key for key in keys]
    while cleaned and all(key.startswith("module.") for key in cleaned):
        cleaned = [key.removeprefix("module.") for key in cleaned]
    return cleaned


def section_names(checkpoint: Checkpoint) -> list[str]:
    """The dotted name of each section, as messages show it."""
    return [".".join(path) or "(top level)" for path in checkpoint.sections]


def matching(checkpoint: Checkpoint, section: str) -> Sections:
    """The sections at or below a dotted name; outer containers may be left out."""
    for skipped in range(max(map(len, checkpoint.sections))):
        found = {
            path: weights
            for path, weights in checkpoint.sections.items()
            if f"{'.'.join(path[skipped:])}.".startswith(f"{section}.")
        }
        if found:
            return found
    # A section may also be a prefix of keys, as `net` is in a LightningModule's `state_dict`.
    inside: Sections = {}
    for path, weights in checkpoint.sections.items():
        prefix = f"{section}.".removeprefix("".join(f"{part}." for part in path))
        below = {k.removeprefix(prefix): w for k, w in weights.items() if k.startswith(prefix)}
        if below:
            inside[*path, prefix[:-1]] = below
    return inside


def chosen_sections(checkpoint: Checkpoint, section: str | None, *, bare_ok: bool) -> Sections:
    """The sections that a name selects, or all of them for None.

    With `bare_ok`, a bare state dict stands for any section.
    """
    if section is None:
        return checkpoint.sections
    if found := matching(checkpoint, section):
        return found
    if bare_ok and list(checkpoint.sections) == [()]:
        return checkpoint.sections
    known = section_names(checkpoint)
    raise InputError(
        f"{checkpoint.name} has no section {section!r}. "
        f"Choose one of: {listing(known)}.{suggestion(section, known)}"
    )


def named_weights(sections: Sections, name: str) -> dict[str, Weight]:
    """The sections' weights by flat name, without the path that all the sections share.

    The result may be a section itself, so it must not be changed.
    """
    shared = len(os.path.commonprefix(list(sections)))
    named: dict[str, Weight] = {}
    for path, weights in sections.items():
        if len(sections) == 1 and clean_keys(weights) == list(weights):
            return weights
        prefix = "".join(f"{part}." for part in path[shared:])
        for key, weight in zip(clean_keys(weights), weights.values(), strict=True):
            if named.setdefault(prefix + key, weight) is not weight:
                raise InputError(
                    f"{name} has two weights called {prefix + key!r}. "
                    "Choose a section, or save one of them under another name."
                )
    return named


def weights_of(checkpoint: Checkpoint, section: str | None) -> dict[str, Weight]:
    """A checkpoint's weights by flat name, from one section or from all."""
    return named_weights(chosen_sections(checkpoint, section, bare_ok=True), checkpoint.name)


def require_one_model(sections: Sections, name: str) -> None:
    """Raise if two sections are copies of one model, since a bare output has room for one."""
    for a, b in itertools.combinations(sections, 2):
        if are_copies(a, b, sections):
            first, second = (".".join(path) or "(top level)" for path in (a, b))
            raise InputError(
                f"{name} holds two copies of one model, {first!r} and {second!r}. "
                "Say which to use with --section NAME (in a recipe, average.section)."
            )


def are_copies(a: SectionPath, b: SectionPath, sections: Sections) -> bool:
    """Whether two sections are copies of one model, rather than parts of it."""
    shared = len(os.path.commonprefix([a, b]))
    marks = [words(" ".join(path[shared:])) & COPY_WORDS for path in (a, b)]
    if marks[0] != marks[1]:
        # An EMA twin may rename its keys and leave the buffers out; its shapes give it away.
        fewer, more = sorted((_shapes(sections[a]), _shapes(sections[b])), key=Counter.total)
        return 2 * (fewer & more).total() > fewer.total()
    is_the_model = any(path[shared:] and path[shared] in CONTAINERS for path in (a, b))
    return is_the_model and set(clean_keys(sections[a])) == set(clean_keys(sections[b]))


def _shapes(weights: Mapping[str, Weight]) -> Counter[tuple[int, ...]]:
    return Counter(w.shape for w in weights.values() if isinstance(w, StoredTensor))


_EMBEDDING_WORDS = set("emb embed embedding embeddings wte shared".split())
_TOKEN_WORDS = set("tok token tokens word words vocab lm mlm predictions".split())
_POSITION_WORDS = set("pos position positions positional wpe patch type".split())
_HEAD_WORDS = set(
    "head heads classifier classification cls class score logits fc out output outputs qa".split()
)
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var", "moving_variance")


def _layer_words(name: str) -> set[str]:
    return words(" ".join(name.split(".")[-2:]))


def is_embedding(name: str) -> bool:
    """Whether it is called a table of tokens' vectors."""
    found = _layer_words(name)
    return bool(found & _EMBEDDING_WORDS) and not found & (_POSITION_WORDS | {"out", "head"})


def is_token_head(name: str) -> bool:
    """Whether it is called the layer that scores each token, which is often tied."""
    found = words(" ".join(name.split(".")[-3:]))
    if is_embedding(name) or found & {"classifier", "classification"}:
        return False
    return {"embed", "out"} <= found or bool(found & _TOKEN_WORDS)


def has_token_rows(name: str) -> bool:
    """Whether its rows stand for tokens."""
    return is_embedding(name) or is_token_head(name)


def is_head(name: str) -> bool:
    """Whether it is called an output layer, and lies in no numbered block."""
    parts = name.split(".")
    return bool(words(name) & _HEAD_WORDS) and not any(part.isdigit() for part in parts[1:-2])


def is_running_statistic(name: str) -> bool:
    """Whether it is a norm layer's mean or variance of its inputs."""
    return name.endswith(_STATISTICS)
