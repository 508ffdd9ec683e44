import copy
from pathlib import Path

import pytest
import torch
from support.tensors import assert_identical, assert_same, load, reference_mean, save_all
from torch import nn
from torch.nn.utils import parametrizations, prune

import avgtasks
from avgtasks.engine.non_weights import TABLE


def average(states, name="epoch_{}.pt", **options):
    result = avgtasks.average(save_all(states, name), "out.pt", force=True, **options)
    return load("out.pt"), " ".join(result.notices)


def history(model, x, saves=3, steps=20, rate=0.02):
    optimizer, states = torch.optim.Adam(model.parameters(), rate), []
    target = torch.randn_like(model(x))
    for _ in range(saves):
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), target).backward()
            optimizer.step()
        states.append(copy.deepcopy(model.state_dict()))
    return states


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_docs_show_the_table():
    page = (Path(__file__).parents[2] / "docs/methods.md").read_text()
    shown = page.partition("| Kind | Told by | In the result |\n|---|---|---|\n")[2]
    rows = [f"| {kind.title} | {kind.signs} | {kind.result} |" for kind in TABLE]
    assert shown.partition("\n\n")[0].splitlines() == rows


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_spectrally_normalised_layer_has_norm_one(wrap, transposed):
    layer = wrap((nn.ConvTranspose1d if transposed else nn.Conv1d)(6, 6, 3))
    x = torch.randn(8, 6, 5)
    states = history(layer, x)
    result, notices = average(states)
    layer.load_state_dict(result)
    layer.eval()(x)
    matrix = layer.weight.movedim(int(transposed), 0).flatten(1)
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=0.01)
    vectors = [key for key in result if key.endswith(("_u", "_v"))]
    assert all(key in notices for key in vectors)
    assert_same(result, reference_mean(states) | {key: result[key] for key in vectors})


def test_a_diverged_spectral_weight_is_blamed_on_its_input():
    states = history(nn.utils.spectral_norm(nn.Linear(4, 4)), torch.randn(8, 4), steps=1)
    states[0]["weight_orig"][0, 0] = torch.nan
    with pytest.raises(avgtasks.InputError, match="epoch_0.pt: 'weight_orig' holds NaN"):
        average(states)


def unit(*shape):
    return nn.functional.normalize(torch.randn(shape), dim=-1)


@pytest.mark.parametrize(
    "make",
    [
        lambda step: {"fc.u0": torch.randn(1, 4), "fc.sv0": torch.rand(1)},
        lambda step: {"fc.u": unit(1, 4)},
        lambda step: {"norm.u": unit(4), "norm.v": unit(3)},
        lambda step: {"masks.fc.weight": torch.eye(4, 3).roll(step, 0)},
        lambda step: {"fc.mask_weight": torch.eye(4, 3).roll(step, 0)},
        lambda step: {"attention.mask": torch.eye(3).roll(step, 0)},
        lambda step: {"fc.weight_mask": torch.rand(4, 3) > 0.5, "fc.weight": torch.zeros(4, 3)},
        lambda step: {"fast_attention.projection_matrix": torch.randn(3, 2)},
        lambda step: {"queue": unit(2, 3), "queue_ptr": torch.tensor([0])},
        lambda step: {"ema.num_updates": torch.tensor(100.0 * step)},
    ],
)
def test_what_is_not_a_weight_comes_from_the_newest_and_is_named(make):
    extras = [make(step) for step in range(3)]
    weights = [{"fc.weight": torch.randn(4, 3), "fc.bias": torch.randn(4)} for _ in extras]
    states = [a | b for a, b in zip(weights, extras, strict=True)]
    result, notices = average(states)
    assert_same(result, reference_mean(states) | extras[-1])
    assert next(iter(extras[0])) in notices

    result, _ = average(states, weights=[1, 1, 0])
    key = next(iter(extras[0]))
    assert torch.equal(result[key], extras[1][key])


def test_weights_with_like_names_are_averaged_without_a_notice():
    shapes = {
        "conv.weight_g": (4, 1),
        "conv.weight_v": (4, 3),
        "attention.weight": (4, 4),
        "attention.u": (1, 4),
        "attention.v": (4,),
        "attention.pos_bias_u": (4,),
        "attention.weight_mask": (4, 4),
        "attention.alpha": (),
        "ista.step": (1,),
        "clip.projection_matrix": (2, 2),
        "norm.scale": (1,),
        "rope.base": (2, 2),
    }
    states = [{key: torch.randn(shape) + 2 for key, shape in shapes.items()} for _ in range(2)]
    for step, state in enumerate(states):
        state["mask_token"] = torch.full((2,), float(step))
        state["mask_head.fc.weight"] = torch.eye(2).roll(step, 0)
        state["attention.v"] = unit(4) * (0.9 + 0.1 * step)
        state["positions._float_tensor"] = torch.rand(1)
    states[0]["attention.weight_mask"].zero_()  # a learned mask may start so
    result, notices = average(states)
    assert_same(result, reference_mean(states))
    assert not notices


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pruned_weights_count_as_zero_under_the_newests_mask(layout):
    states, effective = [], []
    for _ in range(3):
        layer = nn.Conv2d(3, 4, 2)
        prune.random_unstructured(layer, "weight", 0.4)
        states.append(layer.to(memory_format=layout).state_dict())
        effective.append(layer.weight.detach())
    result, notices = average(states)
    mask = states[-1]["weight_mask"]
    assert torch.equal(result["weight_mask"], mask)
    torch.testing.assert_close(result["weight_orig"] * mask, torch.stack(effective).mean(0) * mask)
    assert "weight_mask" in notices


def test_a_fixed_mask_changes_nothing():
    layer = prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5)
    states = history(layer, torch.randn(8, 4), steps=1)
    result, notices = average(states, "epoch_{}.safetensors")
    assert_same(result, reference_mean(states))
    assert not notices


def test_a_sparsifiers_own_state_masks_the_model():
    from torch.ao.pruning import WeightNormSparsifier

    payloads, effective = [], []
    for _ in range(2):
        model, sparsifier = nn.Sequential(nn.Linear(4, 4)), WeightNormSparsifier(0.5, (1, 1))
        sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
        sparsifier.step()
        payloads.append({"model": model.state_dict(), "sparsifier": sparsifier.state_dict()})
        effective.append(model[0].weight.detach())
    result, _ = average(payloads)
    mask = result["sparsifier"]["state"]["0.weight"]["mask"]
    assert torch.equal(mask, (effective[-1] != 0).float())
    original = result["model"]["0.parametrizations.weight.original"]
    torch.testing.assert_close(original * mask, torch.stack(effective).mean(0) * mask)


def test_a_mask_of_rows():
    weight, mask = "fc.parametrizations.weight.original", "fc.parametrizations.weight.0.mask"
    states = [
        {weight: torch.full((2, 3), value), mask: torch.tensor(rows)}
        for value, rows in ((2.0, [True, False]), (4.0, [True, True]))
    ]
    assert average(states)[0][weight].tolist() == [[3, 3, 3], [2, 2, 2]]


def test_orthogonal_weights_are_averaged_only_from_one_base():
    layers = [parametrizations.orthogonal(nn.Linear(4, 4, bias=False)) for _ in range(2)]
    one, other = (history(layer, torch.randn(8, 4), saves=2, steps=1) for layer in layers)
    result, notices = average(one)
    assert_same(result, reference_mean(one))
    assert not notices
    result, notices = average([one[-1], other[-1]])
    assert_identical(result, other[-1])
    assert "base" in notices


@pytest.mark.filterwarnings("ignore")
def test_a_fake_quantiser_stays_consistent():
    from torch.ao import quantization

    observer = quantization.MovingAveragePerChannelMinMaxObserver
    states = []
    for shift in (0, 3):
        quantiser = quantization.FakeQuantize(observer, 0, 255, qscheme=torch.per_channel_affine)
        quantiser(torch.randn(4, 8) - shift)
        states.append(quantiser.state_dict())
    result, notices = average(states)
    assert_identical(result, states[-1])
    assert "zero_point" in notices


@pytest.mark.parametrize("dtype", ["same", "float16"])
def test_a_placeholder_may_hold_anything(dtype):
    states = [
        {"fc.weight": torch.full((2,), step), "positions._float_tensor": torch.tensor([junk])}
        for step, junk in ((1.0, torch.nan), (3.0, 1e38), (5.0, torch.nan))
    ]
    result, _ = average(states, dtype=dtype)
    assert (result["fc.weight"].tolist(), result["positions._float_tensor"].item()) == ([3, 3], 0)
    assert len({tensor.dtype for tensor in result.values()}) == 1
    assert avgtasks.load_weights("epoch_0.pt")["fc.weight"].tolist() == [1, 1]
