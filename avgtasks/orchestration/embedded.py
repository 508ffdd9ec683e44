"""The Prefect server of a command that has no other.

Prefect can start one itself, but only by importing the whole server twice while the caller waits,
and a command that is killed leaves that one running.
"""

import atexit
import functools
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from avgtasks.errors import UnavailableError
from avgtasks.storage.locks import lock_file

_START_SECONDS, _STOP_SECONDS = 300, 30
_PROGRAM = Path(__file__).with_name("embedded_server.py")


class EmbeddedServer:
    """A server that starts at once, beside other work, and lasts as long as this process."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._is_ready = False
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            arguments = str(listener.fileno()), lock_file("embedded-prefect")
            self._process = subprocess.Popen(
                [sys.executable, "-P", _PROGRAM, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=[listener.fileno()],
                # If Ctrl-C ended it too, the flow would wait for minutes to tell it so.
                start_new_session=True,
            )
        # Exit handlers run last to first, so Prefect's own still find the server.
        atexit.register(self._stop)

    def wait_until_ready(self) -> None:
        output = self._process.stdout
        assert output
        while not self._is_ready:
            has_spoken = select.select([output], [], [], _START_SECONDS)[0]
            if not (has_spoken and (line := output.readline())):
                raise self._failure("has ended" if has_spoken else f"took over {_START_SECONDS} s")
            self._is_ready = line == b"ready\n"

    def _failure(self, what: str) -> UnavailableError:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        cause = next((f" ({line[:400]})" for line in reversed(lines) if "Error" in line), "")
        return UnavailableError(
            f"The embedded Prefect server {what} while starting{cause}. Its database is in "
            "PREFECT_HOME: name another folder there, or a server in PREFECT_API_URL."
        )

    def _stop(self) -> None:
        try:
            self._process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._log.close()


embedded_server = functools.cache(EmbeddedServer)


def is_embedded(url: str | None) -> bool:
    return bool(embedded_server.cache_info().currsize) and url == embedded_server().url
