"""`avgtasks average` with an evaluator. The command is a small script that needs no torch."""

import copy
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import avgtasks
from avgtasks import InputError
from avgtasks.evaluators.scripts import script_files

# Checkpoints are points on a line, and the best model is at the number in target.txt.
SCRIPT = """
import json, os, struct, sys
path = sys.argv[1]
folder = os.path.dirname(os.path.dirname(path))
beside = [name for name in os.listdir(folder) if "candidate" in name]
(value,) = struct.unpack("<f", open(path, "rb").read()[-4:])
with open("calls.txt", "a") as calls:
    print(value, len(beside), file=calls)
if os.path.exists("stop") and len(open("calls.txt").readlines()) > 4:
    sys.exit("out of time")
print("loading...")
print(json.dumps({"loss": 1 + abs(value - float(open("target.txt").read()))}))
"""
PYTHON = f"{shlex.quote(sys.executable)} -S"
COMMAND = f"{PYTHON} 'my eval.py' {{path}}"
POINTS = [9, 7, 4, 1, -3, 2]


@pytest.fixture(autouse=True)
def folder():
    Path("run").mkdir()
    for epoch, point in enumerate(POINTS):
        save_point(epoch, point)
    Path("my eval.py").write_text(SCRIPT)
    Path("target.txt").write_text("0")


def save_point(epoch, point):
    save_file({"weight": torch.tensor([float(point)])}, f"run/epoch_{epoch}.safetensors")


def search(output="out.safetensors", command=COMMAND, **options):
    options = {"search": "auto", "metric": "loss"} | options
    return avgtasks.average("run", output, evaluate=command, **options)


def calls():
    lines = Path("calls.txt").read_text().splitlines() if Path("calls.txt").exists() else []
    Path("calls.txt").unlink(missing_ok=True)
    return [tuple(map(float, line.split())) for line in lines]


def written(name="out.safetensors"):
    return load_file(name)["weight"].item()


def test_a_folder_is_searched_with_no_server_and_one_candidate_on_disk():
    arguments = ["average", "run", "-o", "new dir/out.safetensors", "--search", "auto"]
    arguments += ["--evaluate", COMMAND, "--metric", "loss", "--plot", "search.png"]
    program = (
        f"import sys; from avgtasks.cli import main; assert main({arguments}) == 0; "
        "assert not {'mlflow', 'prefect', 'pydantic'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert written("new dir/out.safetensors") == 0
    assert "last 3 (chosen)" in done.stdout
    assert {on_disk for _, on_disk in calls()} == {1}
    assert os.listdir("new dir") == ["out.safetensors"]
    assert Path("search.png").read_bytes().startswith(b"\x89PNG")


def test_best_takes_the_evaluators_best_and_accounts_for_the_rest(cli):
    options = "--best", 2, "--evaluate", COMMAND, "--metric", "loss", "--json"
    result = json.loads(cli("average", "run", "-o", "out.safetensors", *options).out)
    assert (written(), len(calls())) == (1.5, 6)
    assert [row["name"] for row in result["candidates"] if row["chosen"]] == ["epoch_3", "epoch_5"]
    assert len(result["inputs"]) + len(result["skipped"]) == 6


def test_best_then_a_search_scores_no_checkpoint_twice():
    result = search(best=3)
    values = [value for value, _ in calls()]
    assert (written(), len(set(values))) == (0, len(values))
    assert len(result.inputs) + len(result.skipped) == 6


def test_an_interrupted_search_goes_on():
    whole = search("whole.safetensors", command=f"{COMMAND} other")
    every_call = calls()
    Path("stop").touch()
    with pytest.raises(InputError, match=r"(?s)candidate 'epoch_4'.*status 1.*out of time"):
        search()
    assert not Path("out.safetensors").exists()
    Path("stop").unlink()
    calls()
    resumed = search()
    *new, leader = calls()
    assert (new, leader in every_call[:4]) == (every_call[4:], True)
    assert resumed.candidates == whole.candidates
    assert "4 of the scores were kept" in resumed.notices[0]


def test_a_window_that_moved_by_one_scores_only_what_is_new():
    search(last=5)
    calls()
    save_point(6, 100)
    search("next.safetensors", last=5)
    *new, _leader = calls()
    assert [value for value, _ in new if value in POINTS[2:]] == []


@pytest.mark.parametrize("change", ["script", "named data", "checkpoint", "other data"])
def test_kept_scores_are_dropped_when_they_no_longer_hold(change):
    command = f"{COMMAND} --log calls.txt" + (" target.txt" if change == "named data" else "")
    Path("calls.txt").touch()
    search(command=command)
    assert written() == 0
    if change == "script":
        Path("my eval.py").write_text(SCRIPT.replace("abs(value", "abs(value - 9"))
    elif change == "checkpoint":
        for epoch in range(6):
            save_point(epoch, 9 + epoch)
    else:
        Path("target.txt").write_text("9.0")
    search("again.safetensors", command)
    assert written("again.safetensors") == 9


def test_a_repeated_search_scores_only_its_leader():
    search()
    calls()
    search("again.safetensors")
    assert [value for value, _ in calls()] == [written()]


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("print(0.5); print('done')", r"printed no score.*\n  0.5\n  done"),
        ("print(dict(loss=1))", "printed no score"),
        ("pass", "printed no score"),
        ("print(json.dumps(dict(loss=None)))", "no 'loss' as a number"),
        ("print(json.dumps(dict(acc=1)))", "returned no 'loss', only: acc"),
        ("print(0.5); 1 / 0", "exit status 1.*ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", "killed by signal 9"),
    ],
)
def test_a_command_that_gives_no_score_names_the_candidate(code, problem):
    command = f'{PYTHON} -c "import json, os; {code}" {{path}}'
    with pytest.raises(InputError, match=f"(?s)given the candidate 'epoch_0', .*{problem}"):
        search(command=command)
    assert not [name for name in os.listdir() if "out" in name or "candidate" in name]


def test_a_time_out_stops_the_commands_children_too():
    command = "sh -c 'sleep 60 & echo $! > child; echo half way; wait' {path}"
    with pytest.raises(InputError, match=r"(?s)timed out after 0.5 s.*half way"):
        search(command=command, timeout=0.5)
    for _ in range(100):
        try:
            if psutil.Process(int(Path("child").read_text())).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    pytest.fail("the child is still running")


def test_a_bare_number_is_the_metric_and_equal_scores_are_remarked():
    result = search(
        command=r"""sh -c 'printf "50%%\r 1e-3 \r\n\n"' {path}""", metric=None, mode="min"
    )
    assert {row.score for row in result.candidates} == {0.001}
    assert "Every candidate got the same score" in result.notices[0]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"command": "python eval.py"}, "has no {path}"),
        ({"command": f"{COMMAND} | tail"}, "without a shell"),
        ({"command": "python 'eval.py {path}"}, "Check its quotes"),
        ({"command": "no-such-program {path}"}, "cannot start 'no-such-program'"),
        ({"command": "A=1 python eval.py {path}"}, "put `env` in front"),
        ({"command": f"{sys.executable} missing.py {{path}}"}, "finds no missing.py"),
        ({"command": None}, "need an evaluator"),
        ({"metric": "quality"}, "low or high"),
        ({"search": "none"}, "needs --search or --best"),
        ({"weights": "linear"}, "chooses the weights"),
        ({"best": 7}, "7 checkpoints are needed, and 6 can be used"),
        ({"plot": "search.txt"}, "End its name in"),
    ],
)
def test_mistakes_show_before_anything_is_scored(options, problem):
    with pytest.raises(InputError, match=problem):
        search(**options)
    assert calls() == []


def test_a_dry_run_makes_no_folder_for_the_picture():
    search(plot="pictures/search.png", dry_run=True)
    assert not Path("pictures").exists()


@pytest.mark.parametrize("layout", ["{}/model.pt", "global_step{}/mp_rank_00_model_states.pt"])
def test_a_series_of_folders_gets_windows_and_its_steps_as_names(layout):
    for step in (100, 200, 300):
        (path := Path("nested", layout.format(step))).parent.mkdir(parents=True)
        torch.save({"weight": torch.tensor([float(step)])}, path)
    result = avgtasks.average(
        "nested",
        None,
        search="auto",
        metric="loss",
        evaluate=lambda path: abs(avgtasks.load_weights(path)["weight"].item() - 250),
    )
    names = {candidate.name for candidate in result.candidates}
    assert {"last 2", layout.format(300).split("/")[0]} <= names


def test_a_checkpoint_with_nan_is_left_out():
    save_point(6, float("nan"))
    assert "epoch_6 is left out" in search().notices[0]
    assert written() == 0


def test_a_candidate_has_the_newest_inputs_format_with_the_section_in_every_copy():
    Path("torch").mkdir()
    for epoch, point in enumerate(POINTS):
        sections = {"model": 100.0, "model_ema": float(point)}
        saved = {name: {"weight": torch.tensor([value])} for name, value in sections.items()}
        torch.save(saved | {"epoch": epoch}, f"torch/epoch_{epoch}.ckpt")

    def loss(path):
        saved = torch.load(path)
        assert (path.suffix, list(saved)) == (".ckpt", ["model", "model_ema", "epoch"])
        return saved["model"]["weight"].abs()

    options = {"section": "model_ema", "search": "auto", "mode": "min"}
    result = avgtasks.average("torch", None, evaluate=loss, **options)
    assert result.state_dict["weight"].item() == 0


def layers(value, prefix=""):
    shapes = {"a.weight": (2, 3), "a.bias": (2,), "b.weight": (1, 2)}
    return {prefix + key: torch.full(shape, float(value)) for key, shape in shapes.items()}


def as_list(raw, ema):
    return {"model": layers(raw), "ema": {"shadow_params": list(layers(ema).values())}}


def by_prefix(raw, ema):
    return {"state_dict": layers(raw, "net.") | layers(ema, "ema.module.") | layers(5, "critic.")}


@pytest.mark.parametrize(
    ("save", "section", "read"),
    [
        (lambda x: as_list(x, 100), "model", lambda saved: saved["ema"]["shadow_params"][2]),
        (lambda x: as_list(100, x), "ema.shadow_params", lambda saved: saved["model"]["a.bias"]),
        (
            lambda x: by_prefix(100, x),
            "ema.module",
            lambda saved: saved["state_dict"]["net.a.bias"],
        ),
        (
            lambda x: by_prefix(x, 100),
            "net",
            lambda saved: (
                saved["state_dict"]["ema.module.a.bias"] + saved["state_dict"]["critic.a.bias"] - 5
            ),
        ),
    ],
)
def test_copies_under_a_prefix_or_in_a_list_get_the_section_too(save, section, read):
    Path("torch").mkdir()
    for epoch, point in enumerate(POINTS):
        torch.save(save(point), f"torch/epoch_{epoch}.pt")
    options = {"section": section, "search": "auto", "mode": "min"}
    result = avgtasks.average(
        "torch", None, evaluate=lambda path: read(torch.load(path)).abs().max(), **options
    )
    assert result.candidates[0].score == 0
    assert not any(value.any() for value in result.state_dict.values())


def test_a_copy_that_cannot_be_given_the_section_is_refused():
    for epoch in range(2):
        saved = as_list(epoch, 100)
        saved["ema"]["shadow_params"].reverse()
        torch.save(saved, f"epoch_{epoch}.pt")
    with pytest.raises(InputError, match="cannot be paired"):
        avgtasks.average("*.pt", None, section="model", best=1, mode="min", evaluate=lambda _: 0)


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("env PYTHONPATH=src:more python -m pkg.ev {path}", {"src/pkg/ev.py": "import x"}),
        ("python e.py {path}", {"e.py": "sys.path.insert(0, 'more')\nimport x"}),
        ("sh bin/run.sh {path}", {"bin/run.sh": 'python "$(dirname "$0")/../more/x.py"'}),
        ("sh more/run.sh {path}", {"more/run.sh": "python $HERE/x.py # it's here"}),
        (r"python more/e\ v.py {path}", {"more/e v.py": "import x"}),
    ],
)
def test_a_commands_code_is_found(command, files):
    files = files | {"more/x.py": ""}
    for name, text in (files | {"more/unused.py": ""}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    found = script_files(Path.cwd(), [command], [])
    assert {file.resolve() for file in found} == {Path(name).resolve() for name in files}


def test_a_signal_stops_the_command_and_removes_the_candidate():
    command = "sh -c 'echo $$ > child; sleep 0.5; kill $PPID; exec sleep 60' {path}"
    options = ["--best", "1", "--mode", "min", "--evaluate", command]
    program = [sys.executable, "-m", "avgtasks", "average", "run", "-o", "o.pt", *options]
    assert subprocess.run(program).returncode == 143
    assert not psutil.pid_exists(int(Path("child").read_text()))
    assert not [name for name in os.listdir() if "candidate" in name]


def test_state_dicts_are_inputs_and_can_be_the_result():
    model, states = torch.nn.Linear(3, 2).half(), []
    for _ in range(3):
        torch.nn.init.normal_(model.weight)
        states.append(copy.deepcopy(model.state_dict()))
    before = copy.deepcopy(states)
    expected = sum((n + 1) * s["weight"].double() for n, s in enumerate(states)) / 6
    avgtasks.average(iter(states), "out.pt", weights="linear")
    torch.save(states[0], "first.pt")
    mixed = avgtasks.average(["first.pt", *states[1:]], None, weights=[1, 2, 3])
    for result in (torch.load("out.pt"), mixed.state_dict):
        torch.testing.assert_close(result["weight"], expected.half())
    torch.testing.assert_close(states, before, rtol=0, atol=0)
    last = avgtasks.average(states, None, last=1).state_dict
    torch.testing.assert_close(last, dict(states[-1]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        (lambda model: [model.state_dict(), model.state_dict()], "copy.deepcopy"),
        (lambda model: [model.state_dict() | {"n": torch.ones(())} for _ in "ab"], "deepcopy"),
        (lambda model: [model, model], r"Pass its state_dict\(\)"),
        (lambda model: [{"model": model.state_dict()}], "plain state dict"),
        (lambda model: [model.to("meta").state_dict()], "not a plain, dense"),
    ],
)
def test_what_is_no_usable_state_dict(inputs, problem):
    with pytest.raises(InputError, match=problem):
        avgtasks.average(inputs(torch.nn.Linear(2, 2)), "out.pt")
