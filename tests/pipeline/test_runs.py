"""Runs as people have them: resumed, nested in a sweep, or with no checkpoints."""

import json
import shutil

import pytest
from support.disks import age, logged, save, scores, steps, train

from avgtasks import InputError, Recipe
from avgtasks.records import from_one_training

RANKED = {"metric": "val_loss", "mode": "min"}
LOGGED = "{params.output_dir}"


@pytest.mark.parametrize("where", ["artifacts", "own folders", "one folder", "a copied folder"])
@pytest.mark.parametrize(("reached", "resumed_until"), [(5, 8), (8, 6)])
def test_a_later_run_replaces_an_earlier_from_its_first_step(
    team, tmp_path, where, reached, resumed_until
):
    folders = {"artifacts": [None, None], "own folders": [tmp_path / "a", tmp_path / "b"]}.get(
        where, [tmp_path / "a"] * 2
    )
    first = train(team, folders[0], range(reached), finish=False)  # killed, so it never ends
    second = train(team, folders[1], range(3, resumed_until), seed=1)
    team.client.log_metric(evaluation := team.start(), "val_loss", 0.0)
    team.client.set_terminated(evaluation)
    source = {"resumed": True} | ({} if where == "artifacts" else {"paths": LOGGED})
    if where == "a copied folder":
        source["paths"] = str(
            shutil.copytree(folders[0], tmp_path / "c", copy_function=shutil.copy)
        )
    expected = logged(team, first, range(3)) + logged(team, second, range(3, resumed_until))
    for runs in ({"runs": [second, first]}, {"experiment": team.name}):
        selection = team.select(source | runs, **RANKED)
        assert scores(selection) == expected
        assert from_one_training(selection.checkpoints)
    assert steps(team.select(source | runs, every=2, last=3)) == [*range(resumed_until)][-5::2]
    with pytest.raises(InputError, match="Ask for fewer"):
        team.select(source | runs, last=20)


def test_what_the_later_run_has_deleted_is_still_replaced(team, tmp_path):
    runs = [train(team, tmp_path / "a", range(5)), train(team, tmp_path / "b", range(3, 8), seed=1)]
    for step in (3, 4):
        (tmp_path / f"b/epoch_{step}.pt").unlink()
    source = {"runs": runs, "paths": LOGGED, "resumed": True}
    assert steps(team.select(source)) == [0, 1, 2, 5, 6, 7]


def test_folders_resume_each_other_without_a_run(team, tmp_path):
    save(tmp_path / "part_1", range(5))
    save(tmp_path / "part_2", range(3, 6), seed=1)
    age(tmp_path / "part_1")
    selection = team.select({"paths": f"{tmp_path}/part_*", "resumed": True}, last=4)
    assert [ref.label for ref in selection.checkpoints] == [
        "part_1/epoch_2.pt",
        *(f"part_2/epoch_{step}.pt" for step in (3, 4, 5)),
    ]
    with pytest.raises(InputError, match="source.resumed"):
        team.select({"paths": f"{tmp_path}/part_*"}, last=4)


def test_an_overlap_is_mentioned_and_a_trigger_keeps_the_earlier_runs(team):
    runs = [train(team, None, range(5)), train(team, None, range(3, 7), seed=1)]
    notices = " ".join(team.select({"runs": runs}).notices)
    assert "overlap in steps (3, 4)" in notices
    assert "source.resumed" in notices
    recipe = Recipe.from_yaml(team.recipe({"runs": runs[:1], "resumed": True}))
    assert recipe._for_run(runs[1]).source.runs == tuple(runs)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_sweeps_parent_stands_for_its_children(team, cli, tmp_path, on_disk):
    parent = team.start()
    nested = {"mlflow.parentRunId": parent}
    team.client.set_terminated(parent)
    crashed = train(team, None, [], tags=nested)
    source = {"runs": [parent]} | ({"paths": LOGGED} if on_disk else {})
    with pytest.raises(InputError, match="none of its children") as refusal:
        team.select(source, per_run=1)
    assert "save_top_k" not in str(refusal.value)
    children = [
        train(team, tmp_path / str(seed) if on_disk else None, seed=seed, tags=nested)
        for seed in range(3)
    ]
    best = [min(logged(team, child, range(4)), key=lambda score: score[2]) for child in children]
    selection = team.select(source, per_run=1, **RANKED)
    assert scores(selection) == best
    assert {run.run_id for run in selection.runs if run.ignored} == {parent, crashed}
    team.client.set_terminated(children[0], "FAILED")
    finished = {"runs": [], "experiment": team.name, "filter": "attributes.status = 'FINISHED'"}
    assert scores(team.select(source | finished, per_run=1, **RANKED)) == best[1:]
    (recipe := tmp_path / "drafted.yaml").write_text(cli("init", parent).out)
    plan = json.loads(cli("plan", recipe, "--json").out)["checkpoints"]
    assert [(each["run_id"], each["step"], each["metric"]) for each in plan] == best


def test_the_latest_run_is_the_latest_with_checkpoints(team, cli):
    source = {"experiment": team.name}
    empty = train(team, None, [])
    with pytest.raises(InputError, match="No run of experiment.*source.paths") as refusal:
        team.select(source)
    assert "save_top_k" not in str(refusal.value)
    trained, evaluation = train(team, None), train(team, None, [], run_name="evaluation")
    team.log(evaluation, "scores.json", b"{}")
    plan = json.loads(cli("plan", team.recipe(source), "--json").out)
    assert {each["run_id"] for each in plan["checkpoints"]} == {trained}
    assert {run["run_id"]: (run["ignored"] or "")[:11] for run in plan["runs"]} == {
        trained: "",
        evaluation: "it holds no",
        empty: "it is older",
    }
    text = cli("plan", team.recipe(source)).out
    assert f"Took run {trained}" in text
    assert f"Ignored run {evaluation} (evaluation)" in text
    train(team, None, [], finish=False)
    assert team.select(source).waiting.startswith("Nothing yet")


@pytest.mark.parametrize("copied", [False, True])
def test_a_later_evaluation_does_not_get_the_files_at_a_fixed_path(team, tmp_path, copied):
    trained = train(team, tmp_path / "disk")
    if copied:
        age(tmp_path / "disk")
    team.client.log_metric(train(team, None, []), "val_loss", 0.0)
    selection = team.select({"experiment": team.name, "paths": f"{tmp_path}/disk"}, **RANKED)
    assert scores(selection) == logged(team, trained, range(4))
