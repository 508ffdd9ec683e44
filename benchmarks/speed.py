"""Eight checkpoints, averaged by avgtasks and by the usual alternatives. Linux only."""

import argparse
import math
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import methods
import torch
import workload

# The model, its dtype, the files' suffix, and whether they hold Adam's state.
CASES = {
    f"{name}-{suffix}": ("355M", dtype, f".{suffix}", False)
    for name, dtype in {
        "fp16": torch.float16,
        "bf16": torch.bfloat16,
        "fp32": torch.float32,
    }.items()
    for suffix in ("pt", "safetensors")
} | {"adam-pt": ("124M", torch.float32, ".pt", True)}


def result_in(path):
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {key: tensor for file in files for key, tensor in methods.load(file).items()}


def check_agreement(method, ours, theirs):
    """To a few roundings at the weights' scale, as mergekit sums in the inputs' dtype."""
    theirs = result_in(theirs)
    for key, tensor in result_in(ours).items():
        bound = 0.1 * torch.finfo(tensor.dtype).eps
        if (tensor - theirs[key]).abs().max() > 2 * bound:
            raise SystemExit(f"{method} disagrees with avgtasks on {key}.")


def run_case(case, folder, arguments):
    size, dtype, suffix, adam = CASES[case]
    shapes, wrap = workload.shapes(size), workload.with_adam if adam else dict
    inputs = workload.write(
        folder, 8, lambda step: wrap(workload.state(shapes, dtype, step)), suffix
    )
    os.environ["WEIGHT_BYTES"] = str(sum(map(math.prod, shapes.values())) * dtype.itemsize)
    possible = {
        "avgtasks, CUDA": torch.cuda.is_available(),
        "per tensor": suffix == ".safetensors",
        "mergekit": arguments.mergekit and not adam,
        "avgtasks, weighted": case.endswith("16-pt"),
        "avgtasks, no kernel": case == "fp16-pt",
        "avgtasks, whole checkpoint": False,
    }
    names = [name for name in methods.METHODS if possible.get(name, True)]
    ours, samples = folder / f"ours{suffix}", {}
    for turn in range(arguments.repeats + arguments.cold):
        cache = "warm" if turn < arguments.repeats else "cold"
        for name in names[:: -1 if turn % 2 else 1]:
            if name == "mergekit" and turn:  # it takes longer than all the others together
                continue
            (outputs := folder / "outputs").mkdir()
            output = outputs / ("merged" if name == "mergekit" else f"mean{suffix}")
            (workload.warm if cache == "warm" else workload.evict)(inputs)
            python = arguments.mergekit if name == "mergekit" else sys.executable
            sample = workload.measure([python, methods.__file__, name, output, *inputs])
            samples.setdefault((name, cache), []).append(sample)
            if not turn and name == "avgtasks":
                output.rename(ours)
            elif not turn and name not in ("floor", "avgtasks, weighted"):
                check_agreement(name, ours, output)
            shutil.rmtree(outputs)

    def median(name, cache, key):
        return statistics.median(sample[key] for sample in samples[name, cache])

    def times(name, cache):
        if (name, cache) not in samples:
            return "-", "-"
        seconds = median(name, cache, "seconds")
        return f"{seconds:.2f}", f"{seconds / median('floor', cache, 'seconds'):.2f}"

    for name in names:
        memory = f"{median(name, 'warm', 'MiB'):,.0f}"
        workload.print_row(case, name, *times(name, "warm"), *times(name, "cold"), memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3, help="turns with a warm cache")
    parser.add_argument("--cold", type=int, default=1, help="turns with a cold cache")
    parser.add_argument("--mergekit", help="the python of an environment that has mergekit")
    arguments = parser.parse_args()
    print(f"{workload.machine()}.\n")
    columns = "warm, s", "times the floor", "cold, s", "times the floor", "peak MiB"
    workload.print_row("case", "method", *columns, header=True)
    for case in arguments.cases:
        with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
            run_case(case, Path(folder).absolute(), arguments)


if __name__ == "__main__":
    main()
