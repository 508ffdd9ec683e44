"""Telling what a single file is, by its content."""

import codecs

from avgtasks.errors import InputError, NoWeightsError, damaged
from avgtasks.formats import pt2, safetensors_file, torch_read
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.optimizers import refuse_placeholders
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.storage.source import Source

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
