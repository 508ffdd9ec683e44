"""What frameworks and people leave beside a series, and the ways in which they name it."""

import os
from glob import glob
from pathlib import Path

import pytest
import torch
from support.series import offered, planned, reasons, save, save_in_order, taken

import avgtasks
from avgtasks import InputError


def as_a_shell_would():
    return sorted(glob("run/*"))


@pytest.mark.parametrize(
    "oldest_first",
    [
        "step_500 step_750 step_1,000 step_2,000",
        "m_1700000000.12 m_1700003600.5 m_1700007200.25 m_1700010800.75",
        "m_241230_2200 m_241231_0900 m_250101_0800 m_250101_2100",
        "m_1130_2200 m_1201_0900 m_1201_2100 m_1202_0800",
        "m_2025-11 m_2025-12 m_2026-01 m_2026-02",
        "m_2025-11-30_09-00AM m_2025-11-30_11-00AM m_2025-11-30_12-30PM m_2025-11-30_03-00PM",
        "ep8_lr1e-03 ep9_lr5e-04 ep10_lr1e-04 ep11_lr5e-05",
        "epoch=8-loss=0.5 epoch=9-loss=0.4 epoch=10-loss=0.3 epoch=11-loss=nan",
    ],
)
def test_more_names_that_are_clear(oldest_first):
    paths = save_in_order(oldest_first)
    assert taken(last=3) == taken(as_a_shell_would(), last=3) == paths[1:]


@pytest.mark.parametrize(
    "names",
    [
        "m_29112025 m_30112025 m_01122025",
        "m_12302025 m_12312025 m_01012026",
        "m_291125_2200 m_301125_0900 m_011225_0800",
        "m_8 m_9 m_20240101",
        "top1_71 top1_75 top1_73",
        "m_1230_2100 m_1231_2200 m_0101_0900",
        "m_reward=-120 m_reward=-80 m_reward=-20",
    ],
)
def test_numbers_that_do_not_count_up_are_refused(names):
    save_in_order(names)
    with pytest.raises(InputError, match="unclear|unknown"):
        planned(last=2)


def test_a_counter_that_restarts_under_an_unknown_word():
    paths = save_in_order("task0_ep8 task0_ep9 task1_ep0 task1_ep1")
    assert paths[2:] in offered(last=2)


@pytest.mark.parametrize("name", ["epoch={}-avg_val_f1=0.9", "ep{}_avg_0.9", "crash_detector_{}"])
def test_a_word_of_the_series_own_is_no_mark(name):
    paths = save_in_order(" ".join(map(name.format, (8, 9, 10))))
    save("run/resnet50.pt", 99)
    assert taken(last=2) == paths[1:]


def test_an_odd_name_is_not_the_newest_without_a_word():
    paths = save_in_order("epoch_8 epoch_9 epoch_10 epoch_11_oom")
    assert offered(last=2) == [paths[1:3], paths[2:]]
    assert taken(paths, last=2) == paths[2:]


def test_a_file_that_a_shell_names_is_not_thereby_trusted():
    paths = save_in_order("model_8 model_9 model_10")
    save("run/ensemble_20.pt", 50)
    save("run/avg_30.pt", 60)
    assert taken(as_a_shell_would(), last=2) == paths[1:]
    assert "is an average" in reasons(planned(as_a_shell_would(), last=2))["run/avg_30.pt"]
    assert "though its name says" in planned(as_a_shell_would()).notices[0]
    with pytest.raises(InputError, match="is unknown"):
        planned(sorted(save_in_order("v1.8 v1.9 v1.10", "other")), last=2)


def test_fairseqs_longer_series_is_used_unless_the_other_goes_further():
    epochs = save_in_order("checkpoint1 checkpoint2 checkpoint3")
    save("run/checkpoint_3_250.pt", 7)
    save("run/checkpoint_4_350.pt", 8)
    assert taken(last=2) == epochs[1:]
    assert "beside the series" in reasons(planned(last=2))["run/checkpoint_3_250.pt"]
    os.rename("run/checkpoint_4_350.pt", "run/checkpoint_9_850.pt")
    assert epochs[1:] in offered(last=2)


def test_leftovers_links_and_exports_are_left_out():
    paths = save_in_order("epoch_1 epoch_2")
    for name in ("epoch_2.pt~", "epoch_3.pt.crdownload"):
        save(f"run/{name}", 99)
    Path("run/wandb").mkdir()
    for path in paths:
        os.symlink(os.path.abspath(path), f"run/wandb/{Path(path).name}")
    os.symlink("epoch_0.pt", "run/best.pt")
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save("run/policy.pt")
    for inputs in ("run", "run/*"):
        assert taken(inputs) == taken(inputs, last=2) == paths


def test_the_last_of_all_the_seeds_needs_no_order():
    paths = save_in_order("seed_0/model seed_1/model seed_42/model")
    assert taken(last=3) == paths
    assert offered(last=3, weights="linear") == [paths]


def test_final_models_and_a_shorter_second_run_are_mentioned():
    for run in "ab":
        save(f"{run}/model.safetensors", -ord(run))
        Path(run, "config.json").write_text("{}")
        save(f"{run}/checkpoint-5/model.safetensors", ord(run))
    assert taken(["a", "b"]) == ["a", "b"]
    assert "not the final model" in planned("a").notices[0]
    for time, name in enumerate(("epoch=0", "epoch=1", "epoch=0-v1")):
        save(f"run/{name}.ckpt", time, time=time)
    assert offered(last=2) == [["run/epoch=0-v1.ckpt", "run/epoch=1.ckpt"]]
    for time, is_unclear in [(2.1, True), (600, False)]:
        save("run/epoch=1.ckpt", 1, time=time)
        assert bool(planned(last=2).notices) == is_unclear


def test_twin_networks_in_numbered_checkpoints_are_parts():
    save_in_order("ckpt_5/qf1 ckpt_5/qf2 ckpt_9/qf1 ckpt_9/qf2")
    assert taken(last=2) == ["run/ckpt_5", "run/ckpt_9"]


def test_the_best_and_the_final_of_each_fold_are_not_mixed_in_silence():
    save_in_order("fold_0/ckpt_best fold_0/ckpt_final fold_1/ckpt_best fold_1/ckpt_final")
    with pytest.raises(InputError, match="two copies of one model"):
        avgtasks.average("run", "out.pt")
    with pytest.raises(InputError, match="neither one series nor one from each"):
        planned("run/*/*.pt")
    assert planned("run/*/ckpt_final.pt").notices == ()
