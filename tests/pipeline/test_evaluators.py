"""Commands and callables as a recipe's evaluators."""

import functools
import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import project
from support.merges import opened
from support.team import EVALUATE, MODEL, loss_of, noisy

from avgtasks import InputError, Recipe, tasks
from avgtasks.flows import average_checkpoints
from avgtasks.orchestration.deployments import store_code
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import Code
from avgtasks.search.input_format import may_describe_a_model

# It reads the torch file without torch, which would take seconds to import each time. The right
# weights are zero, and a checkpoint's `offset` setting is part of its model.
SCRIPT = """
import json, pickletools, struct, sys, zipfile
from measure import loss
with zipfile.ZipFile(sys.argv[1]) as file:
    records = {name.partition("/")[2]: file.read(name) for name in file.namelist()}
texts = [text for _, text, _ in pickletools.genops(records["data.pkl"]) if isinstance(text, str)]
assert "model" in texts and "net.weight" in texts, texts
offset = float(next((text[7:] for text in texts if text.startswith("offset=")), 0))
weights = struct.unpack("<4f", next(data for name, data in records.items() if "data/" in name))
examples = [loss(weight + offset) for weight in weights]
print("scored", file=open("calls.txt", "a"))
print(json.dumps({"loss": sum(examples) / 4, "per_example": examples}))
"""
LINEAR = """
def build(scale=1):
    model = torch.nn.Linear(4, 1, bias=False)
    return model if scale == 1 else Scaled(4, 1, bias=False)

class Scaled(torch.nn.Linear):
    def forward(self, x):
        return 3 * super().forward(x)

def example():
    return torch.ones(2, 4)
"""
COMMAND = {"command": f"{shlex.quote(sys.executable)} -S tools/score.py {{path}}", "metric": "loss"}
BY_COMMAND = {"evaluate": COMMAND, "promote": {"alias": "champion"}}


@pytest.fixture
def scripted(team):
    (team.folder / "tools").mkdir()
    (team.folder / "tools/score.py").write_text(SCRIPT)
    (team.folder / "tools/measure.py").write_text("def loss(x):\n    return x * x\n")
    return team


def train(team, *points, **beside):
    run_id = team.start()
    for epoch, point in enumerate(points):
        state = {"net.weight": torch.full((1, 4), float(point))}
        team.log_epoch(run_id, epoch, state, score=0, **beside)
    team.client.set_terminated(run_id)
    return run_id


def calls(team):
    log = team.folder / "calls.txt"
    count = len(log.read_text().split()) if log.exists() else 0
    log.unlink(missing_ok=True)
    return count


def test_a_command_searches_and_guards_the_alias_and_an_edit_is_noticed(scripted):
    team, sections = scripted, BY_COMMAND | {"average": {"search": "auto"}}
    run_id = train(team, 9, 3, -1)
    first = team.run(run_id, **sections)
    assert (first.promoted, first.metrics["loss"], first.metrics["best_input/loss"]) == (
        True,
        pytest.approx(1 / 9),
        1,
    )
    assert calls(team) > 5
    assert ("Nothing new" in team.run(run_id, **sections).reason, calls(team)) == (True, 1)

    worse = team.run(train(team, 3, -2), **BY_COMMAND)
    assert (worse.promoted, worse.metrics["holder/loss"]) == (False, first.metrics["loss"])
    assert "paired bootstrap" in worse.summary

    (team.folder / "tools/measure.py").write_text("def loss(x):\n    return (x - 6) ** 2\n")
    edited = team.run(run_id, **sections)
    assert (edited.promoted, team.holder(), edited.metrics["loss"]) == (True, 3, 0)


def test_a_holder_is_scored_with_its_own_settings_or_not_at_all(scripted):
    team = scripted
    old = train(team, 4, 6, settings="offset=-5")
    assert team.run(old, **BY_COMMAND).metrics["loss"] == 0
    # Under today's settings the holder's weights would score 25, and lose.
    challenger = train(team, 2, 0, 1.5, -1.5, 3, settings="offset=0")
    outcome = team.run(challenger, **BY_COMMAND)
    assert (outcome.promoted, outcome.metrics["holder/loss"]) == (False, 0)

    for file in Path(team.client.get_run(old).info.artifact_uri).rglob("*.pt"):
        file.unlink()
    outcome = team.run(challenger, force=True, **BY_COMMAND)
    assert "its own checkpoints are gone" in outcome.reason
    assert team.holder() == 1


@pytest.mark.parametrize(
    ("make", "has_settings"),
    [
        (lambda net: net.state_dict(), False),
        (lambda net: {"model": net.state_dict(), "optimizer": {}, "epoch": 3, "loss": 0.1}, False),
        (lambda net: {"model": net.state_dict(), "training_args": {"act": "relu"}}, True),
        (lambda net: {"model": {"state_dict": net.state_dict(), "config": {"act": "relu"}}}, True),
        (lambda net: {"model": net, "epoch": 3}, True),
        (lambda net: net, True),
    ],
)
def test_which_checkpoints_may_hold_a_models_settings(make, has_settings):
    torch.save(make(project.build()), "saved.pt")
    assert may_describe_a_model(opened("saved.pt")) == has_settings


def test_a_version_that_outlived_its_inputs_is_scored_in_a_later_ones_format(scripted, cli):
    team = scripted
    old = train(team, 1, 3, settings="offset=0")
    team.run(old, evaluate=COMMAND)
    for file in Path(team.client.get_run(old).info.artifact_uri).rglob("*.pt"):
        file.unlink()
    team.run(train(team, 3, 5, settings="offset=0"), **BY_COMMAND)
    done = cli("promote", team.folder / "recipe.yaml", "--version", 1)
    assert (done.status, team.holder()) == (0, 1), done.err


def test_a_command_does_not_speak_for_a_stored_model_that_behaves_otherwise(scripted):
    team = scripted
    team.write_module("linear", LINEAR)
    model = {"factory": "linear:build", "example": "linear:example"}
    assert team.run(train(team, -3, 7), model=model, **BY_COMMAND).promoted
    second = team.run(train(team, -1, 2), model=model, **BY_COMMAND)
    assert (second.promoted, second.metrics["holder/loss"]) == (True, 4)
    other = team.run(train(team, -1, 1), model=model | {"args": {"scale": 3}}, **BY_COMMAND)
    assert "is not the recipe's model" in other.reason
    assert team.holder() == 2


def test_a_commands_scripts_travel_to_workers(scripted):
    team = scripted
    (team.folder / "run.sh").write_text(f"#!/bin/sh\n{COMMAND['command'].format(path='$1')}\n")
    (team.folder / "run.sh").chmod(0o755)
    evaluate = {"command": "./run.sh {path}", "metric": "loss"}
    recipe = Recipe.from_yaml(team.recipe(train(team, 1, 3), evaluate=evaluate))
    with Session() as session:
        stored = store_code(session, Code.of(recipe), "avgtasks")
    team.folder.rename(team.folder.with_name("gone"))
    deployed = recipe.model_copy(update={"code": stored.location})
    result = tasks.average.fn(deployed, tasks.discover.fn(deployed))
    assert tasks.evaluate.fn(deployed, result).average == {"loss": 4}


def test_a_recipe_takes_callables(team):
    run_id, seen = team.train(3), []

    def recipe(seed):
        def score(model):
            seen.append(seed)
            return project.errors(model, seed).mean()

        return Recipe(
            source={"runs": [run_id]},
            model={
                "factory": functools.partial(project.build, 8),
                "example": lambda: project.inputs(),
            },
            evaluate={"function": score, "metric": "loss"},
            register={"name": team.name},
            promote={},
        )

    outcome = average_checkpoints(recipe(1))
    assert (outcome.promoted, set(seen)) == (True, {1})
    assert outcome.metrics["loss"] == pytest.approx(loss_of(team.weights(1)))
    lineage = json.loads(Path(team.version(1).source, "avgtasks.json").read_text())
    assert lineage["recipe"]["evaluate"]["function"].endswith("<locals>.score")
    again = average_checkpoints(recipe(2))
    assert (again.created, set(seen)) == (False, {1, 2})
    with Session() as session, pytest.raises(InputError, match="cannot import .*top level"):
        store_code(session, Code.of(recipe(1)), "avgtasks")


def test_a_window_that_moved_by_one_keeps_its_scores_until_forced(team, monkeypatch, tmp_path):
    monkeypatch.setenv("EVALUATION_LOG", str(log := tmp_path / "calls"))
    run_id, evaluate = team.train(4), {"function": "project:validate", "metric": "loss"}
    sections = {"select": {"last": 4}, "average": {"search": "auto"}, "model": MODEL}
    recipe = Recipe.from_yaml(team.recipe(run_id, evaluate=evaluate, **sections))

    def search(force=False):
        log.write_text("")
        result = tasks.average.fn(recipe, tasks.discover.fn(recipe), force=force)
        refs = result.selection.checkpoints
        tried = {
            frozenset((refs[at].step, t.candidate.weights[at]) for at in t.candidate.members)
            for t in result.trials
        }
        return tried, len(log.read_text().split())

    before, _ = search()
    team.log_epoch(run_id, 4, noisy(0.1, 4))
    after, evaluations = search()
    assert evaluations - 1 == len(after - before) <= len(after) - 3  # the kept leader is one more
    assert search(force=True) == (after, len(after))


def test_a_new_clone_reuses_the_scores_of_the_last(team):
    run_id = team.train()
    sections = {"model": MODEL, "evaluate": EVALUATE, "average": {"search": "window"}}
    team.run(run_id, **sections)
    team.folder = shutil.copytree(team.folder, team.folder.with_name("clone"))
    sections["average"]["search"] = "auto"
    outcome = team.run(run_id, **sections, promote={})
    assert "kept from an earlier search" in outcome.summary
