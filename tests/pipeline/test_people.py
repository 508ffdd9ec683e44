"""What a person has decided stands: a move by hand, an approval, a refusal."""

import json
import os
import re
import shlex
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from prefect.client.schemas import filters
from prefect.states import Cancelling, Failed
from support.deployments import events_of
from support.servers import BIN, Process, wait_for
from support.team import EVALUATE, GATED

from avgtasks import InputError
from avgtasks.flows import BlockedError

APPROVED = GATED | {"promote": {"approval": True}}


def flow_runs(prefect, team):
    tagged = filters.FlowRunFilter(tags={"all_": [f"avgtasks.model.{team.name}"]})
    return prefect.read_flow_runs(flow_run_filter=tagged)


@pytest.mark.parametrize("is_noted", [True, False], ids=["today", "by 0.1.0"])
def test_a_move_by_hand_counts_as_a_rollback(team, cli, prefect, is_noted):
    team.run(team.train(noise=0.2), **GATED)
    team.run(better := team.train(noise=0.02), **GATED)
    team.client.set_registered_model_alias(team.name, "champion", "1")
    if not is_noted:
        team.client.delete_registered_model_tag(team.name, "avgtasks.holder.champion")
    edited = GATED | {"evaluate": EVALUATE | {"args": {"seed": 2}}}
    assert "rolled back" in cli("run", team.recipe(better, **edited), "--dry-run").out
    assert len(team.history(2)) == 1
    team.run_flow(better, **GATED)
    assert "someone moved champion to version 1 in MLflow" in team.history(2)[-1]["reason"]
    assert events_of(prefect, team, 1) == [("rolled-back", 2)]
    for force, sections in [
        (True, GATED),
        (False, edited),
        (False, GATED | {"average": {"dtype": "float32"}}),
    ]:
        assert "rolled back" in team.run(better, force, **sections).reason
    assert team.holder() == 1
    assert "lost champion by a move in MLflow" in cli("prune", team.name, "--keep", 0).out
    assert team.run(team.train(noise=0.01, seed=1), **GATED).promoted


def test_an_override_outlasts_new_data_and_can_be_rolled_back(team, cli):
    team.run(team.train(noise=0.2), **GATED)
    team.run(better := team.train(noise=0.02), **GATED)
    cli("promote", team.recipe(better, **GATED), "--version", 1, "--override", "2 misbehaves")
    edited = GATED | {"evaluate": EVALUATE | {"args": {"seed": 2}}}
    assert "refused for champion, as version 2" in team.run(better, **edited).reason
    assert (team.holder(), cli("rollback", team.name).status, team.holder()) == (1, 0, 2)
    assert not [
        tag for tag in team.client.get_registered_model(team.name).tags if ".refused." in tag
    ]


@pytest.fixture
def waiting(team, prefect, tmp_path):
    """`avgtasks run`, paused for approval, and its flow run."""
    command = [BIN / "avgtasks", "run", team.recipe(team.train(), **APPROVED)]
    with Process(command, tmp_path / "waiting") as process:
        (run,) = wait_for(
            lambda: [r for r in flow_runs(prefect, team) if r.state.is_paused()], "a pause"
        )
        assert (team.versions(), team.holder()) == ([1], None)
        yield process, run


def test_the_printed_command_approves(team, cli, prefect, waiting):
    process, run = waiting
    command = re.search(r"To approve: `avgtasks (.*)`", process.log.read_text())[1]
    report = team.client.download_artifacts(team.version(1).run_id, "report/report.md", ".")
    with open(report) as file:
        assert "is ready to become champion" in file.read()
    again = json.loads(cli("run", team.folder / "recipe.yaml", "--json").out)
    assert (again["outcome"], again["holds_alias"]) == ("waiting", False)

    assert (cli(*shlex.split(command), "--by", "Ada").status, team.holder()) == (0, 1)
    assert process.child.wait(60) == 0
    approval = team.history(1)[-1]
    assert (approval["event"], approval["by"]) == ("approval", "Ada")
    assert datetime.now(UTC) - datetime.fromisoformat(approval["time"]) < timedelta(minutes=5)
    first, headline, rest = team.version(1).description.split("\n\n", 2)
    assert (first, headline.endswith("approved by Ada.**")) == ("Promoted.", True)
    assert ("To approve" in rest, "epoch_3" in rest) == (False, True)
    assert rest.startswith("Earlier: Version 1 of")
    assert prefect.read_flow_run(run.id).name.endswith("v1: promoted to champion")
    assert [kind for kind, _ in events_of(prefect, team, 3)] == [
        "registered",
        "approval-requested",
        "promoted",
    ]


def test_resuming_the_flow_run_approves(team, prefect, waiting):
    process, run = waiting
    prefect.resume_flow_run(run.id)
    assert (process.child.wait(60), team.holder()) == (0, 1)
    assert str(run.id) in team.history(1)[-1]["by"]


def test_cancelling_the_flow_run_refuses(team, prefect, waiting):
    process, run = waiting
    prefect.set_flow_run_state(run.id, Cancelling())
    assert process.child.wait(60) == 0, process.log.read_text()
    assert (team.history(1)[-1]["event"], team.holder()) == ("refusal", None)
    assert prefect.read_flow_run(run.id).state.is_final()


def test_a_cancellation_that_no_process_saw_keeps_a_later_approval_out(team, cli, prefect, waiting):
    process, run = waiting
    process.stop()  # as a deployment's suspended run has none
    assert "to become champion" in cli("approve", team.name, "--version", 1, "--alias", "typo").err
    prefect.set_flow_run_state(run.id, Cancelling())
    without_prefect = {name: os.environ[name] for name in os.environ.keys() - {"PREFECT_API_URL"}}
    command = [BIN / "avgtasks", "approve", team.name, "--version", "1"]
    blind = subprocess.run(command, env=without_prefect, capture_output=True, text=True)
    assert (blind.returncode, f"flow run {run.id} asked" in blind.stderr) == (2, True)
    done = cli("approve", team.name, "--version", 1)
    assert (done.status, "whoever cancelled" in done.err, team.holder()) == (2, True, None)
    assert "avgtasks.holder.typo" not in team.client.get_registered_model(team.name).tags


def test_a_flow_run_that_ends_in_another_way_is_no_answer(team, prefect, waiting):
    process, run = waiting
    prefect.set_flow_run_state(run.id, Failed())
    process.child.wait(60)
    assert (team.history(1)[-1]["event"], team.holder()) == ("request", None)


def test_a_refusal_lasts_until_a_person_promotes(team, cli):
    run_id = team.train()
    assert team.run(run_id, **APPROVED).outcome == "waiting"
    assert "waits for approval" in cli("prune", team.name, "--keep", 0).out
    assert cli("refuse", team.name, "--version", 1).status == 0
    assert "does not wait for approval" in cli("approve", team.name, "--version", 1).err
    for force, sections in [(False, APPROVED), (True, APPROVED), (False, GATED)]:
        outcome = team.run(run_id, force, **sections)
        assert (outcome.outcome, "was refused" in outcome.reason) == ("unchanged", True)
    recast = team.run(run_id, **APPROVED | {"average": {"dtype": "float32"}})
    assert "the same weights were refused for champion, as version 1" in recast.reason
    assert (cli("promote", team.recipe(run_id, **GATED), "--version", 1).status, team.holder()) == (
        0,
        1,
    )


def test_an_approval_is_for_the_holder_that_was_beaten(team, cli):
    team.run(waits := team.train(noise=0.1), **APPROVED)
    team.run(team.train(noise=0.01), **GATED)
    assert "has moved since" in cli("approve", team.name, "--version", 1).err
    assert (team.run(waits, **APPROVED).outcome, team.holder()) == ("lost", 2)


def staged(**then):
    return GATED | {"promote": {"alias": "staging", "then": {"alias": "production"} | then}}


def a_day_passes(team):
    tag = "avgtasks.holder.staging"
    known = json.loads(team.client.get_registered_model(team.name).tags[tag])
    known["since"] = (datetime.now(UTC) - timedelta(hours=25)).isoformat()
    team.client.set_registered_model_tag(team.name, tag, json.dumps(known))


def test_a_version_moves_on_once_it_has_been_in_staging_for_long_enough(team, cli):
    sections = staged(after="24h")
    team.run(first := team.train(noise=0.2), **sections)
    assert (team.run(first, **sections).outcome, team.holder("production")) == ("unchanged", None)
    a_day_passes(team)
    foretold = json.loads(cli("run", team.recipe(first, **sections), "--dry-run", "--json").out)
    assert (foretold["alias"], foretold["would_promote"]) == ("production", True)
    # The one that has waited moves on, although a newer one takes its place in the same run.
    both = team.run_flow(second := team.train(noise=0.05), **sections)
    assert (both.version, team.holder("staging"), team.holder("production")) == (2, 2, 1)
    a_day_passes(team)
    later = team.run(second, **sections)
    assert (later.outcome, later.alias, later.holds_alias) == ("promoted", "production", True)
    assert "beats version 1" in later.reason

    cli("rollback", team.name, "--alias", "production")
    assert (team.run(second, True, **sections).outcome, team.holder("production")) == (
        "unchanged",
        1,
    )


def test_the_next_alias_has_the_same_gate_against_its_own_holder(team):
    team.run(team.train(noise=0.01), **GATED | {"promote": {"alias": "production"}})
    outcome = team.run(team.train(noise=0.2), **staged())
    assert "is not promoted to production" in outcome.reason
    assert (team.holder("staging"), team.holder("production")) == (2, 1)


def test_a_corrected_evaluator_reaches_the_next_alias_too(team):
    sections = staged() | {"evaluate": EVALUATE | {"function": "judge:score"}}
    team.write_module(
        "judge", "def score(model): return -validate(model)['loss'].round(decimals=2)"
    )
    team.run(team.train(noise=0.2), **GATED | {"promote": {"alias": "production"}})
    assert (
        "is not promoted to production"
        in team.run(run_id := team.train(noise=0.001), **sections).reason
    )
    team.write_module("judge", "score = validate")
    assert (team.run(run_id, **sections).alias, team.holder("production")) == ("production", 2)


def test_a_version_that_was_rolled_back_from_staging_cannot_be_approved(team, cli):
    sections = staged(approval=True)
    team.run(team.train(noise=0.2), **sections)
    assert "--version 2 --alias production" in team.run(team.train(noise=0.05), **sections).reason
    team.client.set_registered_model_alias(team.name, "staging", "1")
    refused = cli("approve", team.name, "--version", 2, "--alias", "production")
    assert (refused.status, "rolled back from staging" in refused.err) == (2, True)
    assert cli("approve", team.name, "--version", 1, "--alias", "production").status == 0
    assert team.holder("production") == 1


def test_a_blocked_run_and_a_failed_one_say_so_in_prefect(team, prefect):
    team.adopt(lambda path: (team.folder / path).mkdir())
    with pytest.raises(BlockedError):
        team.run_flow(run_id := team.train(), **GATED)
    with pytest.raises(InputError):
        team.run_flow(run_id, model={"factory": "project:missing"})
    ended = {(run.name, run.state.name) for run in flow_runs(prefect, team)}
    assert ended == {
        (f"{team.name} v2: blocked from champion", "Failed"),
        (f"{team.name}: failed", "Failed"),
    }
    assert events_of(prefect, team, 2) == [("registered", 2), ("blocked", 2)]
