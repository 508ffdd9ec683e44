"""Importing large libraries quickly, and the settings for a terminal that they need before."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from avgtasks.tracking.timeouts import shorten_waits

# A recipe's code may use Prefect too, whose limit of 20 s for a start is short for a small machine.
_EMBEDDED = {
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
}


@contextmanager
def importing() -> Iterator[None]:
    """Import with garbage collection off: imports make no garbage, and looking for it is slow."""
    modules_before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules_before:
            gc.freeze()
        gc.enable()


def _defaults(**variables: str) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def quiet_libraries() -> None:
    shorten_waits()
    _defaults(
        MLFLOW_LOGGING_LEVEL="WARNING",
        MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
        MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true",
    )


def _quiet_prefect() -> None:
    """Keep Prefect's tracebacks off the terminal. A server's own record of the run stays whole."""
    logging.raiseExceptions = False  # or each batch of the log that cannot be sent is reported
    _defaults(
        PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL",
        PREFECT_LOGGING_HANDLERS_DEBUG_LEVEL="CRITICAL",
        PREFECT_LOGGING_INTERNAL_LEVEL="CRITICAL",
    )


def prepare_libraries(verbose: bool = False) -> None:
    quiet_libraries()
    if not verbose:
        _quiet_prefect()
    _defaults(**_EMBEDDED, PREFECT_API_REQUEST_TIMEOUT="20")
