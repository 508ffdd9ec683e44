"""Merges as users ask for them: through the command and the function."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.merges import METHODS, assert_rounded, family, for_method, reference
from support.tensors import load

import avgtasks
from avgtasks import InputError

SHAPES = {"body.weight": (9, 7), "head.weight": (4, 7)}
NAMES = ["c.safetensors", "a.safetensors", "b.safetensors"]


@pytest.fixture
def models():
    inputs, base = family(SHAPES)
    for name, state in zip(NAMES, inputs, strict=True):
        save_file(state, name)
    torch.save({"model": base}, "base.pt")
    return inputs, base


def assert_merge(actual, method, inputs, base, keys=SHAPES, **parameters):
    for key in keys:
        assert_rounded(actual[key], reference(method, inputs, base, key, **parameters))


@pytest.mark.parametrize("method", METHODS)
def test_the_command_and_the_function_give_the_reference(cli, models, method):
    inputs, base = for_method(method, models[0]), models[1]
    given = {} if method == "model_stock" else {"scale": 0.7}
    given |= {"density": 0.5} if method in ("ties", "dare_linear", "dare_ties") else {}
    given |= {"seed": 3} if method.startswith("dare") else {}
    flags = [part for name, value in given.items() for part in (f"--{name}", value)]
    flags += ["--base", "base.pt", "--method", method, "-o", "out.safetensors", "--json"]
    printed = json.loads(cli("average", *for_method(method, NAMES), *flags).out)
    unset = {"scale": None, "density": None, "seed": None}
    assert printed["merge"] == {"base": "base.pt", "method": method} | unset | given
    assert_merge(load_file("out.safetensors"), method, inputs, base, **given)
    in_memory = avgtasks.average(inputs, None, base=base, method=method, **given).state_dict
    assert_merge(in_memory, method, inputs, base, **given)


def test_weights_may_be_negative_and_are_reported_as_they_are(cli, models):
    flags = "--base", "base.pt", "--method", "task_arithmetic", "-o", "out.pt", "--json"
    printed = json.loads(cli("average", *NAMES, "--weights", "-1,0.5,2", *flags).out)
    assert [each["weight"] for each in printed["inputs"]] == [-1, 0.5, 2]
    assert_merge(load("out.pt"), "task_arithmetic", *models, weights=[-1, 0.5, 2])


def test_a_layers_numbers_stay_with_their_files_as_typed(cli, models):
    inputs, base = models
    names = ["step_30.safetensors", "step_10.safetensors", "step_20.safetensors"]
    for name, state in zip(names, inputs, strict=True):
        save_file(state, name)
    layers = json.dumps([{"match": "head.*", "weights": [1, 0, 0]}])
    assert (
        cli("average", *names, "--weights", "0,1,3", "--layers", layers, "-o", "o.pt").status == 0
    )
    assert_merge(load("o.pt"), "mean", inputs, base, ["body.weight"], weights=[0, 1, 3])
    assert torch.equal(load("o.pt")["head.weight"], inputs[0]["head.weight"])


def test_a_base_in_the_inputs_folder_is_no_input_unless_it_is_named(models):
    inputs, base = models
    Path("run").mkdir()
    for step, state in enumerate([base, *inputs]):
        save_file(state, f"run/step_{step}.safetensors")
    start = "./run/../run/step_0.safetensors"
    found = avgtasks.average("run", None, base=start, scale=0.5)
    assert [skip.reason for skip in found.skipped] == ["it is the base"]
    assert_merge(found.state_dict, "mean", inputs, base, scale=0.5)
    named = avgtasks.average(sorted(Path("run").iterdir()), None, base=start, scale=0.5)
    assert any("also an input" in notice for notice in named.notices)
    assert_merge(named.state_dict, "mean", [base, *inputs], base, scale=0.5)


def test_a_copy_counts_in_a_sum_only_if_it_was_named(models):
    inputs, base = models
    Path("run").mkdir()
    for name, state in {"epoch_1": inputs[0], "epoch_2": inputs[1], "last": inputs[1]}.items():
        save_file(state, f"run/{name}.safetensors")
    options = {"base": base, "method": "task_arithmetic"}
    found = avgtasks.average("run", None, **options)
    assert_merge(found.state_dict, "task_arithmetic", inputs[:2], base)
    named = avgtasks.average(sorted(Path("run").iterdir()), None, **options)
    assert_merge(named.state_dict, "task_arithmetic", inputs[:2], base, weights=[1, 2])
    assert any("both count" in notice for notice in named.notices)


def test_a_base_that_changes_nothing_is_pointed_out(models):
    assert "the base changes nothing" in avgtasks.average(NAMES, None, base="base.pt").notices[-1]
    assert avgtasks.average(NAMES[:1], None, base="base.pt", scale=0.5).notices == ()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method ties", "needs a base"),
        ("--scale 0.5", "no effect without a base"),
        ("--weights -1,1,1 --base base.pt", "takes no negative weights"),
        ("--base base.pt --density 0.5", "ignores density"),
        ("--base base.pt --method slerp", "takes 1 input"),
        ("--base org/model --scale 2", "hf://ORG/REPO"),
        ("--base base.pt --scale 2 -o base.pt --force", "would change the input base.pt"),
        ('--base base.pt --layers [{"match":"haed.*","scale":2}]', "matches no weight"),
        ('--base base.pt --layers [{"match":"head.*","scael":2}]', "Did you mean 'scale'"),
        ('--base base.pt --layers {"match":"head.*","scale":2}', "give a list"),
        ('--layers [{"match":"head.*","weights":[1,2]}]', "2 weights in the layer"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(cli, models, flags, message):
    before = {path: path.read_bytes() for path in Path().glob("*.pt")}
    done = cli("average", *NAMES, "-o", "out.pt", *flags.split())
    assert (done.status, message in done.err) == (2, True), done.err
    assert {path: path.read_bytes() for path in Path().glob("*.pt")} == before


def search(inputs, base, target, **options):
    """Search for the merge that is closest to a target. Gives the result and each loss asked."""
    losses = []

    def loss_of(state):
        return sum((state[key].double() - target[key]).square().sum().item() for key in target)

    def evaluate(path):
        losses.append(loss_of(avgtasks.load_weights(path)))
        return losses[-1]

    options = {"search": "auto", "mode": "min"} | options
    result = avgtasks.average(inputs, None, base=base, evaluate=evaluate, **options)
    if result.candidates and options["search"] != "none":
        assert loss_of(result.state_dict) == result.candidates[0].score
    return result, losses


@pytest.mark.parametrize(
    ("count", "method", "parameters"),
    [
        (1, "mean", {"scale": 0.4}),
        (1, "mean", {"scale": 1.25}),
        (3, "mean", {"scale": 0.6}),
        (3, "mean", {"scale": 2.5}),
        (3, "ties", {"scale": 1.0, "density": 0.5}),
        (3, "model_stock", {}),
    ],
)
def test_auto_finds_the_merge_that_is_best(count, method, parameters):
    inputs, base = family(SHAPES, count=count)
    target = {key: reference(method, inputs, base, key, **parameters) for key in SHAPES}
    result, losses = search(inputs, base, target, plot="search.png")
    assert result.merge.method == method
    assert {name: getattr(result.merge, name) for name in parameters} == parameters
    assert len(losses) == len(result.candidates) <= 50
    assert Path("search.png").stat().st_size > 0


@pytest.mark.parametrize("strategy", ["auto", "window", "greedy"])
@pytest.mark.parametrize("budget", [1, 4, 100])
@pytest.mark.parametrize(
    "named",
    [
        {"scale": 0.3},
        {"method": "ties", "density": 0.1},
        {"method": "slerp"},
        {"method": "model_stock"},
        {"method": "dare_linear", "seed": 5},
    ],
    ids=str,
)
def test_what_is_named_holds_though_an_input_alone_is_better(named, budget, strategy):
    inputs, base = family(SHAPES)
    target = {key: value + 1e-3 for key, value in inputs[2].items()}
    result, losses = search(inputs, base, target, search=strategy, budget=budget, **named)
    assert {name: getattr(result.merge, name) for name in named} == named
    assert len(losses) <= budget
    used = [inputs[int(each.path.split()[-1])] for each in result.inputs]
    settings = {"weights": [each.weight for each in result.inputs], "scale": result.merge.scale}
    settings |= {"density": result.merge.density or 1, "seed": result.merge.seed}
    assert_merge(result.state_dict, result.merge.method, used, base, **settings)


@pytest.mark.parametrize("named", [{"density": 0.5}, {"seed": 2}], ids=str)
def test_auto_searches_the_methods_that_take_what_is_named(named):
    inputs, base = family(SHAPES)
    target = {
        key: reference("dare_linear", inputs, base, key, scale=0.3, **named) for key in SHAPES
    }
    result, _ = search(inputs, base, target, **named)
    assert {name: getattr(result.merge, name) for name in named} == named
    assert any("dare_linear" in candidate.name for candidate in result.candidates)


def test_a_merge_that_overflows_does_not_end_a_search():
    base, tuned = ({"weight": torch.full((4,), value).half()} for value in (0.0, 30000.0))
    result, _ = search([tuned], base, {"weight": torch.full((4,), 1e5)})
    assert result.merge.scale == 2


def test_best_ranks_the_inputs_as_saved_and_then_merges():
    inputs, base = family(SHAPES)
    result, losses = search(inputs, base, inputs[1], search="none", best=1, method="slerp")
    assert min(losses) == 0
    assert_merge(result.state_dict, "slerp", [inputs[1]], base)


@pytest.mark.parametrize(
    "numbers", [{"weights": [1, 3]}, {"layers": [{"match": "*", "weights": [1, 3]}]}]
)
def test_best_refuses_numbers_that_could_go_to_either_file(models, numbers):
    names = ["epoch_3.safetensors", "epoch_1.safetensors"]
    for name, state in zip(names, models[0], strict=False):
        save_file(state, name)
    with pytest.raises(InputError, match="Name them oldest first"):
        search(names, None, models[1], search="none", best=2, **numbers)
    result, _ = search(names[::-1], None, models[1], search="none", best=2, **numbers)
    assert_merge(result.state_dict, "mean", models[0][:2], models[1], weights=[3, 1])


def test_a_search_refuses_weights_in_a_layer():
    inputs, base = family(SHAPES)
    with pytest.raises(InputError, match="A search chooses the weights"):
        search(inputs, base, base, layers=[{"match": "*", "weights": "linear"}])
