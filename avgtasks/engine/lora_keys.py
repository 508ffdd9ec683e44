"""Recognising the factors of LoRA and its relatives by their keys, whichever tool wrote them."""

import re
from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

# PEFT and loralib: `lora_A`; torchtune: `lora_a`; kohya: `lora_down`; diffusers: `lora.down`,
# `to_q_lora.down` and `lora_linear_layer.down`. An adapter's name and `.weight` may follow.
_DOWN = re.compile(
    r"(?:(?P<module>.+)[._])?(?i:lora)(?:_embedding|_linear_layer|_layer|\d+)?[._]?"
    r"(?P<side>A|a|down)(?:\.[\w-]+)?(?:[._]weight)?"
)
# With anything between the two words, they may also be a LoRA model's ordinary layers.
_MAYBE_DOWN = re.compile(r"(?:.+[._])?(?i:lora).*[._](?P<side>A|a|down)(?:[._]weight)?")
_UP = {"A": "B", "a": "b", "down": "up"}
_OTHER_FACTORS = ("hada_w", "lokr_w", "vera_lambda", "randlora_lambda", "vblora_")
_BESIDE_ALPHA = (
    *("lora_down.weight", "lora_A.weight", "lora.down.weight"),
    *("hada_w1_a", "lokr_w1", "lokr_w1_a"),
)


class Pair(NamedTuple):
    """The keys of one module's factors. Its update is a multiple of `up @ down`."""

    module: str
    down: str
    up: str
    # Where its alpha would be.
    alpha: str

    def key(self, leaf: str) -> str:
        """The key of another tensor of the same module."""
        return f"{self.module}.{leaf}".removeprefix(".")


def pairs_in(keys: Collection[str]) -> list[Pair]:
    """Each LoRA factor that has its partner."""
    pairs = []
    for match, up in _partnered(_DOWN, keys):
        module, beside = match["module"] or "", match.string[: match.start("side")] + "alpha"
        alpha = beside if beside in keys else f"{module}.alpha".removeprefix(".")
        pairs.append(Pair(module, match.string, up, alpha))
    return pairs


def _partnered(down: re.Pattern[str], keys: Collection[str]) -> Iterator[tuple[re.Match[str], str]]:
    """The match of each key that has this form and a partner, with the partner's key."""
    for key in keys:
        if "lora" in key.lower() and not key.endswith(".bias") and (match := down.fullmatch(key)):
            up = key[: match.start("side")] + _UP[match["side"]] + key[match.end("side") :]
            if up in keys:
                yield match, up


def other_factors(keys: Collection[str]) -> list[str]:
    """The keys of adapters that have other factors, such as LoHa, or LoRA's in an unknown form."""
    others = [key for key in keys if any(sign in key for sign in _OTHER_FACTORS)]
    if others or pairs_in(keys):
        return others
    return [match.string for match, _ in _partnered(_MAYBE_DOWN, keys)]


def has_base(prefix: str, keys: Container[str]) -> bool:
    """Whether an adapted module's own weight is stored. `prefix` is what its keys start with."""
    return any(f"{prefix}{inner}weight" in keys for inner in ("", "base_layer.", "linear."))


def is_alpha(key: str, keys: Container[str]) -> bool:
    """Whether a key is an adapter's fixed scale. In a whole model, an `alpha` may be learned."""
    prefix = key.removesuffix("alpha")
    if prefix == key or has_base(prefix, keys):
        return False
    return any(prefix + factor in keys for factor in _BESIDE_ALPHA)
