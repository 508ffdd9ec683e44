"""Between checkpoints and live state dicts."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from avgtasks.engine import loop
from avgtasks.engine.live import InMemory, to_torch, writer_into
from avgtasks.engine.names import matching
from avgtasks.engine.outputs import in_memory
from avgtasks.engine.parts import one_model
from avgtasks.engine.placement import Placement, same_result
from avgtasks.engine.plan import Job, Plan, validate
from avgtasks.errors import InputError, MismatchError
from avgtasks.formats.checkpoint import Checkpoint, ExtraState, Weight, parsing
from avgtasks.formats.safetensors_file import TIES
from avgtasks.formats.sections import is_extra_state
from avgtasks.formats.tensors import Placeholder
from avgtasks.settings.options import Options
from avgtasks.utils.lazy import torch

State = dict[str, Any]


def as_checkpoint(state: Mapping[str, Any], name: str) -> Checkpoint:
    """A state dict as an input of the engine, without a copy."""
    stored = InMemory(name)
    weights: dict[str, Weight] = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            is_dense = value.layout == torch.strided and not (value.is_meta or value.is_quantized)
            if not is_dense or hasattr(value, "device_mesh"):  # a DTensor is one rank's share
                raise InputError(
                    f"{name}: {key!r} is not a plain, dense tensor. Pass its full values."
                )
            weights[key] = stored(value)
        elif is_extra_state(key):
            weights[key] = ExtraState(value, 2)
        else:
            raise InputError(f"{name}: {key!r} is not a tensor. Pass a plain state dict.")
    return Checkpoint(name, "memory", {(): weights}, [])


def with_tensors(plan: Plan, tensors: Mapping[str, torch.Tensor]) -> Plan:
    """The same plan, with some entries copied from live tensors instead of computed.

    CPU tensors are read when the plan runs, so they must not change until then.
    """
    stored = InMemory("the average")
    return plan.with_results({name: stored(tensor) for name, tensor in tensors.items()})


def plan_one(checkpoint: Checkpoint, section: str | None = None) -> Plan:
    """A plan whose result is one checkpoint's weights, checked as an average's inputs are."""
    if section and list(checkpoint.sections) == [()] and not matching(checkpoint, section):
        section = None  # a bare file holds nothing else
    return one_model(validate([checkpoint], Options(section=section, device="cpu")))


def load_state(checkpoint: Checkpoint, section: str | None = None) -> State:
    """One checkpoint's weights as a state dict on the CPU, with their ties."""
    plan = plan_one(checkpoint, section)
    state = in_memory(plan)
    with parsing(checkpoint.name):
        for name, first in _listed_ties(plan):
            if torch.equal(state[name], state[first]):
                state[name] = state[first]
    return state


def skeleton(plan: Plan) -> State:
    """The result's state dict without its values: each weight is a tensor on the meta device.

    Tied names share one tensor object. Extra state is real, even where it is a tensor, since a
    module takes it through `set_extra_state` and has nothing to fill.
    """
    extra_names = [name for name in plan.entries if is_extra_state(name)]
    state = in_memory(plan.only(extra_names)) if extra_names else {}

    meta_tensors: dict[Placeholder, torch.Tensor] = {}
    for name, weight in Placement(plan, keep_strides=False).weights.items():
        if isinstance(weight, Placeholder) and name not in state:
            if weight not in meta_tensors:
                dtype = to_torch(weight.region.dtype)
                meta_tensors[weight] = torch.empty(weight.shape, dtype=dtype, device="meta")
            state[name] = meta_tensors[weight]

    for name, first in _listed_ties(plan):
        a, b = plan.entries[name], plan.entries[first]
        are_weights = not is_extra_state(name) and not is_extra_state(first)
        if are_weights and isinstance(a, Job) and isinstance(b, Job) and same_result(a, b):
            state[name] = state[first]
    return {name: state[name] for name in plan.entries}


def _listed_ties(plan: Plan) -> list[tuple[str, str]]:
    """The pairs of entries that the newest input says were tied. It may be out of date."""
    with parsing(plan.newest.name):
        pairs = json.loads(plan.newest.metadata.get(TIES, "{}")).items()
        return [(a, b) for a, b in pairs if a in plan.entries and b in plan.entries]


def fill_into(
    plan: Plan, targets: Sequence[tuple[str, torch.Tensor]], how: loop.Pass | None = None
) -> None:
    """Compute some entries straight into existing tensors, holding no tensor whole.

    A name may have several targets. Each has its entry's shape, and any dtype, device and
    strides; values are cast as `copy_` casts them. After an error the targets hold a mix of old
    and new values.
    """
    placement = Placement(plan.only([name for name, _ in targets]), keep_strides=False)
    for name, target in targets:
        weight = placement.weights[name]
        if not isinstance(weight, Placeholder):
            raise MismatchError(f"{name!r} is not a tensor in {plan.newest.name}. Check the model.")
        if target.shape != weight.shape:
            raise MismatchError(
                f"{name!r} has shape {weight.shape} in {plan.newest.name}, not "
                f"{tuple(target.shape)}. Check the model."
            )
        weight.region.writers.append(writer_into(target, weight.region.dtype))
    # The pass writes on other streams, while the caller's may still be using the old values.
    for device in {target.device for _, target in targets if target.is_cuda}:
        torch.cuda.synchronize(device)
    loop.fill(plan, placement.regions, how or loop.Pass())
