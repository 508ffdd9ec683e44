"""One writer at a time for each registered model, since MLflow has no compare-and-swap."""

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
from avgtasks.orchestration import outages
from avgtasks.orchestration.server import prefect_server, server_url
from avgtasks.storage.locks import machine_lock
from avgtasks.utils.progress import waiting_for

_LEASE_SECONDS = 60  # the shortest that Prefect allows; a killed run's slot is free after it


def limit_name(model: str) -> str:
    readable = re.sub(r"[^a-z0-9]+", "-", model.lower())[:40]
    return f"avgtasks-{readable}-{hashlib.sha256(model.encode()).hexdigest()[:8]}"


@contextmanager
def model_lock(model: str, seconds: float = 600) -> Iterator[None]:
    """Hold a model's lock: a file for this machine, and a limit for those that share Prefect."""
    name, slot = limit_name(model), ExitStack()
    with machine_lock(name, f"the lock on {model}", seconds):
        if server_url():
            with waiting_for(f"the lock on {model}, Prefect's concurrency limit {name}"):
                _take(slot, name, model, max(seconds, 2 * _LEASE_SECONDS))
        try:
            yield
        finally:
            with suppress(httpx.HTTPError):  # the lease runs out by itself
                slot.close()


def _take(slot: ExitStack, name: str, model: str, seconds: float) -> None:
    failures = UnavailableError, ConcurrencySlotAcquisitionError
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(failures),
        wait=tenacity.wait_fixed(2),
        # A flow run has reached its server before, so an outage is a restart and no wrong address.
        stop=tenacity.stop_after_delay(outages.patience() if flow_run.id else 0),
        reraise=True,
    )
    try:
        for attempt in attempts:
            with attempt:
                _ensure_limit(name)
                slot.enter_context(
                    concurrency(name, 1, seconds, lease_duration=_LEASE_SECONDS, strict=True)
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


def _ensure_limit(name: str) -> None:
    with prefect_server("The lock") as client:
        try:
            limit = client.read_global_concurrency_limit_by_name(name)
        except ObjectNotFound:
            try:
                client.create_global_concurrency_limit(
                    GlobalConcurrencyLimitCreate(name=name, limit=1)
                )
            except (ObjectAlreadyExists, httpx.HTTPStatusError):  # another run was faster
                client.read_global_concurrency_limit_by_name(name)
            return
    if not limit.active or limit.limit != 1:
        raise AvgtasksError(
            f"The concurrency limit {name} no longer keeps runs apart. "
            f"Delete it, and the next run creates it again: prefect gcl delete {name}"
        )
