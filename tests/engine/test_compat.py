import os
import subprocess
import sys
from argparse import Namespace
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from support.tensors import assert_identical, load, random_states, save_all
from torch.nn.utils import prune

from avgtasks import InputError, compat


def in_order_fp32(states):
    totals = {key: value.float().clone() for key, value in states[0].items()}
    for state in states[1:]:
        for key in totals:
            totals[key] += state[key].float()
    return {key: total / len(states) for key, total in totals.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_result_is_an_in_order_fp32_sum_with_duplicates_counted(dtype):
    states = random_states(6, dtype, {"module.z": (999,), "module.a": (3, 5)})
    states.append(states[0])
    result = compat.average_weights(states)
    assert list(result) == ["module.z", "module.a"]
    assert_identical(result, in_order_fp32(states))


def test_what_is_not_a_weight_is_averaged_as_by_the_scripts_with_a_warning():
    layers = [prune.random_unstructured(torch.nn.Linear(6, 6), "weight", 0.5) for _ in range(3)]
    states = [layer.state_dict() for layer in layers]
    with pytest.warns(UserWarning, match="Masks are averaged.*weight_mask"):
        assert_identical(compat.average_weights(states), in_order_fp32(states))


def test_fairseqs_unused_tensor_may_be_nan():
    states = [{"p._float_tensor": torch.tensor([junk])} for junk in (torch.nan, 2.0)]
    assert compat.average_weights(states)["p._float_tensor"].item() == 2


def test_integers_are_floored():
    states = [{"n": torch.tensor([7, 8, 9])}, {"n": torch.tensor([2, 2, 2])}]
    assert compat.average_weights(states)["n"].tolist() == [4, 5, 5]


def test_different_keys_raise_key_error():
    with pytest.raises(KeyError, match="'b' is missing"):
        compat.average_weights([{"a": torch.ones(1)}, {"a": torch.ones(1), "b": torch.ones(1)}])


@pytest.mark.parametrize("container", ["model", "model_state"])
def test_fairseq_gets_the_first_files_dict(container):
    states = random_states()
    extras = [
        {"args": Namespace(n=n), "path": Path("data"), "best": np.float32(n)} for n in range(3)
    ]
    paths = save_all(
        [{container: OrderedDict(s), **e} for s, e in zip(states, extras, strict=True)]
    )
    result = compat.average_checkpoints(paths)
    assert result["args"] == Namespace(n=0)
    torch.save(result, "again.pt")
    again = load("again.pt")
    assert_identical(again.pop(container), in_order_fp32(states))
    assert again == extras[0]


def test_catalyst_looks_in_the_logdir():
    states = random_states()
    save_all(
        [{"model_state_dict": s, "epoch": 1} for s in states], "log[1]/checkpoints/train.{}.pth"
    )
    assert_identical(
        compat.get_averaged_weights_by_path_mask("train.*", "log[1]"), in_order_fp32(states)
    )
    with pytest.raises(InputError, match="Nothing matches"):
        compat.get_averaged_weights_by_path_mask("train.*")


def test_opentransformer_files_and_folders():
    states = random_states(4)
    save_all(
        [{"encoder": s, "decoder": s.copy(), "params": {}} for s in states], "a/model.epoch.{}.pt"
    )
    for part in ("frontend", "encoder"):
        save_all(states, f"b/model.epoch.{{}}.pt/{part}.pt")
    expected = in_order_fp32(states[1:])
    assert compat.average_chkpt("a", 1, 3) == "a/model.average.from1to3.pt"
    assert_identical(load("a/model.average.from1to3.pt")["decoder"], expected)
    compat.average_chkpt("b", "1", "3")
    assert_identical(load("b/model.average.from1to3.pt/frontend.pt"), expected)


@pytest.mark.parametrize(
    ("name", "flags", "chosen"),
    [
        ("checkpoint{}.pt", "--num-epoch-checkpoints 2", [11, 10]),
        ("checkpoint{}.pt", "--num-epoch-checkpoints 3 --checkpoint-upper-bound 10", [10, 9, 8]),
        ("checkpoint_1_{}.pt", "--num-update-checkpoints 2", [11, 10]),
        ("checkpoint.best_loss_{}.25.pt", "--num-best-checkpoints 3", [0, 1, 2]),
    ],
)
def test_fairseqs_flags(name, flags, chosen):
    states = random_states(12)
    paths = save_all([{"model": s, "n": n} for n, s in enumerate(states)], f"run/{name}")
    inputs = map(os.fspath, paths) if "best" in flags else ["run"]
    compat._main(["--inputs", *inputs, "--output", "out.pt", *flags.split()])
    assert load("out.pt")["n"] == chosen[0]
    assert_identical(load("out.pt")["model"], in_order_fp32([states[n] for n in chosen]))


def test_the_module_runs_as_a_script():
    command = [sys.executable, "-m", "avgtasks.compat", "--inputs", "gone.pt", "--output", "out.pt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:26]) == (2, "avgtasks: gone.pt cannot b")
