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
_RUNNING_COPY_WORDS = set("ema emas swa shadow averaged polyak".split())
_AVERAGE_WORDS = _RUNNING_COPY_WORDS | {"avg", "average", "averaging", "teacher"}
_SCORE_WORDS = {"metrics", "history", "loss"}
_PARAMETER_LIST_WORDS = {"params", "parameters", "weights"}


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

    Tensors that might be weights, but are in no section, are named in `passed_over`.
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
            self.passed_over += self._copies_in_training_state(path, children)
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
        elif weights and not _words_in(path) & _BOOKKEEPING_WORDS:
            self.passed_over.append(".".join(path))

    def _copies_in_training_state(self, top: SectionPath, children: dict[str, Any]) -> list[str]:
        """Return the names of the weights inside some training state, such as a callback's EMA."""
        found: dict[str, None] = {}
        pending, seen = [(top, children)], set()
        while pending:
            path, children = pending.pop()
            if tensors := {key: child for key, child in children.items() if is_tensor(child)}:
                found |= dict.fromkeys(_copies_among(tensors, path, top))
            for key, child in children.items():
                is_nested = isinstance(child, Mapping | PickledCall | list | tuple)
                if is_nested and id(child) not in seen and len(path) < limits.NESTING:
                    seen.add(id(child))
                    pending.append(((*path, key), self._children(child)))
        return sorted(found)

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
        self.passed_over += [
            ".".join((*path, key)) for key in optimizer if words(key) & _RUNNING_COPY_WORDS
        ]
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
        return {str(key): value for key, value in mapping.items() if isinstance(key, str | int)}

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


def _copies_among(tensors: Mapping[str, Any], path: SectionPath, top: SectionPath) -> list[str]:
    """Return names for any copies of the weights among a node's tensors.

    The node is at `path`, inside the training state that starts at `top`.
    """
    in_optimizer = not top or "optim" in " ".join(top).lower()
    has_parameter_names = any(_PARAMETER_NAME.search(key) for key in tensors)
    if not in_optimizer:
        if has_parameter_names:
            return [".".join(top)]
        if _is_named_as_average(tensors, path):
            return [".".join(path)]
    is_list = all(key.isdigit() for key in tensors)
    if is_list:
        signs = _RUNNING_COPY_WORDS if in_optimizer else _RUNNING_COPY_WORDS | _PARAMETER_LIST_WORDS
        return [".".join(path)] if _words_in(path) & signs else []
    if has_parameter_names and _words_in(path[len(top) :]) & _RUNNING_COPY_WORDS:
        return [".".join(path)]
    is_state_of_one_parameter = path[-2:-1] == ("state",)
    if is_state_of_one_parameter:
        slots = [key for key in tensors if words(key) & _RUNNING_COPY_WORDS]
        return [".".join((*path[:-1], "*", slot)) for slot in slots]
    return []


def _is_named_as_average(tensors: Mapping[str, Any], path: SectionPath) -> bool:
    """Whether a node's path or keys call its arrays an average, other than one of scores."""
    arrays = [
        key
        for key, tensor in tensors.items()
        if not _is_scalar(tensor) and not key.startswith(_OPTIMIZER_SLOTS)  # such as `exp_avg`
    ]
    called = _words_in((*path, *arrays))
    return bool(arrays and called & _AVERAGE_WORDS and not called & _SCORE_WORDS)


def _is_scalar(tensor: Any) -> bool:
    """Whether a tensor's node has no dimensions. torch's rebuild calls take the size third."""
    if isinstance(tensor, StoredTensor):
        return not tensor.shape
    return bool(tensor.args[2:3] == ((),))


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
