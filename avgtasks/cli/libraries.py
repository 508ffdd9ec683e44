"""Settings for MLflow and Prefect that suit a terminal. Call these before importing them."""

import os

# Prefect's own limit of 20 s is too short for its first start on a small machine.
_EMBEDDED = {
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
}


def _defaults(**variables: str) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def quiet_libraries() -> None:
    _defaults(
        MLFLOW_LOGGING_LEVEL="WARNING",
        MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
        MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true",
    )


def _quiet_prefect() -> None:
    """Keep Prefect's tracebacks off the terminal. A server's own record of the run stays whole."""
    _defaults(
        PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL",
        PREFECT_LOGGING_HANDLERS_DEBUG_LEVEL="CRITICAL",
        PREFECT_LOGGING_INTERNAL_LEVEL="CRITICAL",
    )


def prepare_libraries(verbose: bool = False) -> None:
    quiet_libraries()
    if not verbose:
        _quiet_prefect()
    _defaults(**_EMBEDDED)
