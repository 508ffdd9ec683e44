"""A user's module. Its data is labelled by a fixed network, so the right weights are known."""

import os

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.norm = nn.Linear(6, width), nn.BatchNorm1d(width)
        self.drop, self.last = nn.Dropout(0.5), nn.Linear(width, 2)

    def forward(self, x):
        return self.last(self.drop(self.norm(self.first(x)).tanh()))


class Branching(Net):
    """Its control flow depends on the data, so torch.export refuses it."""

    def forward(self, x):
        return super().forward(x if x.abs().sum() > 0 else x + 1)


def build(width=8, seed=0, kind=Net):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return kind(width).eval()


def branching():
    return build(kind=Branching)


def inputs(seed=1):
    return torch.randn(200, 6, generator=torch.Generator().manual_seed(seed))


def example():
    return inputs()[:1]


def batches():
    return [(x, None) for x in inputs(3).split(64)]


def errors(model, seed):
    return (model(inputs(seed)) - build()(inputs(seed))).square().mean(1)


def validate(model, seed=1):
    assert not model.training
    assert not torch.is_grad_enabled()
    if log := os.environ.get("EVALUATION_LOG"):
        with open(log, "a") as file:
            print(os.getpid(), file=file)
    squared = errors(model, seed)
    return {"loss": squared.mean(), "fit@1": -squared.max(), "per_example": squared}


def holdout(model):
    return validate(model, seed=2)
