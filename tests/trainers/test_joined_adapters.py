"""Joined adapters, written and loaded by PEFT and diffusers themselves."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support.tensors import reference_mean
from torch import nn

import avgtasks


def base():
    torch.manual_seed(0)
    experts = nn.Module()
    experts.gate_up = nn.Parameter(torch.randn(3, 8, 4))
    experts.down = nn.Parameter(torch.randn(3, 4, 4))
    block = nn.ModuleDict({"fc": nn.Linear(4, 4), "experts": experts})
    return nn.ModuleDict({"fc": nn.Linear(4, 4), "block": block})


def adapted(seed, **options):
    model = base()
    torch.manual_seed(seed)
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **options))


EXPERTS = {"target_modules": ["fc"], "target_parameters": ["experts.gate_up", "experts.down"]}


@pytest.mark.parametrize(
    "settings",
    [
        [EXPERTS, EXPERTS | {"lora_alpha": 3, "use_rslora": True}],
        [EXPERTS | {"rank_pattern": {"gate_up": 4}, "alpha_pattern": {"gate_up": 5}}, EXPERTS],
        [{"target_modules": [], "target_parameters": ["down"]}] * 2,
        [{"target_modules": ["fc"], "rank_pattern": {"^fc": 1}}] * 2,
    ],
)
def test_peft_loads_the_mean_update(settings):
    merged = []
    for seed, options in enumerate(settings, 1):
        model = adapted(seed, **options)
        model.save_pretrained(f"seed_{seed}")
        merged.append(model.merge_and_unload().state_dict())
    avgtasks.average("seed_*", "out", weights=[1, 3])
    ours = PeftModel.from_pretrained(base(), "out").merge_and_unload()
    torch.testing.assert_close(ours.state_dict(), reference_mean(merged, [1, 3]))


def test_parameters_that_the_keys_cannot_tell_apart_are_refused():
    for seed in (1, 2):
        adapted(seed, **EXPERTS, alpha_pattern={"down": 1}).save_pretrained(f"seed_{seed}")
    with pytest.raises(avgtasks.InputError, match="which is which"):
        avgtasks.average("seed_*", "out")


def test_a_second_adapter_in_a_subfolder_is_joined_too():
    second = LoraConfig(r=3, lora_alpha=1, target_modules=["fc"], init_lora_weights=False)
    for seed in (1, 2):
        model = adapted(seed, target_modules=["fc"])
        model.add_adapter("second", second)
        model.save_pretrained(f"seed_{seed}")
    avgtasks.average(["seed_1", "seed_2"], "out")
    for part in ("", "/second"):
        *inputs, ours = (
            PeftModel.from_pretrained(base(), name + part).merge_and_unload().state_dict()
            for name in ("seed_1", "seed_2", "out")
        )
        torch.testing.assert_close(ours, reference_mean(inputs))


def test_diffusers_loads_the_mean_update():
    from diffusers import SD3Transformer2DModel

    def transformer():
        torch.manual_seed(0)
        sizes = {"joint_attention_dim": 8, "caption_projection_dim": 8, "pooled_projection_dim": 8}
        return SD3Transformer2DModel(
            8, num_layers=1, attention_head_dim=4, num_attention_heads=2, **sizes
        )

    def fused(folder):
        model = transformer()
        model.load_lora_adapter(folder, prefix=None, use_safetensors=True)
        model.fuse_lora()
        model.unload_lora()
        return model.state_dict()

    for seed in (1, 2):
        model = transformer()
        torch.manual_seed(seed)
        options = {"target_modules": ["to_q", "to_v"], "rank_pattern": {"to_v": 1}}
        model.add_adapter(LoraConfig(r=2, lora_alpha=3 * seed, init_lora_weights=False, **options))
        model.save_lora_adapter(f"seed_{seed}")
    avgtasks.average(["seed_1", "seed_2"], "out.safetensors")
    expected = reference_mean([fused("seed_1"), fused("seed_2")])
    torch.testing.assert_close(fused("out.safetensors"), expected)
