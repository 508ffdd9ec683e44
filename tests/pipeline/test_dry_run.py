import json
import re

import pytest
from support.team import GATED

READS = re.compile(r"GET |POST \S*/search")


@pytest.fixture
def rehearse(proxied_team, proxy, cli):
    """A dry run, which must write nothing; and then a real one, which must do as it said."""

    def both(run_id, *flags, **sections):
        recipe = proxied_team.recipe(run_id, **sections)
        proxy.log.clear()
        dry = json.loads(cli("run", recipe, "--dry-run", "--json", *flags).out)
        assert [line for line, _ in proxy.log if not READS.match(line)] == []
        assert (dry["created"], dry["promoted"]) == (False, False)
        real = json.loads(cli("run", recipe, "--json", *flags).out)
        assert (dry["would_register"], dry["would_promote"]) == (real["created"], real["promoted"])
        assert dry["metrics"] == pytest.approx(real["metrics"])
        return dry

    return both


def test_it_foretells_each_verdict(proxied_team, rehearse, cli):
    team = proxied_team
    first, worse, better = (team.train(noise=noise) for noise in (0.2, 0.4, 0.05))
    assert "would become champion" in rehearse(first, **GATED)["reason"]
    assert rehearse(first, **GATED)["reason"].startswith("Nothing new")
    assert "already is champion" in rehearse(first, "--force", **GATED)["reason"]
    assert "does not beat version 1" in rehearse(worse, **GATED)["reason"]

    strict = GATED | {"promote": {"min_gain": 100}}
    assert not rehearse(better, **strict)["would_promote"]
    assert rehearse(better, **GATED)["version"] == team.holder() == 3

    cli("rollback", team.name)
    recast = GATED | {"average": {"dtype": "float32"}}
    assert "rolled back" in rehearse(better, **recast)["reason"]

    with (team.folder / "project.py").open("a") as module:
        module.write("\nUNUSED = 1\n")
    assert rehearse(first, **GATED)["reason"].startswith("Nothing new")


def test_without_a_gate_and_without_enough_checkpoints(proxied_team, rehearse):
    assert rehearse(proxied_team.train())["would_register"]
    assert rehearse(proxied_team.train(1, finish=False))["reason"].startswith("Nothing yet")


def test_a_log_gets_a_line_for_each_stage(team, cli):
    done = cli("run", team.recipe(team.train(), **GATED), "--dry-run")
    stages = ["Finding checkpoints...", "Averaging...", "Scoring the average..."]
    assert [line for line in done.err.splitlines() if line in stages] == stages
    assert done.out.endswith("nothing was written to MLflow.\n")
    assert cli("run", team.folder / "recipe.yaml", "--dry-run", "--dask", "tcp://x").status == 2


def test_it_foretells_that_the_results_have_nowhere_to_go(team, cli):
    team.client.delete_experiment(team.client.create_experiment(f"{team.name}-results"))
    register = {"name": team.name, "experiment": f"{team.name}-results"}
    done = cli("run", team.recipe(team.train(), register=register), "--dry-run")
    assert (done.status, "is deleted" in done.err) == (2, True)
