"""What every reader returns: named sets of weights, with no data read yet."""

import functools
import hashlib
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

SectionPath = tuple[str, ...]
Opener = Callable[[], Source]
# The path of a part that is the top folder itself, such as a Hugging Face model with more below it.
ROOT = ""


@dataclass(eq=False)
class TorchPickle:
    """The tree of a torch file, from which the file can be written again."""

    root: Any
    protocol: int
    # The stored tensor that each node (by `id`) among the weights stands for.
    tensors: dict[int, StoredTensor] = field(default_factory=dict)
    # What a trainer added to the zip, by its name in a zip that we write.
    added_records: Mapping[str, Callable[[], ByteRange]] = field(default_factory=dict)


@dataclass(eq=False)
class DcpMetadata:
    """The metadata of a distributed checkpoint, from which the folder can be written again."""

    metadata: Any
    # By their keys in the flattened state dict, whether or not they are weights.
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
    """An opened checkpoint: its sets of weights by their path in the file, and what is beside."""

    name: str
    format: str
    sections: dict[SectionPath, dict[str, Weight]]
    sources: list[Source]
    # Whether the format has a checksum over the tensor data.
    verified: bool = False
    # Counters that the trainer saved beside the weights, such as `epoch`.
    counters: dict[str, int] = field(default_factory=dict)
    # Gives `optimizer_step`. That may take a read, so it waits until it is asked for.
    find_optimizer_step: Callable[[], int | None] | None = None
    # Whether avgtasks wrote it.
    is_average: bool = False
    # Tensors and files that are not taken for weights, though they might be some.
    passed_over: list[str] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    pickled: TorchPickle | None = None
    distributed: DcpMetadata | None = None
    # A tree of files: each weight file, Hugging Face folder and distributed checkpoint, by path.
    # Empty where the folder is one such part and no more.
    parts: dict[str, "Checkpoint"] = field(default_factory=dict)
    # A Hugging Face folder: the safetensors file that each weight belongs in.
    shards: dict[StoredTensor, str] = field(default_factory=dict)
    # Configs, tokenizers and the like, by their path in an output folder.
    sidecars: Mapping[str, Opener] = field(default_factory=dict)
    # Likewise the files that serve only to resume training, such as the optimizer's.
    training_state: Mapping[str, Opener] = field(default_factory=dict)
    # The paths of weights that no output gets, such as a copy for another framework.
    left_out: list[str] = field(default_factory=list)
    config: dict[str, Any] | None = None
    adapter_config: dict[str, Any] | None = None
    # The MLflow model folder around the checkpoint.
    wrapper: Folder | None = None

    @functools.cached_property
    def stamp(self) -> str | None:
        """A hash of the files' versions, found without reading them; None if a store has none."""
        versions = [source.version for source in self.sources]
        return None if None in versions else hashlib.sha256(repr(versions).encode()).hexdigest()

    @functools.cached_property
    def optimizer_step(self) -> int | None:
        """How many steps the optimizer that was saved with the weights had made, if it says so."""
        try:
            return self.find_optimizer_step() if self.find_optimizer_step else None
        except InputError:  # only a witness is lost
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


_LARGE_METADATA_BYTES = 2**20
_large_parse = threading.Lock()


def one_large_parse(size: int) -> AbstractContextManager[object]:
    """Take turns at metadata of this size. Threads gain nothing there, and each needs memory."""
    return _large_parse if size > _LARGE_METADATA_BYTES else nullcontext()


@contextmanager
def parsing(name: str) -> Iterator[None]:
    """Report whatever trips a parser as damage to `name`: metadata can be wrong in any place."""
    try:
        yield
    except RecursionError:
        raise InputError(f"{name} is nested too deeply. Save a plain state dict.") from None
    except _MALFORMED as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise damaged(name, f"its metadata does not parse ({cause})") from None
