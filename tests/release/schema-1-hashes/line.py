"""The stored recipe's code."""

from collections import OrderedDict

import torch


def build():
    return torch.nn.Sequential(OrderedDict(last=torch.nn.Linear(2, 1)))


def example():
    return torch.eye(2)


def validate(model):
    return {"loss": model(example()).square().mean().item()}
