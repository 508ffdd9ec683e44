"""Optimizers that hold the true weights: master copies, and ZeRO-3's partitions."""

import pytest
import torch
from support.layouts import MOMENTS, layer, two_trees, write_tree
from support.tensors import averaged

import avgtasks
from avgtasks import InputError

FLAT = torch.ones(4)


@pytest.mark.parametrize(
    "state",
    [
        {"module": {"fc.weight": torch.empty(0), "bn.running_mean": FLAT}},
        {"module": {"token": torch.empty(0)}, "param_shapes": [{"token": torch.Size([4])}]},
        {"module": {"fc.weight": torch.ones(1)}, "param_shapes": {"fc.weight": torch.Size([4])}},
    ],
)
def test_placeholders_are_refused(state):
    with pytest.raises(InputError, match="zero_to_fp32"):
        averaged([state, state])


def test_empty_tensors_that_are_no_placeholders():
    pruned = {"conv.weight": torch.empty(0, 3), "norm.weight": torch.empty(0)}
    for empty in (pruned, {"device_probe": torch.empty(0)}):
        assert averaged([layer(1) | empty, layer(3) | empty])["fc.weight"].mean() == 2


def test_partitions_do_not_stop_the_whole_model_beside_them():
    def files(value):
        emptied = {"module": {"fc.weight": torch.empty(0)}}
        shards = {f"global_step{value}/zero_pp_rank_0_mp_rank_00_model_states.pt": emptied}
        return {"config.json": {}, "model.safetensors": layer(value)} | shards

    avgtasks.average(two_trees(files), "out")
    assert avgtasks.load_weights("out")["fc.weight"].mean() == 2


def undoes(result):
    return any("master weights" in notice for notice in result.notices)


@pytest.mark.parametrize(
    ("optimizer", "has_copy"),
    [
        (MOMENTS, False),
        ({"state": {"main.0.weight": {"exp_avg": FLAT}}, "param_groups": [{"fp32": True}]}, False),
        ({"optimizer": MOMENTS, "fp32_from_fp16_params": [[FLAT]]}, True),
        ({"optimizer_state_dict": {"single_partition_of_fp32_groups": [FLAT]}}, True),
        ({"state": {0: {"exp_avg": FLAT, "master_param": FLAT}}, "param_groups": []}, True),
        ({0: {"param": FLAT, "exp_avg": FLAT}}, True),
    ],
)
def test_master_weights_are_named_where_the_output_could_be_resumed(optimizer, has_copy):
    inputs = two_trees(lambda value: {"net.pt": layer(value), "optimizer.pt": optimizer})
    assert undoes(avgtasks.average(inputs, "out")) == has_copy
    assert undoes(avgtasks.average(inputs, "one.pt")) == has_copy
    write_tree(".", {f"{v}.pt": {"model": layer(v), "optimizer": optimizer} for v in (1, 3)})
    assert undoes(avgtasks.average(["1.pt", "3.pt"], "out.pt")) == has_copy
    assert not undoes(avgtasks.average(["1.pt", "3.pt"], "bare.pt", weights_only=True))
