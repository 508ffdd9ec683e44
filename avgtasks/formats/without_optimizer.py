"""Copying a checkpoint in its own format, without its optimizer's state."""

import posixpath
from pathlib import PurePosixPath

from avgtasks.formats import dcp_write, filenames, ranks, torch_write
from avgtasks.formats.byte_ranges import ByteRange, copy_range
from avgtasks.formats.checkpoint import ROOT, Checkpoint, parsing
from avgtasks.formats.file_types import read_file
from avgtasks.formats.tensors import StoredTensor
from avgtasks.formats.torch_read import read_zip_tree
from avgtasks.formats.training_state import drop_optimizers
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.storage.atomic import Staging
from avgtasks.storage.scratch import require_space
from avgtasks.storage.source import Source


def _is_one_file(checkpoint: Checkpoint) -> bool:
    is_folder = checkpoint.parts or checkpoint.shards or checkpoint.distributed
    return len(checkpoint.sources) == 1 and not is_folder and checkpoint.format not in ranks.FORMATS


def suffix_of(checkpoint: Checkpoint) -> str:
    """Return what the name of a checkpoint's copy ends in. A folder's has no suffix."""
    if not _is_one_file(checkpoint):
        return ""
    suffix = PurePosixPath(checkpoint.sources[0].name.partition("?")[0]).suffix
    return suffix if filenames.has_weight_suffix(f"x{suffix}") else ".pt"


def copy(checkpoint: Checkpoint, staging: Staging) -> None:
    """Write a checkpoint's weights, with its settings, config and tokenizer."""
    weights = {weight for section in checkpoint.sections.values() for weight in section.values()}
    size = sum(weight.nbytes for weight in weights if isinstance(weight, StoredTensor))
    require_space(staging.root.parent, size, "for a copy of the weights")
    with parsing(checkpoint.name):
        if _is_one_file(checkpoint):
            _copy_weights(checkpoint, checkpoint.sources[0], staging, "")
        else:
            _copy_folder(checkpoint, staging)
    checkpoint.check_unchanged()


def _copy_folder(tree: Checkpoint, staging: Staging) -> None:
    written = set()
    for path, part in (tree.parts or {ROOT: tree}).items():
        folder = posixpath.dirname(path) if _is_one_file(part) else path
        if part.distributed:
            prefix = posixpath.join(folder, "")
            dcp_write.write_copy(staging, prefix, part.distributed, _training_tensors(part))
            continue
        for source in part.sources:
            written.add(name := posixpath.join(folder, posixpath.basename(source.name)))
            _copy_weights(part, source, staging, name)
    for name, open_file in tree.sidecars.items():
        if name not in written:
            _copy_bytes(open_file(), staging, name)


def _training_tensors(part: Checkpoint) -> set[str]:
    """Return the keys of the distributed tensors that are neither weights nor counters."""
    assert part.distributed
    weights = {weight for section in part.sections.values() for weight in section.values()}
    tensors = part.distributed.tensors.items()
    return {key for key, tensor in tensors if tensor not in weights and tensor.elements > 1}


def _copy_weights(part: Checkpoint, source: Source, staging: Staging, name: str) -> None:
    """Copy one of a part's files. A torch file is parsed again, since its tree gets changed."""
    pickled = None
    if part.format in ranks.FORMATS:
        pickled = read_zip_tree(ZipReader(source))
    elif part.pickled:
        pickled = read_file(source).pickled
    if pickled and drop_optimizers(pickled.root):
        with staging.create_briefly(name) as file:
            torch_write.write_copy(file, pickled)
    else:
        _copy_bytes(source, staging, name)


def _copy_bytes(source: Source, staging: Staging, name: str) -> None:
    with staging.create_briefly(name) as file:
        copy_range(ByteRange(source, 0, source.size), file.write)
