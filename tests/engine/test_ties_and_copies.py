import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.tensors import load, save_all

import avgtasks


def full(value):
    return torch.full((3, 2), float(value))


def folder(name, weights, config):
    Path(name).mkdir()
    save_file(weights, f"{name}/model.safetensors")
    Path(name, "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("config", [{}, {"tie_word_embeddings": True}])
@pytest.mark.parametrize("order", [["both", "one"], ["one", "both"]])
def test_a_tied_head_that_one_input_stores(config, order):
    folder("both", {"embed.weight": full(1), "lm_head.weight": full(1)}, config)
    folder("one", {"embed.weight": full(3)}, config)
    avgtasks.average(order, "out")
    result = load("out/model.safetensors")
    assert result.keys() == load(f"{order[-1]}/model.safetensors").keys()
    assert all(torch.equal(tensor, full(2)) for tensor in result.values())


@pytest.mark.parametrize(
    ("extra", "config"),
    [
        ({"lm_head.weight": full(5)}, {"tie_word_embeddings": True}),
        ({"lm_head.weight": full(1)}, {"tie_word_embeddings": False}),
        ({"teacher.embed.weight": full(1)}, {}),
        ({"fc2.weight": torch.zeros(2, 2)}, {}),
    ],
)
def test_a_missing_weight_that_is_not_shown_to_be_tied(extra, config):
    folder("more", {"embed.weight": full(1), "fc1.weight": torch.zeros(2, 2)} | extra, config)
    folder("fewer", {"embed.weight": full(3), "fc1.weight": torch.ones(2, 2)}, config)
    with pytest.raises(avgtasks.InputError, match="is missing"):
        avgtasks.average(["more", "fewer"], "out")


@pytest.mark.parametrize(
    ("older", "keys"),
    [
        ([{"a": full(1)}], "strict"),
        ([{"a": full(1)}], "common"),
        ([{"a": full(1), "b": torch.ones(4, 2)}], "common"),
        ([{"a": full(0)}, {"a": full(3), "b": full(9)}], "common"),
    ],
)
def test_shared_storage_stays_shared(older, keys):
    shared = full(3)
    avgtasks.average(save_all([*older, {"a": shared, "b": shared}]), "out.pt", keys=keys)
    result = load("out.pt")
    assert torch.equal(result["a"], full(2))
    assert result["a"].data_ptr() == result["b"].data_ptr()


@pytest.mark.parametrize("keys", ["strict", "common"])
def test_a_copy_of_the_only_such_matrix_is_a_tie_under_any_name(keys):
    rows = torch.arange(6.0).view(3, 2)
    states = [{"encoder.weight": rows}, {"encoder.weight": 3 * rows, "decoder.weight": 3 * rows}]
    avgtasks.average(save_all(states, "{}.safetensors"), "out.pt", keys=keys)
    assert torch.equal(load("out.pt")["decoder.weight"], 2 * rows)


def test_an_ema_list_beside_the_model_is_averaged():
    payloads = [
        {"model": {"fc.weight": full(step)}, "ema": {"decay": 0.9, "shadow_params": [full(-step)]}}
        for step in (1, 3)
    ]
    avgtasks.average(save_all(payloads), "out.pt")
    assert torch.equal(load("out.pt")["ema"]["shadow_params"][0], full(-2))


def test_flattened_optimizer_state_is_not_weights():
    weights = ["decoder.fc.weight", "opt.decoder.fc.weight", "opt.gate", "optim_net.state"]
    weights += ["optim_head.master_gain", "net.opt.state.fc.weight"]
    state = [
        "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.param",
        "optimizer.state.exp_avg.decoder.fc.weight",
        "optimizer.step",
        "app.optimizers.AdamW.state.decoder.fc.weight.exp_avg",
        "chained_1.optimizer.distributed.dp_group_idx_0.gbuf_idx_0.exp_avg",
    ]
    payloads = [{key: full(step) for key in weights + state} for step in (1, 3)]
    avgtasks.average(save_all(payloads), "out.pt", weights_only=True)
    assert list(load("out.pt")) == weights
