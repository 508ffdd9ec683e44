"""Models that torch.export has turned into a graph."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export.passes import move_to_device_pass


def load_exported(path: Path, device: torch.device) -> tuple[nn.Module, Any]:
    """A pt2 program as a module, and its example inputs. This trusts the file."""
    with path.open("rb") as file:
        program = torch.export.load(file)
    return as_evaluated(move_to_device_pass(program, device).module()), program.example_inputs


def as_evaluated(model: nn.Module) -> nn.Module:
    """The model in eval mode. A graph has its mode built in, and would raise on `eval()`."""
    if isinstance(model, torch.fx.GraphModule):
        for module in model.modules():
            module.training = False
        vars(model)["eval"] = lambda: model
    return model.eval()
