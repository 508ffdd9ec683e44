"""A tree of the files and folders that may hold weights, built from one listing of each folder."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from avgtasks.discovery.names import mask_digits
from avgtasks.errors import InputError, NoWeightsError
from avgtasks.formats import filenames, opening
from avgtasks.formats.file_types import OtherFormatError, looks_like_checkpoint, read_file
from avgtasks.records import Skipped
from avgtasks.storage.disk import FileSource, LocalFolder
from avgtasks.storage.failures import NoAccessError
from avgtasks.storage.source import Folder, Source
from avgtasks.storage.walk import is_link, walk

NOT_A_CHECKPOINT = "it is not a checkpoint"
NO_CHECKPOINT_INSIDE = "it holds no checkpoint"
NO_WEIGHTS = "it holds no model weights"
UNREADABLE = "it cannot be listed; check its permissions"
_HIDDEN = "it is hidden"
_TRAINING_STATE = "it is training state, not weights"

_ARCHIVE_SUFFIX = re.compile(r"\.(npy|npz|zip)$", re.I)
_TEMPORARY_SUFFIX = re.compile(r"\.(partial|part|tmp|temp|incomplete)$", re.I)
_OPTIMIZER_FOLDER = re.compile(r"(optimizer|optim)(_\d+)?")
# A folder may hold thousands of samples. After this many files without weights, no more are
# opened whose names differ only in digits, or that have the same suffix.
_TRIES_BY_NAME = 2
_TRIES_BY_SUFFIX = 32


@dataclass(eq=False)
class Node:
    """A file or a folder, at `path` below where the search began."""

    path: str
    uri: str
    # Opens it. For a remote file that may take a request.
    locate: Callable[[], Source | Folder]
    # None for a file.
    folder: Folder | None = None
    is_local: bool = False
    # The files in it that may hold weights, and the folders with any such file below them.
    children: list["Node"] = field(default_factory=list)
    # Everything else in it.
    others: list[Skipped] = field(default_factory=list)

    @classmethod
    def of(cls, item: Source | Folder, path: str) -> "Node":
        folder = item if isinstance(item, Folder) else None
        is_local = isinstance(item, LocalFolder | FileSource)
        return cls(path, item.name, lambda: item, folder, is_local)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def entry(self, name: str) -> "Node":
        """Return a new node for an entry of this folder. A file is not opened."""
        assert self.folder
        path = f"{self.path.rstrip('/')}/{name}" if self.path else name
        if self.folder.entries[name] is None:
            return Node.of(self.folder.folder(name), path)
        uri = f"{self.uri.rstrip('/')}/{name}"
        return Node(path, uri, functools.partial(self.folder.child, name), None, self.is_local)

    @functools.cached_property
    def describes_itself(self) -> bool:
        """Whether it is a model folder: one whose files, such as a config, describe one model."""
        return self.folder is not None and opening.describes_itself(self.folder)

    def local_time(self) -> float | None:
        """Return when its first weights were written, or None if they are not on this machine."""
        first = next(self.leaves(), self)
        if isinstance(first.folder, LocalFolder):
            files = opening.weight_files(first.folder) or first.folder.files
            return first.folder.file(files[0]).saved_at if files else None
        source = first.locate() if first.is_local else None
        return source.saved_at if isinstance(source, Source) else None

    def leaves(self) -> Iterator["Node"]:
        """Yield the weight files and the model folders at and below it."""
        if self.folder is None or self.describes_itself:
            yield self
        else:
            for child in self.children:
                yield from child.leaves()


def fill_tree(root: Node, look_inside: Callable[[Node], bool]) -> None:
    """Fill in the `children` and `others` of a folder, and of the folders below it.

    A model folder is filled in only if `look_inside` returns True for it.
    """
    assert root.folder
    file_filter = WeightFileFilter()
    nodes, parents = {"": root}, dict[str, Node]()

    def subfolders(prefix: str, _: Folder) -> dict[str, Folder]:
        node = nodes[prefix]
        if node.describes_itself and not look_inside(node):
            return {}
        _sort_entries(node, file_filter)
        to_enter = {}
        for child in node.children:
            if child.folder:
                child_prefix = f"{prefix}{child.name}/"
                nodes[child_prefix], parents[child_prefix] = child, node
                to_enter[child.name] = child.folder
        return to_enter

    def leave_out_link(prefix: str, target: str) -> None:
        link, parent = nodes[prefix], parents[prefix]
        parent.children.remove(link)
        parent.others.append(Skipped(link.uri, f"it is a link to {target}"))

    visits = walk(
        root.folder, subfolders, enter_twice=False, in_threads=True, on_skip=leave_out_link
    )
    for prefix, _ in reversed(list(visits)):  # each folder before its parent
        _leave_out_empty_folders(nodes[prefix])


def _sort_entries(node: Node, file_filter: "WeightFileFilter") -> None:
    """Put each entry of a folder among its `children` or its `others`."""
    assert node.folder
    entries = [node.entry(name) for name in node.folder.entries]
    file_reasons = file_filter.reasons([entry for entry in entries if not entry.folder])
    for entry in entries:
        reason = _reason_to_skip_folder(entry) if entry.folder else file_reasons.get(entry)
        if reason:
            node.others.append(Skipped(entry.uri, reason))
        else:
            node.children.append(entry)
    # A folder's first weights stand for it, and those should be its own.
    node.children.sort(key=lambda child: is_link(child.folder))


def _reason_to_skip_folder(node: Node) -> str | None:
    if node.name.startswith("."):
        return _HIDDEN
    if _OPTIMIZER_FOLDER.fullmatch(node.name):
        return _TRAINING_STATE
    if isinstance(node.folder, LocalFolder):
        try:
            node.folder.entries  # noqa: B018 (it lists the folder)
        except PermissionError:
            return UNREADABLE
    return None


def _leave_out_empty_folders(node: Node) -> None:
    kept = []
    for child in node.children:
        if next(child.leaves(), None):
            kept.append(child)
        else:
            node.others.append(Skipped(child.uri, NO_CHECKPOINT_INSIDE))
    node.children = kept


class WeightFileFilter:
    """A filter for files that may hold weights. It opens a few where the names do not tell."""

    def __init__(self) -> None:
        # How many opened files had no weights, by masked name and by suffix.
        self._failures: Counter[str] = Counter()
        self._names_with_weights: set[str] = set()

    def reasons(self, files: Sequence[Node]) -> dict[Node, str]:
        """Return the files that are not checkpoints, each with the reason."""
        reasons: dict[Node, str] = {}
        unknown: dict[str, list[Node]] = defaultdict(list)
        series_lengths = Counter(
            mask_digits(file.path) for file in files if filenames.has_weight_suffix(file.name)
        )
        for file in files:
            if reason := _reason_in_name(file.name):
                reasons[file] = reason
            elif series_lengths[mask_digits(_original_of_backup(file))] > 1:
                reasons[file] = "its name is a checkpoint's with something added"
            elif not filenames.has_weight_suffix(file.name):
                unknown[mask_digits(file.name)].append(file)
        for masked_name, alike in unknown.items():
            if not self._have_weights(masked_name, alike):
                reasons |= dict.fromkeys(alike, NOT_A_CHECKPOINT)
        return reasons

    def _have_weights(self, masked_name: str, files: list[Node]) -> bool:
        """Whether files whose names differ only in digits hold weights, by the first or last."""
        suffix = f"*{Path(masked_name).suffix}"
        for file in dict.fromkeys((files[0], files[-1])):
            if masked_name in self._names_with_weights or self._has_given_up(masked_name, suffix):
                break
            if may_hold_weights(file):
                self._names_with_weights.add(masked_name)
            else:
                self._failures.update((masked_name, suffix))
        return masked_name in self._names_with_weights

    def _has_given_up(self, masked_name: str, suffix: str) -> bool:
        if self._failures[masked_name] >= _TRIES_BY_NAME:
            return True
        return suffix != "*" and self._failures[suffix] >= _TRIES_BY_SUFFIX


def _original_of_backup(file: Node) -> str:
    """Return the path that `epoch_3.pt~` or `epoch_3.pt.old` was made from, or "" for others."""
    original = re.sub(r"(~|\.[^./~]+)$", "", file.path)
    original_is_weights = filenames.has_weight_suffix(original.rpartition("/")[2])
    return original if original_is_weights and not filenames.has_weight_suffix(file.name) else ""


def _reason_in_name(name: str) -> str | None:
    """Return why a file of this name is not a checkpoint, or None if it may be one."""
    if name.startswith("."):
        return _HIDDEN
    if _TEMPORARY_SUFFIX.search(name):
        return "it is a temporary file"
    if filenames.is_training_state(name.removesuffix(".pkl")):
        return _TRAINING_STATE
    if filenames.is_plain_data(name) or _ARCHIVE_SUFFIX.search(name):
        return NOT_A_CHECKPOINT
    return None


def may_hold_weights(file: Node) -> bool:
    """Whether a file's content is a checkpoint's. A damaged one counts, so that it is reported."""
    try:
        source = file.locate()
        if not isinstance(source, Source) or not looks_like_checkpoint(source):
            return False
    except NoAccessError:
        raise
    except InputError:
        return False
    try:
        return bool(read_file(source).sections)
    except InputError as error:
        return not isinstance(error, NoWeightsError | OtherFormatError)
