import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import project
from support.tensors import assert_identical, random_states, save_all

from avgtasks.engine.loop import Pass
from avgtasks.engine.outputs import in_memory
from avgtasks.engine.plan import validate
from avgtasks.engine.states import as_checkpoint, fill_into, plan_one, skeleton, with_tensors
from avgtasks.errors import DamagedError, InputError, MismatchError
from avgtasks.formats.opening import open_checkpoint
from avgtasks.search.input_format import plan_with_weights
from avgtasks.settings.options import Options
from avgtasks.storage.disk import open_local


def opened(path):
    return open_checkpoint(open_local(Path(path)))


def plan_of(states, weights=None, **options):
    checkpoints = [as_checkpoint(state, f"input {i}") for i, state in enumerate(states)]
    return validate(checkpoints, Options(**options), weights)


def test_live_tensors_replace_their_entries_and_no_others():
    plan = plan_of(random_states(), [1, 2, 3])
    bias = {"layer.bias": torch.arange(5.0, requires_grad=True)}
    assert_identical(in_memory(with_tensors(plan, bias)), in_memory(plan) | bias)


def test_a_plan_of_one_checkpoint_needs_one_model():
    plain, ema = random_states(2)
    rivals, bare = map(opened, save_all([{"model": plain, "model_ema": ema}, plain]))
    with pytest.raises(InputError, match="two copies of one model"):
        plan_one(rivals)
    assert_identical(in_memory(plan_one(rivals, "model_ema")), ema)
    assert_identical(in_memory(plan_one(bare, "model_ema")), plain)


def test_a_skeleton_has_the_results_names_shapes_dtypes_and_ties():
    states = [s | {"head": s["layer.weight"], "n": torch.tensor(1)} for s in random_states()]
    plan = plan_of(states, dtype="bfloat16")
    found = skeleton(plan)
    assert all(tensor.is_meta for tensor in found.values())
    assert [(k, t.shape, t.dtype) for k, t in found.items()] == [
        (k, t.shape, t.dtype) for k, t in in_memory(plan).items()
    ]
    assert found["head"] is found["layer.weight"]


def test_a_skeletons_extra_state_is_real():
    extra = {"a._extra_state": {"scale": torch.ones(2)}, "b._extra_state": torch.arange(3)}
    (path,) = save_all([extra | {"w": torch.ones(2)}])
    found = skeleton(plan_one(opened(path)))
    assert list(found) == [*extra, "w"]
    assert found.pop("w").is_meta
    assert_identical(found, extra)


def test_a_skeleton_believes_a_listed_tie_only_between_equal_tensors():
    state = {key: torch.ones(1000) for key in ("first", "tied", "edited", "unlisted")}
    state["edited"][-1] = 2
    ties = {"tied": "first", "edited": "first", "gone": "first"}
    save_file(state, "w.safetensors", {"avgtasks.ties": json.dumps(ties)})
    found = skeleton(plan_one(opened("w.safetensors")))
    assert {key for key in found if found[key] is found["first"]} == {"first", "tied"}


def test_a_model_is_filled_in_place():
    plan = plan_of([project.build(seed=seed).state_dict() for seed in range(3)], [1, 2, 4])
    model = project.build(seed=9)
    fill_into(plan, [*model.named_parameters(), *model.named_buffers()])
    assert_identical(model.state_dict(), in_memory(plan))
    assert all(p.requires_grad and p.is_leaf for p in model.parameters())


def test_targets_of_every_kind():
    shapes = {"conv": (4, 3, 5, 5), "scalar": (), "empty": (0, 3), "unasked": (2,)}
    states = random_states(3, shapes=shapes)
    plan = plan_of([s | {"tied": s["conv"], "mask": torch.tensor([True, False])} for s in states])
    with torch.inference_mode():
        for_inference = torch.zeros(shapes["conv"])
    flat = torch.zeros(302)
    targets = [
        ("conv", torch.zeros(shapes["conv"], dtype=torch.bfloat16, requires_grad=True)),
        ("conv", torch.zeros(shapes["conv"]).to(memory_format=torch.channels_last)),
        ("conv", flat[1:-1].view(shapes["conv"])),
        ("tied", for_inference),
        ("scalar", torch.zeros((), dtype=torch.float64)),
        ("empty", torch.zeros(0, 3)),
        ("mask", torch.zeros(2)),
    ]
    fill_into(plan, targets)
    fill_into(plan, [])
    expected = in_memory(plan)
    for name, target in targets:
        assert torch.equal(target, expected[name].to(target.dtype)), name
    assert flat[0] == flat[-1] == 0


@settings(max_examples=40)
@given(order=st.permutations(range(4)), chunk=st.integers(1, 500), transposed=st.booleans())
def test_any_strides_and_any_chunk_size(order, chunk, transposed):
    states = random_states(2, torch.float16, {"w": (5, 3, 4, 7)})
    if transposed:
        states[0]["w"] = states[0]["w"].mT.contiguous().mT
    plan = plan_of(states)
    target = torch.empty_permuted((5, 3, 4, 14), order)[..., ::2]
    fill_into(plan, [("w", target)], Pass(2, chunk))
    assert torch.equal(target, in_memory(plan)["w"].float())


def test_a_target_that_does_not_fit_is_refused_before_any_is_written():
    plan = plan_of([{"a": torch.ones(2), "b": torch.ones(2, 3), "_extra_state": "text"}])
    first = torch.zeros(2)
    with pytest.raises(MismatchError, match=r"'b' has shape \(2, 3\) in input 0, not \(3, 2\)"):
        fill_into(plan, [("a", first), ("b", torch.zeros(3, 2))])
    with pytest.raises(MismatchError, match="'_extra_state' is not a tensor"):
        fill_into(plan, [("a", first), ("_extra_state", torch.zeros(1))])
    assert not first.any()


@pytest.mark.parametrize("chunk", [100, 2**18])
def test_filling_verifies_checksums(chunk):
    (path,) = save_all([{"w": torch.ones(1000)}])
    path.write_bytes(path.read_bytes().replace(b"\0\0\x80\x3f" * 2, bytes(8), 1))
    with pytest.raises(DamagedError, match="fails its CRC check"):
        fill_into(plan_one(opened(path)), [("w", torch.zeros(1000))], Pass(1, chunk))


def test_stored_weights_replace_both_names_of_a_templates_tie():
    tied, new = torch.zeros(2, 2), torch.ones(2, 2)
    template = as_checkpoint({"net.embed.weight": tied, "net.head.weight": tied}, "template")

    def replaced(state):
        stored = plan_one(as_checkpoint(state, "stored"))
        return in_memory(plan_with_weights(stored, template, None, "stored"))

    assert all(torch.equal(tensor, new) for tensor in replaced({"head.weight": new}).values())
    with pytest.raises(MismatchError, match="has no place"):
        replaced({"embed.weight": new, "head.weight": new + 1})
