"""A trainer deletes a checkpoint while an average is using it."""

import shutil
from pathlib import Path

import pytest
from support.layouts import files_in, layer, write_tree
from support.tensors import load

import avgtasks
from avgtasks.storage import disk


@pytest.fixture(autouse=True)
def run():
    for step, value in ((50, 1), (100, 2), (150, 6)):
        files = {"config.json": {}, "tokenizer.json": {}, "model.safetensors": layer(value)}
        write_tree(f"run/checkpoint-{step}", files)


def search_while_deleting(*steps):
    def distance_from_three(path):
        for step in steps:
            shutil.rmtree(f"run/checkpoint-{step}", ignore_errors=True)
        return abs(load(path / "model.safetensors")["fc.weight"][0, 0].item() - 3)

    return avgtasks.average(
        "run", "out", search="window", evaluate=distance_from_three, metric="loss"
    )


def test_files_on_a_disk_are_held_open():
    result = search_while_deleting(50, 100, 150)
    assert (len(result.inputs), list(Path("run").iterdir())) == (3, [])
    assert load("out/model.safetensors")["fc.weight"][0, 0] == 3
    assert files_in("out") == {"config.json", "tokenizer.json", "model.safetensors"}


def test_one_that_cannot_be_held_is_left_out(monkeypatch):
    monkeypatch.setattr(disk, "_MOST_HELD", 0)
    result = search_while_deleting(50)
    assert "deleted while in use: run/checkpoint-50" in result.notices[0]
    assert 50 not in [used.step for used in result.inputs]
