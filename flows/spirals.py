"""The examples' model and data. Put your own module in its place."""

import torch
from torch import nn


def data(seed, count=600):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    radius = torch.rand(count, generator=generator)
    angle = 6 * radius + torch.pi * labels + 0.7 * torch.randn(count, generator=generator)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), labels


def build():
    return nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))


def example():
    return data(seed=0)[0][:4]


def train_batches():
    return data(seed=0)[0].split(200)


def score(model, seed):
    device = next(model.parameters()).device
    points, labels = (tensor.to(device) for tensor in data(seed))
    logits = model(points)
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": losses.mean(), "accuracy": accuracy, "per_example": losses}
