"""Scoring a candidate's file with any program."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from avgtasks.errors import InputError
from avgtasks.models.score import Scores, legal_key, read_scores
from avgtasks.models.user_code import UserCode, blamed, guard_secrets
from avgtasks.redaction import masked, redact
from avgtasks.settings.evaluation import PLACEHOLDER, split_command
from avgtasks.utils import limits
from avgtasks.utils.progress import status

# How much of a command, and of its output, an error shows.
_LINES_SHOWN = 12
_LINE_CHARACTERS = 300
_NAME_CHARACTERS = 120
# How long a program has between SIGTERM and SIGKILL.
_SECONDS_TO_STOP = 5
_EXPECTED = 'Its last line of output must be a number, or a JSON object such as {"loss": 0.3}.'


class CommandEvaluator:
    """A command line that prints a score. It runs in the code's folder, with the run's MLflow."""

    def __init__(self, code: UserCode, command: str, metric: str, timeout: float) -> None:
        self.name, self.metric = command_name(command), legal_key(metric)
        self._code, self._timeout = code, timeout
        self._words = _split(command)

    def __call__(self, path: Path, candidate: str) -> Scores:
        """Score the file or folder at `path`, which errors call `candidate`."""
        what = f"The command {self.name}, given {candidate},"
        words = [word.replace(PLACEHOLDER, str(path.absolute())) for word in self._words]
        # Files, since a pipe that a child of the program keeps open would never end.
        with (
            status(f"Scoring {candidate}"),
            self._code.active(),
            _unwinding_on_signals(),
            tempfile.TemporaryFile() as output,
            tempfile.TemporaryFile() as errors,
        ):
            failure = self._run(words, output, errors)
            output_lines, error_lines = _last_lines(output), _last_lines(errors)
            # Masked here, while the secrets of a connection block are in the environment.
            quoted = _quoted("output", output_lines) + _quoted("errors", error_lines)
        if failure:
            raise InputError(f"{what} {failure}{quoted}")
        if (result := _parse_score(output_lines[-1] if output_lines else "")) is None:
            raise InputError(f"{what} printed no score. {_EXPECTED}{quoted}")
        with blamed(what):
            return read_scores(result, self.metric, what)

    def _run(self, words: list[str], output: IO[bytes], errors: IO[bytes]) -> str | None:
        """Run the program to its end. Return what went wrong and the remedy, or None."""
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                cwd=self._code.folder,
                # Unbuffered, or a program that is stopped would lose its last lines.
                env={"PYTHONUNBUFFERED": "1", **os.environ},
                start_new_session=True,  # so that its children can be stopped with it
            )
        except OSError as error:
            return f"cannot start {words[0]!r}: {error.strerror}. Check the command."
        try:
            code = process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            return f"timed out after {self._timeout:g} s, and was stopped. Raise its timeout."
        finally:
            if process.returncode is None:
                _stop(process)
        if code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)}). Check its memory."
        return f"failed with exit status {code}. Fix that, then run again." if code else None


def _split(command: str) -> list[str]:
    guard_secrets(command, "command")
    # A shell would expand a leading ~ too.
    return [os.path.expanduser(word) for word in split_command(command)]


def check_command(folder: Path, command: str) -> None:
    """Raise if the program, or the script that it is to run, is not there."""
    program = _split(command)[0]
    if not shutil.which(str(folder / program) if "/" in program else program):
        remedy = "Install it, or give its path."
        if "=" in program:
            remedy = "There is no shell, so put `env` in front of a variable."
        elif (folder / program).is_file():
            remedy = "Start its name with ./ and make it executable, or name its interpreter."
        raise InputError(f"The command {command_name(command)} cannot start {program!r}. {remedy}")
    check_script(folder, command, f"in {folder}")


def check_script(folder: Path, command: str, where: str) -> None:
    """Raise if the script that follows the interpreter is not in the folder."""
    script = _split(command)[1]
    if re.fullmatch(r"[^-].*\.(py|sh)", script) and not (folder / script).exists():
        raise InputError(
            f"The command {command_name(command)} finds no {script} {where}. Correct its path."
        )


def command_name(command: str) -> str:
    """Return a command on one short line and without its secrets, for messages and reports."""
    line = " ".join(masked(command).split())
    return f"`{line[:_NAME_CHARACTERS]}...`" if len(line) > _NAME_CHARACTERS else f"`{line}`"


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that the program is stopped on the way out.

    It runs in a session of its own, so neither `kill` nor a closed terminal would reach it.
    """

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)  # the status that a shell reports for a signal

    is_main = threading.current_thread() is threading.main_thread()
    fatal = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    handled = fatal if is_main else []
    for number in handled:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """End a program and its children. Launchers such as torchrun need the gentle signal first."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_SECONDS_TO_STOP)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _last_lines(file: IO[bytes]) -> list[str]:
    """Return the last few lines of a program's output, without the blank ones."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - limits.METADATA_BYTES))
    # A progress bar ends its lines with a carriage return.
    text = file.read().rstrip().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    lines = text.rsplit(b"\n", _LINES_SHOWN)[-_LINES_SHOWN:]
    return [line.decode(errors="replace") for line in lines if line.strip()]


def _quoted(stream: str, lines: list[str]) -> str:
    indented = "".join(f"\n  {redact(line)[:_LINE_CHARACTERS]}" for line in lines)
    return f"\nIts last lines of {stream}:{indented}" if lines else ""


def _parse_score(line: str) -> float | dict[str, Any] | None:
    """Return the number or the JSON object on a line, or None if it has neither."""
    with suppress(ValueError):
        return float(line)
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(line), dict):
            return parsed
    return None
