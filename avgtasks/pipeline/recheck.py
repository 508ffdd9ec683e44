"""Deciding whether a version that was found by its cache keys is still a recipe's result.

The keys cover checkpoints and settings, but not the user's code, packages or data. So the version
is measured again (`evaluate/measuring.py`), as often as `evaluate.recheck` says.
"""

import dataclasses
from datetime import UTC, datetime
from pathlib import Path

from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import RegisteredAverage, ScratchAverage, Selection
from avgtasks.settings.options import parse_duration
from avgtasks.tracking.registry import Registry
from avgtasks.utils.progress import status

_FOR_A_SCHEDULE = "12h"


def is_due(
    session: Session, config: GateConfig, selection: Selection, known: RegisteredAverage
) -> bool:
    """Whether a version has to be measured again. This reads only metadata."""
    # Checkpoints and settings alone decide the rest, except that an adapter names a base.
    if not (config.code.parts or config.evaluate or any(r.scaling for r in selection.checkpoints)):
        return False
    given = config.evaluate.recheck if config.evaluate else None
    seconds = parse_duration(given or (_FOR_A_SCHEDULE if session.is_scheduled else "0"))
    registry, number = Registry(session.connection, config.register.name), known.version.version
    if registry.pruned(number):  # it has no tag for the time of a check
        return seconds == 0 and config.evaluate is not None
    age = datetime.now(UTC) - registry.read(number).rechecked_at(config.alias)
    has_seen_a_change = False in session.rechecked.values()
    return seconds == 0 or has_seen_a_change or age.total_seconds() >= seconds


def if_current(
    session: Session,
    config: GateConfig,
    selection: Selection,
    known: RegisteredAverage,
    result: ScratchAverage | None = None,
) -> RegisteredAverage | None:
    """Return a version, unless it is due and turns out not to be the result any more.

    A pruned version has no weights, so it can be confirmed only once the `result` is computed.
    """
    if not is_due(session, config, selection, known):
        return known
    from avgtasks.pipeline.evaluate import measuring  # late: an idle run needs no torch

    number = known.version.version
    if pruned := Registry(session.connection, config.register.name).pruned(number):
        is_same = result and measuring.scores_as(
            session, config, selection, Path(result.path), pruned.scores
        )
        return known if is_same else None
    if known.uri not in session.rechecked:
        with status(f"Checking version {number} against today's code and data"):
            session.rechecked[known.uri] = measuring.is_current(session, config, selection, known)
    return dataclasses.replace(known, is_rechecked=True) if session.rechecked[known.uri] else None
