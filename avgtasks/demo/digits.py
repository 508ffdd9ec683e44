"""A small BatchNorm network on scikit-learn's digits, and what a recipe needs to judge it."""

import functools
import tempfile
from pathlib import Path

import torch
from mlflow import MlflowClient
from sklearn.datasets import load_digits
from torch import Tensor, nn

EPOCHS = 20
BATCH = 32
# The data set has 1,797 images, of 8 by 8 pixels from 0 to 16.
SPLIT_SIZES = {"train": 897, "validation": 450, "holdout": 450}


@functools.cache
def splits() -> dict[str, tuple[Tensor, Tensor]]:
    """Return the images and the labels of each split."""
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    shuffled = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    parts = shuffled.split(list(SPLIT_SIZES.values()))
    return {name: (x[rows], y[rows]) for name, rows in zip(SPLIT_SIZES, parts, strict=True)}


def build() -> nn.Module:
    """Return the untrained network, into which avgtasks loads each candidate's weights."""
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


def example() -> Tensor:
    """Return an input with which the network is exported."""
    return splits()["train"][0][:4]


def train_batches() -> tuple[Tensor, ...]:
    """Return the batches on which an average's BatchNorm statistics are computed again."""
    return splits()["train"][0].chunk(8)


def score(model: nn.Module, split: str) -> dict[str, Tensor]:
    """Return the scores on a split. With `per_example`, the gate can tell a gain from noise."""
    device = next(model.parameters()).device
    x, y = (tensor.to(device) for tensor in splits()[split])
    logits = model(x)
    losses = nn.functional.cross_entropy(logits, y, reduction="none")
    correct = logits.argmax(1) == y
    return {"loss": losses.mean(), "accuracy": correct.double().mean(), "per_example": losses}


def train(client: MlflowClient, run_id: str) -> None:
    """Train at a constant rate, and log a checkpoint and its scores after each epoch."""
    torch.manual_seed(0)
    model, (x, y) = build(), splits()["train"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=5e-3)
    rows_in_full_batches = len(x) // BATCH * BATCH
    with tempfile.TemporaryDirectory() as folder:
        for epoch in range(1, EPOCHS + 1):
            model.train()
            for rows in torch.randperm(len(x))[:rows_in_full_batches].split(BATCH):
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


def ensure_experiment(client: MlflowClient, name: str, artifacts: Path) -> str:
    """Return an experiment's id, and create the experiment if it is missing."""
    found = client.get_experiment_by_name(name)
    return found.experiment_id if found else client.create_experiment(name, str(artifacts / name))


def train_in(tracking_uri: str, artifacts: Path) -> None:
    """Train in a new MLflow run. Its files, and later those of the average, go to `artifacts`."""
    client = MlflowClient(tracking_uri)
    ensure_experiment(client, "avgtasks", artifacts)
    experiment = ensure_experiment(client, "digits", artifacts)
    run_id = client.create_run(experiment, run_name="sgd").info.run_id
    train(client, run_id)
    client.set_terminated(run_id)
