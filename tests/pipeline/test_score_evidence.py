"""Scores and abandoned branches in real stores. A checkpoint's weights equal its own score."""

import os
import time
from pathlib import Path

import pytest
import torch
import yaml
from mlflow.entities import Metric
from support.loops import Loop, judge_newest, play

from avgtasks import InputError, load_weights

RANKED = {"metric": "val_loss", "mode": "min"}


def weights(value, **counters):
    return {"model": {"w": torch.full((2, 2), float(value), dtype=torch.float64)}, **counters}


def steps(selection):
    return [ref.step for ref in selection.checkpoints]


def assert_own_scores(selection):
    refs = selection.checkpoints
    assert [ref.metric for ref in refs] == [load_weights(ref.uri)["w"][0, 0] for ref in refs]
    assert refs


def in_bulk(team, files, scores):
    """A running job whose times say nothing. `scores` are (step, value), oldest first."""
    run_id = team.start()
    for name, content in files.items():
        team.log(run_id, name, content)
    points = [Metric("val_loss", value, at, step) for at, (step, value) in enumerate(scores)]
    team.client.log_batch(run_id, points)
    return run_id


def replayed(team, server, played):
    """A synthetic loop's run, on a server whose files have that loop's times."""
    run_id = team.start()
    folder = server.artifacts / team.experiment / run_id / "artifacts"
    folder.mkdir(parents=True)
    for file in played.files:
        path = folder / f"{'step' if file.counts_batches else 'epoch'}_{file.step}.pt"
        torch.save(weights(file.score or file.saved_at, **file.counters), path)
        os.utime(path, (file.saved_at - 1e8,) * 2)
    points = [Metric("val_loss", p.value, int(1e3 * (p.time - 1e8)), p.step) for p in played.points]
    team.client.log_batch(run_id, points)
    if played.finished:
        team.client.set_terminated(run_id)
    return run_id


@pytest.mark.parametrize(
    "loop",
    [
        Loop(name_from=1),
        Loop(step_from=1, baseline=True, ending="running"),
        Loop(name_from=1, saves="other", save_first=True),
        Loop(units=("epoch", "batch"), step_from=1, validates=2),
        Loop(saves="improved", ending="caught up", seed=3),
    ],
)
def test_a_servers_times_settle_what_the_numbers_cannot(remote_team, mlflow_server, loop):
    run_id = replayed(remote_team, mlflow_server, play(loop))
    assert_own_scores(remote_team.select(run_id, best=3, **RANKED))


def test_init_pins_the_offset_that_a_real_loops_times_show(team, cli):
    run_id = team.start()
    for epoch in range(4):
        time.sleep(1)
        team.client.log_metric(run_id, "val_loss", epoch, step=epoch)
        team.log(run_id, f"epoch_{epoch + 1}.pt", weights(epoch))
    select = yaml.safe_load(cli("init", run_id).out)["select"]
    assert select == {"best": 4, "step_offset": -1, **RANKED}
    for path in Path(team.client.get_run(run_id).info.artifact_uri).iterdir():
        path.touch()  # as a move to another store does
    with pytest.raises(InputError, match="cannot be tied with certainty"):
        team.select(run_id, best=3, **RANKED)
    assert_own_scores(team.select(run_id, **select))


def test_a_name_and_a_header_that_count_differently_need_an_offset(team):
    files = {f"epoch_{e + 1}.pt": weights(e, epoch=e) for e in range(1, 8, 2)}
    run_id = in_bulk(team, files, [(e + 1, e) for e in range(8)])
    with pytest.raises(InputError, match="Offsets that fit: 0, -1"):
        team.select(run_id, best=3, **RANKED)
    assert_own_scores(team.select(run_id, best=3, step_offset=0, **RANKED))


def test_steps_that_start_again_tie_no_scores_and_lose_no_files(team):
    files = {f"epoch_{e}.pt": weights(e) for e in range(8)}
    run_id = in_bulk(team, files, [(e % 5, e) for e in range(8)])
    for offset in (None, 0):
        with pytest.raises(InputError, match="start again at 0.*select.rescore"):
            team.select(run_id, best=3, step_offset=offset, steps="0:", **RANKED)
    with pytest.raises(InputError, match='"0:" to keep it'):
        team.select(run_id, last=2)
    assert steps(team.select(run_id, last=2, steps="0:")) == [6, 7]


@pytest.mark.parametrize("name", ["epoch_{}.pt", "checkpoint-{}/model.pt"])
def test_without_times_the_files_beyond_a_resumed_run_are_refused(team, name):
    files = {name.format(e): weights(e) for e in range(8)}
    run_id = in_bulk(team, files, [(e, e) for e in (*range(8), 3, 4)])
    with pytest.raises(InputError, match='went back from step 7 to 3, and is at 4.*"0:4"'):
        team.select(run_id, last=3)
    assert steps(team.select(run_id, last=3, steps="0:4")) == [2, 3, 4]


def test_with_times_the_files_beyond_a_resumed_run_are_left_out(remote_team, mlflow_server):
    runs = (play(Loop(ending="resumed", seed=seed)) for seed in range(20))
    played = next(run for run in runs if judge_newest(run) == "right" and run.files[-1].abandoned)
    selection = remote_team.select(replayed(remote_team, mlflow_server, played), last=2)
    assert steps(selection) == [file.step for file in played.files if not file.abandoned][-2:]
    assert any("branch that the run left" in skip.reason for skip in selection.skipped)


def test_times_alone_raise_a_doubt_that_steps_settle(remote_team, mlflow_server):
    team, played = remote_team, play(Loop(epochs=8))
    run_id = replayed(team, mlflow_server, played)
    for epoch in (3, 4):
        team.log(run_id, f"epoch_{epoch}.pt", weights(100 + epoch))
    with pytest.raises(InputError, match='step 4 was saved after step 7.*select.steps: "0:4"'):
        team.select(run_id, last=2)
    assert steps(team.select(run_id, last=2, steps="0:4")) == [3, 4]
    assert steps(team.select(run_id, last=2, steps="0:7")) == [6, 7]
