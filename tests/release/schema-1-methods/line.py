"""The stored recipe's code. Its evaluator calls a method that the stored graph lacks."""

import torch


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.nn.Linear(2, 1)

    def forward(self, x):
        return self.last(x)

    def generate(self, x):
        return self(x).square()


def example():
    return torch.eye(2)


def validate(model):
    errors = model.generate(example())
    return {"loss": errors.mean().item(), "per_example": errors}
