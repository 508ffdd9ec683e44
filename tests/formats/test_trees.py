"""A checkpoint that is a tree of files: what is averaged, copied, left out and refused."""

import os
import pickle
import resource
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from support.layouts import MOMENTS, files_in, layer, opened, two_trees, write_tree
from support.tensors import assert_identical, load

import avgtasks
from avgtasks import InputError
from avgtasks.engine import loop, outputs
from avgtasks.engine.plan import validate
from avgtasks.errors import DamagedError, MismatchError
from avgtasks.settings.options import Options

ONNX = b"\x08\x07\x12\x07pytorch" * 20


def model_with_head(value):
    return {
        "config.json": {"model_type": "root"},
        "model.safetensors": layer(value),
        "head/config.json": {"model_type": "head"},
        "head/pytorch_model.bin": layer(10 * value),
    }


def test_each_weight_file_is_averaged_against_its_like_and_the_rest_is_copied():
    def files(value):
        return {
            "model.safetensors": layer(value),
            "deep/er/critic.pt": {"model": layer(10 * value), "epoch": value},
            "deep/er/weights.params": layer(100 * value),
            "deep/notes/today.txt": f"notes of {value}",
            "counter.ckpt": str(value),
            "settings.pt": pickle.dumps({"seen": list(range(30)), "at": value}),
            "order.pt": {"indices": torch.arange(3) + value},
            "optimizer.bin": MOMENTS,
        }

    result = avgtasks.average(two_trees(files), "out")
    assert files_in("out") == set(files(3))
    assert_identical(load("out/model.safetensors"), layer(2))
    assert_identical(load("out/deep/er/weights.params"), layer(200))
    assert_identical(load("out/deep/er/critic.pt"), {"model": layer(20), "epoch": 3})
    for name in list(files(3))[3:]:
        assert Path("out", name).read_bytes() == Path("step_3", name).read_bytes()
    assert result.notices == ("Not taken for weights, so not averaged: order.pt.",)


def test_each_part_keeps_its_own_description():
    more = {"b/adapter_config.json": {"r": 4}, "b/adapter_model.bin": layer(1), "b/vocab.txt": "b"}
    tree = opened(write_tree("tree", model_with_head(1) | more))
    assert tree.config == tree.parts[""].config == {"model_type": "root"}
    assert tree.parts["head"].config == {"model_type": "head"}
    assert (tree.adapter_config, tree.parts["b"].adapter_config) == (None, {"r": 4})
    assert "vocab.txt" in tree.parts["b"].sidecars


def test_one_file_gets_the_top_model_and_names_the_other_parts():
    inputs = two_trees(model_with_head)
    (notice,) = avgtasks.average(inputs, "out.safetensors").notices
    assert "lacks head" in notice
    assert_identical(load("out.safetensors"), layer(2))
    avgtasks.average(inputs, "head.pt", section="head")
    assert_identical(load("head.pt"), layer(20))
    assert_identical(avgtasks.load_weights("step_3"), layer(3))


def test_a_part_named_like_a_layer_of_the_top_model():
    def files(value):
        head = {"weight": torch.full((2, 2), 10.0 * value)}
        return {"config.json": {}, "model.safetensors": layer(value), "fc.pt": head}

    inputs = two_trees(files)
    avgtasks.average(inputs, "out")
    assert load("out/fc.pt")["weight"].unique().tolist() == [20]
    assert_identical(avgtasks.load_weights("out"), layer(2))


def test_a_lone_nested_file_gives_its_tree_or_itself():
    inputs = two_trees(lambda value: {"a/b/model.pt": {"model": layer(value), "step": value}})
    for output, file in (("out", "out/a/b/model.pt"), ("out.pt", "out.pt"), ("a.avg", "a.avg")):
        avgtasks.average(inputs, output)
        assert_identical(load(file), {"model": layer(2), "step": 3})
    assert_identical(avgtasks.load_weights("out"), layer(2))


def test_stale_copies_are_left_out_and_named():
    stale = ["pytorch_model.bin", "onnx/model.onnx", "traced.pt", "tf_model.h5", "model.pt.tmp"]
    stale.append("openvino_model.bin")
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save_to_buffer()

    def files(value):
        contents = [layer(value), ONNX, traced, b"\x89HDF\r\n" * 20, b"PK\3\4", bytes(600) + ONNX]
        copies = dict(zip(stale, contents, strict=True)) | {"original/a.pth": layer(value)}
        return {"config.json": {}, "model.safetensors": layer(value)} | copies

    result = avgtasks.average(two_trees(files), "out")
    assert files_in("out") == {"config.json", "model.safetensors"}
    assert {skip.uri.partition("/")[2] for skip in result.skipped} == {*stale, "original/"}


def test_copied_files_that_could_be_weights_are_named():
    others = {
        "prompt.pt": torch.ones(3),
        "params.pkl": pickle.dumps({"w": np.ones(30)}),
        "variables.data-0": bytes(range(200)),
    }
    (notice,) = avgtasks.average(two_trees(lambda v: {"net.pt": layer(v)} | others), "out").notices
    assert files_in("out") == {"net.pt", *others}
    assert all(name in notice for name in others)


@pytest.mark.parametrize("name", ["second.pt", "second.bin", "sub/second.safetensors"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:2],
        lambda data: data[:-9],
        lambda data: bytes(len(data)),
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: b"<!DOCTYPE html><html>403</html>",
    ],
)
@pytest.mark.parametrize("top", [{}, {"config.json": {}}])
def test_a_broken_weight_file_is_never_copied_or_dropped(name, spoil, top):
    path = Path(write_tree("tree", top | {"model.safetensors": layer(1), name: layer(2)}), name)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match="second"):
        opened("tree")


@pytest.mark.parametrize("richer", ["step_1", "step_3"])
def test_trees_whose_weight_paths_differ(richer):
    inputs = two_trees(lambda value: {"config.json": {}, "model.safetensors": layer(value)})
    write_tree(richer, {"extra/head.pt": layer(5)})
    with pytest.raises(MismatchError, match=f"{richer} has weights in extra/head.pt"):
        avgtasks.average(inputs, "out")
    notices = avgtasks.average(inputs, "out", keys="common").notices
    assert any("extra.head.fc.weight" in notice for notice in notices)
    assert_identical(load("out/model.safetensors"), layer(2))


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("mp_rank_00_00{}/model.pt", (0, 1)),
        ("consolidated.0{}.pth", (0, 1)),
        ("stage_{}.pt", (0, 1)),
        ("model_tp{}.pt", (1, 2)),
        ("layer_0{}-model_00-model_states.pt", (1, 3)),
    ],
)
def test_shards_give_a_folder_but_never_one_file(name, ranks):
    inputs = two_trees(lambda v: {name.format(rank): layer(v + 10 * rank) for rank in ranks})
    for output in ("out.pt", "out.safetensors"):
        with pytest.raises(InputError, match="per-rank shards"):
            avgtasks.average(inputs, output)
    avgtasks.average(inputs, "out")
    for rank in ranks:
        assert_identical(load(f"out/{name.format(rank)}"), layer(2 + 10 * rank))
    with pytest.raises(InputError, match="per-rank shards"):
        avgtasks.load_weights("out")


def test_one_part_in_two_formats():
    inputs = two_trees(lambda value: {"net.pt": layer(value), "net.safetensors": layer(value)})
    with pytest.raises(InputError, match="a part twice"):
        avgtasks.average(inputs, "out.pt")
    avgtasks.average(inputs, "out")
    assert_identical(load("out/net.pt"), layer(2))
    assert_identical(load("out/net.safetensors"), layer(2))


@pytest.mark.parametrize("base", ["model", "tuned"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_whole_set_of_shards_needs_no_index(base, count):
    def files(value):
        numbers = range(1, count + 1)
        return {f"{base}-{n:05}-of-{count:05}.bin": layer(value, f"fc{n}") for n in numbers}

    avgtasks.average(two_trees(files), "out.pt")
    expected = {key: value for shard in files(2).values() for key, value in shard.items()}
    assert_identical(load("out.pt"), expected)


@pytest.mark.parametrize("base", ["model", "tuned"])
def test_part_of_a_set_of_shards_is_damaged(base):
    with pytest.raises(DamagedError, match="only 1 of the shards"):
        opened(write_tree("tree", {f"{base}-00001-of-00002.safetensors": layer(1)}))


def test_links_that_lead_round_are_not_followed():
    inputs = two_trees(lambda value: {"a/net.pt": layer(value), "b/note.txt": "", "c/note.txt": ""})
    for root in inputs:
        links = {"up": "..", "a/top": "..", "itself": "itself", "b/c": "../c", "c/b": "../b"}
        for name, target in (links | {"twin": "a"}).items():
            os.symlink(target, f"{root}/{name}")
    avgtasks.average(inputs, "out")
    assert {name for name in files_in("out") if ".pt" in name} == {"a/net.pt", "twin/net.pt"}
    assert_identical(load("out/twin/net.pt"), layer(2))


def test_more_pictures_than_a_process_may_have_open():
    inputs = two_trees(lambda value: {"net.pt": layer(value)})
    write_tree("step_3", {f"samples/{number}.png": b"\x89PNG" for number in range(400)})
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The files that are read stay in a pool, whose size followed the limit at the start.
    room = max(map(int, os.listdir("/dev/fd"))) + 512
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(room, before[0]), before[1]))
    try:
        avgtasks.average(inputs, "out")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert files_in("out") == files_in("step_3")


def test_a_workers_share_may_be_entries_of_any_part():
    plan = validate(list(map(opened, two_trees(model_with_head))), Options(device="cpu"))
    outputs.write(plan.only(["head.fc.weight"]), Path("share.pt"), "entries", loop.Pass())
    assert_identical(load("share.pt"), layer(20, "head.fc"))
