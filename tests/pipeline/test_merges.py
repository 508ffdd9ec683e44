"""Merges in a recipe: their identity, their lineage, the search and the gate."""

import json
from pathlib import Path

import pytest
import torch
from support import project
from support.merges import assert_rounded, reference
from support.team import GATED, loss_of, noisy

from avgtasks import InputError, Recipe

WEIGHTS = "first.weight", "last.weight"


def shifted(amount, noise=0.0, seed=0):
    """The right weights, moved along one fixed direction."""
    right, far, near = noisy(0, 0), noisy(0.3, 99), noisy(noise, seed)
    return {
        key: value + amount * (far[key] - right[key]) if value.is_floating_point() else value
        for key, value in near.items()
    }


@pytest.fixture
def overshot(team):
    """A run that went twice as far as it should from a base, which lies beside the recipe."""
    run_id = team.start()
    for epoch in range(2):
        team.log_epoch(run_id, epoch, shifted(1, 0.01, epoch))
    team.client.set_terminated(run_id)
    torch.save(shifted(-1), team.folder / "base.pt")
    return run_id


def test_the_base_and_the_settings_are_part_of_a_result(team, overshot, cli):
    inputs, base = list(team.states[overshot].values()), shifted(-1)
    ties = {"base": "base.pt", "method": "ties", "density": 0.5}
    ties["layers"] = [{"match": "last.*", "scale": 0.5}]
    assert "(ties, scale 1, density 0.5)" in cli("plan", team.recipe(overshot, average=ties)).out
    assert team.run(overshot, average=ties).version == 1
    for key, scale in zip(WEIGHTS, (1, 0.5), strict=True):
        expected = reference("ties", inputs, base, key, scale=scale, density=0.5)
        assert_rounded(team.weights(1)[key], expected)
    recorded = json.loads(team.version(1).tags["avgtasks.base"])
    assert recorded["uri"] == str(team.folder / "base.pt")
    assert "ties, scale 1, density 0.5" in team.version(1).description

    # Neither another copy of the base nor a default that is spelt out is another result.
    team.log(other := team.start(), "start.pt", {"model": base})
    same = ties | {"base": f"runs:/{other}/start.pt", "scale": 1}
    assert not team.run(overshot, average=same).created
    assert team.run(overshot, average=ties | {"density": 0.4}).version == 2
    torch.save(shifted(-2), team.folder / "base.pt")
    assert team.run(overshot, average=ties).version == 3
    assert json.loads(team.version(3).tags["avgtasks.base"])["digest"] != recorded["digest"]
    assert team.run(overshot).version == 4
    assert not team.run(overshot, average={"method": "mean"}).created


def test_a_search_pulls_back_to_the_base_and_is_gated(team, overshot, cli):
    sections = {"average": {"base": "base.pt", "search": "auto"}, **GATED}
    outcome = team.run(overshot, **sections)
    assert outcome.promoted
    assert "(mean, scale 0.5)" in outcome.summary
    served = project.errors(team.served(), 1).mean().item()
    assert outcome.metrics["loss"] == pytest.approx(served, rel=1e-4)
    assert served < outcome.metrics["best_input/loss"] / 50
    assert not team.run(overshot, **sections).created

    # One input alone is another model than its merge.
    alone = team.run(
        overshot, select={"last": 1}, **GATED | {"average": {"base": "base.pt", "scale": 0.9}}
    )
    assert alone.metrics["best_input/loss"] == pytest.approx(loss_of(team.states[overshot][1]))
    assert alone.metrics["loss"] < alone.metrics["best_input/loss"]
    assert (alone.promoted, team.holder()) == (False, 1)


def test_a_rollback_holds_back_one_merge_and_not_the_others(team, overshot, cli):
    def run(scale):
        return team.run(overshot, average={"base": "base.pt", "scale": scale}, **GATED)

    assert [run(scale).promoted for scale in (0.9, 0.7)] == [True, True]
    assert cli("rollback", team.name).status == 0
    assert [run(scale).promoted for scale in (0.7, 0.5)] == [False, True]


def test_numbers_follow_the_paths_as_typed_in_every_run(team):
    states = {f"step_{step}.pt": noisy(0.1, step) for step in (1, 2)}
    for name, state in states.items():
        torch.save(state, team.folder / name)
    layered = {"weights": [1, 0], "layers": [{"match": "last.*", "weights": [0, 1]}]}
    for average in ({"weights": [1, 0]}, layered):
        for paths in (list(states), list(states)[::-1]):
            weights = team.weights(version := team.run({"paths": paths}, average=average).version)
            sources = paths if average is layered else paths[:1] * 2
            for key, name in zip(WEIGHTS, sources, strict=True):
                assert torch.equal(weights[key], states[name][key])
    assert len(json.loads(team.version(version).tags["avgtasks.inputs"])) == 2


@pytest.mark.parametrize("search", ["none", "auto"])
def test_plan_refuses_a_layer_that_matches_nothing(team, overshot, cli, search):
    average = {"base": "base.pt", "search": search, "layers": [{"match": "head.*", "scale": 2}]}
    done = cli("plan", team.recipe(overshot, average=average, **GATED))
    assert (done.status, "matches no weight" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("method: tise, base: b.pt", "Did you mean 'ties'"),
        ("method: ties", "needs a base"),
        ("base: b.pt, seed: 1", "ignores seed"),
        ("base: b.pt, method: ties, weights: [1, -1]", "no negative weights"),
        ("base: b.pt, layers: [{match: a, densty: 1}]", "Did you mean 'density'"),
        ("base: b.pt, layers: [{match: a}]", "sets nothing"),
        ("base: 'https://user:secret@127.0.0.1/b.pt'", "holds a password"),
    ],
)
def test_a_recipes_merge_is_checked_when_it_is_read(keys, message):
    Path("r.yaml").write_text(f"source: {{runs: a}}\nregister: {{name: m}}\naverage: {{{keys}}}")
    with pytest.raises(InputError, match=message):
        Recipe.from_yaml("r.yaml")
