"""Turning a device setting into a device of this machine."""

from __future__ import annotations

from avgtasks.errors import InputError
from avgtasks.utils.lazy import torch


def resolve_device(name: str) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda` or `cuda:N`. Raises if there is no such GPU."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    count = torch.cuda.device_count()
    if index >= count:
        raise InputError(
            f"device is {name!r}, but torch finds {count or 'no'} CUDA devices here. "
            "Use cpu or auto, or run on a machine with that GPU."
        )
    return torch.device("cuda", index if ":" in name else torch.cuda.current_device())


def gpu_for_arithmetic(name: str) -> torch.device | None:
    """Return the GPU to average on, or None for the CPU.

    `auto` means the CPU here, because the disk limits an average and a GPU would not speed it up.
    """
    return resolve_device(name) if name.startswith("cuda") else None


def describe_device(device: torch.device | None) -> str:
    """Return a device's name for a report, such as "cuda:1 (NVIDIA H100)"."""
    if device is None or device.type != "cuda":
        return "cpu"
    return f"{device} ({torch.cuda.get_device_name(device)})"
