"""The short cuts for files of many small tensors give what torch itself reads."""

import random
from collections import OrderedDict

import pytest
import torch
from support.tensors import assert_identical, assert_same, averaged, reference_mean, save_all

import avgtasks


def many(seed):
    """Enough for a pickle's long memo opcodes, with views, ties and sizes of each width."""
    torch.manual_seed(seed)
    state = OrderedDict((f"expert.{n}.w", torch.randn(n % 3 + 1, 4).half()) for n in range(400))
    shared = torch.randn(70_000)
    state |= {"flat": shared, "view": shared[300:900].view(2, 3, 4, 25), "tied": shared}
    state |= {"scalar": torch.tensor(float(seed)), "turned": torch.randn(3, 300).t()}
    return state | {"learnt": torch.nn.Parameter(torch.randn(3)), "none": torch.empty(0, 2)}


@pytest.mark.parametrize("protocol", [2, 4])
def test_they_are_read_as_torch_reads_them(protocol):
    (path,) = save_all([{"model": many(0), "epoch": 3}], pickle_protocol=protocol)
    weights = avgtasks.load_weights(path)
    assert_identical(weights, many(0))
    assert weights["tied"].data_ptr() == weights["flat"].data_ptr()


def test_inputs_that_store_them_in_other_orders_are_averaged_by_name():
    states = [{key: value.detach() for key, value in many(seed).items()} for seed in range(3)]
    states[1] = dict(random.Random(0).sample(list(states[1].items()), len(states[1])))
    assert_same(averaged(states), reference_mean(states))


def test_a_flipped_bit_in_one_of_them_is_found():
    states = [many(seed) for seed in range(2)]
    paths = save_all(states)
    data = bytearray(paths[0].read_bytes())
    data[data.index(states[0]["expert.200.w"].numpy().tobytes())] ^= 1
    paths[0].write_bytes(data)
    with pytest.raises(avgtasks.InputError, match="epoch_0.pt is damaged"):
        avgtasks.average(paths, "out.pt")
