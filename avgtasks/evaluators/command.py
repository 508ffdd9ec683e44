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

_LINES_SHOWN = 12
_LINE_CHARACTERS = 300
_NAME_CHARACTERS = 120
_SECONDS_TO_STOP = 5
_EXPECTED = 'Its last line of output must be a number, or a JSON object such as {"loss": 0.3}.'


class CommandEvaluator:
    """A command line. It runs in the code's folder, and sees the run's MLflow."""

    def __init__(self, code: UserCode, command: str, metric: str, timeout: float) -> None:
        self.name, self.metric = command_name(command), legal_key(metric)
        self._code, self._timeout = code, timeout
        self._words = _words_of(command)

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
            printed, complaints = _last_lines(output), _last_lines(errors)
            # In here, where the secrets of a connection block are in the environment.
            shown = _shown("output", printed) + _shown("errors", complaints)
        if failure:
            raise InputError(f"{what} {failure}{shown}")
        if (result := _parsed(printed[-1] if printed else "")) is None:
            raise InputError(f"{what} printed no score. {_EXPECTED}{shown}")
        with blamed(what):
            return read_scores(result, self.metric, what)

    def _run(self, words: list[str], output: IO[bytes], errors: IO[bytes]) -> str | None:
        """Run the program to its end. Returns what went wrong, with the remedy."""
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                cwd=self._code.folder,
                env={"PYTHONUNBUFFERED": "1", **os.environ},  # or a time-out would lose its lines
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


def _words_of(command: str) -> list[str]:
    guard_secrets(command, "command")
    # A shell would expand a leading ~ too.
    return [os.path.expanduser(word) for word in split_command(command)]


def check_command(folder: Path, command: str) -> None:
    """Fail now if the program, or the script that it is to run, is not there."""
    program = _words_of(command)[0]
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
    script = _words_of(command)[1]
    if re.fullmatch(r"[^-].*\.(py|sh)", script) and not (folder / script).exists():
        raise InputError(
            f"The command {command_name(command)} finds no {script} {where}. Correct its path."
        )


def command_name(command: str) -> str:
    """A command on one short line, for messages and reports."""
    line = " ".join(masked(command).split())
    return f"`{line[:_NAME_CHARACTERS]}...`" if len(line) > _NAME_CHARACTERS else f"`{line}`"


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Make `kill` and a closed terminal unwind the stack. Neither reaches the program itself."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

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
    file.seek(max(0, file.seek(0, os.SEEK_END) - limits.METADATA_BYTES))
    # A progress bar ends its lines with a carriage return.
    text = file.read().rstrip().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    lines = text.rsplit(b"\n", _LINES_SHOWN)[-_LINES_SHOWN:]
    return [line.decode(errors="replace") for line in lines if line.strip()]


def _shown(stream: str, lines: list[str]) -> str:
    indented = "".join(f"\n  {redact(line)[:_LINE_CHARACTERS]}" for line in lines)
    return f"\nIts last lines of {stream}:{indented}" if lines else ""


def _parsed(line: str) -> float | dict[str, Any] | None:
    with suppress(ValueError):
        return float(line)
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(line), dict):
            return parsed
    return None
