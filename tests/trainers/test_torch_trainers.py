import json
from pathlib import Path

import mlflow
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import project, trainers
from support.team import EVALUATE, GATED, loss_of
from support.tensors import assert_same, load, reference_mean

import avgtasks
from avgtasks import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
BEST_3 = {"best": 3, "metric": "val_loss", "mode": "min"}
VARIANTS = {
    "plain_loop": ["bare", "wrapped", "no_step", "compiled", "data_parallel", "whole_module"],
    "state_dicts": ["bare", "nested", "same_path"],
    "logged_models": ["default", "pickle", "no_step", "metrics_first"],
    "distributed": ["one_file", "two_files", "fsdp"],
    "lightning_logger": trainers.LIGHTNING,
    "autolog": trainers.AUTOLOG,
}
REFUSED = {
    ("plain_loop", "no_step"): "logged all 6 values of 'val_loss' at step 0",
    ("state_dicts", "same_path"): "a new artifact path each time",
    ("lightning_logger", "true_top2"): "3 checkpoints are needed, and 2 can be used",
    ("lightning_logger", "true_default"): "save_top_k=-1",
    ("lightning_logger", "fixed_name"): "save_top_k=-1",
    ("autolog", "default"): "checkpoint_save_best_only=False",
}


def as_its_trainer_loads_it(uri):
    if uri.startswith("models:"):
        return mlflow.pytorch.load_model(uri).state_dict()
    if (path := Path(mlflow.artifacts.download_artifacts(uri))).is_dir():
        dcp.load(saved := {"model": project.build().state_dict()}, checkpoint_id=path, no_dist=True)
    elif isinstance(saved := load(path), torch.nn.Module):
        return saved.state_dict()
    state = next(
        (saved[k] for k in ("state_dict", "model", "model_state_dict") if k in saved), saved
    )
    return {".".join(key.split(".")[-2:]): value for key, value in state.items()}


@pytest.mark.parametrize(
    ("trainer", "variant"),
    [
        pytest.param(trainer, variant, marks=[pytest.mark.long] * (variant == "fsdp"))
        for trainer, own in VARIANTS.items()
        for variant in own
    ],
)
def test_best_3_are_those_that_really_score_best(team, trainer, variant):
    run_id = getattr(trainers, trainer)(team, variant)
    if (trainer, variant) in REFUSED:
        with pytest.raises(InputError, match=REFUSED[trainer, variant]):
            team.select(run_id, **BEST_3)
        return
    selection = team.select(run_id, **BEST_3)
    scored = selection.checkpoints + selection.others
    real = {ref: loss_of(as_its_trainer_loads_it(ref.uri)) for ref in scored}
    assert len(scored) >= (3 if variant in ("all_top2", "every_second_epoch") else trainers.EPOCHS)
    assert [ref.metric for ref in scored] == pytest.approx(list(real.values()), rel=1e-4)
    assert {real[ref] for ref in selection.checkpoints} == set(sorted(set(real.values()))[:3])
    chosen = selection.checkpoints[-1].uri
    ours = avgtasks.load_weights(chosen, section="state_dict" if variant == "ema" else None)
    assert_same(
        {k.removeprefix("net."): v for k, v in ours.items()}, as_its_trainer_loads_it(chosen)
    )


@pytest.mark.parametrize(
    ("trainer", "variant"),
    [
        ("lightning_logger", "ema"),
        ("autolog", "full"),
        ("plain_loop", "no_step"),
        ("distributed", "two_files"),
    ],
)
def test_init_prints_a_recipe_that_runs_as_it_is(remote_team, cli, trainer, variant):
    team = remote_team
    Path("recipe.yaml").write_text(cli("init", getattr(trainers, trainer)(team, variant)).out)
    status, out, err = cli("plan", "recipe.yaml", "--json")
    assert status == 0, err
    planned = json.loads(out)["checkpoints"]
    assert json.loads(cli("run", "recipe.yaml", "--json").out)["version"] == 1
    expected = reference_mean([as_its_trainer_loads_it(own["uri"]) for own in planned])
    assert_same({k.removeprefix("net."): v for k, v in team.weights(1).items()}, expected)


def test_lightning_opens_our_output_and_a_factory_may_build_the_inner_network(team):
    run_id = trainers.lightning_logger(team, "omegaconf")
    inputs = avgtasks.average("saved", "average.ckpt", last=3).inputs
    expected = reference_mean([load(own.path)["state_dict"] for own in inputs])
    module = trainers.Lit.load_from_checkpoint("average.ckpt", weights_only=False)
    assert_same(module.state_dict(), expected)
    assert module.hparams.settings.layers == [1, 2]
    outcome = team.run(run_id, select={"last": 3}, **GATED)
    assert outcome.metrics["loss"] == pytest.approx(loss_of(module.net.state_dict()))


def test_a_logged_pt2_model_is_its_own_template(remote_team):
    team = remote_team
    team.write_module("careful", "def score(model): return validate(model.eval())")
    run_id = trainers.logged_models(team, "default")
    sections = {"evaluate": EVALUATE | {"function": "careful:score"}, "promote": {}}
    outcome = team.run(run_id, select=BEST_3, **sections)
    uris = [ref.uri for ref in team.select(run_id, **BEST_3).checkpoints]
    model = project.build()
    model.load_state_dict(reference_mean([as_its_trainer_loads_it(uri) for uri in uris]))
    assert outcome.metrics["loss"] == pytest.approx(loss_of(model.state_dict()))
    served = mlflow.pyfunc.load_model(f"models:/{team.name}/1").predict(project.inputs().numpy())
    torch.testing.assert_close(torch.tensor(served), model(project.inputs()))
    with pytest.raises(InputError, match=r"cannot be refreshed.*Add model.factory"):
        team.run(run_id, average={"refresh_batchnorm": "project:batches"})


def test_a_model_logged_in_train_mode_asks_for_a_factory(team):
    run_id = trainers.logged_models(team, "train_mode")
    with pytest.raises(InputError, match=r"exported in train mode.*Add model.factory"):
        team.run(run_id)
    assert team.run(run_id, **GATED).created


def test_scores_logged_without_a_step_or_a_model_belong_to_no_model(team):
    with mlflow.start_run(experiment_id=team.experiment) as run:
        for epoch in range(4):
            options = {"serialization_format": "pickle", "pip_requirements": []}
            mlflow.pytorch.log_model(project.build(seed=epoch), name=f"epoch_{epoch}", **options)
            mlflow.log_metric("val_loss", epoch)
    with pytest.raises(InputError, match="at step 0"):
        team.select(run.info.run_id, **BEST_3)
