"""Reading a folder as one checkpoint.

Each weight file, Hugging Face folder and sharded checkpoint in it is a part, and the parts make
one set of weights together. Every other file has a `FileRole`.
"""

import dataclasses
import functools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from avgtasks.errors import DamagedError, InputError, MismatchError, listing
from avgtasks.formats import dcp, file_types, filenames, huggingface, pt2, ranks
from avgtasks.formats.checkpoint import ROOT, Checkpoint, Opener, SectionPath, Weight
from avgtasks.formats.file_types import FileRole, examine
from avgtasks.formats.tensors import StoredTensor
from avgtasks.storage.source import Folder
from avgtasks.storage.walk import walk

FORMAT = "folder of parts"


def read(root: Folder, without: Collection[str] = ()) -> Checkpoint:
    """Return the checkpoint that the parts in and below a folder make, `without` some paths."""
    contents = _FolderContents(without)
    for prefix, folder in walk(root, contents.subfolders, enter_twice=True):
        contents.add(prefix, folder)
    return contents.as_checkpoint(root)


class _FolderContents:
    """The parts and the other files that have been found so far, by their paths from the root."""

    def __init__(self, without: Collection[str]) -> None:
        self._without = without
        # The errors of files that are sound but cannot be averaged, such as one rank's shard.
        self._unusable: dict[str, InputError] = {}
        self._parts: dict[str, Checkpoint] = {}
        self._openers: dict[str, Opener] = {}
        self._state_readers: dict[str, Callable[[], Checkpoint]] = {}
        self._others: dict[FileRole, list[str]] = defaultdict(list)

    def subfolders(self, prefix: str, folder: Folder) -> dict[str, Folder]:
        """Return the subfolders to look into. Note those that hold other copies of a model."""
        names = [name for name in folder.folders if not name.startswith((".", "__pycache__"))]
        copies = [name for name in names if prefix + name in self._without]
        if huggingface.is_model_folder(folder):
            copies += [name for name in names if huggingface.is_trainers_copy(name)]
        self._others[FileRole.STALE] += [f"{prefix}{name}/" for name in dict.fromkeys(copies)]
        return {name: folder.folder(name) for name in names if name not in copies}

    def add(self, prefix: str, folder: Folder) -> None:
        """Take in the files of one folder."""
        try:
            roles = self._add_folder_as_part(prefix.rstrip("/"), folder)
        except InputError as error:
            if isinstance(error, DamagedError) or not filenames.is_derived_copy(prefix):
                raise
            self._unusable[prefix] = error
            return
        roles |= {name: FileRole.STALE for name in folder.files if prefix + name in self._without}
        part = self._parts.get(prefix.rstrip("/"))
        sidecars = {}
        for name in folder.files:
            if name in roles:
                found: Checkpoint | FileRole | None = roles[name]
            else:
                found = None if name.startswith(".") else self._examine(prefix, folder, name)
            self._openers[prefix + name] = functools.partial(folder.file, name)
            if isinstance(found, Checkpoint):
                self._parts[prefix + name] = found
            elif found:
                self._others[found].append(prefix + name)
            if found is FileRole.TRAINING_STATE and filenames.has_weight_suffix(name):
                self._state_readers[prefix + name] = functools.partial(_read_file, folder, name)
            if found is FileRole.SIDECAR:
                sidecars[name] = self._openers[prefix + name]
        if part:
            part.sidecars = sidecars

    def _add_folder_as_part(self, path: str, folder: Folder) -> dict[str, FileRole | None]:
        """Add the part that a folder's files make together, if they make one.

        Return the role of each file that this settles, which is None for the part's own files.
        """
        if pieces := dcp.own_files(folder):
            is_state = path != ROOT and filenames.is_training_state(path.rpartition("/")[2])
            if is_state or not (part := dcp.read(folder)).sections:
                self._state_readers[path] = functools.partial(dcp.read, folder)
                return dict.fromkeys(pieces, FileRole.TRAINING_STATE)
            self._parts[path] = part
            return dict.fromkeys(pieces)
        if pieces := ranks.own_files(folder):
            self._parts[path] = ranks.read(folder)
            return dict.fromkeys(pieces)
        above = self._parts.get(posixpath.dirname(path))
        if above and above.format == ranks.FSDP and posixpath.basename(path) == ranks.CONFIG_FOLDER:
            # The shards are the original. A copy of them here is often rounded to bfloat16.
            return {name: FileRole.STALE for name in folder.files if huggingface.is_copy(name)}
        if not huggingface.is_model_folder(folder):
            huggingface.require_whole_sets(folder)
            return {}
        if not (
            part := huggingface.read(folder)
        ).sections:  # the names mislead, so go by the content
            return {}
        self._parts[path] = part
        copies = [name for name in folder.files if huggingface.is_copy(name)]
        return dict.fromkeys(copies, FileRole.STALE) | dict.fromkeys(huggingface.own_files(part))

    def _examine(self, prefix: str, folder: Folder, name: str) -> Checkpoint | FileRole | None:
        try:
            return examine(folder, name)
        except InputError as error:
            is_sound = not isinstance(error, DamagedError)
            if not (is_sound and file_types.looks_like_checkpoint(folder.file(name))):
                raise
            self._unusable[prefix + name] = error
            return None

    def _check_unusable(self) -> None:
        """Raise for shards or quantised weights, unless the same model is there in a whole form."""
        for path, error in self._unusable.items():
            folder = posixpath.dirname(path)
            has_whole_copy = any(
                part.startswith(folder) and filenames.is_derived_copy(part.removeprefix(folder))
                for part in self._parts
            )
            is_itself_a_copy = self._parts and filenames.is_derived_copy(path)
            if not (ROOT in self._parts or has_whole_copy or is_itself_a_copy):
                raise error
        self._others[FileRole.STALE] += self._unusable

    def as_checkpoint(self, root: Folder) -> Checkpoint:
        """Return the checkpoint that was found. It has no sections if there are no weights."""
        self._check_unusable()
        parts = dict(self._parts)
        # A sampler may save a file of integers, and a trainer may export each checkpoint.
        self._set_aside(parts, lambda part: not _has_floats(part), FileRole.ARRAYS)
        self._set_aside(parts, lambda part: part.format == pt2.FORMAT, FileRole.STALE)
        tree = Checkpoint(root.name, "folder", {}, [])
        if not parts:
            self._raise_for_other_format()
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
        tree.state_readers = self._state_readers
        return tree

    def _set_aside(
        self,
        parts: dict[str, Checkpoint],
        is_doubtful: Callable[[Checkpoint], bool],
        role: FileRole,
    ) -> None:
        """Move doubtful files out of `parts` and give them a role, unless no part would be left."""
        paths = [p for p, part in parts.items() if p in self._openers and is_doubtful(part)]
        if len(paths) < len(parts):
            self._others[role] += paths
            for path in paths:
                del parts[path]

    def _with_role(self, role: FileRole) -> dict[str, Opener]:
        return {path: self._openers[path] for path in self._others[role]}

    def _raise_for_other_format(self) -> None:
        """Raise the error that names a file's format, if it is named as weights and unreadable."""
        for path in self._others[FileRole.STALE]:
            if filenames.has_weight_suffix(path):
                file_types.read_file(self._openers[path]())


def _read_file(folder: Folder, name: str) -> Checkpoint:
    return file_types.read_file(folder.file(name))


def _has_floats(part: Checkpoint) -> bool:
    return any(
        isinstance(weight, StoredTensor)
        and (weight.dtype.is_floating_point or weight.dtype.is_complex)
        for section in part.sections.values()
        for weight in section.values()
    )


def with_parts(tree: Checkpoint, parts: Mapping[str, Checkpoint]) -> Checkpoint:
    """Return a copy of `tree` with these parts, and with their weights and descriptions.

    If there is only one part, its weights keep the names that they have when it is opened alone.
    """
    members = list(parts.values())
    lone = members[0] if len(members) == 1 else None
    model = lone or parts.get(ROOT)
    steps = (part.optimizer_step for part in members if part.optimizer_step is not None)
    return dataclasses.replace(
        tree,
        parts=dict(parts),
        format=model.format if model else FORMAT,
        sections=lone.sections if lone else _joined_sections(parts),
        copies=lone.copies
        if lone
        else {f"{path}/{key}": t for path, part in parts.items() for key, t in part.copies.items()},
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
    """Return the path that each part's sections start with: its own, less a suffix like `.pt`."""
    names = {path: path for path in parts} | _names_of_shard_sets(parts)
    uses = Counter(map(filenames.stem, set(names.values())))
    root_sections = parts[ROOT].sections if ROOT in parts else {}
    taken = {
        _first_word(key) for inner, weights in root_sections.items() for key in (*inner, *weights)
    }
    found: dict[str, SectionPath] = {}
    for path, name in names.items():
        stem = filenames.stem(name)
        if path == ROOT:
            found[path] = ()
        elif _first_word(stem) in taken:  # its weights' names could clash with the root model's
            found[path] = (f"./{name}",)
        elif uses[stem] > 1:  # only the suffix tells it from another part
            found[path] = tuple(name.split("/"))
        else:
            found[path] = tuple(stem.split("/"))
    return found


def _names_of_shard_sets(parts: Mapping[str, Checkpoint]) -> dict[str, str]:
    """Map the files `x-1-of-N` to `x-N-of-N` to one name, if no two of them have the same key."""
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


def _joined_sections(parts: Mapping[str, Checkpoint]) -> dict[SectionPath, dict[str, Weight]]:
    """Return the sections of all parts, each below the path of its part."""
    sections: dict[SectionPath, dict[str, Weight]] = {}
    for path, start in section_paths(parts).items():
        for inner_path, weights in parts[path].sections.items():
            # The key that wraps a part's only section, such as `model`, stays out of the names.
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
    """Raise if two folders have their weights at different paths. A suffix makes no difference."""
    *older, newest = checkpoints
    expected = _paths_by_section(newest)
    for other in older:
        found = _paths_by_section(other)
        if not (found and expected) or len(found) == len(expected) == 1:
            continue  # comparing their keys gives a better message
        for having, lacking, own, theirs in (
            (newest, other, expected, found),
            (other, newest, found, expected),
        ):
            missing = [
                path or "the top folder" for section, path in own.items() if section not in theirs
            ]
            if missing:
                raise MismatchError(
                    f"{having.name} has weights in {listing(missing)}, and {lacking.name} has "
                    "none there that can be read. Leave out the checkpoint that differs, or "
                    "average what matches with --keys common."
                )


def _paths_by_section(checkpoint: Checkpoint) -> dict[SectionPath, str]:
    parts = checkpoint.parts or ({ROOT: checkpoint} if checkpoint.shards else {})
    return {start: path for path, start in section_paths(parts).items()}


def left_out_paths(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """Return the URIs of weights that no output gets: the newest's, and any of other kinds."""
    # The newest one's `global_step9` stands for an older one's `global_step8`.
    by_kind = {
        re.sub(r"\d+", "", path): f"{checkpoint.name.rstrip('/')}/{path}"
        for checkpoint in checkpoints[:-1]
        for path in checkpoint.left_out
    }
    newest = checkpoints[-1]
    for path in newest.left_out:
        by_kind.pop(re.sub(r"\d+", "", path), None)
    return [*(f"{newest.name.rstrip('/')}/{path}" for path in newest.left_out), *by_kind.values()]
