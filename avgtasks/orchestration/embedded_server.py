"""The program that serves Prefect's API to one command. `server.EmbeddedServer` starts it.

Usage: python embedded_server.py MODULE:APP_FACTORY LISTENING_SOCKET LOCK_FILE

It prints "ready" once it takes requests. It ends when its standard input closes, which happens
however the command ends.
"""

import asyncio
import gc
import os
import pkgutil
import socket
import sys
import threading

from filelock import FileLock

_POLL_SECONDS = 0.02

# Held from the first write to the database on. After that, only a clean shutdown is safe.
_database_in_use = threading.Lock()
_command_has_ended = threading.Event()


def _exit_when_input_closes() -> None:
    """Ask the server to shut down, or exit at once if it has not touched the database yet."""
    sys.stdin.buffer.read()
    _command_has_ended.set()
    with _database_in_use:
        os._exit(0)


async def _serve(app_factory: str, listener: socket.socket, lock_file: str) -> None:
    gc.disable()  # the imports make no garbage, and looking for it is slow
    import uvicorn

    app = pkgutil.resolve_name(app_factory)(ephemeral=True)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    gc.freeze()
    gc.enable()
    # Two first starts at once would both create the database.
    with FileLock(lock_file):
        _database_in_use.acquire()
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):
            await asyncio.sleep(_POLL_SECONDS)
    if server.started and not _command_has_ended.is_set():
        print("ready", flush=True)
    while not (_command_has_ended.is_set() or serving.done()):
        await asyncio.sleep(_POLL_SECONDS)
    server.should_exit = True
    await serving


if __name__ == "__main__":
    app_factory, descriptor, lock_file = sys.argv[1:]
    threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    asyncio.run(_serve(app_factory, socket.socket(fileno=int(descriptor)), lock_file))
    os._exit(0)  # unloading Prefect takes seconds
