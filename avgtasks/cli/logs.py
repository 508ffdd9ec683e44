"""Keeping the libraries' chatter off the terminal. Call these before importing them."""

import os


def _defaults(**variables: str) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def quiet_libraries() -> None:
    _defaults(
        MLFLOW_LOGGING_LEVEL="WARNING",
        MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
        MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true",
    )


def quiet_prefect() -> None:
    """A server's own record of the run stays whole; our message replaces the tracebacks here."""
    _defaults(
        PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL",
        PREFECT_LOGGING_HANDLERS_DEBUG_LEVEL="CRITICAL",
        PREFECT_LOGGING_INTERNAL_LEVEL="CRITICAL",
    )
