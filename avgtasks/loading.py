"""Reading weights back, from a path or from any store."""

import os
from typing import Any

from avgtasks.engine.states import load_state
from avgtasks.formats.opening import open_checkpoint
from avgtasks.local.stores import any_store


def load_weights(source: str | os.PathLike[str], *, section: str | None = None) -> dict[str, Any]:
    """Read the state dict in a checkpoint or a registered version. None of its code is run.

    Args:
        source: A path, or a URI such as "models:/digits@champion", "s3://bucket/epoch_3.pt" or
            "hf://ORG/REPO".
        section: Which set of weights, where a file holds several, such as "model_ema".

    Returns:
        The tensors by name, on the CPU. Those that were tied are tied again.

    Raises:
        InputError: The source is missing, damaged or no checkpoint, or it needs a `section`.
    """
    with any_store() as open_uri:
        return load_state(open_checkpoint(open_uri(os.fspath(source))), section)
