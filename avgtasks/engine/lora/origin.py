"""What LoRA files themselves show about the runs that they come from."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from avgtasks.engine.lora.adapter import Adapter
from avgtasks.engine.values import sample
from avgtasks.formats.sections import words

_RUN_WORDS = set("run seed version v fold trial exp experiment job sweep lr".split())
_FACTORS_SAMPLED = 4
# A factors start at random and move slowly, so neighbours in a run stay near 1, and others near 0.
_ONE_START_COSINE = 0.5


def show_one_run(adapters: Sequence[Adapter]) -> bool:
    """Whether kohya gave the files one session, or they are a numbered series from one start."""
    sessions = {adapter.part.metadata.get("ss_session_id") for adapter in adapters}
    if len(sessions) == 1 and sessions.isdisjoint({None, "None"}):
        return True
    return _are_a_series([adapter.name for adapter in adapters]) and share_a_start(adapters)


def _are_a_series(names: Sequence[str]) -> bool:
    """Whether paths differ only in numbers, and none of those counts runs."""
    split = [re.split(r"(\d+)", name) for name in names]
    if len({tuple(pieces[::2]) for pieces in split}) > 1:
        return False
    varying = [at for at in range(1, len(split[0]), 2) if len({p[at] for p in split}) > 1]
    labels = [re.split(r"[\W_]", split[0][at - 1].rstrip("_-=. "))[-1] for at in varying]
    return not words(" ".join(labels)) & _RUN_WORDS


def share_a_start(adapters: Sequence[Adapter]) -> bool:
    """Whether each input's A factors are near the next one's, and nothing says that runs differ."""
    # A resumed kohya run has a new session, but the same name.
    if len({adapter.part.metadata.get("ss_output_name") for adapter in adapters} - {None}) > 1:
        return False
    keys = [pair.down for pair in adapters[-1].pairs]
    keys = keys[:: 1 + (len(keys) - 1) // _FACTORS_SAMPLED]
    rows = []
    for adapter in adapters:
        pieces = [sample(adapter.tensors[key]) for key in keys if key in adapter.tensors]
        rows.append(np.concatenate([np.zeros(0), *(p for p in pieces if p is not None)]))
    return all(
        a.shape == b.shape and a @ b > _ONE_START_COSINE * np.sqrt((a @ a) * (b @ b))
        for a, b in itertools.pairwise(rows)
    )
