"""Whether a job's cost grows only as the job does. Each case stands beside a plainer one.

With words as arguments, only the cases whose names have one of them are run. Linux only.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import merging
import methods
import torch
import workload

REPEATS = 3
LAYERS = {f"layer.{n}.weight": (64, 64) for n in range(8)}
SMALL = {f"layer.{n}.weight": (16, 16) for n in range(100_000)}


def run(folder, *arguments, method="avgtasks", suffix=".safetensors"):
    """The medians of a few whole processes."""
    output, samples = folder / "outputs" / f"mean{suffix}", []
    for _ in range(REPEATS):
        output.unlink(missing_ok=True)
        command = [sys.executable, methods.__file__, method, output, *arguments]
        samples.append(workload.measure(command))
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def near_one_start(folder, count, shapes, suffix):
    start = workload.state(shapes, torch.float16, 0)

    def make(step):
        noise = workload.state(shapes, torch.float16, step + 1)
        return {key: value + 0.1 * noise[key] for key, value in start.items()}

    return workload.write(folder, count, make, suffix)


def ties_beside_a_mean(folder, base, *inputs):
    workload.warm([base, *inputs])
    return run(folder, *inputs, "--method", "ties", "--base", base), run(folder, *inputs)


def ties_on_large_tensors(folder):
    return ties_beside_a_mean(folder, *merging.write_models(folder, "355M", torch.bfloat16))


def ties_on_small_tensors(folder):
    return ties_beside_a_mean(folder, *near_one_start(folder, 4, SMALL, ".safetensors"))


def many_inputs(folder, suffix):
    inputs = near_one_start(folder, 4000, LAYERS, suffix)
    return run(folder, *inputs), run(folder, *inputs[:1000])


def model_stock(folder):
    base, *inputs = near_one_start(folder, 1001, LAYERS, ".safetensors")
    flags = "--method", "model_stock", "--base", base
    return run(folder, *inputs, *flags), run(folder, *inputs[:250], *flags)


def whole_checkpoint(folder):
    shapes = workload.shapes("355M")
    make = lambda step: {"model": workload.state(shapes, torch.float16, step)}  # noqa: E731
    inputs = workload.write(folder, 8, make, ".pt")
    for path in inputs:  # a file that is this new may still be being written, and is checked for it
        path.touch()
    whole = run(folder, folder, method="avgtasks, whole checkpoint", suffix=".pt")
    return whole, run(folder, *inputs, suffix=".pt")


CASES = {
    "`ties` on 3 inputs of 355M in bf16, beside their mean": ties_on_large_tensors,
    "`ties` on 3 inputs of 100,000 small tensors, beside their mean": ties_on_small_tensors,
    "4,000 small .pt inputs, beside 1,000": lambda folder: many_inputs(folder, ".pt"),
    "4,000 small safetensors, beside 1,000": lambda folder: many_inputs(folder, ".safetensors"),
    "`model_stock` on 1,000 small inputs, beside 250": model_stock,
    "A whole checkpoint of 8 new .pt files of 355M, beside their weights alone": whole_checkpoint,
}


def main():
    print(f"{workload.machine()}.\n")
    figures = "s", "CPU s", "peak MiB"
    workload.print_row("case", *figures, "times the time", "times the CPU", header=True)
    for name, case in CASES.items():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
            ours, beside = case(Path(folder).absolute())
        both = [f"{ours[key]:.1f} / {beside[key]:.1f}" for key in ("seconds", "CPU")]
        ratios = [f"{ours[key] / beside[key]:.1f}" for key in ("seconds", "CPU")]
        workload.print_row(name, *both, f"{ours['MiB']:.0f} / {beside['MiB']:.0f}", *ratios)


if __name__ == "__main__":
    main()
