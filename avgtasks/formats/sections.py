"""Finding the sections of a checkpoint: its state dicts, among optimizers, configs and counters.

A saved tree is what a trainer saved, such as `{"model": {...}, "optimizer": {...}, "epoch": 3}`.
Its nodes are plain containers, or the stand-ins of `pickles`.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import ExtraState, SectionPath, Weight
from avgtasks.formats.pickles import DEFAULT_PROTOCOL, PickledCall
from avgtasks.formats.tensors import StoredTensor
from avgtasks.utils import limits

# The keys under which trainers put a model's state dict.
CONTAINERS = {"model", "state_dict", "model_state_dict", "model_state", "module", "net", "network"}
# Words that name one of several copies of a model.
COPY_WORDS = set("ema swa avg average averaged shadow best last current teacher student".split())
# Words that name a part of the training state.
_NOT_WEIGHT_WORDS = set(
    "optimizer optimizers optimiser optim opt adam sgd scheduler schedulers sched scaler amp "
    "rng random callbacks loops hparams hyper args cfg config metrics history sampler "
    "dataloader precision".split()
)
_BOOKKEEPING_WORDS = _NOT_WEIGHT_WORDS | set(
    "loss losses epoch step steps iter iteration updates best acc accuracy score lr seed".split()
)
_PARAMETER_NAME = re.compile(r"(^|[._])(weight|bias)$")
_OPTIMIZER_WORDS = set("optimizer optimizers optimiser optim opt".split())
# Parts of a flattened key that only an optimizer's state has.
_OPTIMIZER_GROUPS = set("state states param_groups param_state distributed grad_scaler".split())
# The starts of the names of what an optimizer keeps for each parameter.
_OPTIMIZER_SLOTS = (
    "exp_avg",
    "momentum_buffer",
    "square_avg",
    "fp32_",
    "master_param",
    "master_weight",
)
# What trainers call a running average of the weights, and an optimizer's own copy of them.
AVERAGE_WORDS = set("ema emas swa shadow avg average averaged averaging polyak teacher".split())
_MASTER_COPY = re.compile(
    r"master|fp32|float32|main_param|slow_(param|buffer|weight)|(^|\.)(param|main)$"
    r"|(^|\.)state\..+\.(z|ax)$"  # schedule-free optimizers, and ASGD
)
# An optimizer's moments, and lists of scores, may have such words in their names too.
_NO_COPY = re.compile(r"exp_avg|momentum|square_avg|grad_avg|acc_delta|(^|\.)(metrics|history)\.")


def words(name: str) -> set[str]:
    """Return the words in a snake_case or CamelCase name, in lower case."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def _words_in(keys: Iterable[str]) -> set[str]:
    return words(" ".join(keys))


def is_extra_state(key: str) -> bool:
    """Whether a key holds what a module's `get_extra_state` returned."""
    return key.endswith("._extra_state") or key == "_extra_state"


def is_tensor(node: Any) -> bool:
    """Whether a node is a tensor, or the call that would rebuild one."""
    if not isinstance(node, PickledCall):
        return isinstance(node, StoredTensor)
    kind = node.kind
    return (kind.startswith("torch.") and "._rebuild_" in kind) or kind.endswith(".ShardedTensor")


def as_mapping(node: Any) -> Mapping[Any, Any] | None:
    """Return a node's items, or an object's attributes, or None if it has neither."""
    if isinstance(node, Mapping):
        return node
    if not isinstance(node, PickledCall) or is_tensor(node):
        return None
    if node.kind == "collections.OrderedDict":  # Python 2 passed the items as an argument
        pairs = node.args[0] if node.args else ()
        return {key: value for key, value in pairs if isinstance(key, str)} | (node.entries or {})
    if node.entries:
        return node.entries
    return node.state if isinstance(node.state, dict) else None


class SectionFinder:
    """A walk through a saved tree, which collects its `sections`.

    `copies` gets the other copies of the weights, such as an EMA in a callback, by dotted path. Any
    other tensors that might be weights, but are in no section, are named in `passed_over`.
    `convert(node, label)` turns a tensor's node into a stored tensor.
    """

    def __init__(
        self,
        name: str,
        convert: Callable[[Any, str], StoredTensor],
        protocol: int = DEFAULT_PROTOCOL,
    ) -> None:
        self._name, self._convert, self._protocol = name, convert, protocol
        self._visited: set[int] = set()
        self._count = 0
        self.sections: dict[SectionPath, dict[str, Weight]] = {}
        self.copies: dict[str, StoredTensor] = {}
        self.passed_over: list[str] = []

    def walk(self, node: Any, path: SectionPath = ()) -> None:
        """Collect the sections at and below a node."""
        if id(node) in self._visited:
            return
        self._visited.add(id(node))
        limits.check(self._name, "the depth of nesting", len(path), limits.NESTING)
        children = self._children(node)
        if not children:
            return
        if _is_training_state(path, children):
            self._collect_copies(path, children)
            return
        leaves, sections_before = {}, len(self.sections)
        for key, child in children.items():
            if is_tensor(child) or is_extra_state(key):
                leaves[key] = child
            elif isinstance(child, Mapping | PickledCall | list | tuple):
                self.walk(child, (*path, key))
        has_sections_below = len(self.sections) > sections_before
        beside_model = has_sections_below and any(
            key in CONTAINERS and key not in leaves for key in children
        )
        mixed = len(leaves) < len(children)
        weights = self._weights_among(leaves, path, mixed, beside_model)
        # A list of tensors counts as weights only under a name such as `shadow_params`.
        is_plain_list = isinstance(node, list | tuple) and not _words_in(path) & COPY_WORDS
        if not is_plain_list and _looks_like_weights(path, weights):
            self.sections[path] = weights
            return
        are_copies = [self._add_if_copy((*path, key), leaves[key]) for key in weights]
        if not all(are_copies) and not _words_in(path) & _BOOKKEEPING_WORDS:
            self.passed_over.append(".".join(path))

    def _collect_copies(self, top: SectionPath, children: dict[str, Any]) -> None:
        """Collect the copies of the weights inside some training state."""
        in_optimizer = not top or "optim" in " ".join(top).lower()
        pending, seen = [(top, children)], set()
        while pending:
            path, children = pending.pop()
            for key, child in children.items():
                if is_tensor(child):
                    # An optimizer may keep a moment under each parameter's name.
                    is_state_dict = not in_optimizer and _PARAMETER_NAME.search(key) is not None
                    self._add_if_copy((*path, key), child, is_known=is_state_dict)
                    continue
                is_nested = isinstance(child, Mapping | PickledCall | list | tuple)
                if is_nested and id(child) not in seen and len(path) < limits.NESTING:
                    seen.add(id(child))
                    pending.append(((*path, key), self._children(child)))

    def _add_if_copy(self, path: SectionPath, node: Any, *, is_known: bool = False) -> bool:
        """Add a tensor to `copies` if its path names it as one, and return whether it is."""
        label = ".".join(path)
        if not is_tensor(node) or _NO_COPY.search(label):
            return False
        if not (is_known or _MASTER_COPY.search(label.lower()) or words(label) & AVERAGE_WORDS):
            return False
        try:
            tensor = self._convert(node, label)
        except InputError:  # such as one rank's piece
            self.passed_over.append(label)
            return True
        if tensor.dtype.is_floating_point and (tensor.shape or is_known):
            self._count_work(1)
            self.copies[label] = tensor
        return True

    def _weights_among(
        self, leaves: dict[str, Any], path: SectionPath, mixed: bool, beside_model: bool
    ) -> dict[str, Weight]:
        """Return the weights among one node's tensors.

        `mixed` says that the node holds other things too, and `beside_model` that a model is one.
        """
        self._count_work(len(leaves))
        weights: dict[str, Weight] = {}
        optimizer = _flattened_optimizer_keys(leaves)
        prefix = "".join(f"{part}." for part in path)
        for key in optimizer:
            self._add_if_copy((*path, key), leaves[key])
        for key, node in leaves.items():
            key = sys.intern(key)  # every input has the same keys, so this saves memory
            if "." in key and not optimizer and is_tensor(node):  # a shortcut for the usual case
                weights[key] = self._convert(node, prefix + key)
                continue
            named_as_weight = "." in key or _PARAMETER_NAME.search(key) or is_extra_state(key)
            if key in optimizer or (not named_as_weight and "rng" in words(key)):
                continue
            if mixed and not named_as_weight and words(key) & _BOOKKEEPING_WORDS:
                continue
            label = prefix + key
            if beside_model and not named_as_weight:
                if not self._add_if_copy((*path, key), node):
                    self.passed_over.append(label)
            elif is_tensor(node):
                weights[key] = self._convert(node, label)
            else:
                weights[key] = ExtraState(node, self._protocol)
        return weights

    def _children(self, node: Any) -> dict[str, Any]:
        """Return what a list, a mapping or a pickled module holds, by name."""
        if isinstance(node, list | tuple):
            nested = Mapping, PickledCall, list, tuple, StoredTensor
            return {str(i): item for i, item in enumerate(node) if isinstance(item, nested)}
        mapping = as_mapping(node) or {}
        if "_parameters" in mapping and "_modules" in mapping:
            return self._state_of_module(mapping, "", 0)
        children = {}
        for position, (key, value) in enumerate(mapping.items()):
            if isinstance(key, str | int):
                children[str(key)] = value
            elif isinstance(value, Mapping):  # Megatron keys its optimizer's state by two dtypes
                children[f"#{position}"] = value
        return children

    def _state_of_module(
        self, module: Mapping[Any, Any], prefix: str, depth: int
    ) -> dict[str, Any]:
        """Return what `state_dict()` would for a pickled module."""
        limits.check(self._name, "the depth of nesting", depth, limits.NESTING)
        if "_packed_params" in module:
            raise quantised_error(self._name, f"{prefix}_packed_params")
        transient = module.get("_non_persistent_buffers_set") or ()
        if isinstance(transient, PickledCall):  # a set, before pickle protocol 4
            transient = transient.args[0]
        state = {
            prefix + key: node
            for group in ("_parameters", "_buffers")
            for key, node in (as_mapping(module.get(group)) or {}).items()
            if node is not None and key not in transient
        }
        self._count_work(1)
        for key, child in (as_mapping(module.get("_modules")) or {}).items():
            state |= self._state_of_module(as_mapping(child) or {}, f"{prefix}{key}.", depth + 1)
        return state

    def _count_work(self, count: int) -> None:
        """Count work against the limit, since a small file can describe a huge tree."""
        self._count += count
        limits.check(self._name, "the number of tensors", self._count, limits.TENSORS)


def _flattened_optimizer_keys(keys: Iterable[str]) -> dict[str, None]:
    """Return the keys that hold an optimizer's state, as `optimizer.distributed.*` does, in order.

    A part of the model may be called `opt` or `optimizer` too, so that name is not enough. Some key
    below it must also name one of an optimizer's groups or slots.
    """
    # For each prefix that is named as an optimizer: whether each key below it proves it to be one.
    proofs: dict[str, dict[str, bool]] = defaultdict(dict)
    for key in keys:
        if "opt" not in key.lower():
            continue
        parts = key.split(".")
        at = next((i for i, part in enumerate(parts[:-1]) if words(part) & _OPTIMIZER_WORDS), None)
        if at is None:
            continue
        prefix = ".".join(parts[: at + 1])
        rest = [part for part in parts[at + 1 :] if not part.isdigit()]
        is_outermost = at == 0 or parts[at - 1].startswith("chained_")  # as Megatron names several
        names_group = is_outermost and len(rest) > 1 and rest[0] in _OPTIMIZER_GROUPS
        names_slot = any(part.startswith(_OPTIMIZER_SLOTS) for part in rest)
        proofs[prefix][key] = names_group or names_slot
    return {
        key: None
        for below_prefix in proofs.values()
        if any(below_prefix.values())
        for key, is_proof in below_prefix.items()
        if is_proof or not _PARAMETER_NAME.search(key)
    }


def _is_training_state(path: SectionPath, children: Mapping[str, Any]) -> bool:
    """Whether a node is an optimizer, a scheduler, a config or the like."""
    if "param_groups" in children or "exp_avg" in children:
        return True
    if not path or not words(path[-1]) & _NOT_WEIGHT_WORDS:
        return False
    # A part of the model may well be called `scaler` or `opt`.
    holds_layers = any(_PARAMETER_NAME.search(k) and is_tensor(v) for k, v in children.items())
    return "optim" in path[-1].lower() or not holds_layers


def _looks_like_weights(path: SectionPath, weights: Mapping[str, Weight]) -> bool:
    """Whether a node's tensors are a model's, by where they are, their names or their types."""
    tensors = [weight for weight in weights.values() if isinstance(weight, StoredTensor)]
    if not path or CONTAINERS.intersection(path):
        return bool(tensors)
    return any(_PARAMETER_NAME.search(key) for key in weights) or any(
        tensor.dtype.is_floating_point and tensor.shape for tensor in tensors
    )


def quantised_error(name: str, key: str) -> InputError:
    """Return the error for a checkpoint with quantised weights."""
    return InputError(
        f"{name} holds quantised weights ({key!r}), and the mean of their codes is not the mean "
        "of the weights. Average the full-precision checkpoints, then quantise the result."
    )


def per_rank_error(name: str, evidence: str) -> InputError:
    """Return the error for a checkpoint that holds one rank's part of a model."""
    return InputError(
        f"{name} holds per-rank shards of a model ({evidence}), not a whole one. Consolidate "
        "each checkpoint with the trainer's own tool, or save with torch.distributed.checkpoint."
    )
