"""Per-rank checkpoints: real FSDP2 and DeepSpeed over gloo, and ZeRO-3's layout, rebuilt.

Run as a script, this is one rank of a training.
"""

import math
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import distributed

# Where `make` installs DeepSpeed, which is too slow to set up for the usual tests.
DEEPSPEED = Path(__file__).parents[2] / ".venv/deepspeed"


def train_on_ranks(trainer, model_folder, run, ranks, steps):
    """Train a language model with "fsdp" or "deepspeed", in a process for each rank."""
    Path(run).mkdir(parents=True, exist_ok=True)
    arguments = [trainer, model_folder, run, ranks, *steps]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if trainer == "deepspeed":
        env |= deepspeed_environment()
    processes = [
        subprocess.Popen([sys.executable, "-P", __file__, str(rank), *map(str, arguments)], env=env)
        for rank in range(ranks)
    ]
    assert [process.wait(900) for process in processes] == [0] * ranks


def deepspeed_environment():
    path = f"{DEEPSPEED / 'bin'}:{os.environ['PATH']}"
    return {"PYTHONPATH": str(DEEPSPEED), "PATH": path, "DS_ACCELERATOR": "cpu"}


def _batch(seed):
    ids = torch.randint(30, (2, 8), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def _train_with_deepspeed(rank, model_folder, run, ranks, steps):
    """Train in bfloat16 with a frozen layer, and with several groups and subgroups."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update(
        LOCAL_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(os.getppid() % 60000)
    )
    import deepspeed
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    model.model.norm.weight.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW([{"params": trained[:5]}, {"params": trained[5:]}], 1e-2)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "sub_group_size": 300},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in steps:
        engine.backward(engine(**_batch(step + rank)).loss)
        engine.step()
        engine.save_checkpoint(run, f"global_step{step}")


def _train_with_fsdp(rank, model_folder, run, ranks, steps):
    """Save as verl does. `whole-STEP.pt` gets each gathered state."""
    import transformers
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    mesh = init_device_mesh("cpu", (ranks,))
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in steps:
        model(**_batch(step + rank)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        (actor := Path(run, f"global_step_{step}", "actor")).mkdir(parents=True, exist_ok=True)
        states = {"model": model.state_dict(), "optim": optimizer.state_dict(), "extra_state": {}}
        for kind, state in states.items():
            torch.save(state, actor / f"{kind}_world_size_{ranks}_rank_{rank}.pt")
        whole = {key: value.full_tensor() for key, value in states["model"].items()}
        if rank == 0:
            torch.save(whole, f"whole-{step}.pt")
            torch.save({"samples_yielded": step}, actor.parent / "data.pt")
            model.config.save_pretrained(actor / "huggingface")
            tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
            tokenizer.save_pretrained(actor / "huggingface")


def save_zero3(folder, state, ranks, frozen=(), buffers=(), shared=None, prefix=""):
    """Save a state dict as DeepSpeed does, with two groups of parameters and Adam's moments."""

    def piece(tensor, rank):
        each = math.ceil(tensor.numel() / ranks)
        own = tensor.flatten()[rank * each : (rank + 1) * each]
        return torch.cat([own, own.new_zeros(each - len(own))])

    shared = shared or {}
    trained = [key for key in state if key not in (*frozen, *buffers, *shared)]
    groups = [trained[: len(trained) // 2], trained[len(trained) // 2 :]]
    Path(folder).mkdir(parents=True)
    for rank in range(ranks):
        model = {
            "module": {k: v if k in buffers else torch.empty(0) for k, v in state.items()},
            "buffer_names": list(buffers),
            "param_shapes": [{key: state[key].shape for key in group} for group in groups],
            "shared_params": shared,
            "frozen_param_shapes": {key: state[key].shape for key in frozen},
            "frozen_param_fragments": {key: piece(state[key], rank) for key in frozen},
            "ds_version": "0.20.4",
        }
        flat = [torch.cat([piece(state[key], rank) for key in group]) for group in groups if group]
        moments = [{"exp_avg": part * 0, "exp_avg_sq": part * 0} for part in flat]
        optimizer = {
            "zero_stage": 3,
            "partition_count": ranks,
            "optimizer_state_dict": {"state": dict(enumerate(moments)), "param_groups": []},
            "fp32_flat_groups": flat,
        }
        name = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, f"{folder}/{name}_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, f"{folder}/{prefix}{name}_optim_states.pt")


if __name__ == "__main__":
    own, kind, source, folder, count, *saves = sys.argv[1:]
    store = Path(folder, ".store").absolute()
    distributed.init_process_group("gloo", f"file://{store}", rank=int(own), world_size=int(count))
    train = _train_with_fsdp if kind == "fsdp" else _train_with_deepspeed
    train(int(own), source, folder, int(count), list(map(int, saves)))
    distributed.destroy_process_group()
