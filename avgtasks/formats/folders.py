"""Reading a folder as one checkpoint: each file in its tree is a part, or has another role."""

import dataclasses
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from avgtasks.errors import DamagedError, InputError, MismatchError, listing
from avgtasks.formats import dcp, file_types, filenames, huggingface, pt2
from avgtasks.formats.checkpoint import ROOT, Checkpoint, Opener, SectionPath, Weight
from avgtasks.formats.file_types import FileRole, examine
from avgtasks.formats.tensors import StoredTensor
from avgtasks.storage.source import Folder
from avgtasks.storage.walk import walk


def read(root: Folder) -> Checkpoint:
    """Index every weight file, Hugging Face folder and distributed checkpoint in a tree."""
    tree = _Tree()
    for prefix, folder in walk(root, tree.subfolders):
        tree.add(prefix, folder)
    return tree.as_checkpoint(root)


class _Tree:
    """The parts and the other files that have been found so far, by their paths from the root."""

    def __init__(self) -> None:
        self._parts: dict[str, Checkpoint] = {}
        self._openers: dict[str, Opener] = {}
        self._others: dict[FileRole, list[str]] = defaultdict(list)

    def subfolders(self, prefix: str, folder: Folder) -> list[str]:
        """The subfolders to look into."""
        names = [name for name in folder.folders if not name.startswith((".", "__pycache__"))]
        if not huggingface.is_hub(folder):
            return names
        self._others[FileRole.STALE] += [
            f"{prefix}{n}/" for n in names if huggingface.is_trainers_copy(n)
        ]
        return [name for name in names if not huggingface.is_trainers_copy(name)]

    def add(self, prefix: str, folder: Folder) -> None:
        """Take in the files of one folder."""
        roles = self._add_whole_folder(prefix.rstrip("/"), folder)
        part = self._parts.get(prefix.rstrip("/"))
        sidecars = {}
        for name in folder.files:
            if name in roles:
                found: Checkpoint | FileRole | None = roles[name]
            else:
                found = None if name.startswith(".") else self._examine(folder, name)
            self._openers[prefix + name] = functools.partial(folder.file, name)
            if isinstance(found, Checkpoint):
                self._parts[prefix + name] = found
            elif found:
                self._others[found].append(prefix + name)
            if found is FileRole.SIDECAR:
                sidecars[name] = self._openers[prefix + name]
        if part:
            part.sidecars = sidecars

    def _add_whole_folder(self, path: str, folder: Folder) -> dict[str, FileRole | None]:
        """Add the part that a folder's files make together, if any.

        Returns the role of each file that this settles: None for those of the part.
        """
        if pieces := dcp.own_files(folder):
            is_state = path != ROOT and filenames.is_training_state(path.rpartition("/")[2])
            if is_state or not (part := dcp.read(folder)).sections:
                return dict.fromkeys(pieces, FileRole.TRAINING_STATE)
            self._parts[path] = part
            return dict.fromkeys(pieces)
        if not huggingface.is_hub(folder):
            huggingface.require_whole_sets(folder)
            return {}
        if not (
            part := huggingface.read(folder)
        ).sections:  # the names mislead, so go by the content
            return {}
        self._parts[path] = part
        copies = [name for name in folder.files if huggingface.is_copy(name)]
        return dict.fromkeys(copies, FileRole.STALE) | dict.fromkeys(huggingface.own_files(part))

    def _examine(self, folder: Folder, name: str) -> Checkpoint | FileRole:
        try:
            return examine(folder, name)
        except InputError as error:
            # Shards or quantised weights need not stop the whole model that they lie beside.
            is_sound = not isinstance(error, DamagedError)
            if (
                is_sound
                and ROOT in self._parts
                and file_types.looks_like_checkpoint(folder.file(name))
            ):
                return FileRole.STALE
            raise

    def as_checkpoint(self, root: Folder) -> Checkpoint:
        """The checkpoint that all of this makes. It has no sections if there are no weights."""
        parts = dict(self._parts)
        # A sampler may save a file of integers, and a trainer may export each checkpoint.
        self._set_aside(parts, lambda part: not _has_floats(part), FileRole.ARRAYS)
        self._set_aside(parts, lambda part: part.format == pt2.FORMAT, FileRole.STALE)
        tree = Checkpoint(root.name, "folder", {}, [])
        if not parts:
            self._explain_stale()
        elif list(parts) == [ROOT]:
            tree = dataclasses.replace(parts[ROOT], passed_over=[])
        else:
            tree = with_parts(tree, parts)
        for path, part in parts.items():
            label = f"{path}: " if len(parts) > 1 and path != ROOT else ""
            tree.passed_over += [label + name for name in part.passed_over]
        tree.passed_over += self._others[FileRole.ARRAYS]
        tree.left_out = self._others[FileRole.STALE]
        tree.sidecars = self._with_role(FileRole.SIDECAR) | self._with_role(FileRole.ARRAYS)
        tree.training_state = self._with_role(FileRole.TRAINING_STATE)
        return tree

    def _set_aside(
        self,
        parts: dict[str, Checkpoint],
        is_doubtful: Callable[[Checkpoint], bool],
        role: FileRole,
    ) -> None:
        """Give doubtful files a role instead of a place among the parts, unless all are such."""
        paths = [p for p, part in parts.items() if p in self._openers and is_doubtful(part)]
        if len(paths) < len(parts):
            self._others[role] += paths
            for path in paths:
                del parts[path]

    def _with_role(self, role: FileRole) -> dict[str, Opener]:
        return {path: self._openers[path] for path in self._others[role]}

    def _explain_stale(self) -> None:
        """Where the only weights are in a format that we do not read, raise the error for that."""
        for path in self._others[FileRole.STALE]:
            if filenames.has_weight_suffix(path):
                file_types.read_file(self._openers[path]())


def _has_floats(part: Checkpoint) -> bool:
    return any(
        isinstance(weight, StoredTensor)
        and (weight.dtype.is_floating_point or weight.dtype.is_complex)
        for section in part.sections.values()
        for weight in section.values()
    )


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
