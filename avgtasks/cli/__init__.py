"""The `avgtasks` command: parse the arguments, run a subcommand, and print what it returns.

Each subcommand is the function of its name, in the module that `_MODULES` gives. It imports large
libraries only when it runs, so that no command waits for what it does not need.
"""

import importlib
import io
import json
import math
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

from avgtasks.cli.libraries import collecting_rarely, import_numpy_without_threads, importing
from avgtasks.cli.parser import build_parser
from avgtasks.errors import AvgtasksError, InputError
from avgtasks.redaction import redact
from avgtasks.utils.progress import plain_lines

# What a subcommand returns: the text to print, and the document to print with --json.
Printed = tuple[str, Any]

_MODULES = {
    "checkpoints": ("average", "inspect"),
    "following": ("follow",),
    "recipes": ("init", "plan", "run"),
    "deployments": ("deploy", "serve", "trigger"),
    "versions": ("promote", "approve", "refuse", "history", "rollback", "prune"),
    "demo": ("demo",),
}
_FAILED = 1
_BAD_INPUT = 2
_BLOCKED = 3
_INTERRUPTED = 128 + signal.SIGINT  # as a shell reports it


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status."""
    sys.excepthook = print_masked_traceback
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a cron job's locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    return exit_status(lambda: _run_and_print(arguments))


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command and return its exit status. An expected error is printed without traceback."""
    try:
        return command() or 0
    except BrokenPipeError:  # as in `avgtasks plan | head`
        # Python flushes standard output at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except (AvgtasksError, OSError) as error:
        print(f"avgtasks: {redact(error)}", file=sys.stderr)
        return _BAD_INPUT if isinstance(error, InputError) else _FAILED
    except KeyboardInterrupt:
        print("avgtasks: interrupted. It is safe to run the command again.", file=sys.stderr)
        return _INTERRUPTED


def print_masked_traceback(_kind: object, error: BaseException, _frames: object) -> None:
    """Report an unexpected error as Python would, without secrets. It is a `sys.excepthook`."""
    import traceback

    print(redact("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def options_of(arguments: Namespace, without: str) -> dict[str, Any]:
    """Return a subcommand's arguments as keywords, except the one called `without`."""
    return {key: value for key, value in vars(arguments).items() if key not in ("command", without)}


def _run_and_print(arguments: Namespace) -> int:
    name = arguments.command
    module_name = next(module for module, names in _MODULES.items() if name in names)
    wants_json = getattr(arguments, "json", False)
    with ExitStack() as stack:
        if wants_json or name == "init":  # their output is read by programs
            stack.enter_context(_stdout_to_stderr())
        stack.enter_context(plain_lines(sys.stderr, every_stage=name in ("run", "promote")))
        if name in ("average", "inspect"):
            import_numpy_without_threads()
            stack.enter_context(collecting_rarely())
        with importing():
            module = importlib.import_module(f"avgtasks.cli.{module_name}")
        text, document = getattr(module, name)(arguments)
    print(json.dumps(_null_if_not_finite(document), allow_nan=False) if wants_json else text)
    is_blocked = name in ("run", "promote") and document["outcome"] == "blocked"
    return _BLOCKED if is_blocked else 0


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send to standard error whatever a library, a child process or the user's code prints."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _null_if_not_finite(value: Any) -> Any:
    """Return a document with None for each number that is not finite, as JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _null_if_not_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_null_if_not_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
