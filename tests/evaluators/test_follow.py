"""`avgtasks follow` on a folder, without a server. A checkpoint's score is its one value."""

import itertools
import json
import math
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.layouts import MOMENTS, files_in, layer, opened, write_tree
from support.series import save
from support.servers import BIN, Process, wait_for
from support.shards import save_zero3
from support.tensors import assert_identical, load

import avgtasks

# It needs no torch, so that it starts at once.
EVALUATOR = """
import os, struct, sys, time, zipfile
archive = zipfile.ZipFile(sys.argv[1])
data = archive.read(next(name for name in archive.namelist() if name.endswith("data/0")))
(value,) = struct.unpack_from("f", data)
print(value, file=open("scored", "a"))
while os.path.exists("wait"):
    time.sleep(0.02)
if os.path.exists(f"fail-{value:g}"):
    sys.exit("out of memory")
print(value)
"""
SCORING = "--evaluate", f"{sys.executable} -S score.py {{path}}", "--metric", "loss"


@pytest.fixture(autouse=True)
def evaluator():
    Path("score.py").write_text(EVALUATOR)


@pytest.fixture
def once(cli):
    def follow(*options, source="run", windows="3", status=0):
        flags = "--keep", "kept", "--windows", windows, "--once", "--json"
        done = cli("follow", source, *flags, *options)
        assert done.status == status, done.err
        return done.err if status else json.loads(done.out)

    return follow


def train(*steps, limit=2, offset=0, start=0):
    """Save these steps, each worth its number plus `offset`, and keep the last `limit` files."""
    for step in steps:
        save(f"run/ckpt_{step}.pt", step + offset, time=start + step, optimizer=MOMENTS, step=step)
        files = sorted(Path("run").iterdir(), key=lambda file: int(file.stem[5:]))
        for old in files[:-limit]:
            old.unlink()


def curve(followed, window):
    return {p["step"]: p["score"] for p in followed["points"] if p["window"] == window}


def kept():
    return sorted(name for name in os.listdir("kept") if not name.startswith("."))


def scored():
    return (
        [float(line) for line in Path("scored").read_text().split()]
        if Path("scored").exists()
        else []
    )


def test_windows_reach_back_past_what_the_trainer_has_deleted(once):
    for step in range(10, 60, 10):
        train(step)
        followed = once(*SCORING, windows="2,4")
    assert curve(followed, 1) == {step: step for step in range(10, 60, 10)}
    assert curve(followed, 2) == {20: 15, 30: 25, 40: 35, 50: 45}
    assert curve(followed, 4) == {40: 25, 50: 35}
    assert (len(scored()), followed["notices"]) == (len(followed["points"]), [])

    assert kept() == ["step_20.pt", "step_30.pt", "step_40.pt", "step_50.pt"]
    assert load("kept/step_20.pt").keys() == {"model", "step"}
    result = avgtasks.average("kept", None, last=3)
    assert (result.state_dict["fc.weight"][0, 0], result.notices) == (40, ())


def test_a_finished_run_gets_its_whole_curve_newest_first(once):
    train(*range(1, 7), limit=9)
    followed = once(*SCORING, "--plot", "curves.svg")
    assert curve(followed, 3) == {3: 2, 4: 3, 5: 4, 6: 5}
    assert scored()[:4] == [6, 5, 5, 4]
    assert len(kept()) == 3
    assert "last 3" in Path("curves.svg").read_text()
    assert once(*SCORING, "--plot", "curves.svg") == followed
    assert len(scored()) == 10


def test_another_evaluators_scores_are_not_mixed_in(once):
    for step in (1, 2, 3, 4):
        train(step, limit=1)
        once(*SCORING, windows="2")
    followed = once("--evaluate", "sh -c 'echo 7' {path}", "--metric", "loss", windows="2")
    assert (curve(followed, 1), curve(followed, 2)) == ({3: 7, 4: 7}, {4: 7})
    assert "no score at step 1, 2, 3" in followed["notices"][0]


def test_a_missed_save_is_reported(once):
    train(10, 20)
    once()
    train(30, 40, 50, 60)
    assert "Missed step 30, 40," in once()["notices"][0]
    train(40, limit=9, start=1000)  # a slow upload, and no resume
    assert (once()["notices"], kept()) == ([], ["step_20.pt", "step_50.pt", "step_60.pt"])


@pytest.mark.parametrize("trainer_deletes_later_saves", [False, True])
def test_a_resume_from_an_earlier_step_replaces_what_came_after(once, trainer_deletes_later_saves):
    train(10, 20, 30, 40, limit=9)
    once(*SCORING, windows="4")
    if trainer_deletes_later_saves:
        os.remove("run/ckpt_40.pt")
    train(30, limit=9, offset=100, start=1000)
    followed = once(*SCORING, windows="4")
    assert (curve(followed, 1), curve(followed, 4)) == ({10: 10, 20: 20, 30: 130}, {})
    assert "went back from step 40 to 30" in followed["notices"][0]
    assert kept() == ["step_10.pt", "step_20.pt", "step_30.pt"]
    assert once(*SCORING, windows="4")["points"] == followed["points"]

    train(40, limit=9, offset=100, start=1000)
    assert curve(once(*SCORING, windows="4"), 4) == {40: (10 + 20 + 130 + 140) / 4}


def test_saves_that_a_resume_left_before_the_first_look_are_not_followed(once):
    train(10, 20, 30, 40, limit=9)
    train(30, limit=9, offset=100, start=1000)
    assert curve(once(*SCORING), 1) == {10: 10, 20: 20, 30: 130}


def test_a_file_that_was_only_touched_is_no_resume(once):
    train(10, 20, 30, limit=9)
    before = once(*SCORING)
    Path("run/ckpt_20.pt").touch()
    assert once(*SCORING) == before


@pytest.mark.parametrize("name", ["run/latest.pt", "run/resnet50.pt"])
@pytest.mark.parametrize("source", ["run", None])
def test_one_file_that_is_overwritten(once, name, source):
    for step in (1, 2, 3):
        save(name, step, global_step=100 * step)
        followed = once(*SCORING, source=source or name)
    assert curve(followed, 3) == {300: 2}


def test_steps_keep_one_unit_whether_one_file_is_there_or_two(once):
    for epoch in (1, 2, 3):
        save(f"run/model_{epoch}.pt", epoch, epoch=epoch, step=100 * epoch)
        once(*SCORING)
        Path(f"run/model_{epoch - 1}.pt").unlink(missing_ok=True)
        followed = once(*SCORING)
    assert (curve(followed, 3), followed["notices"]) == ({300: 2}, [])


def test_a_final_model_is_no_further_save_once_the_others_are_gone(once):
    for epoch in (1, 2):
        save(f"run/epoch_{epoch}.pt", epoch, step=100 * epoch)
    save("run/final.pt", 2, step=200)
    before = once(*SCORING)
    for epoch in (1, 2):
        os.remove(f"run/epoch_{epoch}.pt")
    assert (once(*SCORING), before["notices"]) == (before, [])


def test_a_save_that_is_rewritten_shard_by_shard_is_never_kept_half_new(once):
    def write(step, shard, value, time):
        files = {"config.json": {}} if shard == 1 else {}
        files[f"model-0000{shard}-of-00002.safetensors"] = layer(value, f"fc{shard}")
        write_tree(f"run/checkpoint-{step}", files)
        for name in files:
            os.utime(f"run/checkpoint-{step}/{name}", (time, time))

    for time, (step, shard) in enumerate(itertools.product((10, 20, 30), (1, 2)), 100):
        write(step, shard, step, time)
    for time, (step, shard) in enumerate(itertools.product((20, 30), (1, 2)), 200):
        once()
        for copy in kept():
            first, second = avgtasks.load_weights(f"kept/{copy}").values()
            assert first.equal(second)
        write(step, shard, 1000 + step, time)
    once()
    assert avgtasks.average("kept", None, last=2).state_dict["fc2.weight"][0, 0] == 1025


def test_a_save_without_a_step_is_refused(once):
    save("run/latest.pt", 1)
    assert "no step in the name or the header" in once(status=2)


def test_a_save_that_is_being_written_is_left_for_later(once):
    train(1, 2)
    save("whole.pt", 3, step=3)
    Path("run/ckpt_3.pt").write_bytes(Path("whole.pt").read_bytes()[:300])
    followed = once(*SCORING)
    assert (list(curve(followed, 1)), followed["notices"]) == ([1, 2], [])
    shutil.copy("whole.pt", "run/ckpt_3.pt")
    assert curve(once(*SCORING), 3) == {3: 2}


def test_a_first_save_is_copied_again_once_it_has_all_of_its_files(once):
    write_tree("run/checkpoint-5", {"config.json": {}, "model.safetensors": layer(1)})
    once()
    write_tree("run/checkpoint-5", {"tokenizer.json": {}, "optimizer.pt": MOMENTS})
    once()
    assert files_in("kept/step_5") == {"config.json", "model.safetensors", "tokenizer.json"}


def test_a_diverged_save_spoils_only_its_own_windows(once):
    train(1, 2, 3, 4, limit=9)
    save("run/ckpt_2.pt", math.nan, time=2, step=2)
    followed = once(*SCORING, windows="2")
    assert curve(followed, 2) == {2: None, 3: None, 4: 3.5}


BIG_MOMENTS = {"state": {0: {"exp_avg": torch.ones(50_000)}}, "param_groups": [{"params": [0]}]}
LAYOUTS = {
    "torch": lambda step: {f"e_{step}.pt": {"net": layer(step), "optim": BIG_MOMENTS}},
    "lightning": lambda step: {
        f"epoch=0-step={step}.ckpt": {
            "state_dict": layer(step),
            "optimizer_states": [BIG_MOMENTS],
            "hyper_parameters": {"width": 2},
        }
    },
    "safetensors": lambda step: {f"model_{step}.safetensors": layer(step)},
    "parts": lambda step: {
        f"step_{step}/generator.pt": {"model": layer(step), "optimizer": BIG_MOMENTS},
        f"step_{step}/critic.pt": layer(step + 1),
        f"step_{step}/optimizer.pt": BIG_MOMENTS,
    },
    "shards": lambda step: {
        f"checkpoint-{step}/config.json": {},
        f"checkpoint-{step}/model-00001-of-00002.safetensors": layer(step),
        f"checkpoint-{step}/model-00002-of-00002.safetensors": layer(step, "head"),
        f"checkpoint-{step}/optimizer.pt": BIG_MOMENTS,
    },
    "distributed": lambda step: {
        f"step-{step}/": {
            "model": layer(step),
            "optimizer": {"state": {"fc": BIG_MOMENTS["state"][0]}},
        }
    },
    "zero3": None,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_has_the_format_and_the_weights_but_no_optimizer(once, layout):
    for step in (1, 3):
        if layout == "zero3":
            save_zero3(f"run/global_step{step}", layer(step) | layer(step, "head"), ranks=2)
        else:
            write_tree("run", LAYOUTS[layout](step))
    once()
    files = [file for file in Path("kept").rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) < 50_000
    assert not any(b"exp_avg" in file.read_bytes() for file in files if file.name != ".metadata")
    original, copy = (avgtasks.average(folder, None) for folder in ("run", "kept"))
    assert_identical(copy.state_dict, original.state_dict)
    own, theirs = (opened(result.inputs[0].path) for result in (copy, original))
    assert (own.format, own.is_average) == (theirs.format, False)
    if layout == "distributed":
        dcp.load(loaded := {"model": layer(0)}, checkpoint_id="kept/step_3", no_dist=True)
        assert_identical(loaded["model"], layer(3))


def test_only_its_own_copies_are_ever_deleted(once):
    write_tree("kept", {"step_1.pt": layer(9)})
    train(1)
    assert "no record of this training" in once(status=2)

    shutil.rmtree("kept")
    write_tree("kept", {"notes.txt": "mine"})
    once(windows="1")
    save("kept/step_1.pt", 9, size=30)
    train(2)
    assert "is not deleted" in once(windows="1")["notices"][0]
    assert kept() == ["notes.txt", "step_1.pt", "step_2.pt"]

    save("other/ckpt_1.pt", 1)
    assert "another training" in once(source="other", status=2)
    Path("mine.png").write_text("mine")
    assert "not known to be avgtasks' own" in once(*SCORING, "--plot", "mine.png", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --keep run/kept --windows 2", "beside its folder"),
        ("run --keep kept --windows 0,4", "such as 4,8,16"),
        ("run --keep kept", "Add --keep DIR"),
        ("rnu --keep kept --windows 2", "rnu does not exist"),
        ("run --keep kept --windows 2 --plot a.png", "--plot needs --evaluate"),
        ("run --keep s3://b/kept --windows 2", "a folder on this machine"),
        ("recipe.yaml --keep kept", "Remove --keep"),
    ],
)
def test_refusals(cli, arguments, message):
    train(1, 2)
    done = cli("follow", *arguments.split(), "--once")
    assert (done.status, message in done.err) == (2, True), done.err
    assert sorted(os.listdir("run")) == ["ckpt_1.pt", "ckpt_2.pt"]


def test_copying_waits_neither_for_the_evaluator_nor_for_its_failure(once, tmp_path):
    Path("wait").touch()
    Path("fail-1").touch()
    command = [BIN / "avgtasks", "follow", "run", "--keep", "kept", "--windows", "4", *SCORING]
    with Process(command, tmp_path) as follower:
        for step in (1, 2, 3, 4):
            train(step, limit=1)
            wait_for(Path(f"kept/step_{step}.pt").exists, "the copy")
            wait_for(scored, "the evaluator")
        assert "Another `avgtasks follow`" in once(status=2)
        Path("wait").unlink()
        wait_for(lambda: len(scored()) == 5, "the scores")
        assert scored() == [1, 4, 2.5, 3, 2]
        follower.child.send_signal(signal.SIGINT)
        assert follower.child.wait() == 128 + signal.SIGINT
    assert "out of memory" in follower.log.read_text()
    assert "out of memory" in once(*SCORING, windows="4", status=2)
    Path("fail-1").unlink()
    assert list(curve(once(*SCORING, windows="4"), 1)) == [1, 2, 3, 4]


def test_a_narrower_window_deletes_no_copy(once):
    train(1, 2, 3, limit=3)
    once()
    train(4)
    assert "Add 3 to the windows" in once(windows="2", status=2)
    assert kept() == ["step_1.pt", "step_2.pt", "step_3.pt"]
    os.remove("kept/step_1.pt")
    once(windows="2")
    assert kept() == ["step_3.pt", "step_4.pt"]
