"""Spreading shards and candidates over Dask workers, with Prefect's task runner."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from avgtasks.errors import InputError, UnavailableError
from avgtasks.orchestration.connecting import MlflowAddress, active_connection, without_credentials
from avgtasks.recipe import Recipe
from avgtasks.records import Selection
from avgtasks.stages import code
from avgtasks.stages.searching import Spread
from avgtasks.storage.scratch import workspace
from avgtasks.tracking.connection import tracking_uri

Work = Callable[[Recipe, Selection, Any], Any]
_CONNECT_SECONDS = 15


@dataclass(frozen=True)
class _Call:
    job: str
    address: MlflowAddress
    work: Work
    recipe: Recipe
    selection: Selection
    item: Any


class _Worker:
    """Keeps one job's checkpoints and model between calls, which therefore take turns."""

    def __init__(self) -> None:
        self._lock, self._held = threading.Lock(), ExitStack()
        self._job: str | None = None

    def run(self, call: _Call) -> Any:
        with self._lock, call.address.in_effect():
            if self._job != call.job:
                self._held.close()
                self._held.enter_context(workspace.in_use())
                self._job = call.job
            return call.work(call.recipe, call.selection, call.item)


_worker = _Worker()


def _on_worker(call: _Call) -> Any:
    return _worker.run(call)


@contextmanager
def dask_cluster(scheduler: str, recipe: Recipe) -> Iterator[Spread]:
    if find_spec("prefect_dask") is None:
        raise InputError("--dask needs prefect-dask. Install avgtasks with its `dask` extra.")
    from prefect_dask.task_runners import DaskTaskRunner

    job, travelling = uuid.uuid4().hex, code.portable(recipe)
    code.activate(recipe)
    address = MlflowAddress(active_connection.get(), without_credentials(tracking_uri()))
    with DaskTaskRunner(address=scheduler, client_kwargs={"timeout": _CONNECT_SECONDS}) as runner:

        def spread(work: Work, selection: Selection, items: Sequence[Any]) -> list[Any]:
            name = work.__name__.replace("_", "-")
            remote = task(name=name, cache_policy=NO_CACHE, persist_result=False)(_on_worker)
            calls = [_Call(job, address, work, travelling, selection, item) for item in items]
            try:
                futures = [runner.submit(remote, {"call": call}) for call in calls]
            except OSError as error:
                raise UnavailableError(
                    f"Dask does not answer at {scheduler} ({error}). Start it, or fix the address."
                ) from None
            try:
                return [future.result() for future in futures]
            finally:
                for future in futures:
                    future.wrapped_future.cancel()

        yield spread
