"""How long MLflow's client waits for a silent server. By default, it waits for 20 minutes.

It reads its time-outs only from the environment, so they are changed only in our own processes.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_CALL_SECONDS, _TRANSFER_SECONDS = "30", "120"
# Five tries, with pauses that add up to the minute that a restart takes.
_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "4", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "4"}


def shorten_waits() -> None:
    """Give up on a call after three and a half minutes, unless the user's settings differ."""
    for name, value in ({_TIMEOUT: _CALL_SECONDS} | _RETRIES).items():
        os.environ.setdefault(name, value)


def transfer_seconds() -> int:
    """Return the time-out for a file, which a proxy passes on whole before it answers."""
    setting = os.environ.get(_TIMEOUT, _CALL_SECONDS)
    return int(_TRANSFER_SECONDS if setting == _CALL_SECONDS else setting)


@contextmanager
def uploading() -> Iterator[None]:
    """Give MLflow's own requests the time-out for a file, unless the user has set another."""
    if os.environ.get(_TIMEOUT) != _CALL_SECONDS:
        yield
        return
    os.environ[_TIMEOUT] = _TRANSFER_SECONDS
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = _CALL_SECONDS
