"""What every output has in common: our mark, a name that fits it, and a bounded size."""

import zipfile
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support.layouts import files_in, layer, opened, two_trees, write_tree
from support.tensors import assert_identical, load, save_all

import avgtasks
from avgtasks import InputError
from avgtasks.formats.torch_write import add_mark


@pytest.mark.parametrize(
    ("files", "output", "options"),
    [
        (["net.pt"], "out.pt", {}),
        (["net.pt"], "out.pt", {"weights_only": True}),
        (["net.pt"], "out.safetensors", {}),
        (["net.pt", "sub/head.safetensors", "more/"], "out", {}),
        (["model-00001-of-00002.bin", "model-00002-of-00002.bin"], "out", {}),
    ],
)
def test_outputs_are_marked_and_the_same_each_time(files, output, options):
    inputs = two_trees(lambda v: {name: layer(v, f"fc{n}") for n, name in enumerate(files)})
    for folder in ("first", "second"):
        avgtasks.average(inputs, f"{folder}/{output}", **options)
    assert opened(f"first/{output}").is_average
    assert not opened("step_3").is_average
    for name in files_in("first"):
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()


def test_a_model_that_is_saved_again_is_not_marked():
    inputs = save_all([{"model": layer(value)} for value in (1, 3)])
    avgtasks.average(inputs, "out.pt")
    torch.save(torch.load("out.pt", mmap=True, weights_only=True), "trained.pt")
    assert not opened("trained.pt").is_average

    avgtasks.average(inputs, "out.safetensors")
    with safe_open("out.safetensors", "pt") as file:
        save_file(load("out.safetensors"), "trained.safetensors", file.metadata())
    assert not opened("trained.safetensors").is_average

    write_tree("tree", {"frozen.pt": Path("out.pt").read_bytes(), "trained.pt": layer(5)})
    assert not opened("tree").is_average


def test_torchs_own_zips_can_be_marked():
    model, example = torch.nn.Linear(2, 2), torch.ones(3, 2)
    torch.save(model, "model.pth")
    torch.export.save(torch.export.export(model, (example,)), "model.pt2")
    for path in map(Path, ("model.pth", "model.pt2")):
        assert not opened(path).is_average
        add_mark(path)
        assert opened(path).is_average
    for loaded in (load("model.pth"), torch.export.load("model.pt2").module()):
        assert torch.equal(loaded(example), model(example))


def test_records_that_a_trainer_added_are_kept():
    inputs = save_all([layer(1), layer(3)])
    for path in inputs:
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(f"{path.stem}/extra/größe.json", path.name)
            archive.writestr(f"{path.stem}/ema.pt", path.name * 50, zipfile.ZIP_DEFLATED)
    result = avgtasks.average(inputs, "out.pt")
    assert result.notices == ("Not taken for weights, so not averaged: ema.pt.",)
    assert_identical(load("out.pt"), layer(2))
    with zipfile.ZipFile("out.pt") as archive:
        assert archive.read("archive/extra/größe.json") == b"epoch_1.pt"
        assert archive.read("archive/ema.pt") == b"epoch_1.pt" * 50


@pytest.mark.parametrize("suffix", ["nemo", "h5", "npz", "tar.gz", "ONNX", "pt2", "json", "pt.zst"])
def test_a_name_that_means_another_format(suffix):
    with pytest.raises(InputError, match="cannot be written"):
        avgtasks.average(save_all([layer(1), layer(3)]), f"out.{suffix}")


@pytest.mark.parametrize(("given", "written"), [("pt", "tar"), ("pt", "pkl"), ("h5", "h5")])
def test_names_that_projects_give_torch_files(given, written):
    avgtasks.average(save_all([layer(1), layer(3)], f"epoch_{{}}.{given}"), f"out.{written}")
    assert_identical(load(f"out.{written}"), layer(2))


@pytest.mark.parametrize(
    "view",
    [
        lambda n, shared: torch.ones(1).expand(2**27),
        lambda n, shared: shared[:1].expand(2**27),
        lambda n, shared: shared[n:],
    ],
)
def test_views_are_limited_together(view):
    shared = torch.ones(2**19)
    count = 20 if view(0, shared).numel() > len(shared) else 600
    torch.save({f"w{n}": view(n, shared) for n in range(count)}, "small.pt")
    with pytest.raises(InputError, match="broadcast tensors is over the limit"):
        opened("small.pt")


def test_ties_do_not_count_against_that_limit():
    torch.save(dict.fromkeys(map(str, range(600)), torch.ones(2**19)), "tied.pt")
    assert len(opened("tied.pt").sections[()]) == 600
