"""The private names of torch that running and exporting models needs.

torch has no public way to do any of this. tests/units/test_private_names.py fails when a release
removes one of the names.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import (
    keystr,
    tree_flatten_with_path,
    tree_leaves,
    tree_map_only,
)

from avgtasks.errors import InputError

__all__ = [
    "EXPORT_LOGGER",
    "BatchNorm",
    "buffers_of",
    "children_of",
    "container_types",
    "input_guards",
    "leaves_by_path",
    "parameters_of",
    "tree_leaves",
    "tree_map_only",
]

# The base class of every kind of BatchNorm, the users' own included.
BatchNorm = _BatchNorm
EXPORT_LOGGER = "torch._export"


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """Return what nested tuples, lists and dicts hold, under paths such as `['logits'][0]`."""
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(tree)[0]}


def parameters_of(layer: nn.Module) -> dict[str, Any]:
    """Return the layer's own table of parameters. Writing to it runs none of torch's checks."""
    return layer._parameters


def buffers_of(layer: nn.Module) -> dict[str, Tensor | None]:
    """Return the layer's own table of buffers. Unlike `named_buffers`, it has the unset ones."""
    return layer._buffers


def children_of(layer: nn.Module) -> dict[str, nn.Module | None]:
    """Return the layer's own table of the layers inside it."""
    return layer._modules


def input_guards(program: ExportedProgram) -> Callable[..., None]:
    """Return the function that checks a program's flattened inputs, and raises AssertionError.

    Raises if torch has made no such function, since a size that the program rejects would then
    go unnoticed until a server is sent it.
    """
    guards: Callable[..., None] | None = getattr(program.module(), "_guards_fn", None)
    if guards is None:
        raise InputError(
            f"torch {torch.__version__} gave the exported model no check of its input sizes, so "
            "avgtasks cannot tell which sizes it takes. torch leaves that check out when it is "
            "called from a path with executorch, modai, on_device_ai or torchao in it. Run from "
            "another path, use another release of torch, or register a pickle: give "
            "model.factory and no model.example."
        )
    return guards


def container_types(program: ExportedProgram) -> set[Any]:
    """Return the class of each container in a program's inputs and outputs, such as `tuple`."""
    found = set()
    pending = [program.call_spec.in_spec, program.call_spec.out_spec]
    while pending:
        spec = pending.pop()
        if spec.type is not None:  # None stands for a leaf
            found.add(spec.type)
        # Older releases have only the attribute, which newer ones deprecate.
        pending += spec.children() if hasattr(spec, "children") else spec.children_specs
    return found
