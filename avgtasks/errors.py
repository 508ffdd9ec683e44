"""The package's exceptions, and helpers for their messages, which name a cause and a remedy."""

import difflib
from collections.abc import Iterable

from avgtasks.redaction import redact


class AvgtasksError(Exception):
    """Base of every error that avgtasks raises on purpose. Its text gives the cause and the remedy.

    Unless it is an `InputError`, the same call may work later: a server was down, say, or a file
    changed while it was being read. A command exits with status 1.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))


class InputError(AvgtasksError):
    """A checkpoint, an option, the recipe or the code that it names is at fault.

    Trying again does not help until that is corrected. A command exits with status 2.
    """


class DamagedError(InputError):
    """A checkpoint is corrupt, cut short or lacks a file."""

    # The file or folder at fault.
    name: str = ""


class NoWeightsError(InputError):
    """A well-formed file holds no weights."""


class MismatchError(InputError):
    """The inputs differ in keys, shapes or kinds of dtype, or weights do not fit a model."""

    # The message without its remedy, where weights do not fit a model.
    problem: str = ""


class NonFiniteError(InputError):
    """A checkpoint holds NaN, or an infinity that the others lack."""

    checkpoint: str = ""
    # The message without its remedy.
    problem: str = ""

    @classmethod
    def of(cls, name: str, key: str, what: str) -> "NonFiniteError":
        problem = f"{name}: {key!r} holds {what}."
        error = cls(f"{problem} Leave this checkpoint out.")
        error.checkpoint, error.problem = name, problem
        return error


class TooLargeError(InputError):
    """A merge of finite inputs does not fit its dtype."""


class ChangedError(AvgtasksError):
    """A checkpoint was overwritten while it was in use."""

    @classmethod
    def of(cls, name: str) -> "ChangedError":
        return cls(f"{name} changed while it was being read. Run again once it is written.")


class UnavailableError(AvgtasksError):
    """A server or a store did not answer; the same call may work later."""


class OutOfMemoryError(AvgtasksError):
    """A model, or its evaluation, does not fit on the device. That says nothing of its quality."""


def damaged(name: str, cause: object) -> DamagedError:
    """Return the error for a corrupt file or folder."""
    error = DamagedError(f"{name} is damaged: {cause}. Copy it again, or leave it out.")
    error.name = name
    return error


def root_cause(error: BaseException) -> str:
    """Return the message of the first error in a chain, which usually says the most."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error) or type(error).__name__


def listing(items: Iterable[object], most: int = 8) -> str:
    """Return items for a message, as in "a, b and 3 more", or "none"."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(names[:most]) + rest) or "none"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the closest known word, or "" if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
