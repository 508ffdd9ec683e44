"""What one file in a checkpoint's folder is to the average."""

import enum

from avgtasks.errors import NoWeightsError
from avgtasks.formats import filenames, files
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.optimizers import is_optimizer_state
from avgtasks.formats.trees import is_tensor
from avgtasks.storage.source import Folder, Source

_SMALLEST_WEIGHT_FILE = 64
_PICKLE_SAMPLE = 2**16
_ZIP_TAIL = 128


class Role(enum.Enum):
    """What becomes of a file that is not averaged."""

    # A config, a tokenizer or the like: copied.
    SIDECAR = enum.auto()
    # Needed only to resume training.
    TRAINING_STATE = enum.auto()
    # Data that might be weights: copied, and named in a notice.
    ARRAYS = enum.auto()
    # Weights that cannot be averaged, and that a loader could take for the average: left out.
    STALE = enum.auto()


def examine(folder: Folder, name: str) -> Checkpoint | Role:
    """Index a file that holds weights, or say what else it is. Raises if weights are damaged.

    Where the name settles it, the file is not opened.
    """
    if filenames.is_for_resuming(name):
        return Role.TRAINING_STATE
    if filenames.is_plain_data(name):
        return Role.SIDECAR
    if filenames.is_leftover(name):
        return Role.STALE
    named_as_weights = filenames.has_weight_suffix(name)
    if not named_as_weights and (folder.entries[name] or 0) < _SMALLEST_WEIGHT_FILE:
        return Role.STALE if filenames.is_other_framework(name) else Role.SIDECAR
    source = folder.file(name)
    if files.looks_like_checkpoint(source):
        return _examine_container(source, name)
    if not name.endswith(".safetensors") and (role := _role_by_content(source, name)):
        return role
    if named_as_weights:
        return files.read_file(source)  # raises, and says what is wrong with it
    return Role.SIDECAR if filenames.may_be_tokenizer(name) else Role.ARRAYS


def _examine_container(source: Source, name: str) -> Checkpoint | Role:
    """Examine a file that starts as a zip, a torch file or a safetensors file does."""
    try:
        found = files.read_file(source)
    except files.OtherFormatError:
        return Role.STALE
    except NoWeightsError:  # a zip of something else
        return Role.STALE if filenames.is_other_framework(name) else Role.ARRAYS
    if found.sections:
        return found
    if found.passed_over or (found.pickled and is_tensor(found.pickled.root)):
        return Role.ARRAYS
    is_state = found.pickled is not None and is_optimizer_state(found.pickled.root)
    return Role.TRAINING_STATE if is_state else Role.SIDECAR


def _role_by_content(source: Source, name: str) -> Role | None:
    """The role of a file that is sound, though not a checkpoint. None if it may be a broken one."""
    head = files.head_of(source)
    if filenames.is_other_framework(name):
        return Role.STALE
    if files.is_text(head):
        return Role.SIDECAR
    if head.startswith(b"\x80") and source.read(source.size - 1, 1) == b".":  # a whole pickle
        sample = source.read(0, min(source.size, _PICKLE_SAMPLE))
        return Role.ARRAYS if b"torch" in sample or b"numpy" in sample else Role.SIDECAR
    if head.startswith(files.OTHER_FRAMEWORKS):
        return Role.STALE
    if name.endswith(".bin") and not _is_broken_bin(source, head):  # any program's own data
        return Role.STALE
    return None


def _is_broken_bin(source: Source, head: bytes) -> bool:
    """Whether a `.bin` of no known format is a stub, all zeros, or a zip with a broken start."""
    if len(head) < _SMALLEST_WEIGHT_FILE or files.is_broken(head):
        return True
    tail = source.read(max(0, source.size - _ZIP_TAIL), min(source.size, _ZIP_TAIL))
    return b"PK\5\6" in tail or not any(head + tail)
