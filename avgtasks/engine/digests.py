"""Hashing and comparing sets of weights, whatever file they are in.

Registered versions store these digests, so their definition never changes. A tensor's hash is the
SHA-256 of the SHA-256s of its blocks of 65,536 elements in row-major order. A digest is the SHA-256
of the JSON list of [name, dtype, shape, hash], sorted by name.
"""

import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from avgtasks.formats.boxes import slabs
from avgtasks.formats.byte_ranges import Checksums
from avgtasks.formats.checkpoint import Weight
from avgtasks.formats.tensors import StoredTensor, expect

T = TypeVar("T")
_BLOCK_ELEMENTS = 2**16
_HASH_BYTES = 32
# Different checkpoints nearly always differ in the first few elements of a few tensors.
_SAMPLE_ELEMENTS = 64
_TENSORS_SAMPLED_FIRST = 6


def tensors_in(weights: Mapping[str, Weight]) -> dict[str, StoredTensor]:
    """Return the weights that are tensors, without any other extra state."""
    return {name: w for name, w in weights.items() if isinstance(w, StoredTensor)}


class Digests:
    """A collector of tensor hashes. It hashes what a pass reads anyway, and reads only the rest."""

    def __init__(self, wanted: Iterable[StoredTensor] = ()) -> None:
        self._wanted = {tensor.identity() for tensor in wanted}
        # For each tensor, the hashes of runs of blocks, by the element that a run starts at.
        self._blocks: dict[object, dict[int, bytes]] = {}

    def add(self, tensor: StoredTensor, start: int, data: memoryview) -> None:
        """Hash data that a pass has read, from element `start` on, if it is whole blocks."""
        size, identity = tensor.dtype.itemsize, tensor.identity()
        end = start + len(data) // size
        ends_a_block = end == tensor.elements or end % _BLOCK_ELEMENTS == 0
        starts_a_block = start % _BLOCK_ELEMENTS == 0
        if starts_a_block and ends_a_block and identity in self._wanted:
            step = _BLOCK_ELEMENTS * size
            hashes = (
                hashlib.sha256(data[i : i + step]).digest() for i in range(0, len(data), step)
            )
            self._blocks.setdefault(identity, {})[start] = b"".join(hashes)

    def of_tensor(self, tensor: StoredTensor, checksums: Checksums) -> str:
        """Return one tensor's hash. The caller verifies `checksums` afterwards."""
        by_start = self._blocks.setdefault(tensor.identity(), {})
        blocks = (tensor.elements + _BLOCK_ELEMENTS - 1) // _BLOCK_ELEMENTS
        has_every_block = sum(map(len, by_start.values())) == blocks * _HASH_BYTES
        if not has_every_block:
            by_start.clear()
            by_start[0] = b"".join(_block_hashes(tensor, checksums))
        return hashlib.sha256(b"".join(by_start[start] for start in sorted(by_start))).hexdigest()

    def of_tensors(self, tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
        """Return each tensor's hash, by name."""
        checksums = Checksums()
        expect(tensors.values())
        hashes = {name: self.of_tensor(tensor, checksums) for name, tensor in tensors.items()}
        checksums.verify()
        return hashes

    def of(self, weights: Mapping[str, Weight]) -> str:
        """Return the digest of a set of weights."""
        return combine(weights, self.of_tensors(tensors_in(weights)))


def combine(weights: Mapping[str, Weight], hashes: Mapping[str, str]) -> str:
    """Return the digest of a set of weights, given its tensors' hashes."""
    rows = [
        [name, tensor.dtype.name, tensor.shape, hashes[name]]
        for name, tensor in sorted(tensors_in(weights).items())
    ]
    return "sha256:" + hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def _block_hashes(tensor: StoredTensor, checksums: Checksums) -> Iterator[bytes]:
    """Read a tensor, and yield the hash of each of its blocks."""
    step = _BLOCK_ELEMENTS * tensor.dtype.itemsize
    block, room = hashlib.sha256(), step
    for piece in tensor.pieces(checksums):
        while piece:
            part, piece = piece[:room], piece[room:]
            block.update(part)
            room -= len(part)
            if not room:
                yield block.digest()
                block, room = hashlib.sha256(), step
    if room < step:
        yield block.digest()


class Fingerprint:
    """A set of weights that can be compared with another while reading as little as possible."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        tensors = tensors_in(weights)
        self._tensors = {name: tensors[name] for name in sorted(tensors)}

    def matches(self, other: "Fingerprint", *, trust_crcs: bool = False) -> bool:
        """Whether the weights are identical. With `trust_crcs`, equal CRCs are proof enough."""
        if self._layout != other._layout:
            return False
        if self._crcs is not None and other._crcs is not None:
            return self._crcs == other._crcs and (trust_crcs or self._digest == other._digest)
        # A frozen backbone is the same in most places, so a few samples are not enough.
        return (
            self._few_samples == other._few_samples
            and self._all_samples == other._all_samples
            and self._digest == other._digest
        )

    @functools.cached_property
    def _layout(self) -> int:
        """The names, dtypes and shapes as one number."""
        tensors = self._tensors.values()
        return hash((*self._tensors, *(t.dtype for t in tensors), *(t.shape for t in tensors)))

    @functools.cached_property
    def _crcs(self) -> tuple[int, ...] | None:
        """The CRCs that the file stores, or None unless each one covers exactly one tensor."""
        crcs = []
        for tensor in self._tensors.values():
            view = tensor.unbroken
            if not view or view.byte_range.crc is None or view.byte_range.size != tensor.nbytes:
                return None
            crcs.append(view.byte_range.crc)
        return tuple(crcs)

    @functools.cached_property
    def _few_samples(self) -> bytes:
        floats = [t for t in self._tensors.values() if t.dtype.is_floating_point]
        return first_values(floats[:: 1 + len(floats) // _TENSORS_SAMPLED_FIRST])

    @functools.cached_property
    def _all_samples(self) -> bytes:
        return first_values(self._tensors.values())

    @functools.cached_property
    def _digest(self) -> str:
        return Digests().of(self._tensors)


class FingerprintIndex(Generic[T]):
    """Finds which fingerprints may match one, without comparing it with each.

    No weights are read for as long as every file has CRCs.
    """

    def __init__(self) -> None:
        self._fingerprints: dict[T, Fingerprint] = {}
        self._by_key: dict[object, list[T]] = defaultdict(list)
        self._all_have_crcs = True

    def add(self, item: T, fingerprint: Fingerprint) -> list[T]:
        """Add an item with its fingerprint, and return the items that may match it."""
        if self._all_have_crcs and fingerprint._crcs is None:
            self._all_have_crcs = False
            self._by_key.clear()
            for earlier, its_own in self._fingerprints.items():
                self._by_key[its_own._few_samples].append(earlier)
        alike = self._by_key[fingerprint._crcs if self._all_have_crcs else fingerprint._few_samples]
        if item not in self._fingerprints:
            self._fingerprints[item] = fingerprint
            alike.append(item)
        return alike


def first_values(tensors: Iterable[StoredTensor]) -> bytes:
    """Return the bytes of the first few elements of each tensor."""
    samples = []
    for tensor in tensors:
        # The first row alone, so that the sample does not depend on the layout.
        row = (*(min(size, 1) for size in tensor.shape[:-1]), *tensor.shape[-1:])
        if box := next(slabs(row, _SAMPLE_ELEMENTS), None):
            data = memoryview(bytearray(box.elements * tensor.dtype.itemsize))
            tensor.fill(box, data)
            samples.append(data)
    return b"".join(samples)
