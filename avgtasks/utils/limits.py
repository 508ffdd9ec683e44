"""Bounds on what is parsed, far above real use, so that bad input is refused quickly."""

from avgtasks.errors import InputError

METADATA_BYTES = 128 * 2**20
TENSORS = 500_000
NESTING = 64
DIMENSIONS = 32
# A broadcast view takes a few bytes on disk, however large it is. This bounds the bytes that such
# views add to one checkpoint when they are written out.
EXPANDED_BYTES = 2**30
INPUTS = 4_000
RECIPE_BYTES = 2**20
CODE_BYTES = 50 * 2**20


def check(name: str, what: str, amount: int, limit: int) -> None:
    """Raise if `amount` is over `limit`. `name` is the input, and `what` says what was counted."""
    if amount > limit:
        raise InputError(
            f"{name}: {what} is over the limit of {limit:,}. "
            "If the input is sound, split it into smaller ones."
        )
