"""Walking a tree of folders in any store, without looping through symbolic links."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from avgtasks.storage.disk import LocalFolder
from avgtasks.storage.source import Folder
from avgtasks.utils import limits

_LISTING_THREADS = 8


def all_subfolders(prefix: str, folder: Folder) -> dict[str, Folder]:
    return {name: folder.folder(name) for name in folder.folders}


def visible_subfolders(prefix: str, folder: Folder) -> dict[str, Folder]:
    return {name: folder.folder(name) for name in folder.folders if not name.startswith(".")}


def walk(
    root: Folder,
    subfolders: Callable[[str, Folder], Mapping[str, Folder]] = all_subfolders,
    *,
    enter_twice: bool,
    max_depth: int | None = None,
    in_threads: bool = False,
    on_skip: Callable[[str, str], None] | None = None,
) -> Iterator[tuple[str, Folder]]:
    """Yield each folder with its prefix, level by level: "" for the root, then "a/", then "a/b/".

    After a folder has been yielded, `subfolders(prefix, folder)` says which of its subfolders to
    enter. The root has depth 0. With `in_threads`, the remote folders of each level are listed side
    by side, which suits a caller that is not itself one of several threads.

    A link to the root, or to a folder above it, is never followed. `enter_twice` decides about a
    link to any other folder that the walk reaches:

    - True suits a checkpoint, in which one part may be a link to another and both count.
    - False suits a search, which must find nothing twice. Links are then followed last, so that
      `latest` never takes the place of the folder that it points to.

    `on_skip(prefix, target)` is called for each link that is not followed.
    """
    top = _Visit("", root, real_path(root))
    entered = _EnteredFolders(top, enter_twice, on_skip)
    level = [top]
    postponed_links: deque[_Visit] = deque()
    while level or postponed_links:
        if not level:
            link = postponed_links.popleft()
            level = [link] if entered.admit(link) else []
        if in_threads:
            _list_in_threads([visit.folder for visit in level])
        next_level = []
        for visit in level:
            depth = visit.prefix.count("/")
            limits.check(root.name, "the depth of its folders", depth, limits.NESTING)
            yield visit.prefix, visit.folder
            if depth == max_depth:
                continue
            for name, folder in subfolders(visit.prefix, visit.folder).items():
                child = visit.child(name, folder)
                if child.is_link and not enter_twice:
                    postponed_links.append(child)
                elif entered.admit(child):
                    next_level.append(child)
        level = next_level


def real_path(folder: Folder) -> Path | None:
    """Return where a local folder really is, or None in other stores, which have no links."""
    return folder.path.resolve() if isinstance(folder, LocalFolder) else None


def is_link(folder: Folder | None) -> bool:
    return isinstance(folder, LocalFolder) and os.path.islink(folder.path)


@dataclass
class _Visit:
    """A folder, and the way by which the walk reached it."""

    prefix: str
    folder: Folder
    real_path: Path | None
    is_link: bool = False
    # Whether it is a link to a folder that holds the link.
    is_loop: bool = False
    # Whether it is at or below a link to a folder that had been entered already.
    is_repeat: bool = False

    def child(self, name: str, folder: Folder) -> "_Visit":
        child = _Visit(f"{self.prefix}{name}/", folder, None, is_repeat=self.is_repeat)
        if self.real_path is None:
            return child
        child.real_path = self.real_path / name
        if is_link(folder):
            child.real_path = child.real_path.resolve()
            child.is_link = True
            child.is_loop = self.real_path.is_relative_to(child.real_path)
        return child


class _EnteredFolders:
    """The local folders that a walk has entered, and the policy for links that lead to them."""

    def __init__(
        self, top: _Visit, enter_twice: bool, on_skip: Callable[[str, str], None] | None
    ) -> None:
        self._enter_twice, self._on_skip = enter_twice, on_skip
        # The name under which each real path was first reached.
        self._names: dict[Path, str] = {}
        if top.real_path:
            self._names = {above: str(above) for above in top.real_path.parents}
            self._names[top.real_path] = top.folder.name
        self._root_and_above = set(self._names)

    def admit(self, visit: _Visit) -> bool:
        """Return whether to enter a folder, and remember it if so."""
        path = visit.real_path
        if path is None:
            return True
        is_known = path in self._names
        if not self._enter_twice:
            must_skip = is_known
        else:
            # Repeats within repeats would multiply without end.
            repeats_again = visit.is_link and visit.is_repeat and is_known
            must_skip = visit.is_loop or path in self._root_and_above or repeats_again
        if must_skip:
            if self._on_skip:
                self._on_skip(visit.prefix, self._names.get(path, str(path)))
            return False
        if visit.is_link and is_known:
            visit.is_repeat = True
        self._names.setdefault(path, visit.folder.name)
        return True


def _list_in_threads(folders: Sequence[Folder]) -> None:
    """List remote folders side by side, since each listing is a request. They keep the result."""
    if len(folders) > 1 and not isinstance(folders[0], LocalFolder):
        with ThreadPoolExecutor(_LISTING_THREADS) as pool:
            list(pool.map(lambda folder: folder.entries, folders))


class ShellFolder(LocalFolder):
    """A local folder that is listed as a shell lists it, for searches that need only names.

    Broken links are listed too, and a folder that cannot be listed is empty. No file's size is
    read, which saves a system call for each, so every size is given as 0.
    """

    def __init__(self, typed_path: str) -> None:
        super().__init__(Path(typed_path), typed_path or ".")
        # Unlike `path`, this keeps a leading `./`. It is empty for the current folder.
        self.typed_path = typed_path

    @functools.cached_property
    def entries(self) -> dict[str, int | None]:
        try:
            with os.scandir(self.path) as listing:
                found = {entry.name: None if _is_folder(entry) else 0 for entry in listing}
        except (NotADirectoryError, FileNotFoundError, PermissionError):
            return {}
        return {name: found[name] for name in sorted(found)}

    def path_of(self, name: str) -> str:
        return os.path.join(self.typed_path, name)

    def folder(self, name: str) -> "ShellFolder":
        """Return a subfolder. It need not be a listed one, so `..` works."""
        return ShellFolder(self.path_of(name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # `is_dir` raises for a link to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
