"""Set up the large libraries for a command: import them quickly, quiet them, and bound their waits.

MLflow and Prefect read their settings from the environment, some of them while they are imported.
So a command configures them first. A variable that the user has set is left as it is.
"""

import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from avgtasks.tracking.timeouts import shorten_waits

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000

_QUIET_MLFLOW = {
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
# These keep Prefect's tracebacks off the terminal. A server's own record of the run stays whole.
_QUIET_PREFECT = {
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_HANDLERS_DEBUG_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL",
}
# A recipe's code may use Prefect too, whose limit of 20 s for a start is short for a small machine.
_EMBEDDED_PREFECT = {
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
}
# This and PREFECT_CLIENT_MAX_RETRIES bound each request to Prefect. The latter keeps its default
# of 5, whose pauses add up to the minute that a restart may take.
_PREFECT_WAITS = {"PREFECT_API_REQUEST_TIMEOUT": "20"}


def configure_mlflow() -> None:
    """Quiet MLflow's client, and shorten its waits."""
    shorten_waits()
    _set_defaults(_QUIET_MLFLOW)


def configure_mlflow_and_prefect(verbose: bool = False) -> None:
    """Quiet both libraries, and shorten their waits. With `verbose`, Prefect's log is shown."""
    configure_mlflow()
    if not verbose:
        logging.raiseExceptions = False  # or each batch of the log that cannot be sent is reported
        _set_defaults(_QUIET_PREFECT)
    _set_defaults(_EMBEDDED_PREFECT | _PREFECT_WAITS)


def _set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


@contextmanager
def importing() -> Iterator[None]:
    """Turn garbage collection off for a block of imports, as they make no garbage."""
    modules_before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules_before:
            gc.freeze()  # later collections skip what was imported
        gc.enable()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Look for garbage rarely. An index of many tensors has none, and looking doubles its time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def import_numpy_without_threads() -> None:
    """Keep OpenBLAS from starting threads, which spin on the cores that ours need."""
    variable = "OPENBLAS_NUM_THREADS"
    if variable not in os.environ:
        os.environ[variable] = "1"
        with importing():
            importlib.import_module("numpy")
        del os.environ[variable]  # an evaluator's command inherits the environment
