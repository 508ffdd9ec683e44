"""One thread's reused buffers, on the CPU or on a CUDA stream of its own."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from avgtasks.engine.chunks import Chunk
from avgtasks.engine.live import to_torch

_WIDEST_ELEMENT = 16
_PINNED_BUFFERS = 3


class Buffer:
    """Bytes that are seen both as a memoryview and as tensors of any dtype."""

    def __init__(self, elements: int, device: torch.device, *, pinned: bool = False) -> None:
        size = elements * _WIDEST_ELEMENT  # pages that are never touched cost nothing
        self._raw = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)
        self._last: tuple[torch.dtype, int, torch.Tensor] | None = None
        if device.type == "cpu":
            self.bytes: memoryview = self._raw.numpy().data

    def tensor(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        """The first `count` elements, without a copy."""
        if self._last is None or self._last[:2] != (dtype, count):
            self._last = dtype, count, self._raw[: count * dtype.itemsize].view(dtype)
        return self._last[2]


class Lane:
    """One thread's buffers on the CPU, where `upload` and `download` copy nothing."""

    def __init__(self, device: torch.device, elements: int) -> None:
        self.device = device
        self.total, self.term, self.result = (Buffer(elements, device) for _ in range(3))
        self._elements = elements
        self._spares: dict[str, Buffer] = {}
        self._multiples: dict[int, torch.Tensor] = {}
        self._allocate(elements)

    def spare(self, purpose: str) -> Buffer:
        """A further buffer on the lane's device, made when it is first asked for."""
        if purpose not in self._spares:
            self._spares[purpose] = Buffer(self._elements, self.device)
        return self._spares[purpose]

    def multiples(self, step: int) -> torch.Tensor:
        """0, step, 2 * step, ... in int32, which wraps; one for each real of a complex chunk."""
        if step not in self._multiples:
            counts = torch.arange(2 * self._elements, dtype=torch.int32, device=self.device)
            self._multiples[step] = counts.mul_(step)
        return self._multiples[step]

    def _allocate(self, elements: int) -> None:
        self._incoming = Buffer(elements, self.device)

    def active(self) -> AbstractContextManager[Any]:
        """The context in which the lane's work is done."""
        return nullcontext()

    def read(self, chunk: Chunk, index: int) -> torch.Tensor:
        """One operand's elements as reals on the lane's device, until the next is read."""
        host, dtype = self.incoming(), chunk.dtypes[index]
        chunk.fill(index, host.bytes)
        count = chunk.elements * dtype.itemsize // dtype.real_size
        return self.upload(host, to_torch(dtype).to_real(), count)

    def incoming(self) -> Buffer:
        """A buffer in host memory that the next input may be read into."""
        return self._incoming

    def upload(self, host: Buffer, dtype: torch.dtype, count: int) -> torch.Tensor:
        """What was read into `host`, as a tensor on the lane's device."""
        return host.tensor(dtype, count)

    def download(self, dtype: torch.dtype, count: int) -> memoryview:
        """The start of `result`, as bytes in host memory."""
        return self.result.bytes[: count * dtype.itemsize]


class CudaLane(Lane):
    """A lane with its own CUDA stream, which reads the next input while the last is copied."""

    def _allocate(self, elements: int) -> None:
        super()._allocate(elements)
        cpu = torch.device("cpu")
        self._stream = torch.cuda.Stream(self.device)
        self._outgoing = Buffer(elements, cpu, pinned=True)
        self._copied = {
            Buffer(elements, cpu, pinned=True): torch.cuda.Event() for _ in range(_PINNED_BUFFERS)
        }
        self._ring = itertools.cycle(self._copied)
        # The buffers may reuse memory that work on the default stream still writes.
        self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def active(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)

    def incoming(self) -> Buffer:
        host = next(self._ring)
        self._copied[host].synchronize()
        return host

    def upload(self, host: Buffer, dtype: torch.dtype, count: int) -> torch.Tensor:
        tensor = self._incoming.tensor(dtype, count)
        tensor.copy_(host.tensor(dtype, count), non_blocking=True)
        self._copied[host].record(self._stream)
        return tensor

    def download(self, dtype: torch.dtype, count: int) -> memoryview:
        result = self.result.tensor(dtype, count)
        self._outgoing.tensor(dtype, count).copy_(result, non_blocking=True)
        self._stream.synchronize()
        return self._outgoing.bytes[: count * dtype.itemsize]


def lane_on(device: torch.device, elements: int) -> Lane:
    """A lane for the calling thread. A GPU becomes that thread's current device, and stays so."""
    if device.type != "cuda":
        return Lane(device, elements)
    # A new thread starts on GPU 0, and leaving `torch.cuda.stream` selects the earlier device
    # again, which opens a context there. Pinned memory also goes to the current device first.
    torch.cuda.set_device(device)
    return CudaLane(device, elements)
