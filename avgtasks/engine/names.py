"""The names of weights: one flat name for each, and what kind of layer a name suggests.

A flat name is the same whatever wrapper or container the weight was saved in. A section is one
state dict within a checkpoint, such as `state_dict` or `ema`.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping

from avgtasks.engine.digests import tensors_in
from avgtasks.errors import InputError, listing, suggestion
from avgtasks.formats.checkpoint import Checkpoint, SectionPath, Weight
from avgtasks.formats.sections import CONTAINERS, COPY_WORDS, words
from avgtasks.formats.tensors import StoredTensor

Sections = dict[SectionPath, dict[str, Weight]]
# What torch.compile inserts, at the start of a key or after a dot.
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")

_EMBEDDING_WORDS = set("emb embed embedding embeddings wte shared".split())
_TOKEN_WORDS = set("tok token tokens word words vocab lm mlm predictions".split())
_POSITION_WORDS = set("pos position positions positional wpe patch type".split())
_HEAD_WORDS = set(
    "head heads classifier classification cls class score logits fc out output outputs qa".split()
)
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var", "moving_variance")


def clean_keys(keys: Collection[str]) -> list[str]:
    """Return the keys without the prefixes that torch.compile and DataParallel add."""
    cleaned = [_COMPILED.sub("", key) if "_orig_mod" in key else key for key in keys]
    while cleaned and all(key.startswith("module.") for key in cleaned):
        cleaned = [key.removeprefix("module.") for key in cleaned]
    return cleaned


def section_names(checkpoint: Checkpoint) -> list[str]:
    """Return the dotted name of each section, as messages show it."""
    return [".".join(path) or "(top level)" for path in checkpoint.sections]


def matching(checkpoint: Checkpoint, section: str) -> Sections:
    """Return the sections at or below a dotted name, which may leave out outer containers."""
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
    return inside or _copy_as_section(checkpoint, section)


def _copy_as_section(checkpoint: Checkpoint, section: str) -> Sections:
    """Return the model with the copies below a dotted name in the place of its own weights.

    A copy such as `ema_optimizer.state.fc.weight.ema_params` must have its weight's name in its
    path. Buffers and frozen weights have no copy, and stay the model's.
    """
    copies = {k: t for k, t in checkpoint.copies.items() if f".{section}." in f".{k}."}
    for weights in checkpoint.sections.values() if copies else ():
        model = dict(zip(clean_keys(weights), weights.values(), strict=True))
        named = {_name_within(key, model): tensor for key, tensor in copies.items()}
        shapes = {name: weight.shape for name, weight in tensors_in(model).items()}
        if len(named) == len(copies) and all(shapes.get(n) == t.shape for n, t in named.items()):
            return {(section,): model | named}
    return {}


def _name_within(key: str, names: Collection[str]) -> str:
    """Return the longest run of a dotted key's parts that is one of the names, or ""."""
    parts = _COMPILED.sub("", key).split(".")
    spans = itertools.combinations(range(len(parts) + 1), 2)
    runs = (".".join(parts[start:end]) for start, end in spans)
    return max((run for run in runs if run in names), key=len, default="")


def chosen_sections(checkpoint: Checkpoint, section: str | None, *, bare_ok: bool) -> Sections:
    """Return the sections that a name selects, or all of them for None. Raises if there is none.

    With `bare_ok`, a bare state dict stands for any section.
    """
    if section is None:
        return checkpoint.sections
    if found := matching(checkpoint, section):
        return found
    if bare_ok and list(checkpoint.sections) == [()]:
        return checkpoint.sections
    known = section_names(checkpoint)
    if any(f".{section}." in f".{key}." for key in checkpoint.copies):
        raise InputError(
            f"In {checkpoint.name}, the tensors in {section!r} do not say which weights they are. "
            "Leave out the section and write the whole checkpoint, in which they are averaged too."
        )
    raise InputError(
        f"{checkpoint.name} has no section {section!r}. "
        f"Choose one of: {listing(known)}.{suggestion(section, known)}"
    )


def named_weights(sections: Sections, name: str) -> dict[str, Weight]:
    """Return the sections' weights by flat name, without the path that all the sections share.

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
    """Return a checkpoint's weights by flat name, from one section or from all."""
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
    own_paths = a[shared:], b[shared:]
    a_words, b_words = (words(" ".join(path)) & COPY_WORDS for path in own_paths)
    if a_words != b_words:
        # An EMA may rename its keys and leave the buffers out, but most of its shapes still match.
        fewer, more = sorted((_shapes(sections[a]), _shapes(sections[b])), key=Counter.total)
        return (fewer & more).total() > fewer.total() / 2
    is_whole_model = any(path and path[0] in CONTAINERS for path in own_paths)
    return is_whole_model and set(clean_keys(sections[a])) == set(clean_keys(sections[b]))


def _shapes(weights: Mapping[str, Weight]) -> Counter[tuple[int, ...]]:
    return Counter(w.shape for w in weights.values() if isinstance(w, StoredTensor))


def _layer_words(name: str) -> set[str]:
    return words(" ".join(name.split(".")[-2:]))


def is_embedding(name: str) -> bool:
    """Whether a name is that of a token embedding."""
    found = _layer_words(name)
    return bool(found & _EMBEDDING_WORDS) and not found & (_POSITION_WORDS | {"out", "head"})


def is_token_head(name: str) -> bool:
    """Whether a name is that of the layer that scores each token, which is often tied."""
    found = words(" ".join(name.split(".")[-3:]))
    if is_embedding(name) or found & {"classifier", "classification"}:
        return False
    is_embed_out = {"embed", "out"} <= found  # GPT-NeoX's name for its head
    return is_embed_out or bool(found & _TOKEN_WORDS)


def has_token_rows(name: str) -> bool:
    """Whether a name is that of a tensor whose rows stand for tokens."""
    return is_embedding(name) or is_token_head(name)


def is_head(name: str) -> bool:
    """Whether a name is that of an output layer of the whole model."""
    is_in_numbered_block = any(part.isdigit() for part in name.split(".")[1:-2])
    return bool(words(name) & _HEAD_WORDS) and not is_in_numbered_block


def is_running_statistic(name: str) -> bool:
    """Whether a name is that of a norm layer's running mean or variance."""
    return name.endswith(_STATISTICS)
