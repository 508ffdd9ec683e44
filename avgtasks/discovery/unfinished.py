"""Recognising checkpoints that a trainer is still writing, or that it never finished."""

import itertools
import re
import time
from collections.abc import Iterator

from avgtasks import storage
from avgtasks.discovery.file_tree import Node
from avgtasks.discovery.names import mask_digits
from avgtasks.discovery.series import Listed, Series
from avgtasks.errors import ChangedError, InputError, damaged
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.tensors import StoredTensor
from avgtasks.storage.disk import LocalFolder
from avgtasks.storage.source import Folder, Source
from avgtasks.storage.walk import walk

BEING_WRITTEN = "it is still being written"
# A save that has made no progress for this long has stopped for good.
_STALLED_AFTER_SECONDS = 600
# What trainers add to a name until the save is complete.
_TEMPORARY_MARK = re.compile(r"^(\.|te?mp[-_])|\.(partial|part|tmp|temp|incomplete)$", re.I)
# How far below a checkpoint's folder its files' times are read.
_MAX_DEPTH = 3
# The end of a tensor is its last sixteenth, but at least 4 elements and at most one page.
_END_FRACTION = 16
_MIN_END_ELEMENTS = 4
_MAX_END_BYTES = 4096
# A file is cut short if at least this share of its weights is zeros at its end.
_BLANK_PERCENT = 1

# The path of a tensor's section, and then its name.
_TensorKey = tuple[str, ...]


def mark_as_watched(series: Series, running: bool) -> list[str]:
    """Mark an ordered series as one that a trainer may be writing in place.

    If its newest folder is not complete yet, leave that out. Return the URIs that are left out.
    """
    placed = Series(listed=series.placed())
    incomplete = []
    if placed.newest_lacks_files() and (running or is_recent(placed.listed[-1].node)):
        incomplete.append(placed.listed[-1])
    series.skip(incomplete, BEING_WRITTEN)
    for before, listed in itertools.pairwise(series.placed() or series.listed):
        listed.previous_save = before
    for listed in series.listed:
        listed.watched = True
    return [listed.uri for listed in incomplete]


def saves_just_begun(series: Series, open_uri: storage.OpenUri) -> list[str]:
    """Return the URIs of recent saves that are named like the series, but have no weights yet."""
    names = [name for listed in series.listed for name in listed.path.split("/")]
    # A Hugging Face Trainer's first save is recognised even before there is a series.
    names.append("checkpoint-0")
    masked_names = {mask_digits(name) for name in names if re.search(r"\d", name)}
    uris = []
    for other in series.other_files:
        final_name = _TEMPORARY_MARK.sub("", other.uri.rpartition("/")[2])
        if mask_digits(final_name) not in masked_names:
            continue
        try:
            item = open_uri(other.uri)
        except InputError:  # it has its final name by now
            uris.append(other.uri)
            continue
        if is_recent(Node.of(item, "")):
            uris.append(other.uri)
    return uris


def is_recent(node: Node | None) -> bool:
    """Whether any of its files was written in the last minutes, or has just been removed."""
    if node is None:
        return False
    try:
        times = list(_write_times(node.locate()))
    except (InputError, ChangedError, FileNotFoundError):
        return True
    return any(abs(time.time() - saved_at) < _STALLED_AFTER_SECONDS for saved_at in times)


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
    tensors = _float_tensors(checkpoint)
    zeroed = [key for key, tensor in tensors.items() if _ends_in_zeros(tensor)]
    if not zeroed or not (earlier_checkpoint := before.header()):
        return
    earlier = _float_tensors(earlier_checkpoint)
    newly_zeroed = [key for key in zeroed if key in earlier and not _ends_in_zeros(earlier[key])]
    if not newly_zeroed:
        return
    # Training can zero a tensor too, so a file at rest is refused only if its whole end is blank.
    if _has_blank_end(tensors, zeroed, newly_zeroed) or is_recent(listed.node):
        name = newly_zeroed[0][-1]
        cause = f"{name!r} ends in zeros, unlike in {before.uri}, as if its save stopped"
        raise damaged(listed.uri, cause)


def _float_tensors(checkpoint: Checkpoint) -> dict[_TensorKey, StoredTensor]:
    """Return the floating-point tensors that are stored in one piece, and are not empty."""
    return {
        (*path, name): weight
        for path, section in checkpoint.sections.items()
        for name, weight in section.items()
        if isinstance(weight, StoredTensor) and weight.dtype.is_floating_point
        if weight.unbroken and weight.elements
    }


def _ends_in_zeros(tensor: StoredTensor) -> bool:
    view, itemsize = tensor.unbroken, tensor.dtype.itemsize
    assert view
    wanted_bytes = max(tensor.nbytes // _END_FRACTION, _MIN_END_ELEMENTS * itemsize)
    sample = bytearray(min(wanted_bytes, _MAX_END_BYTES, tensor.nbytes))
    end = view.offset * itemsize + tensor.nbytes
    view.byte_range.fill(end - len(sample), memoryview(sample))
    return not any(sample)


def _has_blank_end(
    tensors: dict[_TensorKey, StoredTensor],
    zeroed: list[_TensorKey],
    newly_zeroed: list[_TensorKey],
) -> bool:
    """Whether enough of the newly zeroed tensors lie after the last values in their files."""
    values_end: dict[Source, int] = {}
    for key in tensors.keys() - zeroed:
        source, (_, end) = next(tensors[key].extents())
        values_end[source] = max(end, values_end.get(source, 0))
    blank_bytes = 0
    for key in newly_zeroed:
        source, (start, _) = next(tensors[key].extents())
        if start >= values_end.get(source, 0):
            blank_bytes += tensors[key].nbytes
    total_bytes = sum(tensor.nbytes for tensor in tensors.values())
    return 100 * blank_bytes >= _BLANK_PERCENT * total_bytes
