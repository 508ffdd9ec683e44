"""A run's artifacts are read by the rules for folders."""

import json

import pytest
from support.series import formats_in
from support.team import noisy

from avgtasks import InputError


def run_of(team, paths):
    run_id = team.start()
    for seed, path in enumerate(paths):
        team.log(run_id, path, noisy(0.1, seed))
    team.client.set_terminated(run_id)
    return run_id


def paths(selection):
    return [ref.uri.split("/", 2)[2] for ref in selection.checkpoints]


def test_parts_are_no_steps_and_a_pattern_may_pick_one(team):
    run_id = run_of(team, [f"epoch_{e}/{p}.pt" for e in range(3) for p in ("model", "model_1")])
    assert paths(team.select(run_id, last=2)) == ["epoch_1", "epoch_2"]
    second = team.select({"runs": [run_id], "pattern": "model_1.pt"}, last=2)
    assert paths(second) == ["epoch_1/model_1.pt", "epoch_2/model_1.pt"]


def test_two_trainings_in_a_run_are_settled_by_the_printed_format(team):
    files = [f"stage{stage}/epoch_{epoch}.pt" for stage, epoch in ((1, 8), (1, 9), (2, 0), (2, 1))]
    run_id = run_of(team, files)
    with pytest.raises(InputError, match="source.step_format") as refusal:
        team.select(run_id, last=2)
    source = {"runs": [run_id], "step_format": formats_in(refusal.value)[0]}
    assert paths(team.select(source, last=2)) == files[2:]


def test_brackets_in_a_pattern_match_a_literal_name(team):
    files = [f"{name}_{epoch}.pt" for name in ("net[a]", "neta") for epoch in (1, 2)]
    assert paths(team.select({"runs": [run_of(team, files)], "pattern": "net[a]_*"})) == files[:2]


def test_a_plan_accounts_for_every_file(team, cli):
    run_id = run_of(team, ["ckpt_750M.pt", "ckpt_1B.pt", "ckpt_2B.pt", "avg_3.pt"])
    team.log(run_id, "notes.txt", b"hello")
    recipe = team.recipe(run_id, select={"last": 2})
    report = json.loads(cli("plan", recipe, "--json").out)
    assert [each["step"] for each in report["checkpoints"]] == [10**9, 2 * 10**9]
    left_out = [skip["uri"].rpartition("/")[2] for skip in report["skipped"]]
    assert left_out == ["avg_3.pt", "ckpt_750M.pt", "notes.txt"]
    assert "The order is that of the numbers in the names." in cli("plan", recipe).out
