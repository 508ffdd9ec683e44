"""A training job that logs a checkpoint each epoch: python train.py [LEARNING_RATE]"""

import sys
import tempfile
from pathlib import Path

import mlflow
import spirals
import torch


def train(rate=0.1, epochs=20):
    torch.manual_seed(0)  # a soup needs runs that share their start
    model, (points, labels) = spirals.build(), spirals.data(seed=0)
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    mlflow.set_experiment("spirals")
    with mlflow.start_run() as run, tempfile.TemporaryDirectory() as folder:
        mlflow.log_param("rate", rate)
        for epoch in range(epochs):
            model.train()
            for rows in torch.randperm(len(points)).split(30):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(points[rows]), labels[rows]).backward()
                optimizer.step()
            loss = spirals.score(model.eval(), seed=1)["loss"].item()
            torch.save(model.state_dict(), path := Path(folder, f"epoch_{epoch}.pt"))
            mlflow.log_metric("val_loss", loss, step=epoch)
            mlflow.log_artifact(path, "checkpoints")
    return run.info.run_id


if __name__ == "__main__":
    print(train(*map(float, sys.argv[1:2])))
