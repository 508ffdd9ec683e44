"""Whether avgtasks' memory stays flat, and its time linear, as the inputs grow. Linux only."""

import json
import os
import resource
import sys
import tempfile
from pathlib import Path

import methods
import torch
import workload
from safetensors.torch import save_file


def files(count, shapes, suffix=".pt"):
    return lambda folder: workload.write(
        folder, count, lambda step: workload.state(shapes, torch.float16, step), suffix
    )


def sharded(folder):
    homes = {f"w{n}": f"model-{n + 1:05}-of-00030.safetensors" for n in range(30)}
    for step in range(100):
        (own := folder / f"checkpoint-{step}").mkdir()
        for key, tensor in workload.state(
            dict.fromkeys(homes, (500, 500)), torch.float16, step
        ).items():
            save_file({key: tensor}, own / homes[key])
        (own / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return [folder]


SMALL = {f"layer.{n}.weight": (16, 16) for n in range(50_000)}
CASES = {
    "8 inputs of 124M": files(8, workload.shapes("124M")),
    "80 inputs of 33M": files(80, {f"w{n}": (768, 3072) for n in range(14)}),
    "80 inputs of 124M": files(80, workload.shapes("124M")),
    "2 inputs of 3.5B": files(2, workload.shapes("3.5B")),
    "2 inputs of one 4.4 GB tensor": files(2, {"w": (44_000, 50_000)}),
    "8 inputs of 50,000 small tensors, .pt": files(8, SMALL),
    "the same as safetensors": files(8, SMALL, ".safetensors"),
    "100 inputs of 30 shards": sharded,
}


def check_ends(inputs, output):
    """The last tensor lies past 4 GB in the large cases, where zip changes its format."""
    *originals, mean = (torch.load(path, mmap=True) for path in (*inputs, output))
    key = next(reversed(mean))
    expected = sum(state[key].view(-1)[-999:].float() for state in originals) / len(originals)
    if not torch.equal(mean[key].view(-1)[-999:], expected.half()):
        raise SystemExit(f"The average of {key} is wrong.")


def run(method, inputs, output):
    workload.warm(inputs if inputs[0].is_file() else [])
    return workload.measure([sys.executable, methods.__file__, method, output, *inputs])


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    print(f"{workload.machine()}.\n")
    columns = "GB read", "s", "peak MiB", "for comparison, s"
    workload.print_row("fp16", *columns, header=True)
    for case, make in CASES.items():
        if sys.argv[1:] and not any(word in case for word in sys.argv[1:]):
            continue
        with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
            (home := Path(folder, "inputs")).mkdir()
            inputs, comparison = make(home), "-"
            output = Path(folder, f"mean{inputs[0].suffix or '.pt'}")
            size = sum(file.stat().st_size for file in home.rglob("*"))
            sample = run("avgtasks", inputs, output)
            if inputs[0].suffix == ".pt" and size > 1e9:
                check_ends(inputs, output)
            if inputs[0].is_file():
                os.environ["WEIGHT_BYTES"] = str(output.stat().st_size)
                output.unlink()
                other = "floor" if size > 1e9 else "load and add"
                comparison = f"{other}: {run(other, inputs, output)['seconds']:.1f}"
        seconds, memory = sample["seconds"], sample["MiB"]
        workload.print_row(case, f"{size / 1e9:.1f}", f"{seconds:.1f}", f"{memory:.0f}", comparison)


if __name__ == "__main__":
    main()
