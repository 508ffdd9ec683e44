"""A recipe with a follow section, beside a trainer that keeps only its last two saves."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from support.series import save
from support.team import EVALUATE, GATED, MODEL, loss_of, noisy
from support.tensors import reference_mean

from avgtasks import InputError, Recipe, tasks
from avgtasks.flows import average_checkpoints

FOLLOW = {"follow": {"keep": "kept", "windows": [2, 4]}}


def save_epoch(team, run_id, epoch, noise=0.1):
    state = team.states[run_id][epoch] = noisy(noise, epoch)
    (folder := team.folder / "saves" / run_id).mkdir(parents=True, exist_ok=True)
    torch.save({"model": state}, folder / f"epoch_{epoch}.pt")
    (folder / f"epoch_{epoch - 2}.pt").unlink(missing_ok=True)
    team.client.log_metric(run_id, "val_loss", loss_of(state), step=epoch)


def source_of(run_id):
    return {"runs": [run_id], "paths": ["saves/{run_id}"]}


def logged(team, run_id, window):
    history = team.client.get_metric_history(run_id, f"avgtasks/last_{window}/loss")
    return sorted((point.step, point.value) for point in history)


def test_each_tick_follows_and_selects_from_the_kept_and_the_live(team):
    run_id = team.start()
    sections = {"model": MODEL, "evaluate": EVALUATE, "select": {"last": 4}, **FOLLOW}
    source = {"experiment": team.name, "paths": ["saves/{run_id}"]}
    for epoch in range(3):
        save_epoch(team, run_id, epoch)
        assert team.run(source, **sections).outcome == "nothing_yet"
    save_epoch(team, run_id, 3)
    recipe = Recipe.from_yaml(team.folder / "recipe.yaml")
    steps = [ref.step for ref in tasks.discover.fn(recipe).checkpoints]
    assert (steps, len(logged(team, run_id, 1))) == ([0, 1, 2, 3], 3)
    assert average_checkpoints(recipe, run_id=run_id).version == 1
    team.assert_is_mean(1, run_id)

    states = list(team.states[run_id].values())
    assert logged(team, run_id, 4) == [(3, pytest.approx(loss_of(reference_mean(states))))]
    assert [step for step, _ in logged(team, run_id, 2)] == [1, 2, 3]
    assert team.client.get_run(run_id).info.status == "RUNNING"

    # The experiment's next run has copies of its own.
    save_epoch(team, later := team.start(), 0)
    assert [point.step for point in tasks.follow.fn(recipe).points] == [0]
    assert sorted(os.listdir(team.folder / "kept")) == sorted([run_id, later])
    assert team.versions() == [1]


def test_kept_checkpoints_are_ranked_by_the_trainers_metric_and_never_by_ours(team):
    run_id = team.start()
    sections = {"model": MODEL, "evaluate": EVALUATE, **FOLLOW}
    recipe = Recipe.from_yaml(team.recipe(source_of(run_id), **sections))
    for epoch, noise in enumerate([0.01, 0.02, 0.3, 0.4]):
        save_epoch(team, run_id, epoch, noise)
        tasks.follow.fn(recipe)
    team.client.set_terminated(run_id)

    def best(metric):
        select = {"best": 2, "metric": metric}
        recipe = Recipe.from_yaml(team.recipe(source_of(run_id), select=select, **sections))
        return [ref.step for ref in tasks.discover.fn(recipe).checkpoints]

    assert best("val_loss") == [0, 1]
    shutil.rmtree(team.folder / "saves")
    assert (best("val_loss"), len(tasks.follow.fn(recipe).kept)) == ([0, 1], 4)
    with pytest.raises(InputError, match="val_loss") as refusal:
        best("loss")
    assert "avgtasks/" not in str(refusal.value)


@pytest.mark.parametrize(("limit", "last_epoch"), [("2", 0), (None, 6)])
def test_a_selection_that_rotation_can_never_meet_names_follow(team, limit, last_epoch):
    run_id = team.start()
    if limit:
        team.client.log_param(run_id, "save_total_limit", limit)
    for epoch in range(last_epoch + 1):
        save_epoch(team, run_id, epoch)
    with pytest.raises(InputError, match="waiting will not help.*avgtasks follow"):
        team.select(source_of(run_id), last=4)


def test_a_resumed_run_that_has_saved_too_few_is_waited_for(team):
    run_id = team.start()
    for epoch in (50, 51):
        save_epoch(team, run_id, epoch)
    assert team.select(source_of(run_id), last=4).waiting


def test_a_new_run_at_the_same_path_must_have_resumed_the_old_one(team, cli):
    def follow(run_id, *epochs):
        for epoch in epochs:
            save(f"out/epoch_{epoch}.pt", epoch)
        return cli("follow", "out", "--keep", "k", "--windows", 4, "--once", "--run", run_id)

    assert follow(team.start(), 1, 2).status == follow(team.start(), 3).status == 0
    shutil.rmtree("out")
    assert "another training" in follow(team.start(), 7).err
    assert "step_7.pt" not in os.listdir("k")


def test_files_from_before_a_run_are_dropped_once_it_has_saved(team):
    for step in (5, 6):
        save(team.folder / f"out/step_{step}.pt", step, time=step)
    source = {"runs": [team.start()], "paths": ["out"]}
    recipe = Recipe.from_yaml(team.recipe(source, **FOLLOW))
    tasks.follow.fn(recipe)
    save(team.folder / "out/step_10.pt", 10)
    assert [Path(path).name for path in tasks.follow.fn(recipe).kept] == ["step_10.pt"]


def test_a_curve_that_fails_does_not_hold_up_a_run(team):
    run_id = team.start()
    for epoch in range(2):
        save_epoch(team, run_id, epoch)
        if epoch == 0:
            torch.save({"other": torch.ones(2)}, team.folder / "saves" / run_id / "epoch_0.pt")
    sections = {"model": MODEL, "evaluate": EVALUATE, "select": {"last": 1}, **FOLLOW}
    assert team.run(source_of(run_id), **sections).version == 1


def test_a_recipe_that_selects_more_than_it_keeps_is_refused(team):
    with pytest.raises(InputError, match="add 5 to follow.windows"):
        Recipe.from_yaml(team.recipe("a1", select={"last": 5}, **FOLLOW))


def test_a_run_outlives_the_checkpoints_that_it_has_chosen(team):
    run_id = team.start()
    for epoch in range(2):
        save_epoch(team, run_id, epoch)
    saves = team.folder / "saves" / run_id
    team.write_module(
        "rotating",
        f"import shutil\ndef score(model):\n"
        f"    shutil.rmtree({str(saves)!r}, ignore_errors=True)\n    return validate(model)",
    )
    evaluate = {"function": "rotating:score", "metric": "loss"}
    outcome = team.run(source_of(run_id), **GATED | {"evaluate": evaluate})
    assert (outcome.promoted, Path(saves).exists()) == (True, False)
    team.assert_is_mean(1, run_id)
    assert "best_input/loss" in outcome.metrics
