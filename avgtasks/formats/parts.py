"""A checkpoint that is a tree of files, as one set of weights made from its parts."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from avgtasks.errors import InputError, MismatchError, listing
from avgtasks.formats import filenames
from avgtasks.formats.checkpoint import ROOT, Checkpoint, SectionPath, Weight

FORMAT = "folder of parts"


def with_parts(tree: Checkpoint, parts: Mapping[str, Checkpoint]) -> Checkpoint:
    """The tree with these parts, and with the weights and the description that follow from them.

    A lone part lends the tree its sections, so its weights are named as if it were given itself.
    """
    members = list(parts.values())
    lone = members[0] if len(members) == 1 else None
    model = lone or parts.get(ROOT)
    steps = (part.optimizer_step for part in members if part.optimizer_step is not None)
    return dataclasses.replace(
        tree,
        parts=dict(parts),
        format=model.format if model else FORMAT,
        sections=lone.sections if lone else _sections(parts),
        sources=[source for part in members for source in part.sources],
        verified=all(part.verified for part in members),
        counters={name: count for part in members for name, count in part.counters.items()},
        find_optimizer_step=lambda: max(steps, default=None),
        # Training on from an average may leave a frozen part as we wrote it.
        is_average=all(part.is_average for part in members),
        metadata=lone.metadata if lone else {},
        pickled=lone.pickled if lone else None,
        distributed=lone.distributed if lone else None,
        shards={
            tensor: f"{path}/{file}".lstrip("/")
            for path, part in parts.items()
            for tensor, file in part.shards.items()
        },
        config=model.config if model else None,
        adapter_config=model.adapter_config if model else None,
    )


def section_paths(parts: Mapping[str, Checkpoint]) -> dict[str, SectionPath]:
    """The path that each part's sections start with: its own, without a suffix such as `.pt`."""
    names = {path: path for path in parts} | _names_of_sets(parts)
    uses = Counter(map(filenames.stem, set(names.values())))
    root = parts[ROOT].sections if ROOT in parts else {}
    taken = {_first_word(key) for inner, weights in root.items() for key in (*inner, *weights)}
    found: dict[str, SectionPath] = {}
    for path, name in names.items():
        stem = filenames.stem(name)
        if path == ROOT:
            found[path] = ()
        elif _first_word(stem) in taken:  # its weights' names could clash with the root model's
            found[path] = (f"./{name}",)
        else:
            found[path] = tuple((stem if uses[stem] == 1 else name).split("/"))
    return found


def _names_of_sets(parts: Mapping[str, Checkpoint]) -> dict[str, str]:
    """One name for the files `x-1-of-N` to `x-N-of-N`, if they share out one state dict's keys."""
    sets = defaultdict(list)
    for shard in filter(None, map(filenames.SHARD.fullmatch, parts)):
        sets[shard["before"] + shard["after"]].append(shard.string)
    names: dict[str, str] = {}
    for name, paths in sets.items():
        keys = [
            key for path in paths for section in parts[path].sections.values() for key in section
        ]
        if len(set(keys)) == len(keys) and name not in parts:
            names |= dict.fromkeys(paths, name)
    return names


def _first_word(name: str) -> str:
    return name.partition(".")[0].partition("/")[0]


def _sections(parts: Mapping[str, Checkpoint]) -> dict[SectionPath, dict[str, Weight]]:
    sections: dict[SectionPath, dict[str, Weight]] = {}
    for path, start in section_paths(parts).items():
        for inner_path, weights in parts[path].sections.items():
            # A part's own wrapper (`model`) is no part of the weights' names.
            is_wrapper = len(parts[path].sections) == 1
            section = sections.setdefault(start if is_wrapper else (*start, *inner_path), {})
            if twice := section.keys() & weights.keys():
                raise InputError(
                    f"{parts[path].name} and another part would both have a weight called "
                    f"{min(twice)!r}. Rename one of the files."
                )
            section |= weights
    return sections


def require_same_parts(checkpoints: Sequence[Checkpoint]) -> None:
    """Raise if two trees have their weights at different paths. A suffix makes no difference."""
    *older, newest = checkpoints
    expected = _paths_by_section(newest)
    for other in older:
        found = _paths_by_section(other)
        if not (found and expected) or len(found) == len(expected) == 1:
            continue  # their keys will tell
        for having, lacking, own, theirs in (
            (newest, other, expected, found),
            (other, newest, found, expected),
        ):
            if missing := [path or "the top folder" for s, path in own.items() if s not in theirs]:
                raise MismatchError(
                    f"{having.name} has weights in {listing(missing)}, and {lacking.name} has "
                    "none there that can be read. Leave out the checkpoint that differs, or "
                    "average what matches with --keys common."
                )


def _paths_by_section(checkpoint: Checkpoint) -> dict[SectionPath, str]:
    parts = checkpoint.parts or ({ROOT: checkpoint} if checkpoint.shards else {})
    return {start: path for path, start in section_paths(parts).items()}


def left_out_notices(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """The notice, if one is needed, that names the weights which no output gets."""
    *older, newest = checkpoints
    paths = list(newest.left_out)
    kinds = {re.sub(r"\d+", "", path) for path in paths}  # `global_step9` speaks for `global_step8`
    others = (path for found in older for path in found.left_out)
    paths += dict.fromkeys(path for path in others if re.sub(r"\d+", "", path) not in kinds)
    if not paths:
        return []
    return [f"Left out, as other copies of weights or in another format: {listing(paths, 20)}."]
