"""Telling what a file is by its content: its format, and its role in a checkpoint's folder."""

import codecs
import enum
import pickle

from avgtasks.errors import InputError, NoWeightsError, damaged
from avgtasks.formats import filenames, pt2, safetensors_file, torch_read
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.sections import AVERAGE_WORDS, is_tensor, words
from avgtasks.formats.training_state import is_optimizer_state, refuse_zero3_placeholders
from avgtasks.formats.ziparchive import ZIP_END_MAGIC, ZIP_MAGIC, ZipReader
from avgtasks.storage.source import Folder, Source

# How much is read to tell a format: of the start, of a zip's end, and of a plain pickle.
_HEAD_BYTES, _TAIL_BYTES, _PICKLE_SAMPLE_BYTES = 512, 128, 2**16
# A file that is shorter than the first has no format at all, and than the second no weights.
_SMALLEST_FILE, _SMALLEST_WEIGHT_FILE = 16, 64
# A pre-zip torch file starts with a pickle of its magic number, which ends within this many bytes.
_LEGACY_HEAD_BYTES = 32
# A safetensors file starts with its header's length in 8 bytes, whose top three are zero, and `{`.
_SAFETENSORS_MAGIC, _SAFETENSORS_MAGIC_AT = b"\0\0\0{", 5
_TAR_MAGIC, _TAR_MAGIC_AT = b"ustar", 257

_SAVE_STATE_DICT = "Load it with the tool that wrote it and save a PyTorch state dict."
_UNPACK = "Unpack it, and give the checkpoint inside."
_DOWNLOAD_AGAIN = "The download failed; check the address and the credentials, and fetch it again."
# What a file may start with, what it then is, and what the user can do about it.
_OTHER_FORMATS: list[tuple[tuple[bytes, ...], str, str]] = [
    ((b"GGUF",), "a GGUF file", "Average the checkpoints that it came from, then convert again."),
    ((b"version https://git-lfs",), "a Git LFS pointer", "Run `git lfs pull` to get the file."),
    ((b"/annex/objects",), "a git-annex pointer", "Run `git annex get` to get the file."),
    ((b"<",), "an HTML or XML page, probably an error page", _DOWNLOAD_AGAIN),
    ((b"{",), "JSON text", "Give the checkpoint's folder, or the weights file itself."),
    ((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"), "a compressed file", _UNPACK),
    ((b"\x89HDF",), "an HDF5 (Keras) file", _SAVE_STATE_DICT),
    ((b"\x93NUMPY",), "a NumPy array", _SAVE_STATE_DICT),
    ((b"\x80",), "a plain pickle, not a file from torch.save", _SAVE_STATE_DICT),
    ((b"\x08",), "probably an ONNX model", "Average the checkpoints, then export again."),
]
_OTHER_FRAMEWORK_MAGICS = (b"GGUF", b"\x89HDF")
# The starts of pointers and error pages, which a failed download leaves under the file's name.
_IN_PLACE_OF_A_FILE = (
    b"version https://git-lfs",
    b"/annex/objects",
    b"<!doctype",
    b"<html",
    b"<?xml",
)


class OtherFormatError(InputError):
    """A sound file holds weights in a format that is not read."""


def _head_of(source: Source) -> bytes:
    """Return the first bytes of a file, which tell its format."""
    return source.read(0, min(source.size, _HEAD_BYTES))


def _is_broken(head: bytes) -> bool:
    """Whether a file looks like what a failed save or download leaves."""
    is_cut_short_zip = ZIP_MAGIC.startswith(head)
    is_cut_short_pickle = head.startswith(pickle.PROTO) and len(head) < _LEGACY_HEAD_BYTES
    is_pointer = head.lstrip().lower().startswith(_IN_PLACE_OF_A_FILE)
    return is_cut_short_zip or is_cut_short_pickle or is_pointer


def _is_text(head: bytes) -> bool:
    """Whether a file starts with text, other than a pointer or an error page."""
    try:
        # The head may end in the middle of a character.
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    has_controls = any(character < " " and character not in "\t\n\r" for character in text)
    return not has_controls and not _is_broken(head)


def _format_of(head: bytes) -> str | None:
    """Return which of the formats that we read starts with these bytes, if any."""
    if head.startswith(ZIP_MAGIC):
        return "zip"
    if head.startswith(pickle.PROTO) and torch_read.LEGACY_MAGIC in head[:_LEGACY_HEAD_BYTES]:
        return "legacy"
    return "safetensors" if head.startswith(_SAFETENSORS_MAGIC, _SAFETENSORS_MAGIC_AT) else None


def looks_like_checkpoint(source: Source) -> bool:
    """Whether a file starts as a torch, safetensors or pt2 file does."""
    return _format_of(_head_of(source)) is not None


def read_file(source: Source) -> Checkpoint:
    """Return the checkpoint in a file, which may have no weights. Raise for any other format."""
    with parsing(source.name):
        checkpoint = _read(source)
        refuse_zero3_placeholders(checkpoint)
    return checkpoint


def _read(source: Source) -> Checkpoint:
    head = _head_of(source)
    match _format_of(head):
        case "zip":
            return _read_zip(ZipReader(source))
        case "legacy":
            return torch_read.read_legacy(source)
        case "safetensors":
            return safetensors_file.read(source)
    if len(head) < _SMALLEST_FILE:
        raise damaged(source.name, f"it has only {len(head)} bytes")
    if head.startswith(_TAR_MAGIC, _TAR_MAGIC_AT):
        raise InputError(f"{source.name} is a tar archive. {_UNPACK}")
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    for starts, what, remedy in _OTHER_FORMATS:
        if text.startswith(starts):
            raise InputError(f"{source.name} is {what}. {remedy}")
    # The space was allocated and never written, except perhaps for a safetensors header's length.
    if not any(head[8:]):
        raise damaged(source.name, "it starts with zeros")
    raise InputError(
        f"{source.name} is not a torch, safetensors or pt2 file, or its start is damaged. "
        "Check that it is the checkpoint, and copy it again."
    )


def _read_zip(archive: ZipReader) -> Checkpoint:
    name = archive.source.name
    if pt2.is_pt2(archive):
        return pt2.read(archive)
    if "constants.pkl" in archive.records:
        raise OtherFormatError(
            f"{name} is a TorchScript archive. Save its weights with "
            "torch.save(torch.jit.load(path).state_dict(), ...) and average those."
        )
    if "data.pkl" in archive.records:
        return torch_read.read_zip(archive)
    if all(record.endswith(".npy") for record in archive.records):
        raise NoWeightsError(f"{name} is a NumPy archive. {_SAVE_STATE_DICT}")
    raise NoWeightsError(f"{name} is a zip archive that torch.save did not write. {_UNPACK}")


class FileRole(enum.Enum):
    """What becomes of a file that is not averaged."""

    # A config, a tokenizer or the like. It is copied.
    SIDECAR = enum.auto()
    # A file that is needed only to resume training, such as the optimizer's.
    TRAINING_STATE = enum.auto()
    # Data that might be weights. It is copied, and named in a notice.
    ARRAYS = enum.auto()
    # Weights that cannot be averaged. They are left out, lest a loader take them for the result.
    STALE = enum.auto()


def examine(folder: Folder, name: str) -> Checkpoint | FileRole:
    """Return the checkpoint in a folder's file, or else the file's role. Raise if it is damaged.

    If the name settles the role, the file is not opened.
    """
    if filenames.is_for_resuming(name):
        return FileRole.TRAINING_STATE
    if filenames.is_plain_data(name):
        return FileRole.SIDECAR
    if filenames.is_leftover(name):
        return FileRole.STALE
    named_as_weights = filenames.has_weight_suffix(name)
    if not named_as_weights and (folder.entries[name] or 0) < _SMALLEST_WEIGHT_FILE:
        return FileRole.STALE if filenames.is_other_framework(name) else FileRole.SIDECAR
    source = folder.file(name)
    if looks_like_checkpoint(source):
        return _examine_checkpoint_file(source, name)
    if not name.endswith(".safetensors") and (role := _role_by_content(source, name)):
        return role
    if named_as_weights:
        return read_file(source)  # this raises, and says what is wrong with the file
    return FileRole.SIDECAR if filenames.may_be_tokenizer(name) else FileRole.ARRAYS


def _examine_checkpoint_file(source: Source, name: str) -> Checkpoint | FileRole:
    """Examine a file that starts as a zip, a torch file or a safetensors file does."""
    try:
        found = read_file(source)
    except OtherFormatError:
        return FileRole.STALE
    except NoWeightsError:  # a zip of something else
        return FileRole.STALE if filenames.is_other_framework(name) else FileRole.ARRAYS
    if found.sections:
        return found
    if found.copies:
        return FileRole.STALE
    if found.passed_over or (found.pickled and is_tensor(found.pickled.root)):
        return FileRole.STALE if words(name) & AVERAGE_WORDS else FileRole.ARRAYS
    is_state = found.pickled is not None and is_optimizer_state(found.pickled.root)
    return FileRole.TRAINING_STATE if is_state else FileRole.SIDECAR


def _role_by_content(source: Source, name: str) -> FileRole | None:
    """Return the role of a file that is no checkpoint, or None if it may be a broken one."""
    head = _head_of(source)
    if filenames.is_other_framework(name):
        return FileRole.STALE
    if _is_text(head):
        return FileRole.SIDECAR
    if head.startswith(pickle.PROTO) and source.read(source.size - 1, 1) == pickle.STOP:
        sample = source.read(0, min(source.size, _PICKLE_SAMPLE_BYTES))
        return FileRole.ARRAYS if b"torch" in sample or b"numpy" in sample else FileRole.SIDECAR
    if head.startswith(_OTHER_FRAMEWORK_MAGICS):
        return FileRole.STALE
    if name.endswith(".bin") and not _is_broken_bin(source, head):  # any program's own data
        return FileRole.STALE
    return None


def _is_broken_bin(source: Source, head: bytes) -> bool:
    """Whether a `.bin` of no known format is a stub, all zeros, or a zip with a broken start."""
    if len(head) < _SMALLEST_WEIGHT_FILE or _is_broken(head):
        return True
    tail = source.read(max(0, source.size - _TAIL_BYTES), min(source.size, _TAIL_BYTES))
    return ZIP_END_MAGIC in tail or not any(head + tail)
