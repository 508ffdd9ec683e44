"""A small transformer that predicts the next byte of Python's standard library."""

import functools
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

WIDTH, LAYERS, HEADS, CONTEXT = 128, 3, 4, 64
BLOCKS = {"validation": 256, "test": 2048}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.tokens(tokens) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


@functools.cache
def text(split):
    """Every tenth module is for validation, the next for testing, and the rest for training."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    remainders = {"validation": [0], "test": [1], "train": range(2, 10)}[split]
    own = [path.read_bytes() for at, path in enumerate(modules) if at % 10 in remainders]
    # Runs of spaces would be a quarter of the bytes, and are learnt at once.
    return torch.frombuffer(bytearray(b" ".join(b" ".join(own).split())), dtype=torch.uint8).long()


def blocks(split, count, seed):
    tokens = text(split)
    random = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(tokens) - CONTEXT, (count, 1), generator=random)
    return tokens[starts + torch.arange(CONTEXT + 1)]


def loss_on(model, batch):
    return functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def score(model, split="validation"):
    batches = blocks(split, BLOCKS[split], seed=0).split(64)
    return sum(loss_on(model, batch).item() for batch in batches) / len(batches)
