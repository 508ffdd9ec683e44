"""A command's watch on its Prefect server.

Prefect's client retries each request for a minute, and a run that ends makes several. Once the
server has been gone for longer than a restart takes, those retries are turned off.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context

import httpx
from prefect import get_client
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

from avgtasks.utils.progress import waiting_for

RESTART_SECONDS = 120
_LOOK_SECONDS = 3


class _Outage:
    # When the server was first missed; None while it answers.
    began: float | None = None


def patience() -> float:
    """How many more seconds the server gets to come back."""
    return RESTART_SECONDS - (time.monotonic() - _Outage.began if _Outage.began else 0)


@contextmanager
def watched(url: str) -> Iterator[None]:
    settings, ended = get_current_settings(), threading.Event()
    usual_retries = settings.client.max_retries

    def watch() -> None:
        # A client with the user's credentials and certificates, which tries each request once.
        once = temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0})
        with once, get_client(sync_client=True) as client, ExitStack() as reminders:
            while not ended.wait(_LOOK_SECONDS):
                if client.api_healthcheck() is None:
                    _Outage.began = None
                    reminders.close()
                elif _Outage.began is None:
                    _Outage.began = time.monotonic()
                    reminders.enter_context(waiting_for(f"Prefect to answer at {url}"))
                settings.client.max_retries = usual_retries if patience() > 0 else 0

    threading.Thread(target=copy_context().run, args=[watch], daemon=True).start()
    try:
        yield
    except AssertionError:  # from a request whose retries were turned off between two of them
        if patience() > 0:
            raise
        raise httpx.ConnectError(f"for {RESTART_SECONDS} s") from None
    finally:
        ended.set()
