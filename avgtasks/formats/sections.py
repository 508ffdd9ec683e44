"""Finding the sets of weights in a saved tree, among optimizers, configs and counters."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from avgtasks import limits
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import ExtraState, SectionPath, Weight
from avgtasks.formats.inert import Foreign
from avgtasks.formats.tensors import StoredTensor
from avgtasks.formats.trees import as_mapping, is_tensor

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
_FLATTENED_OPTIMIZER = re.compile(r"optim(izer)?\.(state|param_groups)\.")


def words(name: str) -> set[str]:
    """The words in a snake_case or CamelCase name, in lower case."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def is_extra_state(key: str) -> bool:
    """Whether a key holds what a module's `get_extra_state` returned."""
    return key.rpartition(".")[2] == "_extra_state"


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
            if "optim" not in " ".join(path).lower() and self._hides_layers(children, depth=3):
                self.passed_over.append(".".join(path))
            return
        leaves, before = {}, len(self.sections)
        for key, child in children.items():
            if is_tensor(child) or is_extra_state(key):
                leaves[key] = child
            elif isinstance(child, Mapping | Foreign | list | tuple):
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

    def _hides_layers(self, children: Mapping[str, Any], depth: int) -> bool:
        """Whether there are layers within `depth` levels, as where a callback keeps an EMA."""
        self._spend(len(children))
        for key, child in children.items():
            if is_tensor(child):
                if _PARAMETER_NAME.search(key):
                    return True
            elif depth and self._hides_layers(self._children(child), depth - 1):
                return True
        return False

    def _weights_among(
        self, leaves: dict[str, Any], path: SectionPath, mixed: bool, beside_model: bool
    ) -> dict[str, Weight]:
        """The weights among one node's tensors.

        `mixed` says that the node holds other things too, and `beside_model` that a model is one.
        """
        self._spend(len(leaves))
        weights: dict[str, Weight] = {}
        for key, node in leaves.items():
            plainly_weight = "." in key or _PARAMETER_NAME.search(key) or is_extra_state(key)
            if _FLATTENED_OPTIMIZER.match(key) or (not plainly_weight and "rng" in words(key)):
                continue
            if mixed and not plainly_weight and words(key) & _BOOKKEEPING_WORDS:
                continue
            label = ".".join((*path, key))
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
            nested = Mapping, Foreign, list, tuple, StoredTensor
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
            raise quantised(self._name, f"{prefix}_packed_params")
        transient = module.get("_non_persistent_buffers_set") or ()
        if isinstance(transient, Foreign):  # a set, before pickle protocol 4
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


def quantised(name: str, key: str) -> InputError:
    """The error for a checkpoint with quantised weights."""
    return InputError(
        f"{name} holds quantised weights ({key!r}), and the mean of their codes is not the mean "
        "of the weights. Average the full-precision checkpoints, then quantise the result."
    )


def per_rank(name: str, evidence: str) -> InputError:
    """The error for a checkpoint that holds one rank's part of a model."""
    return InputError(
        f"{name} holds per-rank shards of a model ({evidence}), not a whole one. Consolidate "
        "each checkpoint with the trainer's own tool, or save with torch.distributed.checkpoint."
    )
