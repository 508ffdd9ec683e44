"""Small checkpoints whose one value tells which of them an average took."""

import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import avgtasks


def save(path, value, time=None, size=2, **beside):
    """A checkpoint that is `value` throughout, with more entries beside it in a torch file."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    state = {"fc.weight": torch.full((size, size), float(value))}
    if path.suffix == ".safetensors":
        save_file(state, path)
    else:
        torch.save({"model": state, **beside} if beside else state, path)
    if time is not None:
        os.utime(path, (1e9 + time, 1e9 + time))


def save_in_order(names, folder="run", suffix=".pt"):
    """Save each name with its position as its value, and return the paths."""
    paths = [f"{folder}/{name}{suffix}" for name in names.split()]
    for value, path in enumerate(paths):
        save(path, value)
    return paths


def planned(inputs="run", **options):
    return avgtasks.average(inputs, None, dry_run=True, **options)


def taken(inputs="run", **options):
    return [used.path for used in planned(inputs, **options).inputs]


def reasons(result):
    return {skip.uri: skip.reason for skip in result.skipped}


def formats_in(error):
    return re.findall(r"'([^']*\{step\}[^']*)'", str(error))


def offered(inputs="run", **options):
    """What each step format in the refusal takes, when it is given as it was printed."""
    with pytest.raises(avgtasks.InputError, match="step_format") as refusal:
        planned(inputs, **options)
    return [taken(inputs, step_format=text, **options) for text in formats_in(refusal.value)]
