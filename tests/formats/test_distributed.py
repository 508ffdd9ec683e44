"""Distributed checkpoints as torch's other writers save them, and as parts of a tree."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.layouts import layer, opened, two_trees
from support.tensors import assert_identical, assert_same, load, random_states, reference_mean
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

import avgtasks
from avgtasks import InputError
from avgtasks.errors import DamagedError

pytestmark = pytest.mark.filterwarnings("ignore")
WRITERS = {
    "no collectives": lambda path: {"checkpoint_id": path, "use_collectives": False},
    "safetensors": lambda path: {
        "storage_writer": dcp.FileSystemWriter(
            path, serialization_format=SerializationFormat.SAFETENSORS
        )
    },
    "hub": lambda path: {"storage_writer": dcp.HuggingFaceStorageWriter(path)},
    "hub, by rank": lambda path: {
        "storage_writer": dcp.HuggingFaceStorageWriter(path, save_distributed=True)
    },
    "hub, consolidated": lambda path: {
        "storage_writer": dcp.HuggingFaceStorageWriter(
            path, save_distributed=True, enable_consolidation=True
        )
    },
}


@pytest.mark.parametrize("writer", WRITERS)
def test_torchs_other_ways_to_save(writer):
    states = random_states()
    for step, state in enumerate(states):
        counter = {} if "hub" in writer else {"step": step}
        dcp.save(state | counter, no_dist=True, **WRITERS[writer](f"run/step_{step}"))
    avgtasks.average("run", "out.pt")
    assert_same(load("out.pt"), reference_mean(states))


class OneRow(dcp.DefaultSavePlanner):
    """Saves what one rank would have: a row of `fc.weight`, and the whole of the rest."""

    def __init__(self, rank):
        super().__init__()
        self.corner = torch.Size([rank, 0])

    def create_local_plan(self):
        whole, *others = super().create_local_plan().items
        chunk = ChunkStorageMetadata(self.corner, torch.Size([1, 2]))
        data = TensorWriteData(chunk, whole.tensor_data.properties, whole.tensor_data.size)
        row = WriteItem(MetadataIndex("fc.weight", self.corner), WriteItemType.SHARD, None, data)
        self.plan = SavePlan([row, *others], planner_data=self.mappings)
        return self.plan

    def resolve_data(self, item):
        tensor = self.state_dict[item.index.fqn]
        return tensor[self.corner[0]][None].clone() if item.type == WriteItemType.SHARD else tensor


class WriterOfRank(dcp.FileSystemWriter):
    def __init__(self, path, rank):
        super().__init__(path)
        self.own_rank = rank

    def set_up_storage_writer(self, is_coordinator, *args, **kwargs):
        super().set_up_storage_writer(is_coordinator, rank=self.own_rank, use_collectives=False)


def save_by_rank(path, states):
    for rank, state in enumerate(states):
        writer, planner = WriterOfRank(path, rank), OneRow(rank)
        dcp.save(state, storage_writer=writer, planner=planner, no_dist=True, use_collectives=False)


def test_ranks_that_each_wrote_their_own_metadata():
    (state,) = random_states(1, shapes={"fc.weight": (2, 2), "norm.weight": (3,)})
    save_by_rank("sound", [state, state])
    assert_identical(avgtasks.load_weights("sound"), state)

    shutil.copytree("sound", "unfinished")
    Path("unfinished/__1.metadata").unlink()
    with pytest.raises(DamagedError, match=r"no __1\.metadata"):
        avgtasks.load_weights("unfinished")

    save_by_rank("rivals", [state, state | {"norm.weight": torch.zeros(3)}])
    with pytest.raises(InputError, match=r"ranks differ in 'norm\.weight'"):
        avgtasks.load_weights("rivals")


@pytest.mark.parametrize("dtype", ["same", "bfloat16"])
def test_torch_loads_a_distributed_part_of_a_folder_output(dtype):
    def saved(weight, step):
        moments = {"state": {"fc.weight": {"exp_avg": torch.full((3,), float(step))}}}
        scale = {"scale": torch.tensor(float(weight))}
        return {"model": layer(weight) | scale, "optimizer": moments, "step": step}

    inputs = two_trees(lambda v: {"weights/": saved(v, v), "context/model.yaml": f"at: {v}"})
    avgtasks.average(inputs, "out", dtype=dtype)
    state = saved(0, 0)
    dcp.load(state, checkpoint_id="out/weights", no_dist=True)
    assert_identical(state, saved(2, 3))
    assert Path("out/context/model.yaml").read_text() == "at: 3"
    assert opened("out").is_average
    assert not opened("step_3").is_average
    assert avgtasks.load_weights("out")["fc.weight"].mean() == 2
