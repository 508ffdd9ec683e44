"""Models that torch.export has turned into a graph."""

from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, cast

import torch
from torch import nn
from torch.export.passes import move_to_device_pass

from avgtasks.models.keys import tied_groups
from avgtasks.models.pt2_on_cpu import opened_on_cpu


def load_exported(path: Path, device: torch.device) -> tuple[nn.Module, Any]:
    """A pt2 program as a module on the device, and its example inputs. This trusts the file.

    The device on which it was exported need not exist here, and is not touched.
    """
    with opened_on_cpu(path) as file:
        program = torch.export.load(cast(IO[bytes], file))
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        _move_weights(program.state_dict, device)
        program = move_to_device_pass(program, device)
        return as_evaluated(program.module()), program.example_inputs


def _move_weights(state: dict[str, Any], device: torch.device) -> None:
    """Move tied weights once. torch's own pass would copy them for each of their names."""
    for names in tied_groups(state):
        moved = state[names[0]].detach().to(device)
        for name in names:
            old = state[name]
            is_parameter = isinstance(old, nn.Parameter)
            state[name] = nn.Parameter(moved, old.requires_grad) if is_parameter else moved


def as_evaluated(model: nn.Module) -> nn.Module:
    """The model in eval mode. A graph has its mode built in, and would raise on `eval()`."""
    if isinstance(model, torch.fx.GraphModule):
        for module in model.modules():
            module.training = False
        vars(model)["eval"] = lambda: model
    return model.eval()
