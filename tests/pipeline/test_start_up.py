"""A command imports and starts only what it needs."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from support.team import EVALUATE, GATED, noisy

from avgtasks import Recipe
from avgtasks.pipeline.driver import outcome_if_idle
from avgtasks.pipeline.session import Session

PROGRAM = """
import json, sys
from avgtasks.cli import main
status = main([*sys.argv[1:], "--json"])
print(json.dumps(sorted({"torch", "prefect", "matplotlib"} & set(sys.modules))))
sys.exit(status)
"""


def without_a_server(*arguments):
    """What a command prints, and the heavy libraries that it has imported."""
    environment = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    command = [sys.executable, "-c", PROGRAM, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_plan_imports_neither_torch_nor_prefect(team):
    plan, imported = without_a_server("plan", team.recipe(team.train()))
    assert (len(plan["checkpoints"]), imported) == (4, [])


@pytest.mark.parametrize(("recheck", "needed"), [({"recheck": "12h"}, []), ({}, ["torch"])])
def test_nothing_new_is_found_without_prefect_and_without_torch_if_no_check_is_due(
    team, recheck, needed
):
    run_id, sections = team.train(), GATED | {"evaluate": EVALUATE | recheck}
    team.run_flow(run_id, **sections)
    outcome, imported = without_a_server("run", team.recipe(run_id, **sections))
    assert (outcome["version"], outcome["reason"][:11], imported) == (1, "Nothing new", needed)


def new_checkpoint(team, run_id):
    team.log_epoch(run_id, 4, noisy(0.1, 99))


def edited_model(team, run_id):
    with (team.folder / "project.py").open("a") as module:
        module.write("\nNet.forward = lambda self, x: self.last(self.first(x))\n")


def lost_verdict(team, run_id):
    for tag in ("avgtasks.verdict.champion", "avgtasks.history.0001"):
        team.client.delete_model_version_tag(team.name, "1", tag)


def moved_alias(team, run_id):
    team.client.delete_registered_model_alias(team.name, "champion")


@pytest.mark.parametrize("change", [new_checkpoint, edited_model, lost_verdict, moved_alias])
def test_work_that_is_due_is_left_to_the_flow(team, change):
    def idle():
        with Session() as session:
            return outcome_if_idle(session, Recipe.from_yaml(team.recipe(run_id, **GATED)))

    run_id = team.train()
    team.run_flow(run_id, **GATED)
    assert replace(idle(), reason="") == replace(team.run_flow(run_id, **GATED), reason="")
    change(team, run_id)
    assert idle() is None
