"""Spreading shards and candidates over Dask workers, with Prefect's task runner."""

import dataclasses
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from avgtasks.errors import InputError, UnavailableError
from avgtasks.orchestration.deployments import store_code
from avgtasks.orchestration.sessions import open_session
from avgtasks.pipeline.session import Session
from avgtasks.pipeline.shards import Dispatcher, WorkerSetup
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import Selection
from avgtasks.utils.progress import waiting_for

_CONNECT_SECONDS, _LOOK_SECONDS = 15, 5
# Enough for a cluster that starts its machines when work arrives.
_WORKER_SECONDS = 1800


@dataclasses.dataclass(frozen=True)
class _Job:
    """All that a worker needs to prepare itself for a batch of items."""

    id: str
    connection: str | None
    address: dict[str, str]
    work: WorkerSetup
    config: AverageConfig
    selection: Selection


class _Worker:
    """Keeps one job's session between calls, which take turns at its one model."""

    def __init__(self) -> None:
        self._lock, self._held = threading.Lock(), ExitStack()
        self._prepared: dict[str, Callable[[Any], Any]] = {}

    def do(self, job: _Job, item: Any) -> Any:
        with self._lock:
            if job.id not in self._prepared:
                self._let_go()
                session = self._held.enter_context(open_session(job.connection, **job.address))
                work = job.work(session, job.config, job.selection)
                self._prepared[job.id] = self._held.enter_context(work)
            return self._prepared[job.id](item)

    def end(self, job_id: str) -> None:
        # A call that is still going must not hold up the worker. The next job ends this one then.
        if self._lock.acquire(blocking=False):
            try:
                if job_id in self._prepared:
                    self._let_go()
            finally:
                self._lock.release()

    def _let_go(self) -> None:
        self._prepared.clear()
        self._held.close()


_worker = _Worker()


def _do_on_worker(job: _Job, item: Any) -> Any:
    return _worker.do(job, item)


def _end_on_worker(job_id: str) -> None:
    _worker.end(job_id)


@contextmanager
def dask_cluster(session: Session, config: AverageConfig, scheduler: str) -> Iterator[Dispatcher]:
    """Connect to a scheduler, and give the way to hand work to it."""
    if find_spec("prefect_dask") is None:
        raise InputError("--dask needs prefect-dask. Install avgtasks with its `dask` extra.")
    from prefect_dask.task_runners import DaskTaskRunner

    code = store_code(session, config.code, config.register.experiment)
    travelling = dataclasses.replace(config, code=code)
    address = session.block, session.connection.address.for_other_machines()
    with DaskTaskRunner(address=scheduler, client_kwargs={"timeout": _CONNECT_SECONDS}) as runner:

        @contextmanager
        def spread(work: WorkerSetup, selection: Selection) -> Iterator[Callable[..., list[Any]]]:
            job = _Job(uuid.uuid4().hex, *address, work, travelling, selection)
            try:
                yield lambda items: _do_all(runner, scheduler, job, items)
            except UnavailableError:
                raise
            except BaseException:
                _end(runner, job)
                raise
            _end(runner, job)

        yield spread


def _do_all(runner: Any, scheduler: str, job: _Job, items: Sequence[Any]) -> list[Any]:
    name = job.work.__name__.replace("_", "-")
    remote = task(name=name, cache_policy=NO_CACHE, persist_result=False)(_do_on_worker)
    try:
        futures = [runner.submit(remote, {"job": job, "item": item}) for item in items]
    except OSError as error:
        raise UnavailableError(
            f"Dask does not answer at {scheduler} ({error}). Start it, or fix the address."
        ) from None
    try:
        with waiting_for(f"the workers of the Dask scheduler at {scheduler}"):
            return [_result(runner.client, scheduler, future) for future in futures]
    finally:
        for future in futures:
            future.wrapped_future.cancel()


def _result(client: Any, scheduler: str, future: Any) -> Any:
    """Wait for a task, as long as the cluster has workers."""
    last_seen = time.monotonic()
    while not future.wrapped_future.done():
        waited = time.monotonic() - last_seen
        if waited > _LOOK_SECONDS and client.status == "running" and client.nthreads():
            last_seen = time.monotonic()
        elif waited > _WORKER_SECONDS:
            raise UnavailableError(
                f"The Dask scheduler at {scheduler} has had no worker for {_WORKER_SECONDS} s. "
                "Start one, then run again."
            )
        time.sleep(0.1)
    return future.result()


def _end(runner: Any, job: _Job) -> None:
    with suppress(OSError):  # a worker that cannot be told ends this job when it gets its next
        runner.client.run(_end_on_worker, job.id, on_error="ignore")
