import json
import os
from glob import glob
from pathlib import Path

import pytest
import torch
from support.layouts import files_in
from support.series import offered, planned, reasons, save, save_in_order, taken
from support.tensors import load

import avgtasks
from avgtasks import InputError
from avgtasks.storage.disk import LocalFolder

PARTS = [
    "model.safetensors model_1.safetensors",
    "encoder.pt decoder.pt",
    "mp_rank_00_000/model_optim_rng.pt mp_rank_00_001/model_optim_rng.pt",
    "unet/w.safetensors text_encoder/w.safetensors text_encoder_2/w.safetensors",
    "layer_01-model_states.pt layer_03-model_states.pt",
]


def save_trees(folders, parts):
    for age, folder in enumerate(folders):
        for number, part in enumerate(parts.split()):
            save(f"{folder}/{part}", 100 * number + age)


@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.parametrize("name", ["epoch_{}", "checkpoint-{}00", "iter_{:07d}"])
def test_the_level_that_repeats_is_the_series(name, parts):
    save_trees(folders := [f"run/{name.format(n)}" for n in (8, 9, 10)], parts)
    for inputs in ("run", "run/*", sorted(folders)):
        assert taken(inputs, last=2) == folders[1:]
    avgtasks.average("run", "out", last=2)
    for number, part in enumerate(parts.split()):
        assert load(f"out/{part}")["fc.weight"][0, 0] == 100 * number + 1.5


@pytest.mark.parametrize("parts", [PARTS[0], *PARTS[2:]])
def test_one_checkpoint_alone_is_not_a_series_of_its_parts(parts):
    save_trees(["run/epoch_3"], parts)
    assert taken("run/epoch_3", last=1) == taken("run", last=1) == ["run/epoch_3"]


def test_a_part_is_never_taken_for_the_newest():
    for folder in ("final", "500"):
        save(f"{folder}/model.safetensors", 1)
        save(f"{folder}/model_1.safetensors", 2, size=3)
    assert taken("500", last=1) == ["500"]
    with pytest.raises(InputError, match="newest of .* is unknown"):
        planned("final", last=1)


def test_a_glob_of_parts_takes_no_step_from_their_names():
    save_trees([f"run/epoch_{n}" for n in (5, 6, 7)], PARTS[0])
    second = [f"run/epoch_{n}/model_1.safetensors" for n in (6, 7)]
    assert second in offered("run/*/*", last=2)
    assert taken("run/*/model_1*", last=2) == second
    for last in (1, None):
        with pytest.raises(InputError, match="both at step 7|two"):
            planned("run/epoch_7/*", last=last)


def test_numbers_at_two_levels_are_refused_with_a_format_for_each():
    save_trees(["run/100", "run/200"], "q_1.pt q_2.pt")
    assert offered() == [
        ["run/100", "run/200"],
        ["run/100/q_1.pt", "run/100/q_2.pt"],
    ]


@pytest.mark.parametrize(
    "names",
    [
        "seed_0/model seed_1/model seed_2/model",
        "run_7/model_1 run_7/model_2 run_7/model_3",
        "version_0/checkpoints/epoch=0 version_0/checkpoints/epoch=1",
        "lr0.1_epochs_100/1 lr0.1_epochs_100/2",
        "2026-01-05/0/model 2026-01-05/1/model",
        "a b c",
    ],
)
def test_a_folder_of_runs_is_not_one_checkpoint(names):
    paths = save_in_order(names)
    assert sorted(taken()) == sorted(taken(sorted(glob("run/*")))) == paths


def test_a_lone_model_keeps_its_folder_for_a_folder_output():
    for path in save_in_order("epoch_0/model epoch_1/model", suffix=".safetensors"):
        torch.save({"state": {}, "param_groups": []}, Path(path).with_name("optimizer.bin"))
    avgtasks.average("run", "out")
    assert files_in("out") == {"model.safetensors", "optimizer.bin"}
    avgtasks.average("run", "out", force=True, last=1)
    assert load("out/model.safetensors")["fc.weight"][0, 0] == 1
    with pytest.raises(InputError, match="cannot replace"):
        avgtasks.average(["out", "out"], "run", force=True)


def test_state_folders_beside_files_are_a_second_series():
    files = save_in_order("style-01 style-02 style-03", suffix=".safetensors")
    save_in_order("style-01-state/model style-02-state/model style-03-state/model")
    assert files[1:] in offered(last=2)


def test_files_without_weights_stop_nothing_and_suffixes_hide_nothing():
    paths = save_in_order("model.pt.ep1 model.pt.ep2 model.pt.ep3", suffix="")
    save("run/model.pt", 2)
    Path("run/train.bin").write_bytes(bytes(range(256)))
    Path("run/log.txt").write_text("loss 0.3")
    Path("run/empty").mkdir()
    for number in range(5):
        Path(f"run/tokens_{number}.bin").write_bytes(bytes(range(256)))
        torch.save({"loss": 0.3}, f"run/stats_{number}.pt")
    torch.save({"lr": 0.1}, "run/args.pt")
    for inputs in ("run", "run/*"):
        assert taken(inputs) == paths
        assert taken(inputs, last=2) == paths[1:]
        assert set(reasons(planned(inputs))) | set(paths) == set(glob("run/*"))
    assert taken(sorted(glob("run/*")), last=2) == paths[1:]
    assert taken(sorted(glob("run/*"))) == paths


def test_a_damaged_member_of_the_series_still_stops_it():
    paths = save_in_order("epoch_1 epoch_2 epoch_3 best")
    Path(paths[2]).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="epoch_3.pt is a Git LFS pointer"):
        planned(last=2)


def test_links_neither_loop_nor_count_twice():
    paths = save_in_order("epoch_1/model epoch_2/model")
    for link, target in (("a_latest", "epoch_2"), ("here", "."), ("up", ".."), ("self", "self")):
        os.symlink(target, f"run/{link}")
    assert taken() == taken("run/**/model.pt") == paths
    assert reasons(planned())["run/a_latest"] == "it is a link to run/epoch_2"


def test_the_work_is_linear_in_a_folders_files(monkeypatch):
    paths = save_in_order("epoch_1 epoch_2")
    for number in range(300):
        for name in (f"image_{number}.png", f"sample_{number}.dat"):
            Path("run", name).touch()
    calls = []
    for name in ("files", "folders"):
        real = getattr(LocalFolder, name).fget
        monkeypatch.setattr(
            LocalFolder, name, property(lambda f, real=real: calls.append(1) or real(f))
        )
    assert taken() == paths
    assert len(calls) < 20


def test_brackets_match_a_name_that_has_them_and_else_are_a_set():
    bracketed = save_in_order("m[ab]_1 m[ab]_2", "run[1]")
    plain = save_in_order("ma_1 mb_2", "run[1]/x")
    assert taken("run[1]/m[ab]_*.pt") == bracketed
    assert taken("run[1]/x/m[ab]_*.pt") == plain


def test_a_dry_run_accounts_for_every_file_and_writes_nothing(cli):
    for epoch in range(9):
        save(f"run/epoch_{epoch}.pt", epoch, time=60 * epoch, epoch=epoch)
    save("run/avg_5.pt", 4)
    Path("run/log.txt").touch()
    before = set(glob("**", recursive=True))
    status, out, _ = cli("average", "run", "--dry-run", "--last", 2)
    assert status == 0
    for line in ("the epochs in the names", "the saved `epoch`", "save times agree", "and 2 more"):
        assert line in out
    report = json.loads(cli("average", "run", "-o", "o.pt", "--last", 2, "--dry-run", "--json").out)
    assert [used["step"] for used in report["inputs"]] == [7, 8]
    assert {skip["uri"]: skip["reason"] for skip in report["skipped"]} == {
        **{f"run/epoch_{epoch}.pt": "not among the last 2" for epoch in range(7)},
        "run/avg_5.pt": "its name says that it is an average",
        "run/log.txt": "it is not a checkpoint",
    }
    assert set(glob("**", recursive=True)) == before
    with pytest.raises(SystemExit):
        cli("average", "run")
    report = json.loads(cli("inspect", "run", "--step-format", "avg_{step}.pt", "--json").out)
    assert [each["step"] for each in report["checkpoints"]] == [5]


def test_large_numbers_in_the_parts_of_numbered_folders_are_no_steps():
    save_trees(folders := ["run/epoch_1", "run/epoch_2"], "head_512.pt head_1024.pt")
    assert folders in offered()
    for age, folder in enumerate(folders):
        save(f"{folder}/head_1024.pt", age, size=3)
    assert taken() == folders


def test_a_final_model_hides_no_series_and_a_stray_file_hides_no_model():
    save("run/model.safetensors", 9)
    Path("run/config.json").write_text("{}")
    save("run/epoch_3.pt", 3)
    assert taken() == ["run"]
    os.remove("run/epoch_3.pt")
    paths = save_in_order("checkpoints/epoch_1 checkpoints/epoch_2")
    assert taken() == paths
    assert "final model" in reasons(planned())["run/model.safetensors"]
