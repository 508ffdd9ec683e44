"""Between checkpoints and live state dicts."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from avgtasks.engine.live import InMemory
from avgtasks.engine.names import matching
from avgtasks.engine.outputs import in_memory
from avgtasks.engine.plan import validate
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint, ExtraState, Weight, parsing
from avgtasks.formats.safetensors_file import TIES
from avgtasks.formats.sections import is_extra_state
from avgtasks.options import Options

State = dict[str, Any]


def as_checkpoint(state: Mapping[str, Any], name: str) -> Checkpoint:
    """A state dict as an input of the engine, without a copy."""
    stored = InMemory(name)
    weights: dict[str, Weight] = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            weights[key] = stored(value)
        elif is_extra_state(key):
            weights[key] = ExtraState(value, 2)
        else:
            raise InputError(f"{name}: {key!r} is not a tensor. Pass a plain state dict.")
    return Checkpoint(name, "memory", {(): weights}, [])


def load_state(checkpoint: Checkpoint, section: str | None = None) -> State:
    """One checkpoint's weights, checked as an average's inputs are."""
    if section and list(checkpoint.sections) == [()] and not matching(checkpoint, section):
        section = None  # a bare file holds nothing else
    plan = validate([checkpoint], Options(section=section, device="cpu"))
    plan.require_one_model()
    state = in_memory(plan)
    with parsing(checkpoint.name):
        for name, first in json.loads(checkpoint.metadata.get(TIES, "{}")).items():
            if name in state and first in state and torch.equal(state[name], state[first]):
                state[name] = state[first]
    return state
