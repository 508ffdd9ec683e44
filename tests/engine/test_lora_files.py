import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support.tensors import assert_same, load, reference_mean, save_all

import avgtasks

KOHYA = "lora_unet_q.lora_down.weight", "lora_unet_q.lora_up.weight", "lora_unet_q.alpha"


def lora(seed, keys=KOHYA, rank=2, alpha=1.0, kernel=()):
    generator = torch.Generator().manual_seed(seed)
    down = torch.randn(rank, 40, *kernel, generator=generator)
    up = torch.randn(5, rank, *(1 for _ in kernel), generator=generator)
    return dict(zip(keys, (down, up, torch.tensor(alpha)), strict=False))


def update(state, keys):
    down, up = state[keys[0]].flatten(1), state[keys[1]].flatten(1)
    return (state[keys[2]] / len(down) if keys[2:] else 1) * up @ down


def one_run(keys=KOHYA):
    start = lora(0, keys)
    return [start | {k: start[k] + 0.1 * lora(step, keys)[k] for k in keys[:2]} for step in (1, 2)]


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
@pytest.mark.parametrize(
    ("keys", "kernel"),
    [
        (KOHYA, ()),
        (KOHYA, (3, 3)),
        (("unet.q.lora_A.weight", "unet.q.lora_B.weight"), ()),
        (("unet.q.lora_A.weight", "unet.q.lora_B.weight", "unet.q.alpha"), ()),
        (("unet.q.lora.down.weight", "unet.q.lora.up.weight"), ()),
        (("q.lora_A.weight", "q.lora_B.weight", "q.lora_alpha"), ()),
        (("q.LoRA_A.weight", "q.LoRA_B.weight"), ()),
        (("q.lora_layer.down.weight", "q.lora_layer.up.weight", "q.alpha"), ()),
        (("attn.processor.to_q_lora.down.weight", "attn.processor.to_q_lora.up.weight"), ()),
    ],
)
def test_files_from_different_runs_give_the_mean_update(keys, kernel, suffix):
    states = [lora(0, keys, 2, 1.0, kernel), lora(1, keys, 3, 6.0, kernel)]
    avgtasks.average(save_all(states, f"style_{{}}.{suffix}"), f"out.{suffix}", weights=[1, 3])
    expected = (update(states[0], keys) + 3 * update(states[1], keys)) / 4
    torch.testing.assert_close(update(load(f"out.{suffix}"), keys), expected)


def test_equal_updates_do_not_cancel():
    first = lora(0)
    states = [first, first | {key: -first[key] for key in KOHYA[:2]}]
    avgtasks.average(save_all(states, "style_{}.safetensors"), "out.safetensors")
    torch.testing.assert_close(update(load("out.safetensors"), KOHYA), update(first, KOHYA))


@pytest.mark.parametrize(
    ("name", "is_one_run"),
    [
        ("style-00000{}.safetensors", True),
        ("checkpoint-{}00/pytorch_lora_weights.safetensors", True),
        ("seed_{}.safetensors", False),
        ("lora_split_{}.safetensors", False),
    ],
)
def test_one_runs_files_keep_their_rank(name, is_one_run):
    states = one_run()
    result = avgtasks.average(save_all(states, name), "out.safetensors")
    assert ("joined" not in " ".join(result.notices)) == is_one_run
    if is_one_run:
        assert_same(load("out.safetensors"), reference_mean(states))


@pytest.mark.parametrize(
    ("names", "have_one_start", "rank"),
    [
        ("step_1 step_2", True, 2),
        ("step_1 step_2", False, 4),
        ("step_1_math step_1_code", True, 4),
        ("step_1_math step_2_code", True, 4),
        ("a b", True, 4),
    ],
)
def test_one_run_takes_one_start_and_different_steps(names, have_one_start, rank):
    paths = [f"{name}.safetensors" for name in names.split()]
    for path, state in zip(paths, one_run() if have_one_start else [lora(1), lora(2)], strict=True):
        save_file(state, path, {"ss_network_dim": "2"})
    avgtasks.average(paths, "out.safetensors")
    assert len(load("out.safetensors")[KOHYA[0]]) == rank
    assert safe_open("out.safetensors", "pt").metadata()["ss_network_dim"] == str(rank)


def test_an_alpha_that_changes_within_a_run_is_not_averaged():
    states = one_run()
    states[1][KOHYA[2]] = torch.tensor(8.0)
    avgtasks.average(save_all(states), "out.pt")
    expected = sum(update(state, KOHYA) for state in states) / 2
    torch.testing.assert_close(update(load("out.pt"), KOHYA), expected)


def test_each_component_has_its_own_scale_in_diffusers_metadata():
    keys = {part: (f"{part}.q.lora_A.weight", f"{part}.q.lora_B.weight") for part in ("unet", "te")}
    states = [lora(seed, keys["unet"]) | lora(seed + 5, keys["te"]) for seed in range(2)]
    config = {"unet.r": 2, "unet.lora_alpha": 6, "te.r": 2, "te.lora_alpha": 1}
    save_file(states[0], "a.safetensors")
    save_file(states[1], "b.safetensors", {"lora_adapter_metadata": json.dumps(config)})
    avgtasks.average(["a.safetensors", "b.safetensors"], "out.safetensors")
    written = json.loads(safe_open("out.safetensors", "pt").metadata()["lora_adapter_metadata"])
    for part, scale in (("unet", 3), ("te", 0.5)):
        assert written[f"{part}.r"] == written[f"{part}.lora_alpha"] == 4
        expected = (update(states[0], keys[part]) + scale * update(states[1], keys[part])) / 2
        torch.testing.assert_close(update(load("out.safetensors"), keys[part]), expected)


@pytest.mark.parametrize(
    ("keys", "extra"),
    [
        (KOHYA, {"lora_unet_q.dora_scale": torch.ones(5)}),
        (KOHYA, {"lora_unet_q.lora_mid.weight": torch.ones(2, 2)}),
        (KOHYA[:2], {"network_alpha": torch.tensor(4.0)}),
        (("base_model.model.q.lora_A.weight", "base_model.model.q.lora_B.weight"), {}),
        (("q.lora_A", "q.lora_B"), {"q.weight": torch.ones(5, 40)}),
    ],
)
def test_what_cannot_be_joined_is_refused_unless_it_is_one_run(keys, extra):
    near = [state | extra for state in one_run(keys)]
    for states, name in (
        ([lora(1, keys) | extra, lora(2, keys) | extra], "far_{}.pt"),
        (near, "seed_{}.pt"),
    ):
        with pytest.raises(avgtasks.InputError, match="Merge each into its base"):
            avgtasks.average(save_all(states, name), "out.pt")
    for epoch, name in enumerate(("best.pt", "last.pt")):
        torch.save({"model": near[epoch], "epoch": epoch}, name)
    for inputs in (save_all(near), ["best.pt", "last.pt"], near):
        assert_same(avgtasks.average(inputs, None).state_dict, reference_mean(near))


@pytest.mark.parametrize("keys", [("q.hada_w1_b", "q.hada_w1_a"), ("lora.q.A", "lora.q.B")])
def test_other_factors_are_averaged_only_within_one_run(keys):
    for states, name in (
        ([lora(1, keys), lora(2, keys)], "step_{}.pt"),
        (one_run(keys), "seed_{}.pt"),
    ):
        with pytest.raises(avgtasks.InputError, match="Merge each into its base"):
            avgtasks.average(save_all(states, name), "out.pt")
    assert avgtasks.average(save_all(one_run(keys)), "out.pt").notices == ()
    assert_same(load("out.pt"), reference_mean(one_run(keys)))


def test_loha_keeps_its_newest_alpha():
    keys = "q.hada_w1_b", "q.hada_w1_a"
    states = [
        own | {"q.alpha": torch.tensor(a)} for own, a in zip(one_run(keys), (1.0, 4.0), strict=True)
    ]
    notices = " ".join(avgtasks.average(save_all(states), "out.pt").notices)
    assert ("q.alpha" in notices, load("out.pt")["q.alpha"].item()) == (True, 4)


def test_an_output_without_room_for_the_scale_says_so():
    config = {"lora_adapter_metadata": json.dumps({"r": 2, "lora_alpha": 6})}
    for step, state in enumerate(one_run(("q.lora_A.weight", "q.lora_B.weight"))):
        save_file(state, f"step_{step}.safetensors", config)
    for output, is_lost in (("out.pt", True), ("out.safetensors", False)):
        notices = " ".join(avgtasks.average("step_*", output).notices)
        assert ("scale is not in this file" in notices) == is_lost
