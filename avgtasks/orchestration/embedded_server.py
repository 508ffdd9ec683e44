"""The program that serves Prefect's API to one command. It ends when its standard input does.

Usage: python embedded_server.py LISTENING_SOCKET LOCK_FILE. It prints a line when it is ready.
"""

import asyncio
import gc
import os
import socket
import sys
import threading

from filelock import FileLock

# Held from the first write to the database on, which must not be cut off.
_at_work = threading.Lock()
_unwanted = threading.Event()


def _end_with_the_command() -> None:
    sys.stdin.buffer.read()
    _unwanted.set()
    with _at_work:
        os._exit(0)


async def _serve(listener: socket.socket, lock_file: str) -> None:
    gc.disable()  # the imports make no garbage, and looking for it is slow
    import uvicorn
    from prefect.server.api.server import create_app

    server = uvicorn.Server(uvicorn.Config(create_app(ephemeral=True), log_level="error"))
    gc.freeze()
    gc.enable()
    # Two first starts at once would both create the database.
    with FileLock(lock_file):
        _at_work.acquire()
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):
            await asyncio.sleep(0.02)
    if server.started and not _unwanted.is_set():
        print("ready", flush=True)
    while not (_unwanted.is_set() or serving.done()):
        await asyncio.sleep(0.05)
    server.should_exit = True
    await serving


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_command, daemon=True).start()
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]))
    os._exit(0)  # unloading Prefect takes seconds
