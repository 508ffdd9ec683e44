"""Going through the folders below a folder, without going round in symbolic links."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from avgtasks.storage.disk import LocalFolder
from avgtasks.storage.source import Folder
from avgtasks.utils import limits


def walk(
    root: Folder, subfolders: Callable[[str, Folder], list[str]]
) -> Iterator[tuple[str, Folder]]:
    """Each folder from the top down, after its prefix: "" for the root, then "a/" and "a/b/".

    `subfolders(prefix, folder)` gives the names of those to enter.
    """
    pending = deque([("", root, False)])
    seen = {_real_path(root)}
    while pending:
        prefix, folder, is_repeat = pending.popleft()
        limits.check(root.name, "the depth of its folders", prefix.count("/"), limits.NESTING)
        yield prefix, folder
        here = _real_path(folder)
        for name in subfolders(prefix, folder):
            child = folder.folder(name)
            there = _real_path(child)
            is_link = here is not None and there is not None and there != here / name
            # One part may be a link to another, but links among repeats would multiply.
            if is_link and (_leads_back(there, folder, root) or (is_repeat and there in seen)):
                continue
            pending.append((f"{prefix}{name}/", child, is_repeat or (is_link and there in seen)))
            seen.add(there)


def _real_path(folder: Folder) -> Path | None:
    """Where a local folder really is. Other stores have no links."""
    return folder.path.resolve() if isinstance(folder, LocalFolder) else None


def _leads_back(target: Path | None, *folders: Folder) -> bool:
    """Whether a link's target is one of these folders, or holds one."""
    paths = filter(None, map(_real_path, folders))
    return target is not None and any(path.is_relative_to(target) for path in paths)
