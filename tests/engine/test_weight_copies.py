"""An EMA or master weights in the training state are averaged too, or left out."""

from pathlib import Path

import pytest
import torch
from support.layouts import files_in, two_trees
from support.tensors import load, save_all
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils._pytree import tree_leaves

import avgtasks
from avgtasks import InputError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def full(value):
    return torch.full((2, 2), float(value))


def adam(value, **slots):
    return {"state": {0: {"exp_avg": full(-value), **slots}}, "param_groups": [{"params": [0]}]}


def values_in(tree):
    return {leaf.flatten()[0].item() for leaf in tree_leaves(tree) if torch.is_tensor(leaf)}


# Each copy is 100 + the step, and each of Adam's moments is minus the step.
COPIES = {
    "list in a callback": lambda s: {"callbacks": {"EMA": {"shadow_params": [full(100 + s)]}}},
    "state dict in a callback": lambda s: {"callbacks": {"a": {"b": {"fc.weight": full(100 + s)}}}},
    "flat": lambda s: {"callbacks": {"MovingAverage": {"flat": full(100 + s).flatten()}}},
    "NeMo": lambda s: {"optimizer_states": [{"opt": adam(s), "ema": (full(100 + s),)}]},
    "slot": lambda s: {"optimizer": adam(s, swa_buffer=full(100 + s))},
    "master slot": lambda s: {"optimizer": adam(s, master_param=full(100 + s))},
    "Megatron": lambda s: {"optimizer": {"fp32_from_fp16_params": [[full(100 + s)]], **adam(s)}},
    "DeepSpeed": lambda s: {"optimizer_state_dict": {"fp32_flat_groups": [full(100 + s)]}},
    "by dtypes": lambda s: {
        "optimizer": {0: {(1, 2): {"param": full(100 + s), "exp_avg": full(-s)}}}
    },
    "schedule-free": lambda s: {"optimizer": adam(s, z=full(100 + s))},
    "top list": lambda s: {"master_params": [full(100 + s)]},
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_is_averaged_as_the_weights_are_and_a_moment_is_the_newests(kind):
    paths = save_all([{"model": {"fc.weight": full(s)}} | COPIES[kind](s) for s in (1, 5)])
    result = avgtasks.average(paths, "out.pt", weights=[3, 1])
    assert values_in(load("out.pt")) - {-5} == {2, 102}
    assert result.notices == ()
    avgtasks.average(paths, "bare.pt", weights=[3, 1], weights_only=True)
    assert values_in(load("bare.pt")) == {2}


def test_scores_and_moments_are_no_copies():
    def extra(step):
        moments = {"ema.fc.weight": {"exp_avg": full(step), "momentum_buffer": full(step)}}
        return {
            "metrics": {"avg_iou": full(step)},
            "callbacks": {"Stop": {"ema_loss": torch.tensor(1.0 * step)}},
            "optimizer": {"state": moments, "param_groups": []},
        }

    paths = save_all([{"model": {"fc.weight": full(s)}, "more": extra(s)} for s in (1, 3)])
    assert avgtasks.average(paths, "out.pt").notices == ()
    assert values_in(load("out.pt")["more"]) == {3}


def test_a_copy_that_cannot_be_averaged_is_refused_with_a_remedy_that_works():
    late = {"model": {"fc.weight": full(3)}} | COPIES["list in a callback"](3)
    paths = save_all([{"model": {"fc.weight": full(1)}}, late])
    merge = {"base": {"fc.weight": full(1)}, "scale": 0.5}
    for inputs, options in ((paths, {}), (paths[1], merge)):
        with pytest.raises(InputError, match="--weights-only"):
            avgtasks.average(inputs, "out.pt", dry_run=True, force=True, **options)
        avgtasks.average(inputs, "out.pt", weights_only=True, force=True, **options)
        assert values_in(load("out.pt")) == {2}


@pytest.mark.parametrize("kind", ["master slot", "Megatron", "DeepSpeed", "NeMo", None])
def test_an_optimizers_file_with_a_copy_is_left_out_of_a_folder(kind):
    state = COPIES[kind] if kind else adam
    inputs = two_trees(lambda s: {"net.pt": {"fc.weight": full(s)}, "optimizer.pt": state(s)})
    result = avgtasks.average(inputs, "out")
    assert files_in("out") == ({"net.pt"} if kind else {"net.pt", "optimizer.pt"})
    assert any("own copy" in skip.reason for skip in result.skipped) == bool(kind)


def test_a_distributed_optimizer_and_a_bare_list_are_left_out_too():
    for step in (1, 3):
        dcp.save({"fc.weight": full(step)}, checkpoint_id=f"step_{step}/model", no_dist=True)
        master = {"state": {"fc.weight": {"master_param": full(step)}}, "param_groups": []}
        dcp.save(master, checkpoint_id=f"step_{step}/optimizer", no_dist=True)
        torch.save([full(step)], f"step_{step}/ema.pt")
    avgtasks.average(["step_1", "step_3"], "out")
    assert [path.name for path in Path("out").glob("[!.]*")] == ["model"]


def torchtitan_run():
    for step in (1, 2, 3):
        model = {"fc.weight": full(step), "norm.running_mean": full(10 + step)}
        ema = {"state.fc.weight.ema_params": full(100 + step)}
        dcp.save(model | {"ema_optimizer": ema}, checkpoint_id=f"run/step-{step}", no_dist=True)


def test_torchtitans_ema_is_named_chosen_or_kept():
    torchtitan_run()
    result = avgtasks.average("run", None)
    assert values_in(result.state_dict) == {2, 12}
    assert "set section to ema_optimizer" in result.notices[0]
    ema = avgtasks.average("run", None, section="ema_optimizer").state_dict
    assert {name: value[0, 0] for name, value in ema.items()} == {
        "fc.weight": 102,
        "norm.running_mean": 12,
    }


def test_a_distributed_checkpoint_in_a_folder_keeps_its_ema_averaged():
    for step in (1, 3):
        ema = {"ema_optimizer": {"state.fc.weight.ema_params": full(100 + step)}}
        dcp.save(
            {"fc.weight": full(step)} | ema, checkpoint_id=f"run/step-{step}/dcp", no_dist=True
        )
    avgtasks.average("run", "out")
    dcp_to_torch_save("out/dcp", "joined.pt")
    assert values_in(load("joined.pt")) == {2, 102}


def test_a_section_reaches_a_copy_only_where_its_names_are_known():
    def paths(kind):
        return save_all([{"model": {"fc.weight": full(s)}} | COPIES[kind](s) for s in (1, 3)])

    named = avgtasks.average(paths("state dict in a callback"), None, section="callbacks.a")
    assert values_in(named.state_dict) == {102}
    with pytest.raises(InputError, match="do not say which weights"):
        avgtasks.average(paths("list in a callback"), None, section="callbacks.EMA")


def test_an_ema_in_a_file_of_its_own_is_no_part_of_one_state_dict():
    def files(step):
        ema = {"decay": 0.9, "shadow_params": [full(100 + step)]}
        return {"model.pt": {"fc.weight": full(step)}, "custom_checkpoint_0.pt": ema}

    with pytest.raises(InputError, match="holds an EMA.*--section"):
        avgtasks.average(inputs := two_trees(files), None)
    assert values_in(avgtasks.average(inputs, None, section="model").state_dict) == {2}
