"""Checkpoint folders, written from a description of their files."""

import json
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from avgtasks import storage
from avgtasks.formats.opening import open_checkpoint

MOMENTS = {"state": {0: {"exp_avg": torch.ones(4)}}, "param_groups": [{"params": [0]}]}


def layer(value, name="fc"):
    return {f"{name}.weight": torch.full((2, 2), float(value))}


def write_tree(root, files):
    """Text and bytes are written as they are, and a path that ends in / is a distributed save."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif name.endswith("/"):
            with warnings.catch_warnings(action="ignore"):
                dcp.save(content, checkpoint_id=path, no_dist=True)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content))
        elif path.suffix == ".safetensors":
            save_file(content, path)
        else:
            torch.save(content, path)
    return str(root)


def two_trees(files):
    """The trees that `files(1)` and `files(3)` describe, so the mean is that of `files(2)`."""
    return [write_tree(f"step_{value}", files(value)) for value in (1, 3)]


def files_in(root):
    """The files below a folder, without the manifest that every folder output has."""
    found = {str(path.relative_to(root)) for path in Path(root).rglob("*") if path.is_file()}
    return found - {".avgtasks-output.json"}


def opened(path):
    return open_checkpoint(storage.open(str(path)))
