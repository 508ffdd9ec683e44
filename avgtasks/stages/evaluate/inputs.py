"""Finding again the inputs of a registered version, which may have outlived them."""

from collections.abc import Callable

from avgtasks.engine.digests import Digests
from avgtasks.engine.lineup import base_weights
from avgtasks.engine.lora.applied import full_models, is_adapter
from avgtasks.engine.names import weights_of
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint, Weight
from avgtasks.records import Average, Ref
from avgtasks.session import Session
from avgtasks.storage.failures import NoAccessError


def surviving_input(
    session: Session, average: Average, ref: Ref, section: str | None
) -> Checkpoint | None:
    """One of a result's inputs, if it is still there. A merge's adapter also needs its base."""
    checkpoint = _surviving(session, ref, lambda found: weights_of(found, section))
    if not (checkpoint and average.selection.base and is_adapter(checkpoint, section)):
        return checkpoint
    base = _surviving(session, average.selection.base, lambda found: base_weights(found, section))
    return base and full_models([checkpoint], base, section)[0][0]


def _surviving(
    session: Session, ref: Ref, weights_in: Callable[[Checkpoint], dict[str, Weight]]
) -> Checkpoint | None:
    """The checkpoint, if it is still there with the same weights."""
    try:
        checkpoint = session.checkpoints.open(ref.uri)
        if ref.stamp and checkpoint.stamp == ref.stamp:
            return checkpoint
        return checkpoint if Digests().of(weights_in(checkpoint)) == ref.digest else None
    except NoAccessError:
        raise
    except InputError:
        return None


def any_surviving_input(
    session: Session, average: Average, section: str | None
) -> Checkpoint | None:
    """The newest of a result's inputs that is still there."""
    newest_first = reversed(average.selection.used)
    found = (surviving_input(session, average, ref, section) for ref in newest_first)
    return next(filter(None, found), None)
