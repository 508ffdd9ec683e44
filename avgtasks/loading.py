"""Reading weights back, from a path or from MLflow."""

import os
from typing import Any

from avgtasks import storage
from avgtasks.engine.states import load_state
from avgtasks.formats.layout import open_checkpoint


def load_weights(source: str | os.PathLike[str], *, section: str | None = None) -> dict[str, Any]:
    """Read the state dict in a checkpoint or a registered version. None of its code is run.

    Args:
        source: A path, or an MLflow URI such as "models:/digits@champion".
        section: Which set of weights, where a file holds several, such as "model_ema".

    Returns:
        The tensors by name, on the CPU. Those that were tied are tied again.
    """
    uri = os.fspath(source)
    if storage.scheme_of(uri) in storage.SCHEMES:
        return load_state(open_checkpoint(storage.open(uri)), section)
    from avgtasks.session import Session  # slow to import, and paths do not need it

    with Session() as session, session.downloading():
        return load_state(session.checkpoints.open(uri), section)
