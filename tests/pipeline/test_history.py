import json
import math
import re
from pathlib import Path

import pytest
from prefect.client.schemas import filters
from support.team import GATED

from avgtasks.pipeline.session import Session
from avgtasks.reports.history import timeline_of
from avgtasks.tracking.history import ModelHistory
from avgtasks.tracking.registry import Registry


def shown(cli, team):
    return json.loads(cli("history", team.name, "--json").out)


@pytest.mark.long
def test_promotions_a_loser_and_a_rollback(team, cli):
    runs = [team.train(noise=noise, seed=seed) for seed, noise in enumerate((0.2, 0.4, 0.05))]
    losses = [team.run_flow(run_id, **GATED).metrics["loss"] for run_id in runs]
    assert "Version 3 of" in shown(cli, team)["reasons"]["champion"]
    cli("rollback", team.name)
    team.client.create_model_version(team.name, "s3://elsewhere/model")

    found = shown(cli, team)
    assert found["aliases"] == {"champion": 1}
    assert "Version 3" in found["reasons"]["champion"]
    assert "rolled back" in found["reasons"]["champion"]
    *ours, theirs = found["versions"]
    assert [(v["version"], v["aliases"]) for v in ours] == [(1, ["champion"]), (2, []), (3, [])]
    assert [version["scores"]["loss"] for version in ours] == losses
    assert [[(e["event"], e["promoted"]) for e in version["events"]] for version in ours] == [
        [("verdict", True)],
        [("verdict", False)],
        [("verdict", True), ("rollback", False)],
    ]
    assert [each["uri"] for each in ours[1]["inputs"]] == [
        f"runs:/{runs[1]}/checkpoints/epoch_{epoch}.pt" for epoch in range(4)
    ]
    assert (theirs["ours"], theirs["inputs"], theirs["events"]) == (False, [], [])

    text = cli("history", team.name, "--plot", "pictures/champion.svg").out
    assert f"epoch_0.pt, epoch_1.pt, epoch_2.pt, epoch_3.pt in runs:/{runs[0]}/checkpoints/" in text
    assert f"{team.name}@champion is version 1, since" in text
    assert "champion is version 1" in Path("pictures/champion.svg").read_text()
    with Session() as session:
        past = ModelHistory.read(Registry(session.connection, team.name))
    line = timeline_of(past, "champion")
    assert [point.version for point in line.holder] == [1, 1, 3, 1]
    assert all(math.isclose(p.score, losses[p.version - 1], rel_tol=1e-5) for p in line.holder)
    assert [(point.version, point.score) for point in line.losers] == [(2, losses[1])]

    before = shown(cli, team)["reasons"]
    cli("prune", team.name, "--keep", 0, "--yes")
    assert (team.versions(), shown(cli, team)["reasons"]) == ([1, 4], before)
    with Session() as session:
        past = ModelHistory.read(Registry(session.connection, team.name))
    assert timeline_of(past, "champion").promotions == line.promotions

    team.client.set_registered_model_alias(team.name, "champion", "4")
    assert "set in MLflow" in shown(cli, team)["reasons"]["champion"]
    cli("history", team.name, "--plot", "by-hand.svg")
    assert "a move made elsewhere" in Path("by-hand.svg").read_text()
    assert "rolled back from champion" in team.run_flow(runs[0], **GATED).reason
    assert "someone moved champion to version 4" in shown(cli, team)["reasons"]["champion"]
    team.client.delete_registered_model_alias(team.name, "champion")
    assert "rolled back from champion" in team.run_flow(runs[0], force=True, **GATED).reason
    assert team.holder() is None


def test_a_copy_has_none_of_the_originals_past(team, cli):
    for noise in (0.2, 0.05):
        team.run_flow(team.train(noise=noise), **GATED)
    original, team.name = team.name, f"{team.name}-live"
    team.client.create_registered_model(team.name)
    team.client.create_model_version(team.name, "s3://elsewhere/model")
    team.client.copy_model_version(f"models:/{original}/2", team.name)
    team.client.set_registered_model_alias(team.name, "champion", "2")
    assert "set in MLflow" in shown(cli, team)["reasons"]["champion"]
    done = cli("rollback", team.name)
    assert (done.status, "no recorded predecessor" in done.err, team.holder()) == (2, True, 2)


def test_names_are_text_and_a_wrong_one_is_explained(team, cli):
    team.name = f"""{team.name} it's "50_%" 模型"""
    team.run_flow(team.train())
    lookalike = team.name.replace("_", "x")
    team.client.create_registered_model(lookalike)
    team.client.create_model_version(lookalike, "s3://elsewhere/model")
    assert [version["ours"] for version in shown(cli, team)["versions"]] == [True]

    wrong = cli("history", team.name[:-1])
    assert (wrong.status, "Did you mean" in wrong.err) == (2, True)
    unscored = cli("history", team.name, "--plot", "a.png")
    assert (unscored.status, "nothing to draw" in unscored.err) == (2, True)


def test_inputs_that_no_tag_holds_come_from_the_lineage(team, cli):
    team.run_flow(team.train(40))
    assert team.version(1).tags["avgtasks.inputs"].startswith("see")
    assert len(shown(cli, team)["versions"][0]["inputs"]) == 40


def test_runs_say_what_became_of_them_and_link_to_each_other(remote_team, prefect, cli):
    team, run_id = remote_team, remote_team.train(noise=0.2)
    team.run_flow(run_id, **GATED)
    (result,) = team.result_runs()
    tags = result.data.tags
    flow_run = prefect.read_flow_run(tags["avgtasks.prefect.flow_run_id"])
    assert result.info.run_name == flow_run.name == f"{team.name} v1: promoted to champion"
    assert (tags["avgtasks.version"], tags["avgtasks.outcome"]) == ("1", "promoted to champion")
    assert re.fullmatch(rf"http://127.0.0.1:\d+/.*{flow_run.id}", tags["avgtasks.prefect.url"])
    assert set(flow_run.tags) == {
        f"avgtasks.model.{team.name}",
        "avgtasks.version.1",
        "avgtasks.outcome.promoted-to-champion",
    }
    its_own = filters.ArtifactFilter(flow_run_id={"any_": [flow_run.id]})
    url = f"{team.uri}/#/experiments/{result.info.experiment_id}/runs/{result.info.run_id}"
    artifacts = [each.data for each in prefect.read_artifacts(artifact_filter=its_own)]
    assert f"[Version 1 in MLflow]({url})" in artifacts

    team.run_flow(run_id, **GATED)
    idle = filters.FlowRunFilter(name={"any_": [f"{team.name} v1: nothing new"]})
    assert len(prefect.read_flow_runs(flow_run_filter=idle)) == 1

    better = team.run_flow(team.train(noise=0.05), **GATED)
    team.client.update_run(better.run_id, name="mine")
    cli("rollback", team.name)
    renamed = team.client.get_run(better.run_id)
    assert renamed.info.run_name == "mine"
    assert renamed.data.tags["avgtasks.outcome"] == "rolled back from champion"
