"""Finding the sets of weights in a saved tree, among optimizers, configs and counters."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import ExtraState, SectionPath, Weight
from avgtasks.formats.pickles import PickledCall
from avgtasks.formats.tensors import StoredTensor
from avgtasks.utils import limits

CONTAINERS = {"model", "state_dict", "model_state_dict", "model_state", "module", "net", "network"}
COPY_WORDS = set("ema swa avg average averaged shadow best last current teacher student".split())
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


def words(name: str) -> set[str]:
    """The words in a snake_case or CamelCase name, in lower case."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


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
    """A node's items, or an object's attributes; None if it has neither."""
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
    """Walks a saved tree, and collects its `sections` and the tensors that it `passed_over`.

    `convert(node, label)` turns a tensor's node into a stored tensor.
    """

    def __init__(
        self, name: str, convert: Callable[[Any, str], StoredTensor], protocol: int = 2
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
            self.passed_over += self._hidden_copies(path, children)
            return
        leaves, before = {}, len(self.sections)
        for key, child in children.items():
            if is_tensor(child) or is_extra_state(key):
                leaves[key] = child
            elif isinstance(child, Mapping | PickledCall | list | tuple):
                self.walk(child, (*path, key))
        beside_model = len(self.sections) > before and any(
            key in CONTAINERS and key not in leaves for key in children
        )
        mixed = len(leaves) < len(children)
        weights = self._weights_among(leaves, path, mixed, beside_model)
        listed = isinstance(node, list | tuple) and not COPY_WORDS & words(" ".join(path))
        if not listed and _looks_like_weights(path, weights):
            self.sections[path] = weights
        elif weights and not words(" ".join(path)) & _BOOKKEEPING_WORDS:
            self.passed_over.append(".".join(path))

    def _hidden_copies(self, top: SectionPath, children: dict[str, Any]) -> list[str]:
        """Where training state holds weights at any depth, as a callback or an optimizer an EMA."""
        found: dict[str, None] = {}
        pending, seen = [(top, children)], set()
        while pending:
            path, children = pending.pop()
            if keys := [key for key, child in children.items() if is_tensor(child)]:
                found |= dict.fromkeys(_copies_among({k: children[k] for k in keys}, path, top))
            for key, child in children.items():
                is_nested = isinstance(child, Mapping | PickledCall | list | tuple)
                if is_nested and id(child) not in seen and len(path) < limits.NESTING:
                    seen.add(id(child))
                    pending.append(((*path, key), self._children(child)))
        return sorted(found)

    def _weights_among(
        self, leaves: dict[str, Any], path: SectionPath, mixed: bool, beside_model: bool
    ) -> dict[str, Weight]:
        """The weights among one node's tensors.

        `mixed` says that the node holds other things too, and `beside_model` that a model is one.
        """
        self._spend(len(leaves))
        weights: dict[str, Weight] = {}
        optimizer, prefix = _flattened_optimizer(leaves), "".join(f"{part}." for part in path)
        self.passed_over += [
            ".".join((*path, key)) for key in optimizer if words(key) & _RUNNING_COPY_WORDS
        ]
        for key, node in leaves.items():
            key = sys.intern(key)  # every input has the same ones
            if "." in key and not optimizer and is_tensor(node):  # nearly all
                weights[key] = self._convert(node, prefix + key)
                continue
            plainly_weight = "." in key or _PARAMETER_NAME.search(key) or is_extra_state(key)
            if key in optimizer or (not plainly_weight and "rng" in words(key)):
                continue
            if mixed and not plainly_weight and words(key) & _BOOKKEEPING_WORDS:
                continue
            label = prefix + key
            if beside_model and not plainly_weight:
                self.passed_over.append(label)
            elif is_tensor(node):
                weights[key] = self._convert(node, label)
            else:
                weights[key] = ExtraState(node, self._protocol)
        return weights

    def _children(self, node: Any) -> dict[str, Any]:
        """What a list, a mapping or a pickled module holds, by name."""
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
        """What `state_dict()` would give for a pickled module."""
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
        self._spend(1)
        for key, child in (as_mapping(module.get("_modules")) or {}).items():
            state |= self._state_of_module(as_mapping(child) or {}, f"{prefix}{key}.", depth + 1)
        return state

    def _spend(self, count: int) -> None:
        """Count work against the limit, since a small file can describe a huge tree."""
        self._count += count
        limits.check(self._name, "the number of tensors", self._count, limits.TENSORS)


def _copies_among(keys: Mapping[str, Any], path: SectionPath, top: SectionPath) -> list[str]:
    """What to call the copies of weights among a node's tensors, in the training state `top`."""
    in_optimizer = not top or "optim" in " ".join(top).lower()
    if not in_optimizer and any(_PARAMETER_NAME.search(key) for key in keys):
        return [".".join(top)]
    arrays = [key for key, tensor in keys.items() if not _is_scalar(tensor)]
    arrays = [key for key in arrays if not key.startswith(_OPTIMIZER_SLOTS)]  # exp_avg is none
    called = words(" ".join((*path, *arrays)))
    if not in_optimizer and arrays and called & _AVERAGE_WORDS and not called & _SCORE_WORDS:
        return [".".join(path)]
    if all(key.isdigit() for key in keys):  # a list
        signs = _RUNNING_COPY_WORDS | (
            set() if in_optimizer else {"params", "parameters", "weights"}
        )
        return [".".join(path)] if words(" ".join(path)) & signs else []
    below = words(" ".join(path[len(top) :]))
    if below & _RUNNING_COPY_WORDS and any(_PARAMETER_NAME.search(key) for key in keys):
        return [".".join(path)]
    if path[-2:-1] == ("state",):  # an optimizer's slots for one parameter
        slots = [key for key in keys if words(key) & _RUNNING_COPY_WORDS]
        return [".".join((*path[:-1], "*", slot)) for slot in slots]
    return []


def _is_scalar(tensor: Any) -> bool:
    """Whether a tensor's node has no dimensions. torch's rebuild calls take the size third."""
    if isinstance(tensor, StoredTensor):
        return not tensor.shape
    return bool(tensor.args[2:3] == ((),))


def _flattened_optimizer(keys: Iterable[str]) -> dict[str, None]:
    """The keys, in order, that hold an optimizer's state, as `optimizer.distributed.*` does.

    A part of the model may be called `opt` or `optimizer` too, so the name alone is not enough.
    """
    marked: dict[str, dict[str, bool]] = defaultdict(dict)
    for key in keys:
        if "opt" not in key.lower():
            continue
        parts = key.split(".")
        at = next((i for i, part in enumerate(parts[:-1]) if words(part) & _OPTIMIZER_WORDS), None)
        if at is not None:
            owner, rest = ".".join(parts[: at + 1]), [p for p in parts[at + 1 :] if not p.isdigit()]
            is_outermost = at == 0 or parts[at - 1].startswith("chained_")
            in_group = is_outermost and len(rest) > 1 and rest[0] in _OPTIMIZER_GROUPS
            marked[owner][key] = in_group or any(p.startswith(_OPTIMIZER_SLOTS) for p in rest)
    return {
        key: None
        for group in marked.values()
        if any(group.values())
        for key, is_marked in group.items()
        if is_marked or not _PARAMETER_NAME.search(key)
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
    tensors = [weight for weight in weights.values() if isinstance(weight, StoredTensor)]
    if not path or CONTAINERS.intersection(path):
        return bool(tensors)
    return any(_PARAMETER_NAME.search(key) for key in weights) or any(
        tensor.dtype.is_floating_point and tensor.shape for tensor in tensors
    )


def quantised_error(name: str, key: str) -> InputError:
    """The error for a checkpoint with quantised weights."""
    return InputError(
        f"{name} holds quantised weights ({key!r}), and the mean of their codes is not the mean "
        "of the weights. Average the full-precision checkpoints, then quantise the result."
    )


def per_rank_error(name: str, evidence: str) -> InputError:
    """The error for a checkpoint that holds one rank's part of a model."""
    return InputError(
        f"{name} holds per-rank shards of a model ({evidence}), not a whole one. Consolidate "
        "each checkpoint with the trainer's own tool, or save with torch.distributed.checkpoint."
    )
