"""A file for each rank: FSDP's and ZeRO-3's, read as they are."""

import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support.shards import save_zero3
from support.tensors import assert_same, load, reference_mean
from torch import distributed
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import avgtasks
from avgtasks import InputError


def state(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"a.weight": (5, 3), "a.bias": (1,), "b.weight": (2, 3, 4), "c.weight": (7, 2)}
    weights = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    return weights | {"norm.running_mean": torch.randn(3, generator=generator)}


@contextmanager
def as_rank(rank, mesh):
    world_size = torch.tensor(mesh).prod().item()
    distributed.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield init_device_mesh("cpu", mesh)
    finally:
        distributed.destroy_process_group()


def save_fsdp(folder, weights, mesh, placements):
    Path(folder).mkdir(parents=True)
    ranks = torch.tensor(mesh).prod().item()
    for rank in range(ranks):
        with as_rank(rank, mesh) as devices:
            own = {}
            for key, whole in weights.items():
                axis = min(getattr(placements[-1], "dim", 0), whole.dim() - 1)
                local, places = whole, list(placements)
                if isinstance(placements[-1], Shard):
                    pieces = [*whole.chunk(mesh[-1], axis), *[whole.narrow(axis, 0, 0)] * ranks]
                    local, places[-1] = pieces[rank % mesh[-1]].clone(), Shard(axis)
                sizes = {"shape": whole.shape, "stride": whole.stride()}
                is_buffer = key.endswith("mean")
                own[key] = (
                    whole if is_buffer else DTensor.from_local(local, devices, places, **sizes)
                )
            torch.save(own, f"{folder}/model_world_size_{ranks}_rank_{rank}.pt")
            Path(f"{folder}/optim_world_size_{ranks}_rank_{rank}.pt").write_bytes(b"never read")


def test_fsdp_inputs_may_differ_in_ranks_and_placements():
    layouts = [
        ((4,), [Shard(0)]),
        ((11,), [Shard(1)]),
        ((2, 2), [Replicate(), Shard(0)]),
        ((2,), [Replicate()]),
    ]
    for step, layout in enumerate(layouts):
        save_fsdp(f"run/global_step_{step}/actor", state(step), *layout)
    result = avgtasks.average("run", "out.pt")
    assert_same(load("out.pt"), reference_mean([state(step) for step in range(4)]))
    assert ([each.step for each in result.inputs], result.notices) == ([0, 1, 2, 3], ())


@pytest.mark.parametrize(
    ("mesh", "placements"), [((2,), [Partial()]), ((2, 2), [Shard(0), Replicate()])]
)
def test_an_unknown_placement_is_refused(mesh, placements):
    save_fsdp("actor", {"a.weight": torch.ones(4, 4)}, mesh, placements)
    with pytest.raises(InputError, match="'a.weight' has the placements"):
        avgtasks.load_weights("actor")


def test_ranks_that_repeat_a_piece_are_not_joined():
    Path("actor").mkdir()
    for rank in range(4):  # as with sequence parallelism, which the placements do not show
        with as_rank(rank // 2, (2,)) as devices:
            piece = DTensor.from_local(torch.full((1, 2), rank // 2.0), devices, [Shard(0)])
            torch.save({"a.weight": piece}, f"actor/model_world_size_4_rank_{rank}.pt")
    with pytest.raises(InputError, match="pieces of 'a.weight' are not in order"):
        avgtasks.load_weights("actor")


def test_a_missing_rank_is_refused():
    save_fsdp("fsdp", state(0), (3,), [Shard(0)])
    save_zero3("zero", state(0), 3)
    for path in (
        "fsdp/model_world_size_3_rank_2.pt",
        "zero/zero_pp_rank_2_mp_rank_00_optim_states.pt",
    ):
        Path(path).unlink()
        with pytest.raises(InputError, match=f"lacks {Path(path).name}, one of 3"):
            avgtasks.load_weights(Path(path).parent)


def test_an_actor_beside_a_critic_is_chosen_by_section():
    for step in (1, 2):
        save_fsdp(f"run/global_step_{step}/actor", state(step), (2,), [Shard(0)])
        save_fsdp(f"run/global_step_{step}/critic", state(-step), (2,), [Shard(0)])
    result = avgtasks.average("run", None, section="actor")
    assert_same(result.state_dict, reference_mean([state(1), state(2)]))


def test_zero3_with_frozen_shared_and_buffers_on_any_number_of_ranks():
    states = [own | {"head.weight": own["a.weight"]} for own in map(state, range(3))]
    parts = {
        "frozen": ["c.weight"],
        "buffers": ["norm.running_mean"],
        "shared": {"head.weight": "a.weight"},
    }
    for step, (ranks, prefix) in enumerate(((1, ""), (4, "bf16_"), (11, ""))):
        save_zero3(f"run/global_step{step}", states[step], ranks, prefix=prefix, **parts)
    assert avgtasks.average("run", "out.pt").notices == ()
    result = load("out.pt")
    assert_same(result, reference_mean(states))
    assert result["head.weight"].data_ptr() == result["a.weight"].data_ptr()


@pytest.mark.parametrize(("record", "is_weights"), [("data/0", False), ("data/4", True)])
def test_zero3_checks_the_weights_and_never_reads_adams_moments(record, is_weights):
    save_zero3("zero", state(0), 2)
    path = Path("zero/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith(record))
        with archive.open(name) as member:
            start = member._orig_compress_start
    data = bytearray(path.read_bytes())
    data[start] ^= 1
    path.write_bytes(data)
    if is_weights:
        with pytest.raises(InputError, match="damaged"):
            avgtasks.load_weights("zero")
    else:
        assert_same(avgtasks.load_weights("zero"), state(0))
