"""ZeRO-3's partitions, which hold the true weights."""

import pytest
import torch
from support.layouts import layer, two_trees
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
