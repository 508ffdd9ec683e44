"""`Checkpoint`, which every format's reader returns: named sets of weights, with no data read."""

import functools
import pickle
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from avgtasks.errors import InputError, damaged
from avgtasks.formats.byte_ranges import ByteRange
from avgtasks.formats.tensors import StoredTensor
from avgtasks.storage.source import Folder, Source
from avgtasks.utils.hashing import hash_of

# A section is one state dict in a checkpoint. Its path is the keys that lead to it, such as
# ("model",) or ("ema", "module"); a bare state dict has the path ().
SectionPath = tuple[str, ...]
# Opens a file when it is needed.
Opener = Callable[[], Source]
# The path of a part that is the top folder itself, such as a Hugging Face model with more below it.
ROOT = ""


@dataclass(eq=False)
class TorchPickle:
    """The unpickled content of a torch file, from which the file can be written again."""

    root: Any
    protocol: int
    # The stored tensor that each weight's node stands for, by the node's `id`.
    tensors: dict[int, StoredTensor] = field(default_factory=dict)
    # The records that a trainer added to the zip, by the names that they get in our output.
    added_records: Mapping[str, Callable[[], ByteRange]] = field(default_factory=dict)


@dataclass(eq=False)
class DcpMetadata:
    """The metadata of a distributed checkpoint, from which the folder can be written again."""

    metadata: Any
    # Every tensor, whether or not it is a weight, by its key in the flattened state dict.
    tensors: Mapping[str, StoredTensor]
    files: Mapping[str, Source]


@dataclass(frozen=True, eq=False)
class ExtraState:
    """A module's `_extra_state` that is not a tensor."""

    value: Any
    protocol: int


Weight = StoredTensor | ExtraState


@dataclass(eq=False)
class Checkpoint:
    """An opened checkpoint: its sets of weights, and whatever else was saved with them."""

    name: str
    format: str
    sections: dict[SectionPath, dict[str, Weight]]
    sources: list[Source]
    # Whether the format has a checksum over the tensor data.
    verified: bool = False
    # Counters that the trainer saved beside the weights, such as `epoch`.
    counters: dict[str, int] = field(default_factory=dict)
    # Computes `optimizer_step`. That may take a read, so it is done only on request.
    find_optimizer_step: Callable[[], int | None] | None = None
    # Whether avgtasks wrote it.
    is_average: bool = False
    # Copies of the weights that a loader may prefer, by dotted path: an EMA in a callback or an
    # optimizer, and master weights. They are in no section.
    copies: dict[str, StoredTensor] = field(default_factory=dict)
    # Tensors and files that are not taken for weights, though they might be some.
    passed_over: list[str] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    pickled: TorchPickle | None = None
    distributed: DcpMetadata | None = None
    # For a folder: each weight file, Hugging Face folder and distributed checkpoint in it, by its
    # path. It is empty if the folder itself is the only such part.
    parts: dict[str, "Checkpoint"] = field(default_factory=dict)
    # For a Hugging Face folder: the safetensors file that each weight is written to.
    shards: dict[StoredTensor, str] = field(default_factory=dict)
    # Configs, tokenizers and the like, by their path in an output folder.
    sidecars: Mapping[str, Opener] = field(default_factory=dict)
    # Likewise the files that serve only to resume training, such as the optimizer's.
    training_state: Mapping[str, Opener] = field(default_factory=dict)
    # What reads each torch file and each distributed checkpoint among those, by its path.
    state_readers: Mapping[str, Callable[[], "Checkpoint"]] = field(default_factory=dict)
    # The paths of weights that no output gets, such as a copy for another framework.
    left_out: list[str] = field(default_factory=list)
    config: dict[str, Any] | None = None
    adapter_config: dict[str, Any] | None = None
    # The MLflow model folder around the checkpoint.
    wrapper: Folder | None = None

    @functools.cached_property
    def stamp(self) -> str | None:
        """A hash of the files' versions, which takes no reading. It is None if a file has none."""
        versions = [source.version for source in self.sources]
        return None if None in versions else hash_of(versions)

    @functools.cached_property
    def optimizer_step(self) -> int | None:
        """How many steps the optimizer that was saved with the weights had made, if it says so."""
        try:
            return self.find_optimizer_step() if self.find_optimizer_step else None
        except InputError:  # the weights can be averaged without it
            return None

    @property
    def saved_at(self) -> float | None:
        """When its last file was written, if the store tells. Copying a file resets this."""
        times = [source.saved_at for source in self.sources]
        return max((time for time in times if time is not None), default=None)

    def check_unchanged(self) -> None:
        """Raise if any of its files has changed since it was opened."""
        for source in self.sources:
            source.check_unchanged()


# What a parser may raise when a file's metadata is not what its format promises.
_MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    pickle.PickleError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


_DETAIL_CHARACTERS = 200
_LARGE_METADATA_BYTES = 2**20
_large_parse = threading.Lock()


def one_large_parse(size: int) -> AbstractContextManager[object]:
    """Return a lock to hold while parsing metadata of this size, or a no-op if it is small.

    Parsing holds the GIL, so several threads at once would gain nothing and need more memory.
    """
    return _large_parse if size > _LARGE_METADATA_BYTES else nullcontext()


@contextmanager
def parsing(name: str) -> Iterator[None]:
    """Report any error of a parser as damage to the file `name`, since any field may be wrong."""
    try:
        yield
    except RecursionError:
        raise InputError(f"{name} is nested too deeply. Save a plain state dict.") from None
    except _MALFORMED as error:
        cause = f"{type(error).__name__}: {str(error)[:_DETAIL_CHARACTERS]}"
        raise damaged(name, f"its metadata does not parse ({cause})") from None
