"""Telling what a single file is, by its content."""

import codecs
import enum

from avgtasks.errors import InputError, NoWeightsError, damaged
from avgtasks.formats import filenames, pt2, safetensors_file, torch_read
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.sections import is_tensor
from avgtasks.formats.training_state import is_optimizer_state, refuse_placeholders
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.storage.source import Folder, Source

_SAVE_STATE_DICT = "Load it with the tool that wrote it and save a PyTorch state dict."
_UNPACK = "Unpack it, and give the checkpoint inside."
_DOWNLOAD_AGAIN = "The download failed; check the address and the credentials, and fetch it again."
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
OTHER_FRAMEWORKS = (b"GGUF", b"\x89HDF")
_IN_PLACE_OF_A_FILE = (
    b"version https://git-lfs",
    b"/annex/objects",
    b"<!doctype",
    b"<html",
    b"<?xml",
)


class OtherFormatError(InputError):
    """A sound file holds weights in a format that is not read."""


def head_of(source: Source) -> bytes:
    """The first bytes of a file, which tell its format."""
    return source.read(0, min(source.size, 512))


def is_broken(head: bytes) -> bool:
    """Whether a file starts as what a failed save or download leaves."""
    is_cut_short = b"PK\3\4".startswith(head) or (head.startswith(b"\x80") and len(head) < 32)
    is_pointer = head.lstrip().lower().startswith(_IN_PLACE_OF_A_FILE)
    return is_cut_short or is_pointer


def is_text(head: bytes) -> bool:
    """Whether a file starts with text, other than a pointer or an error page."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    has_controls = any(character < " " and character not in "\t\n\r" for character in text)
    return not has_controls and not is_broken(head)


def _container(head: bytes) -> str | None:
    """Which of the containers that we read starts with these bytes, if any."""
    if head.startswith(b"PK\3\4"):
        return "zip"
    if head.startswith(b"\x80") and torch_read.LEGACY_MAGIC in head[:32]:
        return "legacy"
    return "safetensors" if head[5:9] == b"\0\0\0{" else None


def looks_like_checkpoint(source: Source) -> bool:
    """Whether a file starts as a torch, safetensors or pt2 file does."""
    return _container(head_of(source)) is not None


def read_file(source: Source) -> Checkpoint:
    """Index a file; it may turn out to hold no weights."""
    with parsing(source.name):
        checkpoint = _read(source)
        refuse_placeholders(checkpoint)
    return checkpoint


def _read(source: Source) -> Checkpoint:
    head = head_of(source)
    match _container(head):
        case "zip":
            return _read_zip(ZipReader(source))
        case "legacy":
            return torch_read.read_legacy(source)
        case "safetensors":
            return safetensors_file.read(source)
    if len(head) < 16:
        raise damaged(source.name, f"it has only {len(head)} bytes")
    if head[257:262] == b"ustar":
        raise InputError(f"{source.name} is a tar archive. {_UNPACK}")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    for starts, what, remedy in _OTHER_FORMATS:
        if text.startswith(starts):
            raise InputError(f"{source.name} is {what}. {remedy}")
    if not any(head[8:]):  # space that was set aside, and never written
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


_SMALLEST_WEIGHT_FILE = 64
_PICKLE_SAMPLE = 2**16
_ZIP_TAIL = 128


class FileRole(enum.Enum):
    """What becomes of a file that is not averaged."""

    # A config, a tokenizer or the like: copied.
    SIDECAR = enum.auto()
    # Needed only to resume training.
    TRAINING_STATE = enum.auto()
    # Data that might be weights: copied, and named in a notice.
    ARRAYS = enum.auto()
    # Weights that cannot be averaged, and that a loader could take for the average: left out.
    STALE = enum.auto()


def examine(folder: Folder, name: str) -> Checkpoint | FileRole:
    """Index a file that holds weights, or say what else it is. Raises if weights are damaged.

    Where the name settles it, the file is not opened.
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
        return _examine_container(source, name)
    if not name.endswith(".safetensors") and (role := _role_by_content(source, name)):
        return role
    if named_as_weights:
        return read_file(source)  # raises, and says what is wrong with it
    return FileRole.SIDECAR if filenames.may_be_tokenizer(name) else FileRole.ARRAYS


def _examine_container(source: Source, name: str) -> Checkpoint | FileRole:
    """Examine a file that starts as a zip, a torch file or a safetensors file does."""
    try:
        found = read_file(source)
    except OtherFormatError:
        return FileRole.STALE
    except NoWeightsError:  # a zip of something else
        return FileRole.STALE if filenames.is_other_framework(name) else FileRole.ARRAYS
    if found.sections:
        return found
    if found.passed_over or (found.pickled and is_tensor(found.pickled.root)):
        return FileRole.ARRAYS
    is_state = found.pickled is not None and is_optimizer_state(found.pickled.root)
    return FileRole.TRAINING_STATE if is_state else FileRole.SIDECAR


def _role_by_content(source: Source, name: str) -> FileRole | None:
    """The role of a file that is sound, though not a checkpoint. None if it may be a broken one."""
    head = head_of(source)
    if filenames.is_other_framework(name):
        return FileRole.STALE
    if is_text(head):
        return FileRole.SIDECAR
    if head.startswith(b"\x80") and source.read(source.size - 1, 1) == b".":  # a whole pickle
        sample = source.read(0, min(source.size, _PICKLE_SAMPLE))
        return FileRole.ARRAYS if b"torch" in sample or b"numpy" in sample else FileRole.SIDECAR
    if head.startswith(OTHER_FRAMEWORKS):
        return FileRole.STALE
    if name.endswith(".bin") and not _is_broken_bin(source, head):  # any program's own data
        return FileRole.STALE
    return None


def _is_broken_bin(source: Source, head: bytes) -> bool:
    """Whether a `.bin` of no known format is a stub, all zeros, or a zip with a broken start."""
    if len(head) < _SMALLEST_WEIGHT_FILE or is_broken(head):
        return True
    tail = source.read(max(0, source.size - _ZIP_TAIL), min(source.size, _ZIP_TAIL))
    return b"PK\5\6" in tail or not any(head + tail)
