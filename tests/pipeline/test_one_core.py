"""The command, the function and a recipe give the same bytes for the same job."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import torch
from support.layouts import write_tree
from support.tensors import assert_identical

import avgtasks
from avgtasks import Recipe, tasks

LORA_CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["fc"]}


def state(seed, dtype=torch.float32):
    noise = torch.randn(8, 8, generator=torch.Generator().manual_seed(seed))
    return {"fc.weight": (torch.eye(8) + 0.1 * noise).to(dtype), "ids": torch.arange(4) * seed}


def files(*names, dtype=torch.float32):
    return {name: state(seed, dtype) for seed, name in enumerate(names, 1)}


def adapter(seed):
    weight = state(seed)["fc.weight"]
    factors = {"lora_A": weight[:2].clone(), "lora_B": weight[:, :2].contiguous()}
    return {f"base_model.model.fc.{name}.weight": value for name, value in factors.items()}


def adapters(*folders):
    tree = {f"{folder}/adapter_config.json": LORA_CONFIG for folder in folders}
    return tree | {f"{f}/adapter_model.safetensors": adapter(n) for n, f in enumerate(folders)}


EPOCHS = [f"run/epoch_{n}.pt" for n in range(1, 6)]
BY_SCORE = ["run/loss=0.9-epoch=1.pt", "run/loss=0.5-epoch=2.pt", "run/loss=0.7-epoch=3.pt"]
TUNED = files("base.pt", "a.pt", "b.pt")
# The files, the inputs, and the keywords. `best` and `search` get a command as their evaluator.
JOBS = {
    "plain": (files(*EPOCHS), ["run"], {}),
    "last, ema, bf16": (
        files(*EPOCHS, dtype=torch.bfloat16),
        ["run"],
        {"last": 3, "weights": "ema:0.7"},
    ),
    "steps, fp64": (
        files(*EPOCHS, dtype=torch.float64),
        ["run"],
        {"steps": "2:4", "weights": "sqrt"},
    ),
    "numbers as typed": (files(*EPOCHS), EPOCHS[::-2], {"weights": "1,3,7", "integers": "floor"}),
    "numbers for all found": (files(*EPOCHS), EPOCHS, {"weights": "1,2,3,4,5", "last": 2}),
    "numbers in one folder": (files(*BY_SCORE), ["run/*.pt"], {"weights": "1,3,7"}),
    "numbers across folders": (
        files("b/epoch_3.pt", "a/epoch_9.pt"),
        ["?/*.pt"],
        {"weights": "1,3"},
    ),
    "ties": (TUNED, ["a.pt", "b.pt"], {"base": "base.pt", "method": "ties", "density": 0.5}),
    "dare": (TUNED, ["b.pt", "a.pt"], {"base": "base.pt", "method": "dare_linear", "seed": 3}),
    "adapters of one run": (adapters("run/checkpoint-1", "run/checkpoint-2"), ["run"], {}),
    "adapters with a best": (adapters("run/checkpoint-1", "run/best"), ["run/*"], {}),
    "adapters at one step": (adapters("checkpoint-5-math", "checkpoint-5-code"), ["check*"], {}),
    "adapters of two runs": (adapters("a/checkpoint-1", "b/checkpoint-2"), ["?/check*"], {}),
    "best": (files(*EPOCHS[:3]), ["run"], {"best": 2, "weights": "linear"}),
    "search": (files(*(f"run/model_{n}00.pt" for n in range(1, 5))), ["run"], {"search": "auto"}),
}


def sections(inputs, keywords):
    average = dict(keywords)
    select = {key: average.pop(key) for key in ("last", "steps", "best") if key in average}
    recipe = {"source": {"paths": inputs}, "select": select, "register": {"name": "one-core"}}
    if "best" in select:
        select["rescore"] = True
    if "evaluate" in average:
        recipe["evaluate"] = {"command": average.pop("evaluate"), "metric": average.pop("metric")}
    return recipe | {"average": average}


@pytest.mark.parametrize("job", JOBS)
def test_the_command_the_function_and_a_recipe_agree(job, cli, sqlite_uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri)
    tree, inputs, keywords = JOBS[job]
    write_tree(".", tree)
    keywords = {"integers": "newest", **keywords}
    if keywords.keys() & {"best", "search"}:
        Path("score.py").write_text(
            "import sys\n"
            "data = open(sys.argv[1], 'rb').read()\n"
            "print(sum(data[data.index(b'data/0'):][:300]))\n"
        )
        keywords |= {
            "evaluate": f"{shlex.quote(sys.executable)} score.py {{path}}",
            "metric": "loss",
        }

    called = avgtasks.average(inputs, "function.safetensors", **keywords)
    flags = [word for key, value in keywords.items() for word in (f"--{key}", value)]
    done = cli("average", *inputs, "-o", "command.safetensors", "--json", *flags)
    assert done.status == 0, done.err
    recipe = Recipe(**sections(inputs, keywords))
    result = tasks.average.fn(recipe, tasks.discover.fn(recipe))

    assert Path("command.safetensors").read_bytes() == Path("function.safetensors").read_bytes()
    assert_identical(avgtasks.load_weights(result.uri), avgtasks.load_weights(called.output))
    weights = [ref.weight for ref in result.selection.used]
    assert [each["weight"] for each in json.loads(done.out)["inputs"]] == weights
    assert len(result.trials) == (len(called.candidates) if "search" in keywords else 0)


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ("numbers in one folder", dict(zip(BY_SCORE, (1 / 11, 3 / 11, 7 / 11), strict=True))),
        ("numbers across folders", {"a/epoch_9.pt": 1 / 4, "b/epoch_3.pt": 3 / 4}),
    ],
)
def test_numbers_follow_folders_by_name_and_their_checkpoints_by_age(job, expected):
    tree, inputs, keywords = JOBS[job]
    write_tree(".", tree)
    result = avgtasks.average(inputs, None, integers="newest", **keywords)
    assert {each.path: each.weight for each in result.inputs} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("job", "rank"),
    [
        ("adapters of one run", 2),
        ("adapters with a best", 4),
        ("adapters at one step", 4),
        ("adapters of two runs", 4),
    ],
)
def test_only_one_trainings_adapters_keep_their_rank(job, rank):
    tree, inputs, _ = JOBS[job]
    write_tree(".", tree)
    result = avgtasks.average(inputs, None).state_dict
    assert len(result["base_model.model.fc.lora_A.weight"]) == rank


def test_a_recipes_numbers_are_not_for_whatever_its_folder_holds_today(sqlite_uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri)
    write_tree(".", files(*EPOCHS))
    recipe = Recipe(**sections(["run"], {"weights": "1,2,3,4,5", "steps": "4:"}))
    with pytest.raises(avgtasks.InputError, match="5 checkpoints are needed, and 2 can be used"):
        tasks.discover.fn(recipe)


@pytest.mark.parametrize(
    ("folders", "inputs", "step_format", "rank"),
    [
        (["run/checkpoint-1", "run/checkpoint-2"], "run", "checkpoint-{step}", 2),
        (["run/epoch_1/policy", "run/epoch_2/policy"], "run/*/policy", None, 2),
        (["run/seed1-step500", "run/seed2-step500"], "run", "seed{seed}-step{step}", 4),
        (["run/math-checkpoint-5", "run/code-checkpoint-7"], "run", "*-checkpoint-{step}", 4),
        (["run/sft_epoch1/final", "run/sft_epoch3/final"], "run/*/final", None, 4),
    ],
)
def test_names_that_only_resemble_one_trainings_get_joined(folders, inputs, step_format, rank):
    write_tree(".", adapters(*folders))
    avgtasks.average(inputs, "out", step_format=step_format)
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == rank


def test_resumed_folders_whose_names_are_not_in_order_must_be_listed(sqlite_uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri)
    names = ["wb/wild/epoch_1.pt", "wb/wild/epoch_2.pt", "wb/calm/epoch_3.pt", "wb/calm/epoch_4.pt"]
    write_tree(".", files(*names))

    def chosen(*paths):
        recipe = Recipe(source={"paths": paths, "resumed": True}, register={"name": "resumed"})
        return [ref.step for ref in tasks.discover.fn(recipe).checkpoints]

    with pytest.raises(avgtasks.InputError, match="List the folders"):
        chosen("wb")
    assert chosen("wb/wild", "wb/calm") == [1, 2, 3, 4]
