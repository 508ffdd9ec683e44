"""Checkpoints with the shapes of GPT-2, and running a command for its time and peak memory."""

import json
import os
import platform
import subprocess
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

# Layers and width.
SIZES = {"10M": (4, 160), "124M": (12, 768), "355M": (24, 1024), "3.5B": (42, 2560)}


def shapes(size):
    layers, width = SIZES[size]
    found = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    dense = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    for layer in range(layers):
        for name, (rows, columns) in dense.items():
            found[f"h.{layer}.{name}.weight"] = (rows * width, columns * width)
            found[f"h.{layer}.{name}.bias"] = (rows * width,)
        found |= {
            f"h.{layer}.ln{n}.{part}": (width,) for n in (1, 2) for part in ("weight", "bias")
        }
    return found


def state(tensor_shapes, dtype, seed):
    """Tiled from a block of noise: far quicker to make than fresh noise, and as hard to sum."""
    block = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(seed))).to(dtype)
    made = {}
    for number, (name, shape) in enumerate(tensor_shapes.items()):
        made[name] = torch.empty(shape, dtype=dtype)
        for piece in made[name].view(-1).split(len(block) - 1000):
            piece.copy_(block[number % 1000 :][: len(piece)])
    return made


def with_adam(weights):
    moments = {i: {"exp_avg": w * 0.1, "exp_avg_sq": w * w} for i, w in enumerate(weights.values())}
    return {"model": weights, "optimizer": {"state": moments, "param_groups": []}}


def write(folder, count, make, suffix):
    paths = [Path(folder, f"step_{step}{suffix}") for step in range(count)]
    for step, path in enumerate(paths):
        (save_file if suffix == ".safetensors" else torch.save)(make(step), path)
    os.sync()
    return paths


def evict(paths):
    """Drop these files from the page cache. A virtual machine's host may still hold them."""
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(paths):
    buffer = bytearray(2**22)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def measure(command):
    """Seconds for the whole process, with what it reports of itself on its last line."""
    started = time.perf_counter()
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")
    return {"seconds": seconds} | json.loads(done.stdout.splitlines()[-1])


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if "model name" in line), "CPU")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return (
        f"{len(os.sched_getaffinity(0))} cores of {cpu}, {memory:.0f} GiB, {gpu}, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )


def print_row(*cells, header=False):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if header:
        print("|" + "---|" * len(cells))
