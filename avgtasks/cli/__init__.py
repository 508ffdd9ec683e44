"""The `avgtasks` command. Each subcommand is the module of its name, imported when it runs."""

import gc
import importlib
import io
import json
import math
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from types import ModuleType
from typing import Any

from avgtasks.cli.libraries import importing
from avgtasks.cli.parser import build_parser
from avgtasks.errors import AvgtasksError, InputError
from avgtasks.redaction import redact
from avgtasks.utils.progress import plain_lines

# What a subcommand prints, and what it prints with --json.
Printed = tuple[str, Any]
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
_INTERRUPTED = 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a cron job's locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")

    def command() -> None:
        wants_json = getattr(arguments, "json", False)
        needs_no_server = arguments.command in ("average", "inspect")
        if needs_no_server:
            _import_numpy_without_threads()
        with (
            _output_to_stderr(wants_json or arguments.command == "init"),
            plain_lines(sys.stderr, every_stage=arguments.command in ("run", "promote")),
            _seldom_collecting(needs_no_server),
        ):
            text, document = _import(f"avgtasks.cli.{arguments.command}").command(arguments)
        print(json.dumps(_finite(document), allow_nan=False) if wants_json else text)

    return exit_status(command)


def options_of(arguments: Namespace, without: str) -> dict[str, Any]:
    """A subcommand's arguments as keywords."""
    return {key: value for key, value in vars(arguments).items() if key not in ("command", without)}


def _import(module: str) -> ModuleType:
    with importing():
        return importlib.import_module(module)


def _import_numpy_without_threads() -> None:
    """Keep OpenBLAS from starting threads, which spin on the cores that ours need."""
    if (variable := "OPENBLAS_NUM_THREADS") not in os.environ:
        os.environ[variable] = "1"
        _import("numpy")
        del os.environ[variable]  # an evaluator's command inherits the environment


@contextmanager
def _seldom_collecting(active: bool) -> Iterator[None]:
    """Look for garbage rarely. An index of many tensors has none, and looking doubles its time."""
    thresholds = gc.get_threshold()
    if active:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def exit_status(command: Callable[[], None]) -> int:
    sys.excepthook = _print_traceback
    try:
        command()
    except BrokenPipeError:  # as in `avgtasks plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (AvgtasksError, OSError) as error:
        print(f"avgtasks: {redact(error)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("avgtasks: interrupted. It is safe to run the command again.", file=sys.stderr)
        return _INTERRUPTED
    return 0


def _print_traceback(_kind: object, error: BaseException, _frames: object) -> None:
    """Report an unexpected error as Python would, without secrets."""
    import traceback

    print(redact("".join(traceback.format_exception(error))), end="", file=sys.stderr)


@contextmanager
def _output_to_stderr(active: bool) -> Iterator[None]:
    """Send to standard error whatever a library, a child process or the user's code prints."""
    if not active:
        yield
        return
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


def _finite(value: Any) -> Any:
    """Replace each number that is not finite with None, as JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
