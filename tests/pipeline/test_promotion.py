import json
import math
from pathlib import Path

import mlflow
import pytest
import torch
from prefect.client.schemas import filters
from support import project
from support.deployments import events_of
from support.team import EVALUATE, GATED, MODEL, loss_of, noisy

from avgtasks import Recipe, tasks


def test_only_a_winner_gets_the_alias_and_a_rollback_sticks(team, cli, prefect):
    fair, worse, better = (team.train(noise=noise) for noise in (0.1, 0.3, 0.02))
    assert [team.run_flow(run_id, **GATED).promoted for run_id in (fair, worse, better)] == [
        True,
        False,
        True,
    ]
    assert (
        "does not beat version 1"
        in json.loads(team.version(2).tags["avgtasks.verdict.champion"])["reason"]
    )
    assert events_of(prefect, team, 6) == [
        ("registered", 1),
        ("promoted", 1),
        ("registered", 2),
        ("rejected", 2),
        ("registered", 3),
        ("promoted", 3),
    ]
    key = filters.ArtifactFilter(key=filters.ArtifactFilterKey(like_=f"%{team.name}%"))
    assert len(prefect.read_artifacts(artifact_filter=key)) == 3

    assert (cli("rollback", team.name).status, team.holder()) == (0, 1)
    changed = GATED | {"promote": {"min_gain": 1e-9}}
    assert "rolled back" in team.run_flow(better, **changed).reason
    assert team.holder() == 1
    assert "no recorded predecessor" in cli("rollback", team.name).err
    assert json.loads(cli("promote", team.recipe(better, **GATED), "--version", 3, "--json").out)[
        "promoted"
    ]
    assert team.holder() == 3


def holders_after_each_rollback(team, cli):
    holders = []
    while (done := cli("rollback", team.name)).status == 0:
        holders.append(team.holder())
        assert len(holders) < 9
    assert "no recorded predecessor" in done.err
    return holders


def champions(team, cli, order):
    """Give the alias to these versions in turn. Each new one is registered first."""
    for number in order:
        if number not in team.versions():
            team.run(run_id := team.train(2, seed=number), model=GATED["model"])
            recipe = team.recipe(run_id, **GATED)
        assert cli("promote", recipe, "--version", number, "--override", "try").status == 0


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ([1, 2, 3, 2], [3, 1]),
        pytest.param([1, 2, 3, 4, 5, 2, 4], [2, 5, 3, 1], marks=pytest.mark.long),
    ],
)
def test_rollbacks_skip_what_was_rolled_back(team, cli, order, expected):
    champions(team, cli, order)
    assert holders_after_each_rollback(team, cli) == expected


def test_rollbacks_pass_a_pruned_version_to_a_champion_that_a_person_had_set(team, cli):
    team.run(team.train(2), model=GATED["model"])
    team.client.set_registered_model_alias(team.name, "champion", "1")
    champions(team, cli, [2, 3, 2])
    cli("rollback", team.name)
    cli("prune", team.name, "--keep", 0, "--yes")
    assert (team.versions(), holders_after_each_rollback(team, cli)) == ([1, 3], [1])


def test_a_rolled_back_version_that_a_person_has_restored_is_not_skipped(team, cli):
    champions(team, cli, [1, 2])
    cli("rollback", team.name)
    team.client.set_registered_model_alias(team.name, "champion", "2")
    champions(team, cli, [3])
    assert holders_after_each_rollback(team, cli) == [2]  # that person took the alias from 1


def test_changed_settings_judge_the_same_version_again(team):
    team.run(team.train(noise=0.1), **GATED)
    better = team.train(noise=0.05)
    assert not team.run(better, **GATED | {"promote": {"min_gain": 9}}).promoted
    again = team.run(better, **GATED)
    assert (again.version, again.created, again.promoted, team.holder()) == (2, False, True, 2)
    for gain in (1, 2):
        assert not team.run(better, **GATED | {"promote": {"min_gain": gain}}).promoted
        assert json.loads(team.version(2).tags["avgtasks.verdict.champion"])["promoted"]


def test_from_staging_to_champion_after_the_checkpoints_are_gone(team, cli):
    run_id = team.train()
    team.run(run_id, **GATED | {"promote": {"alias": "staging"}})
    for file in Path(team.client.get_run(run_id).info.artifact_uri).rglob("*.pt"):
        file.unlink()
    out = cli("promote", team.recipe(run_id, **GATED), "--version", 1).out
    assert "is now champion" in out
    assert "no best input was at hand" in out
    assert (team.holder("staging"), team.holder()) == (1, 1)


def test_a_nan_score_never_wins(team, cli):
    team.write_module("broken", "def validate(model): return float('nan')")
    recipe = team.recipe(
        team.train(), **GATED | {"evaluate": EVALUATE | {"function": "broken:validate"}}
    )
    outcome = json.loads(cli("run", recipe, "--json").out)
    assert (outcome["created"], outcome["metrics"]["loss"], team.holder()) == (True, None, None)


def test_confidence_keeps_noise_from_replacing_the_holder(team):
    team.write_module(
        "wild",
        "def validate(model):\n"
        "    swings = 1 + 1e3 * torch.tensor([1.0, -1.0]).repeat(100)\n"
        "    return {'per_example': errors(model, 1).mean() * swings}",
    )
    team.run(team.train(noise=0.1), **GATED)
    better = team.train(noise=0.02)
    noisy_gate = {"confidence": 0.95, "function": "wild:validate"}
    assert "may be noise" in team.run(better, **GATED | {"promote": noisy_gate}).reason
    assert team.run(better, **GATED | {"promote": {"confidence": 0.95}}).promoted


def give_the_alias_to(team, folder):
    run_id = team.start()
    team.client.log_artifacts(run_id, folder, "model")
    team.client.create_registered_model(team.name)
    source = f"{team.client.get_run(run_id).info.artifact_uri}/model"
    team.client.create_model_version(team.name, source, run_id)
    team.client.set_registered_model_alias(team.name, "champion", "1")


def test_a_holder_of_another_shape_is_scored_only_as_it_is_served(any_team):
    holder, example = project.build(width=5), project.inputs().numpy()
    mlflow.pytorch.save_model(holder, "old", input_example=example, pip_requirements=[])
    give_the_alias_to(any_team, "old")
    blocked = any_team.run(run_id := any_team.train(), **GATED)
    assert (blocked.outcome, "'first.bias' is (5,), not (8,)" in blocked.reason) == (
        "blocked",
        True,
    )
    any_team.write_module(
        "client",
        "score = lambda served: validate_answers(served.predict(inputs().numpy()))\n"
        "validate_answers = lambda answers: errors(lambda _: torch.tensor(answers), 1).mean()",
    )
    outcome = any_team.run(run_id, **GATED | {"promote": {"served": "client:score"}})
    assert outcome.metrics["holder/loss"] == pytest.approx(project.errors(holder, 1).mean().item())
    assert any_team.holder() == 2


def test_a_holder_that_cannot_be_scored_keeps_the_alias(team):
    Path("old").mkdir()
    Path("old/notes.txt").write_text("no model")
    give_the_alias_to(team, "old")
    outcome = team.run(team.train(), **GATED)
    assert "the holder, version 1, could not be scored" in outcome.reason
    assert (team.versions(), team.holder()) == ([1, 2], 1)


def test_scores_against_a_holder_that_has_gone_move_nothing(team):
    recipe = Recipe.from_yaml(team.recipe(team.train(noise=0.2), **GATED))
    result = tasks.average(recipe, tasks.discover(recipe))
    scores = tasks.evaluate(recipe, result)
    version = tasks.register(recipe, result, scores)
    team.run(team.train(noise=0.01), **GATED)
    assert tasks.promote(recipe, version, scores).needs == "scores"
    assert team.holder() == 2


def test_a_soup_leaves_out_what_ruins_a_uniform_mean(team, monkeypatch, tmp_path):
    good = [noisy(0.1, seed) for seed in range(4)]
    diverged, other_seed = noisy(30, 9), project.build(seed=5).state_dict()
    for number, state in enumerate([good[0], diverged, *good[1:], other_seed]):
        team.log_epoch(run_id := team.start(start_time=number + 1), 0, state)
        team.client.set_terminated(run_id)
    source, select = {"experiment": team.name}, {"per_run": 1, "metric": "val_loss"}
    uniform = team.run(source, select=select, **GATED)
    assert (uniform.created, uniform.promoted, team.holder()) == (True, False, None)
    assert "worse than the best input" in uniform.reason

    team.log_epoch(team.start(), 0, noisy(math.nan, 0), score=0.0)
    monkeypatch.setenv("EVALUATION_LOG", str(log := tmp_path / "calls"))
    team.write_module(
        "counted", "def make():\n    open('builds', 'a').write('x')\n    return build()"
    )
    sections = GATED | {"model": MODEL | {"factory": "counted:make"}}
    soup = team.run(source, select=select, average={"search": "auto", "budget": 20}, **sections)
    assert (soup.promoted, Path("builds").read_text()) == (True, "x")
    assert "judged on the data that it searched" in soup.summary
    assert "not finite" in soup.summary
    lineage = json.loads(Path(team.version(2).source, "avgtasks.json").read_text())["average"]
    weights = [ref["weight"] for ref in lineage["selection"]["checkpoints"]]
    assert (weights[1], weights[5]) == (0, 0)
    assert sum(map(bool, weights)) > 1
    assert len(log.read_text().split()) == len(lineage["trials"]) + 3 <= 23
    best_trial = min(trial["score"] for trial in lineage["trials"])
    assert soup.metrics["loss"] == best_trial == pytest.approx(loss_of(team.weights(2)))


def test_a_searchs_winner_has_the_bits_of_the_same_mix_asked_for(team):
    run_id = team.train(5)
    team.run(run_id, average={"search": "window"}, model=MODEL, evaluate=EVALUATE)
    lineage = json.loads(Path(team.version(1).source, "avgtasks.json").read_text())["average"]
    team.run(
        run_id, average={"weights": [r["weight"] for r in lineage["selection"]["checkpoints"]]}
    )
    torch.testing.assert_close(team.weights(2), team.weights(1), rtol=0, atol=0)


def test_a_search_that_finds_the_same_mix_again_does_not_undo_a_rollback(team, cli):
    team.run(team.train(noise=0.3), **GATED)
    run_id, sections = team.train(), GATED | {"average": {"search": "greedy"}}
    assert team.run(run_id, **sections).promoted
    cli("rollback", team.name)
    team.log_epoch(run_id, 4, noisy(9, seed=4))
    assert "rolled back" in team.run(run_id, **sections).reason
    assert (team.versions(), team.holder()) == ([1, 2], 1)
