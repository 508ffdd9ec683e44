"""Whether training that resumes from an output would get its weights from somewhere else."""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from avgtasks.engine.mirror import training_state_of
from avgtasks.errors import InputError
from avgtasks.formats import filenames
from avgtasks.formats.checkpoint import Checkpoint, Opener
from avgtasks.formats.files import read_file
from avgtasks.formats.optimizers import has_master_weights
from avgtasks.storage.disk import FileSource, LocalFolder


def file_with_master_weights(newest: Checkpoint) -> str | None:
    """The name of a file which shows that the optimizer has its own copy of the weights."""
    return next((file.name for file in _files(newest) if has_master_weights(file)), None)


def _files(newest: Checkpoint) -> Iterator[Checkpoint]:
    """A checkpoint's weight files, then one of each kind of its optimizer's files."""
    yield from newest.parts.values() or [newest]
    state = training_state_of(newest) if newest.parts else _optimizers_beside(newest)
    kinds = {re.sub(r"\d", "", path): path for path in state if filenames.has_weight_suffix(path)}
    for path in kinds.values():
        with suppress(InputError):  # it is not averaged, so it may be in any format
            yield read_file(state[path]())


def _optimizers_beside(file: Checkpoint) -> Mapping[str, Opener]:
    """The files next to a torch file on this machine that are named as an optimizer's."""
    if not (file.pickled and isinstance(source := file.sources[0], FileSource)):
        return {}
    folder = LocalFolder(Path(source.path).parent, str(Path(source.name).parent))
    with suppress(OSError):  # a folder may let a file be read, and not be listed
        return {n: functools.partial(folder.file, n) for n in folder.files if "optim" in n.lower()}
    return {}
