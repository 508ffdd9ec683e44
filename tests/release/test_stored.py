"""What a release stored must open in every later one. Use only the public surface here."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from support.series import save

from avgtasks import Recipe, load_weights

RELEASES = sorted(Path(__file__).parent.glob("schema-*"))


def train(team, file):
    run_id = team.start()
    for epoch, state in enumerate(json.loads(file.read_text())):
        tensors = {key: torch.tensor(value) for key, value in state.items()}
        team.log_epoch(run_id, epoch, tensors, None if "first.weight" in state else 0)
    team.client.set_terminated(run_id)
    return run_id


def restore(team, folder):
    """A registry as that release left it, and a new run with the same checkpoints."""
    team.name = f"stored-{team.name}"
    model = shutil.copytree(folder / "model", Path("model").absolute())
    tags = json.loads((folder / "tags.json").read_text())
    team.client.create_registered_model(team.name)
    team.client.create_model_version(team.name, str(model), tags=tags)
    team.client.set_registered_model_alias(team.name, "champion", "1")
    for code in folder.glob("*.py"):
        shutil.copy(code, team.folder)
    return train(team, folder / "checkpoints.json")


def stored_recipe(team, folder, run_id):
    text = (folder / "recipe.yaml").read_text().replace("RUN_ID", run_id).replace("NAME", team.name)
    (team.folder / "recipe.yaml").write_text(text)
    return team.folder / "recipe.yaml"


def run_stored_recipe(team, cli, folder, run_id, *flags):
    return json.loads(cli("run", stored_recipe(team, folder, run_id), "--json", *flags).out)


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_a_stored_recipe_finds_its_stored_version_and_verdict(team, cli, folder):
    run_id = restore(team, folder)
    outcome = run_stored_recipe(team, cli, folder, run_id)
    assert (outcome["version"], outcome["reason"][:11]) == (1, "Nothing new")

    document = json.loads((folder / "model/avgtasks.json").read_text())
    assert (
        Recipe.model_validate(document["recipe"]).promote
        == Recipe.from_yaml(team.folder / "recipe.yaml").promote
    )


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_a_stored_lineage_gives_the_candidates_and_the_inputs(team, cli, folder):
    run_id = restore(team, folder)
    # A promotion describes the version with a report that is made from its lineage file.
    team.client.delete_registered_model_alias(team.name, "champion")
    cli("promote", stored_recipe(team, folder, run_id), "--version", 1)
    report = team.version(1).description
    trials = json.loads((folder / "model/avgtasks.json").read_text())["average"]["trials"]
    assert int(re.search(r"The search tried (\d+) candidates", report)[1]) == len(trials) > 0
    steps = dict(re.findall(r"^ +(epoch_\d) +(\d) ", report.split("**Candidates")[0], re.M))

    # `history` reads that file too, for a version with more inputs than a tag holds.
    team.client.set_model_version_tag(team.name, "1", "avgtasks.inputs", "see avgtasks.json")
    (version,) = json.loads(cli("history", team.name, "--json").out)["versions"]
    weights = {int(steps[Path(each["uri"]).stem]): each["weight"] for each in version["inputs"]}
    expected = sum(w * team.states[run_id][step]["last.bias"] for step, w in weights.items())
    torch.testing.assert_close(load_weights(f"models:/{team.name}@champion")["last.bias"], expected)


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_a_stored_version_has_a_history_and_is_safe_from_pruning(team, cli, folder):
    restore(team, folder)
    assert "is now champion" in " ".join(cli("history", team.name).out.split())
    pruning = json.loads(cli("prune", team.name, "--keep", 0, "--json").out)
    assert pruning["kept"] == [{"version": 1, "reason": "holds champion"}]


def test_stored_records_of_a_pruned_and_rolled_back_version_still_hold(team, cli):
    folder = Path(__file__).parent / "schema-1-later"
    restore(team, folder)
    for tag, value in json.loads((folder / "model-tags.json").read_text()).items():
        team.client.set_registered_model_tag(team.name, tag, value)
    run_id = train(team, folder / "pruned-checkpoints.json")
    outcome = run_stored_recipe(team, cli, folder, run_id)
    assert (outcome["version"], "pruned" in outcome["reason"], team.versions()) == (2, True, [1])
    forced = run_stored_recipe(team, cli, folder, run_id, "--force", "--dry-run")
    assert "the same weights were rolled back" in forced["reason"]


def test_a_stored_graph_is_challenged_by_an_evaluator_that_needs_the_models_methods(team, cli):
    folder = Path(__file__).parent / "schema-1-methods"
    restore(team, folder)
    run_id = team.log_near({"last.weight": torch.zeros(1, 2), "last.bias": torch.zeros(1)}, 0.01)
    outcome = run_stored_recipe(team, cli, folder, run_id)
    assert (outcome["outcome"], outcome["metrics"]["holder/loss"]) == ("promoted", 0.00390625)
    assert team.version(2).tags["avgtasks.flavor"] == "pickle"


def test_a_stored_approval_refusal_and_holder_still_count(team, cli):
    folder = Path(__file__).parent / "schema-1-people"
    run_id = restore(team, folder)
    for tag, value in json.loads((folder / "model-tags.json").read_text()).items():
        team.client.set_registered_model_tag(team.name, tag, value)
    (version,) = json.loads(cli("history", team.name, "--json").out)["versions"]
    assert [(e["event"], e["by"]) for e in version["events"]] == [
        ("request", None),
        ("approval", "on-call"),
    ]
    refused = run_stored_recipe(team, cli, folder, train(team, folder / "refused-checkpoints.json"))
    assert "the same weights were refused" in refused["reason"]
    team.client.set_registered_model_alias(team.name, "champion", "2")
    assert "rolled back" in run_stored_recipe(team, cli, folder, run_id)["reason"]


def test_a_pruned_version_of_the_first_release_is_not_registered_again(team, cli):
    folder = RELEASES[0]
    run_id = restore(team, folder)
    client, results = team.client, team.start(tags={"avgtasks.schema": "1"})
    first = team.version(1)
    lost = {tag: text for tag, text in first.tags.items() if ".previous." not in tag}
    client.create_model_version(team.name, first.source, results, lost)
    client.delete_model_version(team.name, "1")
    cli("prune", team.name, "--keep", 0, "--yes")
    for _ in range(2):
        assert "was pruned" in run_stored_recipe(team, cli, folder, run_id)["reason"]
    assert team.versions() == []


def test_a_copy_that_the_first_release_promoted_can_be_rolled_back(team, cli):
    restore(team, RELEASES[0])
    team.client.copy_model_version(f"models:/{team.name}/1", team.name)
    verdict = json.loads(team.version(1).tags["avgtasks.verdict.champion"])
    verdict |= {"reason": f"Version 2 of {team.name} is now champion.", "holder": 1}
    for tag, value in {"verdict": json.dumps(verdict), "previous": "1"}.items():
        team.client.set_model_version_tag(team.name, "2", f"avgtasks.{tag}.champion", value)
    team.client.set_registered_model_alias(team.name, "champion", "2")
    assert (cli("rollback", team.name).status, team.holder()) == (0, 1)


def test_a_version_from_a_later_schema_asks_for_an_upgrade(team, cli):
    run_id = restore(team, RELEASES[0])
    Path("model/avgtasks.json").write_text('{"schema": 999}')
    done = cli("promote", stored_recipe(team, RELEASES[0], run_id), "--version", 1)
    assert (done.status, "Upgrade" in done.err) == (2, True)


def test_a_stored_folder_of_copies_is_followed_further(cli):
    shutil.copytree(Path(__file__).with_name("followed-1"), "kept")
    record = Path("kept/.avgtasks-follow.json")
    record.write_text(record.read_text().replace("/trainer/run", os.path.abspath("run")))
    save("run/step_30.safetensors", 30)
    flags = "--windows", 2, "--evaluate", "sh score.sh {path}", "--metric", "loss", "--once"
    Path("score.sh").write_text("echo 7")
    followed = json.loads(cli("follow", "run", "--keep", "kept", *flags, "--json").out)
    points = [tuple(point.values()) for point in followed["points"]]
    assert points == [(10, 1, 5), (20, 1, 5), (20, 2, 5), (30, 1, 7), (30, 2, 7)]
    assert [Path(path).stem for path in followed["kept"]] == ["step_20", "step_30"]
    assert not Path("kept/step_10.safetensors").exists()
