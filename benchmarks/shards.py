"""Four checkpoints of 355M parameters with Adam's state on four ranks, in each sharded form.

Beside avgtasks stands the usual way: convert each checkpoint with the framework's tool, then add.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RANKS, STEPS = 4, (1, 2, 3, 4)
FORMS = ("dcp", "fsdp", "zero3")
# A Llama of 355M parameters.
CONFIG = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 2560,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}
sys.path.append(str(Path(__file__).parents[1] / "tests"))


def save_one_rank(form, folder, rank):
    """Save one rank's share of every step, as FSDP2 holds it."""
    import torch
    from safetensors import safe_open
    from torch import distributed
    from torch.distributed import checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    with safe_open(folder / "base/model.safetensors", "pt") as file:
        pieces = {key: file.get_tensor(key).chunk(RANKS)[rank].clone() for key in file.keys()}  # noqa: SIM118
    for step in STEPS:
        model = {k: DTensor.from_local(t + step, mesh, [Shard(0)]) for k, t in pieces.items()}
        moments = {k: {"exp_avg": t * 0.1, "exp_avg_sq": t * t} for k, t in model.items()}
        optimizer = {"state": moments, "param_groups": []}
        (place := folder / f"run/global_step_{step}").mkdir(parents=True, exist_ok=True)
        if form == "dcp":
            dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=place)
        else:
            for kind, state in (("model", model), ("optim", optimizer)):
                torch.save(state, place / f"{kind}_world_size_{RANKS}_rank_{rank}.pt")
    distributed.destroy_process_group()


def write_run(form, folder):
    from safetensors.torch import load_file
    from support.shards import save_zero3

    if form == "zero3":
        state = load_file(folder / "base/model.safetensors")
        for step in STEPS:
            save_zero3(
                folder / f"run/global_step_{step}", {k: t + step for k, t in state.items()}, RANKS
            )
        return
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--save", form, folder]
    processes = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(RANKS)]
    if any([process.wait() for process in processes]):  # noqa: C419 (wait for each)
        raise SystemExit("Saving failed.")
    (folder / "store").unlink(missing_ok=True)


def converted(form, place, scratch):
    """Convert one checkpoint to a whole file with its framework's tool, and return its weights."""
    import torch

    if form == "dcp":
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        dcp_to_torch_save(place, scratch / "whole.pt")
        return torch.load(scratch / "whole.pt", mmap=True)["model"]
    if form == "zero3":
        from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

        convert_zero_checkpoint_to_fp32_state_dict(place.parent, scratch, tag=place.name)
        return torch.load(scratch / "pytorch_model.bin", mmap=True)
    # verl's merger needs a GPU stack to import. This does its loading and joining, and no more.
    from torch.distributed import tensor  # noqa: F401 (it makes DTensors loadable)

    files = [place / f"model_world_size_{RANKS}_rank_{rank}.pt" for rank in range(RANKS)]
    ranks = [torch.load(file, weights_only=False) for file in files]
    whole = {key: torch.cat([own[key]._local_tensor for own in ranks]) for key in ranks[0]}
    torch.save(whole, scratch / "whole.pt")
    return torch.load(scratch / "whole.pt", mmap=True)


def convert_and_add(form, folder):
    from safetensors.torch import save_file

    total = {}
    for step in STEPS:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for key, value in converted(
                form, folder / f"run/global_step_{step}", Path(scratch)
            ).items():
                total[key] = total[key].add_(value) if key in total else value.clone()
    save_file(
        {key: value.div_(len(STEPS)) for key, value in total.items()}, folder / "usual.safetensors"
    )


def run_method(method, form, folder):
    if method == "usual":
        convert_and_add(form, folder)
    else:
        import avgtasks

        avgtasks.average(folder / "run", folder / "out", like=folder / method, force=True)
    status = Path("/proc/self/status").read_text()
    print(json.dumps({"mib": int(status.partition("VmHWM:")[2].split()[0]) / 1024}))


def compare(form, folder):
    import torch
    from safetensors.torch import load_file
    from workload import evict, measure

    cells = []
    for method in ("usual", "config", "base"):
        evict([path for path in (folder / "run").rglob("*") if path.is_file()])
        cells.append(measure([sys.executable, __file__, "--measure", method, form, folder]))
    ours, theirs = (
        load_file(folder / "out/model.safetensors"),
        load_file(folder / "usual.safetensors"),
    )
    torch.testing.assert_close(ours, theirs)
    usual, config_only, ours = (
        f"{cell['seconds']:.1f} s, {cell['mib']:,.0f} MiB" for cell in cells
    )
    return usual, ours, f"{cells[0]['seconds'] / cells[2]['seconds']:.1f}", config_only


def main(forms):
    import transformers
    from support.shards import deepspeed_environment
    from workload import machine, print_row

    print(machine())
    print_row("form", "convert, then add", "avgtasks", "ratio", "with only a config", header=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG)).save_pretrained(
            folder / "base"
        )
        shutil.copytree(
            folder / "base", folder / "config", ignore=shutil.ignore_patterns("*.safetensors")
        )
        for form in forms:
            write_run(form, folder)
            if form == "zero3":
                os.environ.update(deepspeed_environment())
            print_row(form, *compare(form, folder))
            shutil.rmtree(folder / "run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--save", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.save:
        save_one_rank(arguments.save[0], Path(arguments.save[1]), int(arguments.save[2]))
    elif arguments.measure:
        run_method(*arguments.measure[:2], Path(arguments.measure[2]))
    else:
        main(arguments.forms)
