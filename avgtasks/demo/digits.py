"""A small BatchNorm network on scikit-learn's digits, and what a recipe needs to judge it."""

import functools
import tempfile
from pathlib import Path

import torch
from mlflow import MlflowClient
from sklearn.datasets import load_digits
from torch import Tensor, nn

EPOCHS, BATCH = 20, 32


@functools.cache
def splits() -> dict[str, tuple[Tensor, Tensor]]:
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).split([897, 450, 450])
    return {
        name: (x[part], y[part])
        for name, part in zip(("train", "validation", "holdout"), rows, strict=True)
    }


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


def example() -> Tensor:
    return splits()["train"][0][:4]


def train_batches() -> tuple[Tensor, ...]:
    return splits()["train"][0].chunk(8)


def score(model: nn.Module, split: str) -> dict[str, Tensor]:
    device = next(model.parameters()).device
    x, y = (tensor.to(device) for tensor in splits()[split])
    logits = model(x)
    losses = nn.functional.cross_entropy(logits, y, reduction="none")
    correct = logits.argmax(1) == y
    return {"loss": losses.mean(), "accuracy": correct.double().mean(), "per_example": losses}


def train(client: MlflowClient, run_id: str) -> None:
    """Constant-rate SGD, logging a checkpoint and its validation scores after each epoch."""
    torch.manual_seed(0)
    model, (x, y) = build(), splits()["train"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=5e-3)
    with tempfile.TemporaryDirectory() as folder:
        for epoch in range(1, EPOCHS + 1):
            model.train()
            for rows in torch.randperm(len(x))[: len(x) // BATCH * BATCH].split(BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
                optimizer.step()
            with torch.no_grad():
                scores = score(model.eval(), "validation")
            for name in ("loss", "accuracy"):
                client.log_metric(run_id, f"val_{name}", scores[name].item(), step=epoch)
            path = Path(folder, f"epoch_{epoch}.pt")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
            client.log_artifact(run_id, str(path), "checkpoints")


def train_in(tracking_uri: str, artifacts: Path) -> None:
    client = MlflowClient(tracking_uri)
    for name in ("avgtasks", "digits"):
        found = client.get_experiment_by_name(name)
        experiment = (
            found.experiment_id if found else client.create_experiment(name, str(artifacts / name))
        )
    run_id = client.create_run(experiment, run_name="sgd").info.run_id
    train(client, run_id)
    client.set_terminated(run_id)
