"""Real trainers, each logging a few epochs of a tiny model the way that its users do.

The learning rate is high on purpose: the best checkpoints are then not simply the last ones.
"""

import copy
import os
from argparse import Namespace
from pathlib import Path

import lightning
import mlflow
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger
from omegaconf import OmegaConf
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from support import project

EPOCHS, RATE = 6, 0.3
SILENT = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def training_loss(model, x):
    return (model(x) - project.build()(x).detach()).square().mean()


def epochs_of(model, optimizer):
    torch.manual_seed(0)
    for epoch in range(EPOCHS):
        for x in project.inputs(epoch + 10).split(50):
            optimizer.zero_grad()
            training_loss(model.train(), x).backward()
            optimizer.step()
        with torch.no_grad():
            loss = project.errors(model.eval(), 1).mean().item()
        yield epoch, loss


def fresh():
    model = project.build(seed=1)
    return model, torch.optim.Adam(model.parameters(), RATE)


def plain_loop(team, variant):
    run_id, (model, optimizer) = team.start(), fresh()
    for epoch, loss in epochs_of(model, optimizer):
        tutorial = {
            "epoch": epoch,
            "model_state_dict": model.state_dict(),
            "loss": np.float64(loss),
        }
        payload = {
            "wrapped": lambda own=tutorial: own | {"optimizer_state_dict": optimizer.state_dict()},
            "compiled": lambda: torch.compile(model, backend="eager").state_dict(),
            "data_parallel": lambda: torch.nn.DataParallel(model).state_dict(),
            "whole_module": lambda: model,
        }.get(variant, model.state_dict)()
        team.log(run_id, f"checkpoints/epoch_{epoch + (variant == 'wrapped')}.pt", payload)
        team.client.log_metric(
            run_id, "val_loss", loss, step=None if variant == "no_step" else epoch
        )
    team.client.set_terminated(run_id)
    return run_id


def state_dicts(team, variant):
    model, optimizer = fresh()
    with mlflow.start_run(experiment_id=team.experiment) as run:
        for epoch, loss in epochs_of(model, optimizer):
            nested = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            where = "checkpoint" if variant == "same_path" else f"saved/epoch_{epoch}"
            mlflow.pytorch.log_state_dict(nested if variant == "nested" else nested["model"], where)
            mlflow.log_metric("val_loss", loss, step=epoch)
    return run.info.run_id


def logged_models(team, variant):
    model, optimizer = fresh()
    with mlflow.start_run(experiment_id=team.experiment) as run:
        for epoch, loss in epochs_of(model, optimizer):
            if variant == "metrics_first":
                mlflow.log_metric("val_loss", loss, step=epoch)
            logged = mlflow.pytorch.log_model(
                model.train(variant == "train_mode"),
                **(
                    {"name": "model"}
                    if variant == "no_step"
                    else {"name": f"epoch-{epoch}", "step": epoch}
                ),
                serialization_format="pickle" if variant == "pickle" else "pt2",
                input_example=project.inputs()[:4].numpy(),
                pip_requirements=[],
            )
            if variant != "metrics_first":
                mlflow.log_metric("val_loss", loss, step=epoch, model_id=logged.model_id)
    return run.info.run_id


def _save_distributed(rank, ranks, uri, run_id, files):
    model, client = project.build(seed=1), mlflow.MlflowClient(uri)
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(
            "gloo", Path("rendezvous").absolute().as_uri(), rank=rank, world_size=ranks
        )
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (ranks,)), reshard_after_forward=True)
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for epoch, loss in epochs_of(model, optimizer):
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        writer = dcp.FileSystemWriter(folder := f"epoch_{epoch}", thread_count=files)
        dcp.save(state | {"epoch": epoch}, storage_writer=writer, no_dist=ranks == 1)
        if rank == 0:
            client.log_artifacts(run_id, folder, folder)
            client.log_metric(run_id, "val_loss", loss, step=epoch)
    if ranks > 1:
        dist.destroy_process_group()


def distributed(team, variant):
    run_id = team.start()
    if variant == "fsdp":
        torch.multiprocessing.spawn(_save_distributed, (3, team.uri, run_id, 1), nprocs=3)
    else:
        _save_distributed(0, 1, team.uri, run_id, 2 if variant == "two_files" else 1)
    team.client.set_terminated(run_id)
    return run_id


class Lit(lightning.LightningModule):
    def __init__(self, settings=None, optimizers=1):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.automatic_optimization = project.build(seed=1).train(), optimizers == 1

    def configure_optimizers(self):
        parameters, count = list(self.parameters()), self.hparams.optimizers
        return [torch.optim.Adam(parameters[i::count], RATE) for i in range(count)]

    def training_step(self, x, _):
        loss = training_loss(self.net, x)
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
        return loss

    def validation_step(self, *_):
        self.log("val_loss", project.errors(self.net, 1).mean(), batch_size=1)


def _fit(module, resume=None, **options):
    torch.manual_seed(0)
    trainer = lightning.Trainer(max_epochs=EPOCHS, **SILENT, **options)
    trainer.fit(module, DataLoader(project.inputs(10), 50), DataLoader([0]), ckpt_path=resume)


EVERY, TOP_2 = {"monitor": "val_loss", "save_top_k": -1}, {"monitor": "val_loss", "save_top_k": 2}
LIGHTNING = {
    "all": {},
    "default": {"saving": {}},
    "all_top2": {"saving": TOP_2 | {"save_last": True}},
    "true_top2": {"saving": TOP_2, "log_model": True},
    "true_default": {"saving": {}, "log_model": True},
    "namespace": {"module": {"settings": Namespace(data=Path("x"))}},
    "omegaconf": {"module": {"settings": OmegaConf.create({"layers": [1, 2]})}},
    "named": {"saving": EVERY | {"filename": "{epoch:02d}-{val_loss:.2f}"}},
    "fixed_name": {"saving": {"monitor": "val_loss", "filename": "best"}},
    "accumulate": {"trainer": {"accumulate_grad_batches": 3}},
    "every_n_steps": {"saving": {"save_top_k": -1, "every_n_train_steps": 4}},
    "mid_epoch": {"trainer": {"val_check_interval": 0.5}},
    "weights_only": {"saving": EVERY | {"save_weights_only": True}},
    "two_optimizers": {"module": {"optimizers": 2}},
    "two_optimizers_mid_epoch": {
        "module": {"optimizers": 2},
        "trainer": {"val_check_interval": 0.5},
    },
    "ema": {"callbacks": [EMAWeightAveraging(decay=0.3)]},
}


def lightning_logger(team, variant):
    given = LIGHTNING[variant]
    logger = MLFlowLogger(team.name, tracking_uri=team.uri, log_model=given.get("log_model", "all"))
    callbacks = [
        ModelCheckpoint("saved", **given.get("saving", EVERY)),
        *copy.deepcopy(given.get("callbacks", [])),  # a callback remembers its last fit
    ]
    _fit(
        Lit(**given.get("module", {})),
        logger=logger,
        callbacks=callbacks,
        **given.get("trainer", {}),
    )
    return logger.run_id


def lightning_on_disk(team, saving=EVERY, **trainer):
    """Lightning as it comes: the scores go to MLflow, and the checkpoints stay where they are."""
    logger = MLFlowLogger(team.name, tracking_uri=team.uri)
    _fit(Lit(), logger=logger, callbacks=[ModelCheckpoint(**saving)], **trainer)
    return logger.run_id


AUTOLOG = {
    "full": {},
    "weights_only": {"checkpoint_save_weights_only": True},
    "every_4_steps": {"checkpoint_save_freq": 4},
    "log_every_n_step": {"log_every_n_step": 2},
    "every_second_epoch": {},
    "default": {"checkpoint_save_best_only": True},
}


def autolog(team, variant):
    mlflow.pytorch.autolog(
        log_models=False, **{"checkpoint_save_best_only": False} | AUTOLOG[variant]
    )
    try:
        with mlflow.start_run(experiment_id=team.experiment) as run:
            _fit(Lit(), logger=False, check_val_every_n_epoch=1 + (variant == "every_second_epoch"))
    finally:
        mlflow.pytorch.autolog(disable=True)
    return run.info.run_id
