"""Let one run at a time write to a registered model, since MLflow has no compare-and-swap."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import httpx
import tenacity
from prefect.client.schemas.actions import GlobalConcurrencyLimitCreate
from prefect.concurrency.asyncio import ConcurrencySlotAcquisitionError
from prefect.concurrency.sync import concurrency
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.runtime import flow_run

from avgtasks.errors import AvgtasksError, UnavailableError
from avgtasks.orchestration.server import (
    retry_seconds,
    server_client,
    server_url,
    waiting_for_prefect,
)
from avgtasks.storage.locks import machine_lock
from avgtasks.utils.progress import waiting_for

# The shortest lease that Prefect allows. A killed run's slot is free after it.
_LEASE_SECONDS = 60
# A shorter wait could end before the lease of a killed run does.
_SHORTEST_WAIT_SECONDS = 2 * _LEASE_SECONDS
_RETRY_PAUSE_SECONDS = 2


def limit_name(model: str) -> str:
    """Return the name of a model's concurrency limit. Its hash keeps similar names apart."""
    readable = re.sub(r"[^a-z0-9]+", "-", model.lower())[:40]
    digest = hashlib.sha256(model.encode()).hexdigest()[:8]
    return f"avgtasks-{readable}-{digest}"


@contextmanager
def model_lock(model: str, seconds: float = 600) -> Iterator[None]:
    """Hold a model's lock, after waiting at most `seconds` for each of its two parts.

    A file lock keeps out the runs on this machine, and a concurrency limit those on other machines
    that use the same Prefect server.
    """
    name = limit_name(model)
    with machine_lock(name, f"the lock on {model}", seconds):
        if not server_url():
            yield
            return
        with waiting_for(f"the lock on {model}, Prefect's concurrency limit {name}"):
            slot = _acquire_slot(name, model, max(seconds, _SHORTEST_WAIT_SECONDS))
        try:
            yield
        finally:
            # If the slot cannot be released, its lease runs out.
            with suppress(httpx.HTTPError), waiting_for_prefect():
                slot.close()


def _acquire_slot(name: str, model: str, seconds: float) -> ExitStack:
    """Take the only slot of the concurrency limit `name`. Closing the result releases it."""
    # `concurrency` makes a new client, which takes a refused connection for a wrong address and
    # does not retry. A flow run has reached its server before, so there we wait for a restart.
    restart_seconds = retry_seconds() if flow_run.id else 0
    failures = UnavailableError, ConcurrencySlotAcquisitionError
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(failures),
        wait=tenacity.wait_fixed(_RETRY_PAUSE_SECONDS),
        stop=tenacity.stop_after_delay(restart_seconds),
        reraise=True,
    )
    slot = ExitStack()
    try:
        for attempt in attempts:
            with attempt:
                _ensure_limit(name)
                slot.enter_context(
                    concurrency(
                        name, timeout_seconds=seconds, lease_duration=_LEASE_SECONDS, strict=True
                    )
                )
    except TimeoutError:
        raise AvgtasksError(
            f"Another run has held the lock on {model} for {seconds:g} s. If none is "
            f"running, free it: prefect gcl update {name} --active-slots 0"
        ) from None
    except failures as error:
        raise UnavailableError(
            f"The lock on {model} cannot be taken: {error.__cause__ or error}"
        ) from None
    return slot


def _ensure_limit(name: str) -> None:
    """Create the concurrency limit if it is missing. Raise if it lets in more than one run."""
    with server_client("The lock") as client:
        try:
            limit = client.read_global_concurrency_limit_by_name(name)
        except ObjectNotFound:
            try:
                client.create_global_concurrency_limit(
                    GlobalConcurrencyLimitCreate(name=name, limit=1)
                )
            except (ObjectAlreadyExists, httpx.HTTPStatusError):
                # Another run was faster. If that is not the cause, this raises.
                client.read_global_concurrency_limit_by_name(name)
            return
    if not limit.active or limit.limit != 1:
        raise AvgtasksError(
            f"The concurrency limit {name} no longer keeps runs apart. "
            f"Delete it, and the next run creates it again: prefect gcl delete {name}"
        )
