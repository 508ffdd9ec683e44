"""One way to average, in a process of its own: methods.py METHOD OUTPUT INPUT...

Or any command of avgtasks: methods.py command NAME ARGUMENT...

Its last line of output has its CPU time and peak memory. Each method imports only what it needs.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def load(path):
    import torch
    from safetensors.torch import load_file

    if str(path).endswith(".safetensors"):
        return load_file(path)
    saved = torch.load(path, map_location="cpu")
    return saved.get("model", saved)


def load_and_add(inputs, output):
    import torch
    from safetensors.torch import save_file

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
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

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


def avgtasks_with(*options, weights_only=True):
    options += ("--weights-only",) * weights_only

    def run(inputs, output):
        sys.path.append(str(Path(__file__).parents[1]))  # a bare GPU box has no installed avgtasks
        from avgtasks.cli import main

        if main(["average", *inputs, "-o", output, *options]):
            sys.exit(1)

    return run


def any_command(arguments, name):
    from avgtasks.cli import main

    if main([name, *arguments]):
        sys.exit(1)


def without_the_kernel(inputs, output):
    sys.modules["avgtasks.engine.kernel._native"] = None
    avgtasks_with()(inputs, output)


def mergekit(inputs, output):
    from mergekit.scripts.merge_raw_pytorch import main

    models = [{"model": path, "parameters": {"weight": 1.0}} for path in inputs]
    config = Path(f"{output}.yaml")
    config.write_text(json.dumps({"merge_method": "linear", "models": models}))
    main([str(config), output, "--quiet"], standalone_mode=False)


METHODS = {
    "avgtasks": avgtasks_with(),
    "avgtasks, weighted": avgtasks_with("--weights", "linear"),
    "avgtasks, whole checkpoint": avgtasks_with(weights_only=False),
    "avgtasks, no kernel": without_the_kernel,
    "avgtasks, CUDA": avgtasks_with("--device", "cuda"),
    "load and add": load_and_add,
    "per tensor": per_tensor,
    "mergekit": mergekit,
    "floor": floor,
}


def print_peak():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps({"CPU": time.process_time(), "MiB": int(status["VmHWM"].split()[0]) / 1024}))


if __name__ == "__main__":
    method, output, *inputs = sys.argv[1:]
    (any_command if method == "command" else METHODS[method])(inputs, output)
    print_peak()
