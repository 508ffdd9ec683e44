from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from support import language
from support.tensors import assert_same, load, reference_mean, save_all
from transformers import AutoModelForCausalLM

import avgtasks


def nudged(state, seed):
    torch.manual_seed(seed)
    return {
        k: v * (1 + 0.01 * torch.randn_like(v)) if v.is_floating_point() else v + seed
        for k, v in state.items()
    }


def test_distilgpt2():
    model, states = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), []
    for step in range(3):
        model.load_state_dict(nudged(model.state_dict(), step))
        model.save_pretrained(f"checkpoint-{step}", max_shard_size=f"{100 * (step + 1)}MB")
        states.append({key: value.clone() for key, value in model.state_dict().items()})
    avgtasks.average("checkpoint-*", "out")
    ours = AutoModelForCausalLM.from_pretrained("out")
    model.load_state_dict(reference_mean(states))
    assert_same(ours.state_dict(), model.state_dict())
    assert abs(language.loss(ours) - language.loss(model)) < 1e-5


def test_resnet18_from_the_hubs_own_folder():
    for name in ("config.json", "model.safetensors"):
        folder = str(Path(hf_hub_download("timm/resnet18.a1_in1k", name)).parent)
    original = load_file(f"{folder}/model.safetensors")
    states = [original, nudged(original, 1), nudged(original, 2)]
    paths = save_all([{"state_dict": state} for state in states[1:]], "checkpoint-{}.pth.tar")
    avgtasks.average([folder, *paths], "out.safetensors")
    assert_same(load("out.safetensors"), reference_mean(states))
