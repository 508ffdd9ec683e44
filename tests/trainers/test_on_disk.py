"""Real trainers that upload no checkpoint, from `init RUN_ID` to a promoted version."""

import json
from pathlib import Path

import pytest
import yaml
from support import language, trainers
from support.team import GATED, loss_of
from support.tensors import assert_same, load, reference_mean
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore")


def drafted(team, cli, run_id, **sections):
    """The recipe that `init` prints, saved in another folder, and the checkpoints of its plan."""
    status, text, err = cli("init", run_id)
    assert status == 0, err
    recipe = team.folder / "drafted.yaml"
    recipe.write_text(text + (yaml.safe_dump(sections) if sections else ""))
    return recipe, json.loads(cli("plan", recipe, "--json").out)["checkpoints"]


def test_the_trainers_output_dir(team, cli):
    run_id = language.train(team, "on_disk", save_total_limit=5)
    evaluate = {"function": "support.language:loss", "metric": "loss"}
    recipe, plan = drafted(team, cli, run_id, evaluate=evaluate, promote={"alias": "champion"})
    assert "{params.output_dir}" in recipe.read_text()
    models = {
        step: AutoModelForCausalLM.from_pretrained(f"trained/checkpoint-{step}")
        for step in (4, 8, 12, 16, 20)
    }
    best = sorted(sorted(models, key=lambda step: language.loss(models[step]))[:4])
    assert [each["step"] for each in plan] == best
    recipe.write_text(recipe.read_text().replace("weights: uniform", "search: greedy"))
    outcome = json.loads(cli("run", recipe, "--json").out)
    assert (outcome["version"], team.holder()) == (1, 1), outcome["reason"]
    assert outcome["metrics"]["loss"] <= min(map(language.loss, models.values())) * (1 + 1e-5)

    second = language.train(team, "on_disk", resume="trained/checkpoint-12", max_steps=24)
    source = {"experiment": team.name, "paths": str(Path("trained").absolute()), "resumed": True}
    selection = team.select(source, metric="eval_loss")
    assert [(ref.step, ref.run_id) for ref in selection.checkpoints] == [
        (step, run_id if step <= 12 else second) for step in (4, 8, 12, 16, 20, 24)
    ]


def weights_in(uri):
    return {key.removeprefix("net."): value for key, value in load(uri)["state_dict"].items()}


def test_lightnings_usual_place(team, cli):
    run_id = trainers.lightning_on_disk(team)
    recipe, plan = drafted(team, cli, run_id, **GATED)
    assert "{run_id}/checkpoints" in recipe.read_text()
    losses = sorted(loss_of(weights_in(path)) for path in Path().glob(f"*/{run_id}/*/*.ckpt"))
    assert sorted(each["metric"] for each in plan) == pytest.approx(losses[:4], rel=1e-4)
    # So short a training still improves with each epoch, and a wider mean would lose.
    recipe.write_text(recipe.read_text().replace("best: 4", "best: 3"))
    plan = json.loads(cli("plan", recipe, "--json").out)["checkpoints"]
    outcome = json.loads(cli("run", recipe, "--json").out)
    assert (outcome["version"], team.holder()) == (1, 1), outcome["reason"]
    assert_same(team.weights(1), reference_mean([weights_in(each["uri"]) for each in plan]))


def test_lightnings_default_root_dir_and_its_one_checkpoint(team, cli):
    run_id = trainers.lightning_on_disk(team, default_root_dir="logs/today")
    assert len(drafted(team, cli, run_id)[1]) == 4
    status, _, err = cli("init", trainers.lightning_on_disk(team, saving={}))
    assert (status, "save_top_k=-1" in err, "log_model" in err) == (2, True, False)


def test_a_resumed_lightning_job(team):
    first = trainers.lightning_on_disk(team)
    (third,) = Path().glob(f"*/{first}/checkpoints/epoch=2-*")
    second = trainers.lightning_on_disk(team, resume=third)
    paths = f"{Path.cwd()}/{team.experiment}/{{run_id}}/checkpoints"
    source = {"experiment": team.name, "paths": paths, "resumed": True}
    refs = team.select(source, metric="val_loss").checkpoints
    assert [ref.run_id for ref in refs] == [first] * 3 + [second] * 3
    real = [loss_of(weights_in(ref.uri)) for ref in refs]
    assert [ref.metric for ref in refs] == pytest.approx(real, rel=1e-4)
