"""Reading a folder as one checkpoint: each file in its tree is a part, or has another role."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable

from avgtasks.errors import DamagedError, InputError
from avgtasks.formats import dcp, filenames, files, hub, pt2
from avgtasks.formats.checkpoint import ROOT, Checkpoint, Opener
from avgtasks.formats.contents import Role, examine
from avgtasks.formats.parts import with_parts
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
        self._others: dict[Role, list[str]] = defaultdict(list)

    def subfolders(self, prefix: str, folder: Folder) -> list[str]:
        """The subfolders to look into."""
        names = [name for name in folder.folders if not name.startswith((".", "__pycache__"))]
        if not hub.is_hub(folder):
            return names
        self._others[Role.STALE] += [f"{prefix}{n}/" for n in names if hub.is_trainers_copy(n)]
        return [name for name in names if not hub.is_trainers_copy(name)]

    def add(self, prefix: str, folder: Folder) -> None:
        """Take in the files of one folder."""
        roles = self._add_whole_folder(prefix.rstrip("/"), folder)
        part = self._parts.get(prefix.rstrip("/"))
        sidecars = {}
        for name in folder.files:
            if name in roles:
                found: Checkpoint | Role | None = roles[name]
            else:
                found = None if name.startswith(".") else self._examine(folder, name)
            self._openers[prefix + name] = functools.partial(folder.file, name)
            if isinstance(found, Checkpoint):
                self._parts[prefix + name] = found
            elif found:
                self._others[found].append(prefix + name)
            if found is Role.SIDECAR:
                sidecars[name] = self._openers[prefix + name]
        if part:
            part.sidecars = sidecars

    def _add_whole_folder(self, path: str, folder: Folder) -> dict[str, Role | None]:
        """Add the part that a folder's files make together, if any.

        Returns the role of each file that this settles: None for those of the part.
        """
        if pieces := dcp.own_files(folder):
            is_state = path != ROOT and filenames.is_training_state(path.rpartition("/")[2])
            if is_state or not (part := dcp.read(folder)).sections:
                return dict.fromkeys(pieces, Role.TRAINING_STATE)
            self._parts[path] = part
            return dict.fromkeys(pieces)
        if not hub.is_hub(folder):
            hub.require_whole_sets(folder)
            return {}
        if not (part := hub.read(folder)).sections:  # the names mislead, so go by the content
            return {}
        self._parts[path] = part
        copies = [name for name in folder.files if hub.is_copy(name)]
        return dict.fromkeys(copies, Role.STALE) | dict.fromkeys(hub.own_files(part))

    def _examine(self, folder: Folder, name: str) -> Checkpoint | Role:
        try:
            return examine(folder, name)
        except InputError as error:
            # Shards or quantised weights need not stop the whole model that they lie beside.
            is_sound = not isinstance(error, DamagedError)
            if is_sound and ROOT in self._parts and files.looks_like_checkpoint(folder.file(name)):
                return Role.STALE
            raise

    def as_checkpoint(self, root: Folder) -> Checkpoint:
        """The checkpoint that all of this makes. It has no sections if there are no weights."""
        parts = dict(self._parts)
        # A sampler may save a file of integers, and a trainer may export each checkpoint.
        self._set_aside(parts, lambda part: not _has_floats(part), Role.ARRAYS)
        self._set_aside(parts, lambda part: part.format == pt2.FORMAT, Role.STALE)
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
        tree.passed_over += self._others[Role.ARRAYS]
        tree.left_out = self._others[Role.STALE]
        tree.sidecars = self._with_role(Role.SIDECAR) | self._with_role(Role.ARRAYS)
        tree.training_state = self._with_role(Role.TRAINING_STATE)
        return tree

    def _set_aside(
        self, parts: dict[str, Checkpoint], is_doubtful: Callable[[Checkpoint], bool], role: Role
    ) -> None:
        """Give doubtful files a role instead of a place among the parts, unless all are such."""
        paths = [p for p, part in parts.items() if p in self._openers and is_doubtful(part)]
        if len(paths) < len(parts):
            self._others[role] += paths
            for path in paths:
                del parts[path]

    def _with_role(self, role: Role) -> dict[str, Opener]:
        return {path: self._openers[path] for path in self._others[role]}

    def _explain_stale(self) -> None:
        """Where the only weights are in a format that we do not read, raise the error for that."""
        for path in self._others[Role.STALE]:
            if filenames.has_weight_suffix(path):
                files.read_file(self._openers[path]())


def _has_floats(part: Checkpoint) -> bool:
    return any(
        isinstance(weight, StoredTensor)
        and (weight.dtype.is_floating_point or weight.dtype.is_complex)
        for section in part.sections.values()
        for weight in section.values()
    )
