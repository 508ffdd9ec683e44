"""Finding again the inputs of a registered version, which may have outlived them."""

from avgtasks.engine.digests import Digests
from avgtasks.engine.names import weights_of
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import Average, Ref
from avgtasks.session import Session
from avgtasks.storage.failures import NoAccessError


def surviving_input(session: Session, ref: Ref, section: str | None) -> Checkpoint | None:
    """The checkpoint, if it is still there with the same weights."""
    try:
        checkpoint = session.checkpoints.open(ref.uri)
        if ref.stamp and checkpoint.stamp == ref.stamp:
            return checkpoint
        return checkpoint if Digests().of(weights_of(checkpoint, section)) == ref.digest else None
    except NoAccessError:
        raise
    except InputError:
        return None


def any_surviving_input(
    session: Session, average: Average, section: str | None
) -> Checkpoint | None:
    """The newest of a result's inputs that is still there."""
    found = (surviving_input(session, ref, section) for ref in reversed(average.selection.used))
    return next(filter(None, found), None)
