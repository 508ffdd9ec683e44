"""Reading weights back, from a path or from MLflow."""

import os
import re
from pathlib import Path
from typing import Any

from avgtasks.engine.states import load_state
from avgtasks.formats.layout import open_checkpoint
from avgtasks.storage.disk import open_local
from avgtasks.storage.scratch import workspace


def load_weights(source: str | os.PathLike[str], *, section: str | None = None) -> dict[str, Any]:
    """The state dict in a checkpoint or a registered version, on the CPU. Runs none of its code.

    `source` is a path or an MLflow URI such as "models:/digits@champion".
    """
    if not (isinstance(source, str) and re.match(r"[a-z][a-z0-9+-]+:/", source)):
        return load_state(open_checkpoint(open_local(Path(source).expanduser())), section)
    from avgtasks.tracking import artifacts  # slow to import, and paths do not need it

    with workspace.in_use(), artifacts.reading():
        return load_state(artifacts.open_checkpoint(source), section)
