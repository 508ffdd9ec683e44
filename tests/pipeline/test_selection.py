import json
import math

import pytest
import torch
from mlflow.entities import Metric
from support.team import EVALUATE, MODEL, loss_of, noisy

from avgtasks import InputError

RANKED = {"metric": "val_loss", "mode": "min"}


def steps(selection):
    return [ref.step for ref in selection.checkpoints]


def reasons(selection):
    return {skip.uri.rpartition("/")[2]: skip.reason for skip in selection.skipped}


def run_with(team, files, scores, finish=True):
    run_id = team.start()
    for number in files:
        team.log(run_id, f"ckpt_{number}.pt", noisy(0.1, number))
    for step, score in scores:
        team.client.log_metric(run_id, "val_loss", score, step=step)
    if finish:
        team.client.set_terminated(run_id)
    return run_id


def test_last_steps_and_every(team):
    run_id = team.train(12)
    assert steps(team.select(run_id, last=3)) == [9, 10, 11]
    assert steps(team.select(run_id, steps="8:10")) == [8, 9, 10]
    assert steps(team.select(run_id, last=3, every=4)) == [3, 7, 11]
    with pytest.raises(InputError, match="13 checkpoints are needed, and 12 can be used"):
        team.select(run_id, last=13)


def test_a_resumed_run_uses_the_latest_value_and_non_finite_scores_are_out(any_team):
    scores = [(0, math.nan), (1, 0.1), (2, -math.inf), (3, 0.5), (4, 0.6), (1, 0.9)]
    selection = any_team.select(run_with(any_team, range(5), scores), best=2, **RANKED)
    assert steps(selection) == [3, 4]
    assert (
        reasons(selection)["ckpt_2.pt"]
        == reasons(selection)["ckpt_0.pt"]
        == "its val_loss is not finite"
    )


def test_counting_from_one_is_never_guessed(team):
    run_id = run_with(team, [1, 2, 3], [(0, 0.1), (1, 0.2), (2, 0.9)])
    with pytest.raises(InputError, match=r"select.step_offset.*Offsets that fit: -1"):
        team.select(run_id, best=2, **RANKED)
    assert steps(team.select(run_id, best=2, step_offset=-1, **RANKED)) == [1, 2]


def test_the_nearest_step_is_never_used(team):
    run_id = run_with(team, [100, 200, 300], [(100, 5), (203, 0), (300, 6)])
    selection = team.select(run_id, best=2, step_offset=0, **RANKED)
    assert reasons(selection) == {"ckpt_200.pt": "no val_loss was logged at step 200"}


def test_a_misspelt_metric_lists_the_real_ones(team):
    with pytest.raises(InputError, match="It has: val_loss. Did you mean 'val_loss'"):
        team.select(team.train(), best=2, metric="valloss", mode="min")


def test_rescoring_ranks_by_the_evaluator_and_not_the_log(team):
    run_id = team.start()
    for epoch, noise in enumerate([0.05, 2, 0.06, math.nan, 3]):
        team.log_epoch(run_id, epoch, noisy(noise, epoch), score=-epoch)
    team.run(run_id, select={"best": 2, "rescore": True}, model=MODEL, evaluate=EVALUATE)
    team.assert_is_mean(1, run_id, [0, 2])


def test_an_experiment_means_its_latest_run_and_per_run_mixes(team):
    runs = [
        team.train(3, seed=n, start_time=1000 + n, tags={"kind": kind})
        for n, kind in enumerate("aab")
    ]
    source = {"experiment": team.name}
    assert {ref.run_id for ref in team.select(source).checkpoints} == {runs[2]}
    sweep = team.select(source | {"filter": "tags.kind = 'a'"}, per_run=1, **RANKED)
    assert [(ref.run_id, ref.metric) for ref in sweep.checkpoints] == [
        (run_id, min(map(loss_of, team.states[run_id].values()))) for run_id in runs[:2]
    ]
    with pytest.raises(InputError, match="has no run that matches"):
        team.select(source | {"filter": "tags.kind = 'c'"})
    with pytest.raises(InputError, match="MLflow failed while searching"):
        team.select(source | {"filter": "kind is a"})


def test_more_logged_models_than_one_page(team):
    run_id = team.start()
    for step in range(1, 121):
        model = team.client.create_logged_model(team.experiment, f"step-{step}", run_id)
        if step in (1, 2):
            torch.save(noisy(0.1, step), "model.pt")
            team.client.log_model_artifact(model.model_id, "model.pt")
        team.client.finalize_logged_model(model.model_id, "READY")
    selection = team.select(run_id, steps="1:2")
    assert (steps(selection), len(selection.skipped)) == ([1, 2], 118)


def test_more_runs_than_one_page(team):
    oldest = team.train(2, start_time=1)
    for number in range(30):
        team.start(start_time=10 + number, tags={"avgtasks.schema": "1"})
    assert team.select({"experiment": team.name}).checkpoints[0].run_id == oldest


def test_a_running_job_waits_and_leaves_half_uploads_for_next_time(any_team):
    team = any_team
    run_id = team.train(2, finish=False)
    team.log(run_id, "checkpoints/epoch_2.pt", b"PK\3\4" + bytes(500))
    outcome = team.run(run_id, select={"last": 3})
    assert (outcome.version, outcome.reason[:11]) == (None, "Nothing yet")
    assert steps(team.select(run_id, last=2)) == [0, 1]
    team.client.set_terminated(run_id)
    with pytest.raises(InputError, match="epoch_2.pt is damaged"):
        team.select(run_id, last=2)


def test_a_folder_that_lacks_a_part_is_still_being_uploaded(team):
    run_id = team.start()
    for epoch, parts in enumerate(["abc", "abc", "ab"]):
        for part in parts:
            team.log(run_id, f"epoch_{epoch}/{part}.pt", noisy(0.1, 10 * epoch + ord(part)))
    assert reasons(team.select(run_id, last=2)) == {"epoch_2": "it is still being uploaded"}


def test_two_series_in_one_run_need_a_pattern(team):
    run_id = team.start()
    for epoch in range(3):
        for seed, name in enumerate(["model", "ema"]):
            team.log(run_id, f"saved/{name}_{epoch}.pt", noisy(0.1, 10 * epoch + seed))
    with pytest.raises(InputError, match="two series.*source.pattern"):
        team.select(run_id, last=2)
    selection = team.select({"runs": [run_id], "pattern": "saved\\ema_*"}, last=2)
    assert [ref.label for ref in selection.checkpoints] == ["ema_1", "ema_2"]


def test_a_plan_of_many_checkpoints_reads_only_the_chosen_ones_metadata(
    proxied_team, proxy, mlflow_server
):
    team = proxied_team
    run_id = team.start()
    folder = mlflow_server.artifacts / team.experiment / run_id / "artifacts"
    folder.mkdir(parents=True)
    for step in range(1000):
        torch.save(
            {"w": torch.full((500_000 if step < 3 else 1,), float(step))},
            folder / f"step_{step}.pt",
        )
    team.client.log_batch(run_id, [Metric("val_loss", step, 0, step) for step in range(1000)])
    assert steps(team.select(run_id, best=3, **RANKED)) == [0, 1, 2]
    assert len(proxy.log) < 40
    assert proxy.downloaded() < 500_000


@pytest.mark.parametrize(
    ("files", "logged", "count_alike"),
    [
        ([1, 2, 4, 7, 9], range(10), False),  # saved on improvement, counting from 1
        (range(5), range(6), False),  # scores count from 1, after a baseline
        ([10, 20, 30, 40], range(10, 401, 10), False),  # epochs against steps
        (range(1, 5), range(5), True),
        (range(6), [1, 3, 5], True),
        ([2, 4, 6], range(1, 7), True),
    ],
)
def test_numbers_that_only_happen_to_match_are_refused(team, files, logged, count_alike):
    run_id = run_with(team, files, [(step, step) for step in logged])
    with pytest.raises(InputError, match="cannot be tied with certainty.*step_offset"):
        team.select(run_id, best=2, **RANKED)
    if count_alike:
        chosen = team.select(run_id, best=2, step_offset=0, **RANKED).checkpoints
        assert [ref.metric for ref in chosen] == [ref.step for ref in chosen]


def test_a_copy_does_not_shift_every(team):
    run_id = team.start()
    for epoch in range(6):
        team.log_epoch(run_id, epoch, state := noisy(0.1, epoch))
    team.log(run_id, "checkpoints/best_epoch_5.pt", state)
    assert steps(team.select(run_id, every=2, last=3)) == [1, 3, 5]


def test_init_counts_the_distinct_checkpoints_of_the_section_that_it_chooses(team, cli, tmp_path):
    run_id = team.start()
    for epoch in range(4):
        team.log_epoch(run_id, epoch, noisy(0.1, epoch // 2), model_ema=noisy(0.2, epoch))
    team.client.set_terminated(run_id)
    (recipe := tmp_path / "drafted.yaml").write_text(cli("init", run_id).out)
    assert "section: model " in recipe.read_text()
    planned = json.loads(cli("plan", recipe, "--json").out)["checkpoints"]
    assert [checkpoint["step"] for checkpoint in planned] == [1, 3]
