"""What the pages of MLflow and Prefect get to show of a run."""

import json

import mlflow.pytorch
import pytest
from prefect import flow, task
from prefect.client.schemas import filters
from support import project
from support.proxy import answer
from support.servers import wait_for
from support.team import EVALUATE, GATED, MODEL, noisy

from avgtasks import InputError
from avgtasks.flows import average_checkpoints
from avgtasks.orchestration.artifacts import showing_progress
from avgtasks.utils.progress import counting, progress_line, status


def logged_model(team, number):
    run = team.client.get_run(team.version(number).run_id)
    return team.client.get_logged_model(run.outputs.model_outputs[0].model_id)


def test_the_logged_model_has_its_own_scores_and_the_main_settings(remote_team):
    team, run_id = remote_team, remote_team.train()
    sections = GATED | {"select": {"last": 3}, "average": {"search": "window"}}
    outcome = team.run(run_id, **sections)
    model, own = logged_model(team, 1), {n: s for n, s in outcome.metrics.items() if "/" not in n}
    assert sorted((metric.key, metric.value) for metric in model.metrics) == sorted(own.items())
    assert f"{model.params.pop('chosen')} (chosen)" in team.version(1).description
    inputs = len(json.loads(team.version(1).tags["avgtasks.inputs"]))
    assert model.params == {"inputs": str(inputs), "select.last": "3", "average.search": "window"}
    first_line = team.version(1).description.splitlines()[0]
    assert first_line == f"Promoted: loss {own['loss']:.4g}."

    # Judged again on other data, it gets those scores too.
    sections["promote"] = {"function": "project:holdout"}
    later = team.run(run_id, **sections).metrics["loss"]
    losses = [metric for metric in logged_model(team, 1).metrics if metric.key == "loss"]
    assert max(losses, key=lambda metric: metric.timestamp).value == later != own["loss"]


def test_the_models_that_were_averaged_are_the_runs_inputs(team):
    ids = []
    with mlflow.start_run(experiment_id=team.experiment) as run:
        for step in range(3):
            (model := project.build()).load_state_dict(noisy(0.1, step))
            options = {"input_example": project.inputs()[:2].numpy(), "pip_requirements": []}
            ids.append(mlflow.pytorch.log_model(model, name=f"epoch_{step}", **options).model_id)
    team.run(run.info.run_id, select={"last": 2})
    team.run(run.info.run_id)
    team.run({"models": [f"models:/{team.name}/{number}" for number in (1, 2)]})
    versions = [logged_model(team, number).model_id for number in (1, 2)]
    for number, expected in ((1, ids[1:]), (3, versions)):
        inputs = team.client.get_run(team.version(number).run_id).inputs.model_inputs
        assert {each.model_id for each in inputs} == set(expected)


def test_a_version_gets_no_more_tags_however_many_files_lead_to_it(team):
    team.run(run_id := team.train(2))
    first = team.version(1).tags
    for _ in range(2):
        copy = team.start()
        for epoch, state in team.states[run_id].items():
            team.log_epoch(copy, epoch, state)
        assert team.run(copy).version == 1
    tags = team.version(1).tags
    assert tags.keys() - {"avgtasks.rechecked"} == first.keys()
    seen = [json.loads(each["avgtasks.hashes"])["seen"] for each in (first, tags)]
    assert set(seen[0]) < set(seen[1])
    assert len(first) == 8


def test_a_description_follows_a_rollback_and_keeps_what_a_person_wrote(team, cli):
    for seed, noise in enumerate((0.2, 0.1, 0.02)):
        team.run(team.train(noise=noise, seed=seed), **GATED)
    team.client.update_model_version(team.name, "3", "The one in the paper.")
    team.client.update_model_version(team.name, "2", f"{team.version(2).description}\n\nSee wiki.")
    assert [cli("rollback", team.name).status for _ in range(2)] == [0, 0]
    cli("promote", team.folder / "recipe.yaml", "--version", 3, "--alias", "other")
    assert team.version(3).description == "The one in the paper."
    first, rollback, verdict = team.version(2).description.split("\n\n")[:3]
    assert (first, "was rolled back" in rollback, "is now" in verdict) == (
        "Rolled back.",
        True,
        True,
    )
    assert team.version(2).description.endswith("artifacts.\n\nSee wiki.")
    assert json.loads(cli("prune", team.name, "--keep", 0, "--json").out)["versions"] == []


def test_a_description_stays_current_beside_a_long_note_and_without_its_run(team, cli):
    runs = [team.run(team.train(noise=n, seed=s), **GATED).run_id for s, n in enumerate((0.2, 0.1))]
    note = "n" * (4995 - len(team.version(2).description))
    team.client.update_model_version(team.name, "2", f"{team.version(2).description}\n\n{note}")
    assert cli("rollback", team.name).status == 0
    described = team.version(2).description
    assert (described.startswith("Rolled back."), described.endswith(note)) == (True, True)

    earlier = team.version(1).description
    team.client.delete_run(runs[0])
    recipe = team.folder / "recipe.yaml"
    for number in (2, 1):
        cli("promote", recipe, "--version", number, "--override", "to try it")
    assert (cli("rollback", team.name).status, team.holder()) == (0, 2)
    described = team.version(1).description
    assert (described.startswith("Rolled back."), described.endswith(earlier)) == (True, True)


def test_a_report_that_cannot_be_stored_does_not_stop_a_promotion(proxied_team, proxy):
    proxy.spoil("PUT .*report.md", answer(403), times=-1, before=True)
    outcome = proxied_team.run(proxied_team.train(), **GATED)
    assert (outcome.promoted, "its report could not be stored" in outcome.summary) == (True, True)
    assert proxied_team.history(1)[-1]["promoted"]


def test_a_search_shows_its_progress_and_its_candidates(team, prefect):
    team.write_module("slow", "import time\ndef score(m): time.sleep(1.1); return validate(m)")
    sections = {"model": MODEL, "evaluate": EVALUATE | {"function": "slow:score"}}
    path = team.recipe(team.train(), **sections, average={"search": "auto", "budget": 5})
    state = average_checkpoints(str(path), return_state=True)
    of_run = filters.ArtifactFilter(flow_run_id={"any_": [state.state_details.flow_run_id]})
    artifacts = {each.type: each for each in prefect.read_artifacts(artifact_filter=of_run)}
    assert artifacts["progress"].data == 100
    assert artifacts["progress"].description == "Searching, for at most 5 candidates"
    chosen, *others = json.loads(artifacts["table"].data)
    assert (chosen["candidate"].endswith("(chosen)"), len(others)) == (True, 4)
    assert float(chosen["loss"]) == pytest.approx(state.result().metrics["loss"], rel=1e-4)


def test_the_progress_is_that_of_the_outermost_stage_and_stays_there_after_an_error(prefect):
    @task
    def work():
        with (
            showing_progress(),
            status("Working"),
            counting("Outer") as outer,
            progress_line("Inner") as inner,
        ):
            outer(1, 4)
            inner(9, 10)
            wait_for(progress, "the artifact")
            raise InputError("Too late.")

    def progress():
        found = prefect.read_artifacts(
            artifact_filter=filters.ArtifactFilter(type={"any_": ["progress"]})
        )
        return [a.data for a in found if a.description in ("Outer", "Inner")]

    assert flow(lambda: work())(return_state=True).is_failed()
    assert progress() == [25]
