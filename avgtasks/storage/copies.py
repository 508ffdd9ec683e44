"""Copying and comparing whole files and folders."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from avgtasks.storage.disk import FileSource, LocalFolder
from avgtasks.storage.scratch import Scratch, cache_bound, require_space
from avgtasks.storage.source import Folder, Source

_PIECE_BYTES = 2**20


def local_copy(item: Source | Folder, scratch: Scratch) -> Path:
    """Return the path of a file or a folder on this machine, downloading it if it is remote.

    Never change what is there: for a local item, it is the original.
    """
    if isinstance(item, LocalFolder | FileSource):
        return Path(item.path)
    target = scratch.new_folder() / item.name.rpartition("/")[2]
    _download(item, target)
    return target


def _download(item: Source | Folder, target: Path) -> None:
    if isinstance(item, Folder):
        target.mkdir()
        for name in item.entries:
            _download(item.child(name), target / name)
        return
    cached = item.missing_bytes([(0, item.size)])
    if item.can_stream and cached > cache_bound():
        cached = 0
    require_space(target.parent, item.size + cached, "for a download")
    with target.open("xb") as file:
        file.writelines(_pieces(item))
    item.check_unchanged()


def _pieces(source: Source) -> Iterator[bytes]:
    source.expect([(0, source.size)])
    for start in range(0, source.size, _PIECE_BYTES):
        yield source.read(start, min(_PIECE_BYTES, source.size - start))


def same_content(ours: Source | Folder, stored: Source | Folder) -> bool:
    """Whether `stored` has every file that `ours` has, byte for byte. It may have more."""
    if isinstance(ours, Folder):
        return isinstance(stored, Folder) and all(
            name in stored.entries and same_content(ours.child(name), stored.child(name))
            for name in ours.entries
        )
    if not isinstance(stored, Source) or stored.size != ours.size:
        return False
    return all(a == b for a, b in zip(_pieces(ours), _pieces(stored), strict=True))


def link(source: Path, target: Path) -> None:
    """Give a file or a folder a second name, copying only where the disk has no hard links."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, copy_function=_link_file)
    else:
        _link_file(source, target)


def _link_file(source: str | Path, target: str | Path) -> None:
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)
