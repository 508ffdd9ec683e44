"""Fashion-MNIST (Zalando Research), from Debian's dataset-fashion-mnist, and an MLP for it."""

import functools
import gzip
import os
from pathlib import Path

import torch
from torch import nn

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def _read(name, header):
    data = bytearray(gzip.decompress((FOLDER / f"{name}-ubyte.gz").read_bytes()))
    return torch.frombuffer(data, dtype=torch.uint8, offset=header)


@functools.cache
def split(name):
    """The last 10,000 training images are the validation split."""
    prefix = "t10k" if name == "test" else "train"
    images, labels = (
        _read(f"{prefix}-images-idx3", 16).view(-1, 784),
        _read(f"{prefix}-labels-idx1", 8),
    )
    rows = {"train": slice(50_000), "validation": slice(50_000, None), "test": slice(None)}[name]
    return images[rows] / 255, labels[rows].long()


def build():
    hidden = [(nn.Linear(n, 256), nn.BatchNorm1d(256), nn.ReLU()) for n in (784, 256)]
    return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(256, 10))


def example():
    return split("train")[0][:4]


def train_batches():
    return split("train")[0].split(500)


@torch.no_grad()
def accuracy(model, name="validation"):
    images, labels = split(name)
    return (model(images).argmax(1) == labels).double().mean().item()


def train(model, epochs, rate, cosine=False, decay=5e-4):
    """Yield after each epoch, with the model in eval mode."""
    images, labels = split("train")
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
        optimizer, epochs * -(-len(images) // 128)
    )
    for epoch in range(epochs):
        model.train()
        for rows in torch.randperm(len(images)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            if cosine:
                schedule.step()
        model.eval()
        yield epoch
