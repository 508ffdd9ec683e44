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
# With other words between `lora` and the side, a key may also be an ordinary layer's.
_MAYBE_DOWN = re.compile(r"(?:.+[._])?(?i:lora).*[._](?P<side>A|a|down)(?:[._]weight)?")
_UP = {"A": "B", "a": "b", "down": "up"}
# The factors of LoHa, LoKr, VeRA, RandLoRA and VB-LoRA.
_OTHER_FACTORS = ("hada_w", "lokr_w", "vera_lambda", "randlora_lambda", "vblora_")
# An `alpha` beside one of these is an adapter's scale.
_BESIDE_ALPHA = (
    *("lora_down.weight", "lora_A.weight", "lora.down.weight"),
    *("hada_w1_a", "lokr_w1", "lokr_w1_a"),
)


class FactorPair(NamedTuple):
    """The keys of one module's factors. Its update is a multiple of `up @ down`."""

    module: str
    down: str
    up: str
    # The key that its alpha has, if it is stored.
    alpha: str

    def key(self, leaf: str) -> str:
        """Return the key of another tensor of the same module."""
        return f"{self.module}.{leaf}".removeprefix(".")


def pairs_in(keys: Collection[str]) -> list[FactorPair]:
    """Return each pair of LoRA factors among the keys."""
    pairs = []
    for match, up in _partnered(_DOWN, keys):
        module = match["module"] or ""
        alpha = match.string[: match.start("side")] + "alpha"  # such as `fc.lora_alpha`
        if alpha not in keys:
            alpha = f"{module}.alpha".removeprefix(".")
        pairs.append(FactorPair(module, match.string, up, alpha))
    return pairs


def _partnered(down: re.Pattern[str], keys: Collection[str]) -> Iterator[tuple[re.Match[str], str]]:
    """Yield the match of each down factor whose up factor is there, with the up factor's key."""
    for key in keys:
        if "lora" in key.lower() and not key.endswith(".bias") and (match := down.fullmatch(key)):
            up = key[: match.start("side")] + _UP[match["side"]] + key[match.end("side") :]
            if up in keys:
                yield match, up


def other_factors(keys: Collection[str]) -> list[str]:
    """Return the keys of other adapters' factors, such as LoHa's, or LoRA's in an unknown form."""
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
