"""What a file's name says about its content: weights, training state, or one rank's shard."""

import re
from collections import defaultdict
from collections.abc import Sequence

_WEIGHT_SUFFIX = re.compile(r"\.(pt|pth|pt2|ckpt|bin|safetensors)(\.tar)?$", re.I)
_STATE = r"(optimi[sz]er|optim|(lr_)?scheduler|scaler|sampler|rng|random)(_states?|_state_dict)?"
_COUNTED = r"(\d|[\W_]|epoch|step|iter|rank|state|dict|last|latest|best|final)*"
# `random_crop.pt` is a model; `rng_state_0.pth` and `epoch_3_optimizer.pt` are not.
_TRAINING_STATE = re.compile(
    rf"^({_STATE}|training_args){_COUNTED}$"
    rf"|^(?!.*model).*(\d|last|latest|best|final)[\W_]{_STATE}$|optim_states",
    re.I,
)
_RANK = re.compile(r"(rank[_-]?|consolidated\.)(\d+)", re.I)


def stem(name: str) -> str:
    """The name without a suffix such as `.pt` or `.pth.tar`."""
    return _WEIGHT_SUFFIX.sub("", name)


def has_weight_suffix(name: str) -> bool:
    """Whether a name ends as a checkpoint's does, and is not hidden."""
    return bool(_WEIGHT_SUFFIX.search(name)) and not name.startswith(".")


def is_training_state(name: str) -> bool:
    """Whether a name is that of an optimizer's, a scheduler's or a like file."""
    return bool(_TRAINING_STATE.search(stem(name)))


def is_weight_file(name: str) -> bool:
    """Whether a file probably holds a model's weights."""
    return has_weight_suffix(name) and not is_training_state(name)


def rank_siblings(paths: Sequence[str]) -> list[str]:
    """Paths that differ only in a rank number, and so hold pieces of one model."""
    groups = defaultdict(set)
    for path in paths:
        groups[_RANK.sub(r"\1", path)].add(path)
    for group in groups.values():
        ranks = [int(number) for path in group for _, number in _RANK.findall(path)]
        # Ranks count from 0, unlike the ranks in a LoRA sweep.
        if len(group) > 1 and 0 in ranks:
            return sorted(group)
    return []
