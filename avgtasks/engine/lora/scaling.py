"""Each module's rank and scale, as a PEFT config gives them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from avgtasks.errors import InputError

Config = Mapping[str, Any]
KEYS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


class Scaling(NamedTuple):
    """A pair of factors' update is `scale * up @ down`, for each expert if there are several."""

    rank: int
    scale: float
    # What a config's patterns call the pair. Several names, if it is one of some alike parameters.
    names: frozenset[str] = frozenset()


def of_modules(config: Config, rows: Mapping[str, int]) -> dict[str, Scaling]:
    """Each module's scaling. `rows` has the length of its A factor, by its name in the model."""
    found = {}
    wrappers: dict[str, list[str]] = {}
    for module, length in rows.items():
        # PEFT wraps a module once for each of its targeted parameters.
        owner = module.replace(".base_layer", "")
        if _parameters(config, owner):
            wrappers.setdefault(owner, []).append(module)
        else:
            found[module] = _scaling(config, [module], length)
    for owner, modules in wrappers.items():
        ranks = {name: _setting(config, "r", name) for name in _parameters(config, owner)}
        # Keys do not say which parameter a wrapper is for, but its length is rank times experts.
        experts = sum(rows[module] for module in modules) / sum(ranks.values())
        by_length = len(modules) == len(ranks) and len(set(ranks.values())) > 1
        for module in modules:
            names = [n for n, r in ranks.items() if not by_length or r * experts == rows[module]]
            options = {_scaling(config, [name], ranks[name])[:2] for name in names}
            if len(options) != 1 or rows[module] % ranks[names[0]]:
                raise InputError(
                    f"The LoRA config gives the parameters of {owner!r} different ranks or alphas, "
                    "and the keys do not say which is which. Merge each adapter into its base, and "
                    "average the merged models."
                )
            found[module] = _scaling(config, names, ranks[names[0]])
    return found


def _parameters(config: Config, module: str) -> list[str]:
    """The full names of the `target_parameters` that a module may have, unless it is a target."""
    targets = config.get("target_modules") or ()
    if isinstance(targets, str):
        if re.fullmatch(targets, module):
            return []
    elif any(f".{module}".endswith(f".{target}") for target in targets):
        return []
    wanted = config.get("target_parameters") or ()
    names = {target: f"{module}.{target.rpartition('.')[2]}" for target in wanted}
    return sorted({name for target, name in names.items() if f".{name}".endswith(f".{target}")})


def _setting(config: Config, key: str, name: str) -> Any:
    """A module's `r` or `lora_alpha`: that of the first pattern that matches, or the adapter's."""
    patterns = config.get("rank_pattern" if key == "r" else "alpha_pattern") or {}
    for pattern, value in patterns.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", name):
            return value
    return config[key]


def _scaling(config: Config, names: Sequence[str], rank: int) -> Scaling:
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return Scaling(rank, _setting(config, "lora_alpha", names[0]) / divisor, frozenset(names))


def unscaled(ranks: Mapping[str, int]) -> dict[str, Any]:
    """The keys of a config that give each name its rank, and a scale of 1."""
    usual = max(ranks.values())
    # Unanchored, `fc` would also set the rank of `block.fc`.
    others = {f"^{re.escape(name)}": rank for name, rank in ranks.items() if rank != usual}
    return dict(zip(KEYS, (usual, usual, False, others, others), strict=True))
