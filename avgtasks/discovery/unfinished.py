"""Telling a checkpoint that a trainer is still writing from a finished one, and from a dead one."""

import itertools
import re
import time
from collections.abc import Iterator

from avgtasks import storage
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.walking import Node
from avgtasks.errors import ChangedError, InputError, damaged
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.tensors import StoredTensor
from avgtasks.storage.disk import LocalFolder
from avgtasks.storage.source import Folder, Source
from avgtasks.storage.walk import walk

BEING_WRITTEN = "it is still being written"
# A save that has made no progress for this long is dead.
_PATIENCE_SECONDS = 600
_TEMPORARY = re.compile(r"^(\.|te?mp[-_])|\.(partial|part|tmp|temp|incomplete)$", re.I)
_SAMPLE_BYTES = 4096
_MAX_DEPTH = 3


def watch(series: Series, running: bool) -> list[str]:
    """Prepare an ordered series for files that are written in place.

    Leaves out a newest folder that is not complete yet, and returns its URI.
    """
    placed = Series(listed=series.placed())
    partial = placed.listed[-1:] if placed.newest_lacks_files() else []
    if partial and not (running or is_recent(partial[0].node)):
        partial = []
    series.skip(partial, BEING_WRITTEN)
    ordered = series.placed() or series.listed
    for before, listed in itertools.pairwise(ordered):
        listed.follows = before
    for listed in series.listed:
        listed.watched = True
    return [listed.uri for listed in partial]


def begun(series: Series, open_uri: storage.OpenUri) -> list[str]:
    """The saves that have a name like the series', and no weights yet or a temporary suffix."""
    names = [name for listed in series.listed for name in listed.path.split("/")]
    shapes = {_shape(name) for name in (*names, "checkpoint-0") if re.search(r"\d", name)}
    found = []
    for other in series.other_files:
        if _shape(_TEMPORARY.sub("", other.uri.rpartition("/")[2])) in shapes:
            try:
                item = open_uri(other.uri)
            except InputError:  # it has its final name by now
                found.append(other.uri)
                continue
            if is_recent(Node.of(item, "")):
                found.append(other.uri)
    return found


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def is_recent(node: Node | None) -> bool:
    """Whether any of its files was written in the last minutes, or has just been removed."""
    if node is None:
        return False
    try:
        times = list(_write_times(node.locate()))
    except (InputError, ChangedError, FileNotFoundError):
        return True
    return any(abs(time.time() - saved_at) < _PATIENCE_SECONDS for saved_at in times)


def _write_times(item: Source | Folder) -> Iterator[float]:
    """Yield when a file was last written, or each file and empty folder near a folder's top."""
    if isinstance(item, Source):
        item.check_unchanged()
        if item.saved_at:
            yield item.saved_at
        return
    for prefix, folder in walk(item, enter_twice=True, max_depth=_MAX_DEPTH):
        if isinstance(folder, LocalFolder) and not folder.entries:
            yield folder.path.stat().st_mtime
        elif prefix.count("/") < _MAX_DEPTH:
            for name in folder.files:
                yield from _write_times(folder.child(name))


def require_filled(listed: Listed, before: Listed) -> None:
    """Raise if a file on disk has its full size, but zeros where the one before it has values.

    A writer that sets the size first leaves it so, and only checksums would show it otherwise.
    """
    checkpoint = listed.open()
    if checkpoint.verified or not (listed.node and listed.node.is_local):
        return
    tensors = _tensors(checkpoint)
    zeros = [key for key, tensor in tensors.items() if _ends_in_zeros(tensor)]
    if not zeros or not (earlier := before.header()):
        return
    known = _tensors(earlier)
    blank = [key for key in zeros if key in known and not _ends_in_zeros(known[key])]
    # Training can zero a tensor too, so a file at rest is refused only if its whole end is blank.
    if blank and (_is_a_blank_end(tensors, zeros, blank) or is_recent(listed.node)):
        cause = f"{blank[0][-1]!r} ends in zeros, unlike in {before.uri}, as if its save stopped"
        raise damaged(listed.uri, cause)


_Key = tuple[str, ...]


def _tensors(checkpoint: Checkpoint) -> dict[_Key, StoredTensor]:
    return {
        (*path, name): weight
        for path, section in checkpoint.sections.items()
        for name, weight in section.items()
        if isinstance(weight, StoredTensor) and weight.dtype.is_floating_point
        if weight.unbroken and weight.elements
    }


def _ends_in_zeros(tensor: StoredTensor) -> bool:
    view, size = tensor.unbroken, tensor.dtype.itemsize
    assert view
    sample = bytearray(min(tensor.nbytes, _SAMPLE_BYTES, max(4 * size, tensor.nbytes // 16)))
    view.byte_range.fill(view.offset * size + tensor.nbytes - len(sample), memoryview(sample))
    return not any(sample)


def _is_a_blank_end(
    tensors: dict[_Key, StoredTensor], zeros: list[_Key], blank: list[_Key]
) -> bool:
    """Whether a hundredth of the weights or more lies after the last values in its file."""
    extents = {key: next(tensor.extents()) for key, tensor in tensors.items()}
    values_until: dict[Source, int] = {}
    for key in tensors.keys() - zeros:
        source, (_, end) = extents[key]
        values_until[source] = max(end, values_until.get(source, 0))
    beyond = [key for key in blank if extents[key][1][0] >= values_until.get(extents[key][0], 0)]
    total = sum(tensor.nbytes for tensor in tensors.values())
    return 100 * sum(tensors[key].nbytes for key in beyond) >= total
