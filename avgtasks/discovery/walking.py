"""Listing a tree of folders once, and telling which files in it may hold weights."""

import functools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from avgtasks.errors import InputError, NoWeightsError
from avgtasks.formats import filenames, opening
from avgtasks.formats.file_types import OtherFormatError, looks_like_checkpoint, read_file
from avgtasks.storage.disk import FileSource, LocalFolder
from avgtasks.storage.failures import NoAccessError
from avgtasks.storage.source import Folder, Source
from avgtasks.utils import limits

NOT_A_CHECKPOINT = "it is not a checkpoint"
NO_WEIGHTS = "it holds no model weights"
UNREADABLE = "it cannot be listed; check its permissions"
_ARCHIVE = re.compile(r"\.(npy|npz|zip)$", re.I)
_UNFINISHED = re.compile(r"\.(partial|part|tmp|temp|incomplete)$", re.I)
_LISTING_THREADS = 8
# How many files without weights it takes to give up on the names of a shape, or of a suffix.
_TRIES_BY_SHAPE, _TRIES_BY_SUFFIX = 2, 32


@dataclass(eq=False)
class Node:
    """A file or a folder, at `path` below where the search began."""

    path: str
    uri: str
    locate: Callable[[], Source | Folder]
    # None for a file.
    folder: Folder | None = None
    is_local: bool = False
    # The files that may hold weights, and the folders with any below them.
    children: list["Node"] = field(default_factory=list)
    # The URI of everything else in it, with the reason.
    others: list[tuple[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, item: Source | Folder, path: str) -> "Node":
        folder = item if isinstance(item, Folder) else None
        return cls(
            path, item.name, lambda: item, folder, isinstance(item, LocalFolder | FileSource)
        )

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def entry(self, name: str) -> "Node":
        assert self.folder
        path = f"{self.path.rstrip('/')}/{name}" if self.path else name
        if self.folder.entries[name] is None:
            return Node.of(self.folder.folder(name), path)
        uri = f"{self.uri.rstrip('/')}/{name}"
        return Node(path, uri, functools.partial(self.folder.child, name), None, self.is_local)

    @functools.cached_property
    def describes_itself(self) -> bool:
        """Whether it is a folder whose files say that it holds one model."""
        return self.folder is not None and opening.describes_itself(self.folder)

    def local_time(self) -> float | None:
        """When its first weights were written, if they are on this machine."""
        first = next(self.leaves(), self)
        if isinstance(first.folder, LocalFolder):
            files = opening.weight_files(first.folder) or first.folder.files
            return first.folder.file(files[0]).saved_at if files else None
        source = first.locate() if first.is_local else None
        return source.saved_at if isinstance(source, Source) else None

    def leaves(self) -> Iterator["Node"]:
        """The weight files and the self-described folders at and below it."""
        if self.folder is None or self.describes_itself:
            yield self
        else:
            for child in self.children:
                yield from child.leaves()


class Sorter:
    """Tells which files may hold weights: by name, or else by the content of a few of a kind."""

    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()
        self._known_shapes: set[str] = set()

    def reasons(self, files: Sequence[Node]) -> dict[Node, str]:
        """Why each of these files is no checkpoint; those that may be one are not in it."""
        reasons: dict[Node, str] = {}
        unknown: dict[str, list[Node]] = defaultdict(list)
        weights = (file.path for file in files if filenames.has_weight_suffix(file.name))
        series = Counter(re.sub(r"\d+", "0", path) for path in weights)
        for file in files:
            if reason := _reason_in_name(file.name):
                reasons[file] = reason
            elif series[re.sub(r"\d+", "0", _without_addition(file))] > 1:
                reasons[file] = "its name is a checkpoint's with something added"
            elif not filenames.has_weight_suffix(file.name):
                unknown[re.sub(r"\d+", "0", file.name)].append(file)
        for shape, alike in unknown.items():
            if not self._have_weights(shape, alike):
                reasons |= dict.fromkeys(alike, NOT_A_CHECKPOINT)
        return reasons

    def _have_weights(self, shape: str, files: list[Node]) -> bool:
        suffix = f"*{Path(shape).suffix}"
        for file in dict.fromkeys((files[0], files[-1])):
            spent = self._failures[shape] >= _TRIES_BY_SHAPE
            if suffix != "*" and self._failures[suffix] >= _TRIES_BY_SUFFIX:
                spent = True
            if spent or shape in self._known_shapes:
                break
            if may_hold_weights(file):
                self._known_shapes.add(shape)
            else:
                self._failures.update((shape, suffix))
        return shape in self._known_shapes


def _without_addition(file: Node) -> str:
    """The path that `epoch_3.pt~` or `epoch_3.pt.old` was made from; empty for other names."""
    made_from = re.sub(r"(~|\.[^./~]+)$", "", file.path)
    is_derived = filenames.has_weight_suffix(made_from.rpartition("/")[2])
    return made_from if is_derived and not filenames.has_weight_suffix(file.name) else ""


def _reason_in_name(name: str) -> str | None:
    if name.startswith("."):
        return "it is hidden"
    if _UNFINISHED.search(name):
        return "it is a temporary file"
    if filenames.is_training_state(name.removesuffix(".pkl")):
        return "it is training state, not weights"
    return NOT_A_CHECKPOINT if filenames.is_plain_data(name) or _ARCHIVE.search(name) else None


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


def walk(roots: Iterable[Node], descend: Callable[[Node], bool]) -> None:
    """Fill in the `children` and `others` of these folders, and of those below them.

    `descend` says whether the content of a folder that describes itself is needed.
    """
    with ThreadPoolExecutor(_LISTING_THREADS) as pool:
        for root in roots:
            listed = _Walk(root, descend).run(pool)
            for node in reversed(listed):
                empty = {c for c in node.children if c.folder and not next(c.leaves(), None)}
                node.others += [
                    (c.uri, "it holds no checkpoint") for c in node.children if c in empty
                ]
                node.children = [child for child in node.children if child not in empty]


class _Walk:
    def __init__(self, root: Node, descend: Callable[[Node], bool]) -> None:
        self._root, self._descend, self._sorter = root, descend, Sorter()
        self._seen: dict[Path, str] = {}
        # Links come last, so that `latest` never takes the place of the folder it points to.
        self._links: deque[tuple[Node, Node, int]] = deque()

    def run(self, pool: ThreadPoolExecutor) -> list[Node]:
        """List every folder, and return them with each one after its parent."""
        if real := _real_path(self._root):
            self._seen = {path: str(path) for path in real.parents} | {real: self._root.uri}
        listed, level, depth = [], [self._root], 0
        while level or self._links:
            if not level:
                parent, link, depth = self._links.popleft()
                level = [link] if self._adopt(parent, link) else []
            limits.check(self._root.uri, "the depth of its folders", depth, limits.NESTING)
            if not self._root.is_local:  # each listing is a request
                list(pool.map(lambda node: node.folder and node.folder.entries, level))
            listed += level
            depth += 1
            level = [below for node in level for below in self._list(node, depth)]
        return listed

    def _list(self, node: Node, depth: int) -> list[Node]:
        """Sort a folder's entries, and return the subfolders to list next."""
        assert node.folder
        if node.describes_itself and not self._descend(node):
            return []
        entries = [node.entry(name) for name in node.folder.entries]
        reasons = self._sorter.reasons([entry for entry in entries if not entry.folder])
        subfolders = []
        for entry in entries:
            if reason := _reason_for_folder(entry) if entry.folder else reasons.get(entry):
                node.others.append((entry.uri, reason))
            elif not entry.folder:
                node.children.append(entry)
            elif isinstance(entry.folder, LocalFolder) and entry.folder.path.is_symlink():
                self._links.append((node, entry, depth))
            elif self._adopt(node, entry):
                subfolders.append(entry)
        return subfolders

    def _adopt(self, parent: Node, child: Node) -> bool:
        """Add a subfolder, unless a link has led back to a folder that is known."""
        real = _real_path(child)
        if real and (known := self._seen.setdefault(real, child.uri)) != child.uri:
            parent.others.append((child.uri, f"it is a link to {known}"))
            return False
        parent.children.append(child)
        return True


def _reason_for_folder(node: Node) -> str | None:
    if node.name.startswith("."):
        return "it is hidden"
    if re.fullmatch(r"(optimizer|optim)(_\d+)?", node.name):
        return "it is training state, not weights"
    if isinstance(node.folder, LocalFolder):
        try:
            node.folder.entries  # noqa: B018 (it lists the folder)
        except PermissionError:
            return UNREADABLE
    return None


def _real_path(node: Node) -> Path | None:
    return node.folder.path.resolve() if isinstance(node.folder, LocalFolder) else None
