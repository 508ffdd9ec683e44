"""Run folders rebuilt from other frameworks' layouts: one for each such row in docs/formats.md.

Each layout gives the files of the n-th save, in which every weight has the value n.
"""

import re
from pathlib import Path

import pytest
import torch
from support.layouts import MOMENTS, files_in, layer, opened, write_tree
from support.tensors import load

import avgtasks
from avgtasks import InputError

FLAT = torch.ones(4)


def inside(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def megatron(n):
    files = {}
    for rank in ("00_000", "00_001", "01_000", "01_001"):
        files[f"mp_rank_{rank}/model_optim_rng.pt"] = {"iteration": 500 * n, "model": layer(n)}
        files[f"mp_rank_{rank}/distrib_optim.pt"] = {0: {"param": FLAT, "exp_avg": FLAT}}
    return inside(f"iter_{500 * n:07}", files) | {"latest_checkpointed_iteration.txt": f"{500 * n}"}


def deepspeed(n):
    model = {"module": layer(n), "param_shapes": [{"fc.weight": torch.Size([2, 2])}]}
    optimizer = {"optimizer_state_dict": {"single_partition_of_fp32_groups": [FLAT[:2]]}}
    files = {f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt": optimizer for rank in (0, 1)}
    files["mp_rank_00_model_states.pt"] = model | {"global_steps": 100 * n}
    return inside(f"global_step{100 * n}", files) | {"latest": f"global_step{100 * n}"}


def speechbrain(n):
    files = {"encoder.ckpt": layer(n), "decoder.ckpt": layer(n, "out"), "optimizer.ckpt": MOMENTS}
    files |= {"brain.ckpt": f"step: {n}\n", "counter.ckpt": f"{n}", "CKPT.yaml": f"WER: {9 - n}\n"}
    return inside(f"CKPT+2025-{n + 8:02}-{20 - n}+10-00-00+00", files)


def nemo(n):
    files = {"weights/": layer(n, "module.decoder"), "context/model.yaml": "layers: 1\n"}
    return inside(f"model--val_loss=0.{9 - n}0-step={100 * n}", files)


def torchtune(n):
    return inside(f"epoch_{n}", {"model-00001-of-00001.safetensors": layer(n), "config.json": {}})


def kohya(n):
    return {f"style-{n:06}.safetensors": layer(n)}


def fairseq(n):
    saved = {"model": layer(n), "last_optimizer_state": MOMENTS}
    return dict.fromkeys((f"checkpoint{n}.pt", "checkpoint_last.pt"), saved)


def timm(n):
    saved = {"epoch": n, "state_dict": layer(n), "state_dict_ema": layer(n), "optimizer": MOMENTS}
    return dict.fromkeys((f"checkpoint-{n}.pth.tar", "last.pth.tar"), saved)


def wenet(n):
    return {f"epoch_{n}.pt": layer(n), f"epoch_{n}.yaml": f"epoch: {n}", "avg_30.pt": layer(0.5)}


def funasr(n):
    saved = {"state_dict": layer(n), "epoch": n}
    return dict.fromkeys((f"model.pt.ep{n}", "model.pt"), saved)


# A row's name, its layout, and whether its optimizer keeps master weights.
FOLDERS = {
    "Megatron-LM": (megatron, True),
    "DeepSpeed ZeRO-1 and 2": (deepspeed, True),
    "SpeechBrain": (speechbrain, False),
    "NeMo 2": (nemo, False),
}
FILES = {
    "torchtitan": lambda n: {f"step-{n}0/": layer(n) | {"optimizer": MOMENTS}},
    "torchtune": torchtune,
    "kohya sd-scripts": kohya,
    "fairseq": fairseq,
    "timm": timm,
    "WeNet": wenet,
    "FunASR": funasr,
}


def write_run(layout):
    for n in (1, 2, 3, 4):
        write_tree("run", layout(n))


def values_in(output):
    sections = (".".join(path) or None for path in opened(output).sections)
    states = [avgtasks.load_weights(output, section=section) for section in sections]
    return {v for state in states for tensor in state.values() for v in tensor.flatten().tolist()}


@pytest.mark.parametrize("name", FOLDERS)
def test_the_output_mirrors_the_newest_tree(name):
    layout, has_master_weights = FOLDERS[name]
    write_run(layout)
    result = avgtasks.average("run", "out", last=3)
    newest = Path("run", next(iter(layout(4))).partition("/")[0])
    stale = {
        str(Path(skip.uri).relative_to(newest)) for skip in result.skipped if "copy" in skip.reason
    }
    assert files_in("out") == files_in(newest) - stale
    assert values_in("out") == {3}
    assert (bool(stale), result.notices) == (has_master_weights, ())


@pytest.mark.parametrize("name", FILES)
def test_the_output_is_one_file(name):
    write_run(FILES[name])
    avgtasks.average("run", "out.pt", last=3)
    assert values_in("out.pt") == {3}


def test_megatron_without_model_parallelism_gives_one_file_too():
    write_run(lambda n: {k: v for k, v in megatron(n).items() if "00_000" in k})
    avgtasks.average("run", "out.pt", last=3)
    assert load("out.pt")["model"]["fc.weight"].unique().tolist() == [3]


@pytest.mark.parametrize("ranks", [1, 2])
def test_zero_3_without_its_optimizers_files_is_refused(ranks):
    model = {"module": {"fc.weight": torch.empty(0)}}
    name = "global_step{}/zero_pp_rank_{}_mp_rank_00_model_states.pt"
    write_run(lambda n: {name.format(n, rank): model for rank in range(ranks)})
    with pytest.raises(InputError, match="lacks .*optim_states.pt"):
        avgtasks.average("run", "out", last=3)


def test_each_rebuilt_layout_in_the_manual_is_here():
    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    names = re.search(r"rebuilt from small tensors \| (.*) \|", manual)[1]
    assert set(names.split(", ")) == {*FOLDERS, *FILES}
