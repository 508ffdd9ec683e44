import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.tensors import assert_same, load, random_states, reference_mean, save_all

import avgtasks


def used(result):
    return [Path(own.path).name for own in result.inputs]


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("output", ["out.pt", "out.safetensors"])
def test_both_formats_in_and_out(cli, suffix, output):
    states = random_states()
    status, out, _ = cli("average", *save_all(states, "e{}" + suffix), "-o", output, "--json")
    assert status == 0
    assert [own["weight"] for own in json.loads(out)["inputs"]] == pytest.approx([1 / 3] * 3)
    assert_same(load(output), reference_mean(states))


def test_newest_is_the_highest_number_not_the_text_or_the_time():
    states = random_states(12)
    save_all(states, "run/epoch_{}.pt")
    os.utime("run/epoch_0.pt", (2e9, 2e9))
    assert used(avgtasks.average("run", "a.pt", last=3)) == [
        "epoch_9.pt",
        "epoch_10.pt",
        "epoch_11.pt",
    ]
    assert used(avgtasks.average("run/*.pt", "b.pt", steps="9:10")) == ["epoch_9.pt", "epoch_10.pt"]
    assert_same(load("a.pt"), reference_mean(states[-3:]))


def test_explicit_weights_stay_with_their_files_as_typed():
    states = random_states()
    paths = save_all(states)
    avgtasks.average(paths[::-1], "out.pt", weights=[7, 2, 1])
    assert_same(load("out.pt"), reference_mean(states, [1, 2, 7]))


def test_files_without_steps_keep_the_order_given():
    for name, state in zip("cab", random_states(), strict=True):
        torch.save(state, f"{name}.pt")
    assert used(avgtasks.average(["c.pt", "a.pt", "b.pt"], "out.pt", last=2)) == ["a.pt", "b.pt"]


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_copy_counts_once_unless_weights_are_explicit(suffix):
    states = random_states(2)
    paths = save_all(states) + save_all(states[1:], f"last{suffix}")
    result = avgtasks.average(paths, "once.pt")
    assert used(result) == ["epoch_0.pt", "epoch_1.pt"]
    assert "counts once" in result.notices[0]
    avgtasks.average(paths, "twice.pt", weights="1,1,1")
    assert_same(load("twice.pt"), reference_mean(states, [1, 2]))


def test_one_different_element_is_not_a_copy():
    (state,) = random_states(1, shapes={"w": (300, 300)})
    other = {"w": state["w"].clone()}
    other["w"][200, 200] += 1
    assert len(avgtasks.average(save_all([state, other], "{}.safetensors"), "out.pt").inputs) == 2


def test_an_earlier_output_in_the_folder_is_no_input():
    states = random_states()
    save_all(states, "run/epoch_{}.pt")
    for _ in range(2):
        assert len(avgtasks.average("run", "run/average.pt", force=True).inputs) == 3


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


FAULTS = {
    "CRC": flip_a_bit,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "NaN": lambda path: torch.save(load(path) | {"b": torch.full((3,), torch.nan)}, path),
    "'b' is missing": lambda path: torch.save({"w": load(path)["w"]}, path),
    "(1,), not (3,)": lambda path: torch.save(load(path) | {"b": torch.ones(1)}, path),
    "cannot be opened": Path.unlink,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("rows", [100, 3000])
def test_a_bad_file_gives_exit_2_its_name_and_no_output(cli, fault, rows):
    paths = save_all(random_states(3, shapes={"w": (rows, 200), "b": (3,)}))
    FAULTS[fault](paths[1])
    before = set(os.listdir())
    status, out, err = cli("average", *paths, "-o", "out.pt")
    assert (status, out) == (2, "")
    assert "epoch_1.pt" in err
    assert fault in err
    assert "Traceback" not in err
    assert set(os.listdir()) == before


def test_every_mismatch_is_reported_together_and_common_keys_can_go_on():
    old = {"same": torch.zeros(2), "resized": torch.zeros(2), "gone": torch.zeros(2)}
    new = {"added": torch.ones(2), "resized": torch.ones(3), "same": torch.ones(2)}
    paths = save_all([old, new])
    with pytest.raises(avgtasks.InputError, match=r"(?s)'added'.*'resized'.*'gone'"):
        avgtasks.average(paths, "out.pt")
    notices = avgtasks.average(paths, "out.pt", keys="common").notices
    assert_same(load("out.pt"), new | {"same": torch.full((2,), 0.5)})
    assert "added, resized" in notices[0]
    assert "gone" in notices[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "taken.pt"], "--force"),
        (["-o", "epoch_0.pt", "--force"], "would change the input"),
        (["-o", ".", "--force"], "would change the input"),
        (["-o", "out.pt", "--last", "4"], "4 checkpoints are needed, and 3 can be used"),
        (
            ["-o", "out.pt", "--steps", "7:9"],
            "other steps than 7:9. The checkpoints have these: 0, 1, 2",
        ),
        (["-o", "out.pt", "--weights", "1,2"], "2 weights for 3"),
        (["-o", "out.pt", "--weights", "ema:2"], "0 < DECAY <= 1"),
        (["-o", "out.pt", "--section", "ema"], "has no section 'ema'"),
        (["-o", "out.pt", "--device", "cuda:99"], "CUDA devices"),
    ],
)
def test_a_wrong_option_changes_nothing(cli, arguments, message):
    paths = [*save_all(random_states()), Path("taken.pt")]
    paths[-1].write_text("mine")
    before = [path.read_bytes() for path in paths]
    status, _, err = cli("average", *paths[:-1], *arguments)
    assert status == 2
    assert message in err
    assert [path.read_bytes() for path in paths] == before
    assert not Path("out.pt").exists()


def test_inspect_describes_and_warns_of_another_seed(cli):
    base, stranger = random_states(2, torch.float16, {"embed": (40, 40)})
    near = {"embed": base["embed"] * 1.1}
    paths = save_all([{"model": s | {"head": s["embed"]}} for s in (stranger, near, base)])
    report = json.loads(cli("inspect", *paths, "--json").out)
    assert report["can_average"]
    assert report["checkpoints"][0]["sections"] == [
        {
            "name": "model",
            "tensors": 2,
            "parameters": 1600,
            "dtypes": {"float16": 1600},
            "ties": [["embed", "head"]],
        }
    ]
    assert report["checkpoints"][1]["distance"] == pytest.approx(0.1, abs=1e-3)
    assert "Warning: epoch_0.pt looks independently initialised" in cli("inspect", *paths).out
    assert len(report["notices"]) == 1
    torch.save({"other": torch.ones(1)}, "epoch_3.pt")
    assert "cannot be averaged" in cli("inspect", "epoch_*.pt").out


def imported_by(*arguments, status=0):
    command = [sys.executable, "-X", "importtime", "-m", "avgtasks", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_each_command_imports_only_what_it_needs():
    assert not imported_by("--help") & {"torch", "numpy", "pydantic"}


def test_a_trigger_imports_neither_torch_nor_mlflow(monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    imported = imported_by("trigger", "model", "run", status=2)  # for lack of a server
    assert "prefect" in imported
    assert not imported & {"torch", "mlflow"}


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_ordinary_inputs_need_no_torch(suffix, dtype):
    shapes = {"fc.weight": (40, 40), "norm.running_var": (40,)}
    counted = [
        state | {"norm.num_batches_tracked": torch.tensor(number), "ids": torch.arange(3)}
        for number, state in enumerate(random_states(3, dtype, shapes))
    ]
    base, *inputs = save_all(counted, "{}" + suffix)
    for command in (
        ["average", *inputs, "--weights", "linear", "-o", f"mean{suffix}"],
        ["average", *inputs, "--base", base, "--method", "ties", "-o", f"ties{suffix}"],
        ["inspect", *inputs],
    ):
        assert not imported_by(*command) & {"torch", "mlflow", "prefect", "pydantic"}


def test_progress_shows_on_a_terminal_only(cli, monkeypatch):
    paths = save_all(random_states())
    assert cli("average", *paths, "-o", "a.pt").err == ""
    ours, theirs = pty.openpty()
    with open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        avgtasks.average(paths, "b.pt")
        assert b"100%" in os.read(ours, 4096)
    os.close(ours)


def test_two_series_in_one_folder_are_never_mixed_in_silence():
    states = random_states(6)
    save_all(states[:3], "run/model_{}.pt")
    save_all(states[3:], "run/ema_{}.pt")
    for last in (2, None):
        with pytest.raises(avgtasks.InputError, match="two series"):
            avgtasks.average("run", "out.pt", last=last)
    assert "two series" in avgtasks.average(list(Path("run").iterdir()), "out.pt").notices[0]


def test_a_final_model_does_not_hide_the_epochs_beside_it():
    states = random_states()
    for folder, state in zip(["out/epoch_0", "out/epoch_1", "out"], states, strict=True):
        save_all([state], f"{folder}/model.safetensors")
        Path(folder, "config.json").write_text("{}")
    assert used(avgtasks.average("out", "mean.pt")) == ["epoch_0", "epoch_1"]


@pytest.mark.parametrize(
    ("folder", "given"), [("~old", "~old"), ("~old", "~old/*.pt"), ("~", "./~"), ("~", "*/*.pt")]
)
def test_a_name_that_starts_with_a_tilde(cli, monkeypatch, folder, given):
    monkeypatch.setenv("HOME", "/nowhere")
    save_all([{"w": torch.full((2,), value)} for value in (1.0, 3.0)], folder + "/epoch_{}.pt")
    assert cli("average", given, "-o", "~average.pt").status == 0
    assert avgtasks.load_weights("~average.pt")["w"].tolist() == [2, 2]
    assert cli("inspect", "~missing.pt").status == 2


def test_fixed_words_are_read_in_any_letter_case(cli):
    paths = save_all([{"w": torch.full((2,), value)} for value in (1.0, 4.0)])
    flags = "--dtype FLOAT16 --weights Linear --method Mean --device CPU"
    assert cli("average", *paths, "-o", "flags.pt", *flags.split()).status == 0
    avgtasks.average(paths, "keywords.pt", dtype="Float16", weights="LINEAR", search="None")
    for output in ("flags.pt", "keywords.pt"):
        assert_same(load(output), {"w": torch.full((2,), 3.0, dtype=torch.float16)})
