"""What a trainer saves beside the weights: its counters, and its optimizer's state.

Under ZeRO-3, the optimizer holds the only values of the weights.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.pickles import PickledCall
from avgtasks.formats.sections import as_mapping
from avgtasks.formats.tensors import StoredTensor

COUNTERS = ("epoch", "step", "global_step", "iteration", "iter")
# An optimizer is looked for only this deep, and among this many entries of a node, so that the
# search does not go through every weight.
_OPTIMIZER_DEPTH, _ENTRIES_BESIDE_OPTIMIZER = 3, 40


def counters_in(root: Any) -> dict[str, int]:
    """Return the trainer's counters, from the top level and from Lightning's loop state."""
    top = as_mapping(root) or {}
    found = {name: top.get(name) for name in COUNTERS}
    loops = as_mapping(top.get("loops")) or {}
    loop = as_mapping(loops.get("fit_loop")) or {}
    found |= as_mapping(loop.get("epoch_loop.state_dict")) or {}
    found |= as_mapping(loop.get("epoch_loop.batch_progress")) or {}
    return {name: int(value) for name, value in found.items() if isinstance(value, int)}


def optimizer_step_node(root: Any, depth: int = _OPTIMIZER_DEPTH) -> Any:
    """Return the step of the first optimizer in a tree: a number, a tensor's node or None."""
    mapping = as_mapping(root) or {}
    if "param_groups" in mapping:
        states = (as_mapping(mapping.get("state")) or {}).values()
        steps = ((as_mapping(state) or {}).get("step") for state in states)
        return next((step for step in steps if step is not None), None)
    if depth == 0:
        return None
    children = root if isinstance(root, list | tuple) else mapping.values()
    for child in islice(children, _ENTRIES_BESIDE_OPTIMIZER):
        if (step := optimizer_step_node(child, depth - 1)) is not None:
            return step
    return None


def _mappings_below(root: Any) -> Iterator[Mapping[Any, Any]]:
    """Yield every mapping, and every object's attributes, in a saved tree."""
    pending, seen = [root], set()
    while pending:
        node = pending.pop()
        if id(node) in seen or not isinstance(node, Mapping | PickledCall | list | tuple):
            continue
        seen.add(id(node))
        if isinstance(node, list | tuple):
            pending += node
        elif mapping := as_mapping(node):
            yield mapping
            pending += mapping.values()


def is_optimizer_state(root: Any) -> bool:
    """Whether there is an optimizer's state anywhere in a saved tree."""
    return any(map(_is_optimizer, _mappings_below(root)))


def _is_optimizer(node: Any) -> bool:
    """Whether a node is an optimizer's state itself, or a list of nothing else."""
    if isinstance(node, list | tuple):
        return bool(node) and all(map(_is_optimizer, node))
    mapping = as_mapping(node) or {}
    return "param_groups" in mapping or "exp_avg" in mapping


def drop_optimizers(root: Any) -> bool:
    """Remove each optimizer's state from a saved tree, and return whether there was any."""
    pending, seen, has_dropped = [root], set(), False
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, PickledCall):
            pending += [node.entries, node.state]
        elif isinstance(node, list | tuple):
            pending += node
        elif isinstance(node, dict):
            for key in [key for key, child in node.items() if _is_optimizer(child)]:
                del node[key]
                has_dropped = True
            pending += node.values()
    return has_dropped


def refuse_zero3_placeholders(file: Checkpoint) -> None:
    """Raise if a file's parameters were saved while their values were spread over the ranks."""
    # ZeRO-3 leaves a tensor of no element, or of one, in each parameter's place.
    tensors = {
        key: weight
        for section in file.sections.values()
        for key, weight in section.items()
        if isinstance(weight, StoredTensor) and weight.elements < 2
    }
    # A layer that was pruned to nothing is empty too, but keeps its other axes.
    is_pruned = any(len(t.shape) > 1 and not t.elements for t in tensors.values())
    true_sizes = _true_sizes(file)
    for key, tensor in tensors.items():
        is_emptied = tensor.shape == (0,) and key.endswith(".weight") and not is_pruned
        if is_emptied or tensor.elements < true_sizes.get(key, 0):
            raise InputError(
                f"{file.name} holds a placeholder for {key!r}, as ZeRO-3 saves them: the values "
                "are in the optimizer's partitions. Give the whole folder, with every rank's "
                "files, or convert it with DeepSpeed's zero_to_fp32.py."
            )


def _true_sizes(file: Checkpoint) -> dict[str, int]:
    """Return how many elements each parameter has, if DeepSpeed saved its list of shapes."""
    top = as_mapping(file.pickled.root) if file.pickled else None
    return {
        key: math.prod(shape.args[0])
        for group in _mappings_below((top or {}).get("param_shapes"))
        for key, shape in group.items()
        if isinstance(shape, PickledCall) and shape.kind == "torch.Size"
    }
