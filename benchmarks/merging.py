"""Three fine-tunes and their base, merged by avgtasks and by mergekit. Linux only.

It compares the two results of each method that draws nothing at random, and times whole processes.
"""

import argparse
import json
import math
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import methods

DENSITY = 0.2
# Each method's number of inputs and its parameters.
CASES = {
    "mean": (3, {}),
    "task_arithmetic": (3, {"scale": 0.5}),
    "ties": (3, {"density": DENSITY}),
    "dare_linear": (3, {"density": DENSITY}),
    "dare_ties": (3, {"density": DENSITY}),
    "slerp": (1, {"scale": 0.3}),
    "model_stock": (3, {}),
}
CHECKED = ("task_arithmetic", "ties", "slerp", "model_stock")
TIMED = ("ties", "dare_linear", "dare_ties")
# Of the elements of a TIES merge, the share that may differ. Equal magnitudes may be kept
# in another order, and fp32 may decide a close election otherwise.
MOST_DIFFERING = 1e-4
UNITS = {"seconds": "s", "CPU": "CPU s", "MiB": "peak MiB"}


def with_avgtasks(method, output, base, inputs, _):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import avgtasks.cli

    flags = [] if method == "mean" else ["--method", method, "--base", base]
    flags += [f"--{name}={value}" for name, value in CASES[method][1].items()]
    flags += ["--seed", "1"] if method.startswith("dare") else []
    if avgtasks.cli.main(["average", *inputs, "-o", output, "--device", "cpu", *flags]):
        sys.exit(1)


def with_mergekit(method, output, base, inputs, dtype):
    from mergekit.scripts.merge_raw_pytorch import main

    ours = CASES[method][1]
    parameters = {"t": ours["scale"]} if method == "slerp" else {}
    each = {} if method in ("slerp", "model_stock") else {"weight": ours.get("scale", 1.0)}
    each |= {"density": ours["density"]} if "density" in ours else {}
    config = {
        "merge_method": method,
        "base_model": base,
        "models": [{"model": path, "parameters": each} for path in inputs],
        "parameters": parameters,
        "dtype": dtype,
    }
    Path(f"{output}.yaml").write_text(json.dumps(config))
    main([f"{output}.yaml", output, "--quiet"], standalone_mode=False)


def merge_once(tool, method, dtype, output, base, *inputs):
    """One merge in this process, whose last line of output has its CPU time and peak memory."""
    {"avgtasks": with_avgtasks, "mergekit": with_mergekit}[tool](
        method, output, base, inputs, dtype
    )
    methods.print_peak()


def write_models(folder, size, dtype):
    """A base and three fine-tunes, whose differences from it partly agree."""
    import torch
    import workload

    shapes = workload.shapes(size)

    def make(number):
        state = workload.state(shapes, dtype, 0)
        for seed, (name, shape) in enumerate(shapes.items() if number else ()):
            # Fresh noise: tiled differences would have runs of equal magnitudes at the threshold.
            noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
            own = noise.flatten().roll(number).view(shape)
            state[name] = (state[name].float() + 0.004 * noise + 0.006 * own).to(dtype)
        return state

    return workload.write(folder, 4, make, ".safetensors")


def differing_share(ours, theirs):
    """The share of the elements that differ by more than fp32's rounding at the weights' scale."""
    from safetensors import safe_open

    files = [safe_open(path, "pt") for path in sorted(theirs.glob("*.safetensors"))]
    file_of = {key: file for file in files for key in file.keys()}  # noqa: SIM118 (it is no dict)
    own, differing, total = safe_open(ours, "pt"), 0, 0
    for key in own.keys():  # noqa: SIM118
        a, b = own.get_tensor(key), file_of[key].get_tensor(key)
        differing += int((~((a - b).abs() <= 1e-5)).sum())
        total += a.numel()
    return differing / total


def main():
    import torch
    import workload

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mergekit", required=True, help="the python of an environment with it")
    parser.add_argument("--size", choices=workload.SIZES, default="355M", help="for the timings")
    parser.add_argument("--check-size", choices=workload.SIZES, default="10M")
    parser.add_argument("--dtype", choices=("float16", "bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--repeats", type=int, default=3, help="of avgtasks; mergekit runs once")
    parser.add_argument("--check", nargs="*", choices=CHECKED, default=CHECKED)
    parser.add_argument("--time", nargs="*", choices=CASES.keys() - {"mean"}, default=TIMED)
    arguments = parser.parse_args()

    def run(tool, method, dtype, paths):
        outputs = paths[0].parent / "outputs" / tool
        shutil.rmtree(outputs, ignore_errors=True)
        outputs.mkdir(parents=True)
        output = outputs / ("merged" if tool == "mergekit" else "merged.safetensors")
        python = arguments.mergekit if tool == "mergekit" else sys.executable
        used = paths[: 1 + CASES[method][0]]
        workload.warm(used)
        return output, workload.measure(
            [python, __file__, "once", tool, method, dtype, output, *used]
        )

    print(f"{workload.machine()}.\n")
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as name:
        folder = Path(name).absolute()
        # In fp32, since mergekit computes in the inputs' dtype.
        paths = write_models(folder, arguments.check_size, torch.float32)
        workload.print_row(f"{arguments.check_size}, fp32", "differs from mergekit", header=True)
        for method in arguments.check:
            results = (run(tool, method, "float32", paths)[0] for tool in ("avgtasks", "mergekit"))
            share = differing_share(*results)
            workload.print_row(method, f"{share:.1e} of the elements")
            if share > (MOST_DIFFERING if method == "ties" else 0):
                raise SystemExit(f"mergekit disagrees with avgtasks on {method}.")

        paths = write_models(folder, arguments.size, getattr(torch, arguments.dtype))
        columns = [f"{tool} {unit}" for tool in ("avgtasks", "mergekit") for unit in UNITS.values()]
        print()
        workload.print_row(f"{arguments.size}, {arguments.dtype}", *columns, "ratio", header=True)
        for method in ("mean", *arguments.time):
            turns = range(arguments.repeats)
            samples = [run("avgtasks", method, arguments.dtype, paths)[1] for _ in turns]
            ours = {key: statistics.median(sample[key] for sample in samples) for key in UNITS}
            theirs = dict.fromkeys(UNITS, math.nan)
            if method != "mean":
                theirs = run("mergekit", method, arguments.dtype, paths)[1]
            figures = [found[key] for found in (ours, theirs) for key in UNITS]
            figures.append(theirs["seconds"] / ours["seconds"])
            workload.print_row(method, *("-" if math.isnan(f) else f"{f:,.1f}" for f in figures))


if __name__ == "__main__":
    if sys.argv[1:2] == ["once"]:
        merge_once(*sys.argv[2:])
    else:
        main()
