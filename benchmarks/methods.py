"""One way to average, in a process of its own: methods.py METHOD OUTPUT INPUT...

Its last line of output has its seconds after imports and its peak memory.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if __name__ == "__main__" and sys.argv[1].startswith("avgtasks"):
    sys.path.append(str(Path(__file__).parents[1]))  # a bare GPU box has no installed avgtasks
    import avgtasks.cli

    avgtasks.cli._import("avgtasks.cli.average")  # as the command itself starts

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file


def load(path):
    if str(path).endswith(".safetensors"):
        return load_file(path)
    saved = torch.load(path, map_location="cpu")
    return saved.get("model", saved)


def load_and_add(inputs, output):
    totals, dtypes = {}, {}
    for path in inputs:
        for key, tensor in load(path).items():
            dtypes[key] = tensor.dtype
            if key in totals:
                totals[key] += tensor.float()
            else:
                totals[key] = tensor.to(torch.float32, copy=True)
    mean = {key: total.div_(len(inputs)).to(dtypes[key]) for key, total in totals.items()}
    (save_file if output.endswith(".safetensors") else torch.save)(mean, output)


def per_tensor(inputs, output):
    files, mean = [safe_open(path, "pt") for path in inputs], {}
    for key in files[0].keys():  # noqa: SIM118 (it is no dict)
        first = files[0].get_tensor(key)
        total = first.to(torch.float32, copy=True)
        for file in files[1:]:
            total += file.get_tensor(key)
        mean[key] = total.div_(len(files)).to(first.dtype)
    save_file(mean, output)


def floor(inputs, output):
    """Read each input's weights once and write as many bytes, on every core, then fsync."""
    size, step = int(os.environ["WEIGHT_BYTES"]), 2**19
    files = [os.open(path, os.O_RDONLY) for path in inputs]
    target, cores = os.open(output, os.O_WRONLY | os.O_CREAT), len(os.sched_getaffinity(0))
    os.posix_fallocate(target, 0, size)

    def copy(share):
        buffer = bytearray(step)
        for offset in range(size * share // cores, size * (share + 1) // cores, step):
            for file in files:
                os.preadv(file, [buffer], offset)
            os.pwrite(target, buffer, offset)

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(copy, range(cores)))
    os.fsync(target)


def avgtasks_on(device):
    def run(inputs, output):
        options = ["--weights-only", "--device", device]
        if avgtasks.cli.main(["average", *inputs, "-o", output, *options]):
            sys.exit(1)

    return run


def mergekit():
    from mergekit.scripts.merge_raw_pytorch import main

    def run(inputs, output):
        models = [{"model": path, "parameters": {"weight": 1.0}} for path in inputs]
        config = Path(f"{output}.yaml")
        config.write_text(json.dumps({"merge_method": "linear", "models": models}))
        main([str(config), output, "--quiet"], standalone_mode=False)

    return run


METHODS = {
    "avgtasks": lambda: avgtasks_on("cpu"),
    "avgtasks, CUDA": lambda: avgtasks_on("cuda"),
    "load and add": lambda: load_and_add,
    "per tensor": lambda: per_tensor,
    "mergekit": mergekit,
    "floor": lambda: floor,
    "import torch": lambda: lambda inputs, output: None,
}

if __name__ == "__main__":
    method, output, *inputs = sys.argv[1:]
    function = METHODS[method]()
    started = time.perf_counter()
    function(inputs, output)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    peak = int(status["VmHWM"].split()[0]) / 1024
    print(json.dumps({"after imports": time.perf_counter() - started, "MiB": peak}))
