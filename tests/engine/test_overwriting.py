"""`--force` replaces an earlier result, and no byte that avgtasks did not write."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from support.layouts import files_in, layer, write_tree

import avgtasks
from avgtasks import InputError, compat
from avgtasks.search.kept_scores import KeptScores
from avgtasks.storage import downloads
from avgtasks.storage.scratch import Scratch

MANIFEST = ".avgtasks-output.json"


def model(value, **others):
    return {"model.safetensors": layer(value), "config.json": {"model_type": "bert"}, **others}


def sharded(value):
    return {
        "model-00001-of-00002.safetensors": layer(value),
        "model-00002-of-00002.safetensors": layer(value, "head"),
        "config.json": {"model_type": "gpt2"},
    }


def folders(run, files=model, values=(1, 3)):
    for step, value in enumerate(values, 1):
        write_tree(f"{run}/checkpoint-{step}", files(value))
    return run


def files(run="run", values=(1, 2, 6)):
    return write_tree(run, {f"epoch_{n}.pt": layer(v) for n, v in enumerate(values, 1)})


def value_of(path):
    return avgtasks.load_weights(path)["fc.weight"][0, 0].item()


def snapshot(root="."):
    """Each file's bytes and each link's target. A folder has None."""
    found = {}
    for parent, subfolders, names in os.walk(root):
        for path in (Path(parent, name) for name in (*subfolders, *names)):
            if path.is_symlink():
                found[path] = os.readlink(path)
            else:
                found[path] = None if path.is_dir() else path.read_bytes()
    return found


@contextlib.contextmanager
def refused(message):
    before = snapshot()
    with pytest.raises(InputError, match=message):
        yield
    assert snapshot() == before


@pytest.mark.parametrize("given", ["run", "run/*.pt", "alias"])
@pytest.mark.parametrize("output", ["run/epoch_1.pt", "alias/epoch_3.pt", "run/../same.pt"])
def test_no_checkpoint_of_an_input_folder_is_replaced_chosen_or_not(given, output):
    files()
    Path("alias").symlink_to("run")
    os.link("run/epoch_1.pt", "same.pt")
    with refused("would change the input"):
        avgtasks.average(given, output, last=2, force=True)


def test_an_average_that_is_an_input_is_not_replaced():
    files()
    for last in (1, 2, 3):
        avgtasks.average("run", f"soups/round_{last}.pt", last=last)
    for output in ("soups/round_1.pt", "soups/round_3.pt"):
        with refused("would change the input"):
            avgtasks.average("soups", output, last=2, force=True)


def test_a_result_that_an_input_links_into_is_not_replaced():
    avgtasks.average(folders("first"), "final")
    write_tree("run/checkpoint-1", model(5))
    Path("run/checkpoint-2").mkdir()
    for name in files_in("final"):
        Path("run/checkpoint-2", name).symlink_to(Path("final", name).absolute())
    with refused("would change the input"):
        avgtasks.average(["run/checkpoint-1", "run/checkpoint-2"], "final", force=True)
    with refused("would change the input"):
        avgtasks.average("run/checkpoint-1", "final", base="run/checkpoint-2", force=True)


@pytest.mark.parametrize("content", [layer(9), "notes"])
def test_a_file_that_avgtasks_did_not_write_stays(content):
    files()
    write_tree(".", {"mine.pt": content})
    with refused("not known to be avgtasks' own"):
        avgtasks.average("run", "mine.pt", force=True)


def test_an_empty_file_or_folder_has_nothing_to_lose():
    Path("empty.pt").touch()
    Path("empty").mkdir()
    avgtasks.average(files(), "empty.pt", force=True)
    avgtasks.average(folders("hf"), "empty", force=True)
    assert (value_of("empty.pt"), value_of("empty")) == (3, 2)


def test_a_link_is_neither_replaced_nor_written_through():
    avgtasks.average(files(), "v1.pt")
    Path("latest.pt").symlink_to("v1.pt")
    with refused("is a link"):
        avgtasks.average("run", "latest.pt", last=1, force=True)


def test_a_clone_with_a_model_at_its_top_stays():
    write_tree("clone", model(9) | {".git/HEAD": "mine", "train.py": "mine"})
    folders("run")
    with refused("holds other weights"):
        avgtasks.average("run", "clone", force=True)


@pytest.mark.parametrize("mine", [{}, {".git/HEAD": "a", "notes.txt": "b", "extra/more.txt": "c"}])
def test_only_the_files_of_the_earlier_result_are_replaced(mine):
    earlier = folders("a", lambda value: sharded(value) | {"extra/old.txt": "", "gone/x.txt": ""})
    avgtasks.average(earlier, "out")
    write_tree("out", mine)
    avgtasks.average(folders("b", values=(5, 7)), "out", force=True)
    assert files_in("out") == {*model(0), *mine}
    assert {name: Path("out", name).read_text() for name in mine} == mine
    assert (value_of("out"), Path("out/gone").exists()) == (6, False)
    assert sorted(os.listdir()) == ["a", "b", "out"]


@pytest.mark.parametrize(
    ("mine", "message"),
    [
        ({"config.json": {"model_type": "BERT"}}, "has changed since"),
        ({"model.safetensors": layer(8)}, "has changed since"),
        ({"README.md": "my model card"}, "not known to be avgtasks' own"),
        ({"README.md/mine.txt": "mine"}, "not known to be avgtasks' own"),
        ({"pytorch_model.bin": layer(8)}, "holds other weights"),
    ],
)
def test_a_users_file_in_the_way_of_the_result_stays(mine, message):
    avgtasks.average(folders("a"), "out")
    write_tree("out", mine)
    later = folders("b", lambda value: model(value) | {"README.md": "the trainer's"})
    with refused(message):
        avgtasks.average(later, "out", force=True)


def test_a_folder_of_other_averages_is_no_earlier_result():
    avgtasks.average(files(), "results/monday.pt")
    folders("hf")
    with refused("holds other weights"):
        avgtasks.average("hf", "results", force=True)


def test_a_folder_that_was_written_without_a_manifest_is_replaced():
    avgtasks.average(folders("a", sharded), "out")
    Path("out", MANIFEST).unlink()
    avgtasks.average(folders("b", sharded, (5, 7)), "out", force=True)
    assert (value_of("out"), Path("out", MANIFEST).exists()) == (6, True)


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_only_our_own_picture_is_replaced(suffix):
    options = {"evaluate": value_of, "best": 2, "mode": "min", "force": True}
    files()
    for _ in range(2):
        avgtasks.average("run", "out.pt", plot=f"scores.{suffix}", **options)
    Path(f"mine.{suffix}").write_text("mine")
    with refused("not known to be avgtasks' own"):
        avgtasks.average("run", "out.pt", plot=f"mine.{suffix}", **options)


def test_fairseqs_command_does_not_replace_a_checkpoint_that_it_left_out():
    write_tree("run", {f"checkpoint{n}.pt": {"model": layer(n)} for n in (1, 2, 3)})
    flags = ["--inputs", "run", "--num-epoch-checkpoints", "2", "--output"]
    for _ in range(2):
        compat._main([*flags, "run/average.pt"])
    with refused("not known to be avgtasks' own"):
        compat._main([*flags, "run/checkpoint1.pt"])


STOPPED_AT_A_RENAME = """
import itertools, os, sys
import avgtasks

count, stop_at, how = itertools.count(), int(sys.argv[1]), sys.argv[2]

def stop(event, _):
    if event == "os.rename" and next(count) == stop_at:
        if how == "kill":
            os.kill(os.getpid(), 9)
        raise KeyboardInterrupt

sys.addaudithook(stop)
avgtasks.average("b", "out", force=True)
"""


@pytest.mark.parametrize("how", ["kill", "interrupt"])
@pytest.mark.parametrize(("mine", "renames"), [({}, 2), ({"notes.txt": "mine"}, 10)])
def test_a_replacement_that_is_stopped_leaves_no_mix_and_no_remains(mine, renames, how):
    folders("a", sharded)
    folders("b", sharded, (5, 7))
    avgtasks.average("b", "new")
    avgtasks.average("a", "out")
    write_tree("out", mine)
    for stop_at in range(renames):
        before = snapshot("out")
        command = [sys.executable, "-B", "-c", STOPPED_AT_A_RENAME, str(stop_at), how]
        assert subprocess.run(command, capture_output=True).returncode != 0
        left = snapshot("out")
        new = {Path("out", path.name): data for path, data in snapshot("new").items()}
        theirs = {Path("out", name): text.encode() for name, text in mine.items()}
        if how == "interrupt":
            assert left == before
        assert theirs.items() <= left.items()
        assert left.items() <= before.items() or left.items() <= (new | theirs).items()
        avgtasks.average("a", "out", force=True)
        assert (snapshot("out"), sorted(os.listdir())) == (before, ["a", "b", "new", "out"])


def test_the_clean_up_of_the_cache_spares_what_is_not_ours(monkeypatch):
    names = ["scratch/run-7/a.pt", "scratch/avgtasks-run-1/a.pt", "downloads-1/a", "scores-1/a"]
    write_tree("cache", dict.fromkeys(names, "mine"))
    for name in names:
        os.utime(f"cache/{name}", (0, 0))
    write_tree("cache", {f"scratch/avgtasks-run-{'a' * 32}/a": "", f"downloads-1/{'a' * 64}": "x"})
    monkeypatch.setenv("AVGTASKS_CACHE_GB", "0")
    Scratch().close()
    downloads.trim()
    KeptScores("a context")
    assert files_in("cache") == set(names)


def random_tree(draw):
    """Checkpoints, links and other files. Returns what may be an input, and what an output."""
    files("run", [draw.random() for _ in range(3)])
    folders("hf", draw.choice([model, sharded]), [draw.random() for _ in range(3)])
    folders("parts", lambda v: {"a.pt": layer(v), "sub/b.pt": layer(v), "note.txt": str(v)})
    write_tree("clone", draw.choice([model(9), {}]) | {".git/HEAD": "mine", "train.py": "mine"})
    write_tree(".", {"mine.pt": layer(4), "notes.safetensors": "mine"})
    Path("alias").symlink_to(draw.choice(["run", "hf", "out"]))
    Path("link.pt").symlink_to(draw.choice(["run/epoch_1.pt", "out.pt", "nowhere.pt"]))
    os.link("run/epoch_2.pt", "hard.pt")
    inputs = "run run/*.pt hf hf/checkpoint-* parts alias mine.pt link.pt out out.pt".split()
    ours = "out out.pt out.safetensors run/out.pt hf/out".split()
    theirs = "run/epoch_1.pt alias/epoch_3.pt hard.pt link.pt mine.pt notes.safetensors".split()
    theirs += "alias clone . hf hf/checkpoint-1 parts/checkpoint-2/sub out/sub out/a.pt".split()
    return inputs, ours, theirs


def change_as_a_user(draw):
    """Add a file, a link or a folder beside a result, edit one of its files, or link to it."""
    folder = Path(draw.choice(["out", "hf/out", "clone"]))
    name = draw.choice("notes.txt config.json note.txt sub/mine.txt a.pt .git/x empty".split())
    with contextlib.suppress(OSError):
        match draw.randrange(4):
            case 0:
                (folder / name).symlink_to(Path(draw.choice(["run", "mine.pt"])).absolute())
            case 1:
                (folder / name).mkdir()
            case 2:
                Path("run/epoch_9.pt").symlink_to(Path("out.pt").absolute())
            case 3:
                (folder / name).write_text(f"mine {draw.random()}")


def test_no_byte_that_avgtasks_did_not_write_ever_changes(tmp_path, monkeypatch):
    outcomes = Counter()
    for seed in range(40):
        draw = random.Random(seed)
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        inputs, ours, theirs = random_tree(draw)
        written = {}
        for _ in range(30):
            if draw.random() < 0.3:
                change_as_a_user(draw)
            given = draw.sample(inputs, 2) if draw.random() < 0.15 else [draw.choice(inputs[:6])]
            output = draw.choice(ours if draw.random() < 0.65 else theirs)
            before, existed = snapshot(), os.path.lexists(output)
            try:
                result = avgtasks.average(given, output, last=draw.choice([None, 2]), force=True)
            except avgtasks.AvgtasksError:
                outcomes["refused"] += 1
                assert snapshot() == before, (seed, given, output)
                continue
            outcomes["replaced" if existed else "created"] += 1
            after = snapshot()
            used = [Path(each.path).resolve() for each in result.inputs]
            for path, content in before.items():
                is_input = any(path.resolve().is_relative_to(each) for each in used)
                if is_input or (path, content) not in written.items():
                    assert after.get(path, "gone") == content, (seed, given, output, path)
            written |= dict(after.items() - before.items())
            assert torch.isfinite(next(iter(avgtasks.load_weights(output).values()))).all()
        shutil.rmtree(tmp_path / str(seed))
    assert min(outcomes[kind] for kind in ("refused", "replaced", "created")) > 100, outcomes
