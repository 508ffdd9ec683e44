"""Telling what the nodes of a saved tree are, whether plain data or inert stand-ins."""

import itertools
from collections.abc import Mapping
from typing import Any

from avgtasks.formats.inert import Foreign
from avgtasks.formats.tensors import StoredTensor

COUNTERS = ("epoch", "step", "global_step", "iteration", "iter")
_ENTRIES_BESIDE_OPTIMIZER = 40


def is_tensor(node: Any) -> bool:
    """Whether a node is a tensor, or the call that would rebuild one."""
    if not isinstance(node, Foreign):
        return isinstance(node, StoredTensor)
    kind = node.kind
    return (kind.startswith("torch.") and "._rebuild_" in kind) or kind.endswith(".ShardedTensor")


def as_mapping(node: Any) -> Mapping[Any, Any] | None:
    """A node's items, or an object's attributes; None if it has neither."""
    if isinstance(node, Mapping):
        return node
    if not isinstance(node, Foreign) or is_tensor(node):
        return None
    if node.kind == "collections.OrderedDict":  # Python 2 passed the items as an argument
        pairs = node.args[0] if node.args else ()
        return {key: value for key, value in pairs if isinstance(key, str)} | (node.entries or {})
    if node.entries:
        return node.entries
    return node.state if isinstance(node.state, dict) else None


def counters_in(root: Any) -> dict[str, int]:
    """The trainer's counters, from the top level and from Lightning's loop state."""
    top = as_mapping(root) or {}
    found = {name: top.get(name) for name in COUNTERS}
    loops = as_mapping(top.get("loops")) or {}
    loop = as_mapping(loops.get("fit_loop")) or {}
    found |= as_mapping(loop.get("epoch_loop.state_dict")) or {}
    found |= as_mapping(loop.get("epoch_loop.batch_progress")) or {}
    return {name: int(value) for name, value in found.items() if isinstance(value, int)}


def optimizer_step_node(root: Any, depth: int = 3) -> Any:
    """The node with the step of the first optimizer in a tree: a number, a tensor or None."""
    mapping = as_mapping(root) or {}
    if "param_groups" in mapping:
        states = (as_mapping(mapping.get("state")) or {}).values()
        steps = ((as_mapping(state) or {}).get("step") for state in states)
        return next((step for step in steps if step is not None), None)
    children = root if isinstance(root, list | tuple) else mapping.values()
    for child in itertools.islice(children, _ENTRIES_BESIDE_OPTIMIZER if depth else 0):
        if (step := optimizer_step_node(child, depth - 1)) is not None:
            return step
    return None
