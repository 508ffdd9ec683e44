"""Converting between checkpoints or plans, and live state dicts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from avgtasks.engine import loop
from avgtasks.engine.live import PICKLE_PROTOCOL, InMemory, to_torch, writer_into
from avgtasks.engine.names import matching
from avgtasks.engine.outputs import in_memory
from avgtasks.engine.parts import one_model
from avgtasks.engine.placement import Placement
from avgtasks.engine.plan import Job, Plan, validate
from avgtasks.engine.tied_weights import have_same_result, listed_in_metadata
from avgtasks.errors import InputError, MismatchError
from avgtasks.formats.checkpoint import Checkpoint, ExtraState, Weight, parsing
from avgtasks.formats.sections import is_extra_state
from avgtasks.formats.tensors import Placeholder
from avgtasks.settings.options import Options
from avgtasks.utils.lazy import torch

State = dict[str, Any]


def as_checkpoint(state: Mapping[str, Any], name: str) -> Checkpoint:
    """Wrap a state dict as an input of the engine, without copying its CPU tensors."""
    stored = InMemory(name)
    weights: dict[str, Weight] = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            is_dense = value.layout == torch.strided and not (value.is_meta or value.is_quantized)
            is_dtensor = hasattr(value, "device_mesh")  # it holds only one rank's share
            if not is_dense or is_dtensor:
                raise InputError(
                    f"{name}: {key!r} is not a plain, dense tensor. Pass its full values."
                )
            weights[key] = stored(value)
        elif is_extra_state(key):
            weights[key] = ExtraState(value, PICKLE_PROTOCOL)
        else:
            raise InputError(f"{name}: {key!r} is not a tensor. Pass a plain state dict.")
    return Checkpoint(name, "memory", {(): weights}, [])


def with_tensors(plan: Plan, tensors: Mapping[str, torch.Tensor]) -> Plan:
    """Return the same plan, with some entries copied from live tensors instead of computed.

    CPU tensors are read when the plan runs, so they must not change until then.
    """
    stored = InMemory("the average")
    return plan.with_results({name: stored(tensor) for name, tensor in tensors.items()})


def plan_one(checkpoint: Checkpoint, section: str | None = None) -> Plan:
    """Return a plan whose result is one checkpoint's weights, checked like any other input."""
    options = Options(section=section_in(checkpoint, section), device="cpu")
    return one_model(validate([checkpoint], options))


def section_in(checkpoint: Checkpoint, section: str | None) -> str | None:
    """Return the section, or None for a bare state dict that has nothing else."""
    is_bare = list(checkpoint.sections) == [()]
    return None if section and is_bare and not matching(checkpoint, section) else section


def load_state(checkpoint: Checkpoint, section: str | None = None) -> State:
    """Load one checkpoint's weights as a state dict on the CPU, with tied weights tied again."""
    plan = plan_one(checkpoint, section)
    state = in_memory(plan)
    with parsing(checkpoint.name):
        for name, first in listed_in_metadata(plan.newest, plan.entries):
            if torch.equal(state[name], state[first]):
                state[name] = state[first]
    return state


def skeleton(plan: Plan) -> State:
    """Return the result's state dict without values: each weight is a tensor on the meta device.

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

    for name, first in listed_in_metadata(plan.newest, plan.entries):
        if is_extra_state(name) or is_extra_state(first):
            continue
        a, b = plan.entries[name], plan.entries[first]
        if isinstance(a, Job) and isinstance(b, Job) and have_same_result(a, b):
            state[name] = state[first]
    return {name: state[name] for name in plan.entries}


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
