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

_CONNECT_SECONDS = 15
_POLL_SECONDS = 0.1
# Asking whether there are workers takes a request, so it is done less often.
_WORKER_CHECK_SECONDS = 5
# Enough for a cluster that starts its machines when work arrives.
_NO_WORKER_TIMEOUT_SECONDS = 1800


@dataclasses.dataclass(frozen=True)
class _DaskJob:
    """All that a worker needs to prepare itself for a batch of items."""

    id: str
    connection: str | None
    address: dict[str, str]
    set_up: WorkerSetup
    config: AverageConfig
    selection: Selection


class _Worker:
    """A worker's state: the session of one job. Calls take turns, since it has one model."""

    def __init__(self) -> None:
        self._lock, self._resources = threading.Lock(), ExitStack()
        self._prepared: dict[str, Callable[[Any], Any]] = {}

    def run(self, job: _DaskJob, item: Any) -> Any:
        with self._lock:
            if job.id not in self._prepared:
                self._release()
                session = self._resources.enter_context(open_session(job.connection, **job.address))
                setup = job.set_up(session, job.config, job.selection)
                self._prepared[job.id] = self._resources.enter_context(setup)
            return self._prepared[job.id](item)

    def end(self, job_id: str) -> None:
        # A call that is still going must not hold up the worker. The next job ends this one then.
        if self._lock.acquire(blocking=False):
            try:
                if job_id in self._prepared:
                    self._release()
            finally:
                self._lock.release()

    def _release(self) -> None:
        self._prepared.clear()
        self._resources.close()


_worker = _Worker()


def _run_on_worker(job: _DaskJob, item: Any) -> Any:
    return _worker.run(job, item)


def _end_on_worker(job_id: str) -> None:
    _worker.end(job_id)


@contextmanager
def dask_cluster(session: Session, config: AverageConfig, scheduler: str) -> Iterator[Dispatcher]:
    """Connect to a Dask scheduler, and yield the function that hands work to it."""
    if find_spec("prefect_dask") is None:
        raise InputError("--dask needs prefect-dask. Install avgtasks with its `dask` extra.")
    from prefect_dask.task_runners import DaskTaskRunner

    code = store_code(session, config.code, config.register.experiment)
    config_for_workers = dataclasses.replace(config, code=code)
    address = session.block, session.connection.address.for_other_machines()
    with DaskTaskRunner(address=scheduler, client_kwargs={"timeout": _CONNECT_SECONDS}) as runner:

        @contextmanager
        def dispatch(
            set_up: WorkerSetup, selection: Selection
        ) -> Iterator[Callable[..., list[Any]]]:
            job = _DaskJob(uuid.uuid4().hex, *address, set_up, config_for_workers, selection)
            try:
                yield lambda items: _run_batch(runner, scheduler, job, items)
            except UnavailableError:  # there is no worker to tell
                raise
            except BaseException:
                _end_job(runner, job)
                raise
            _end_job(runner, job)

        yield dispatch


def _run_batch(runner: Any, scheduler: str, job: _DaskJob, items: Sequence[Any]) -> list[Any]:
    """Run a task for each item, and return their results in order."""
    name = job.set_up.__name__.replace("_", "-")
    remote = task(name=name, cache_policy=NO_CACHE, persist_result=False)(_run_on_worker)
    try:
        futures = [runner.submit(remote, {"job": job, "item": item}) for item in items]
    except OSError as error:
        raise UnavailableError(
            f"Dask does not answer at {scheduler} ({error}). Start it, or fix the address."
        ) from None
    try:
        with waiting_for(f"the workers of the Dask scheduler at {scheduler}"):
            return [_wait_for_result(runner.client, scheduler, future) for future in futures]
    finally:
        for future in futures:
            future.wrapped_future.cancel()


def _wait_for_result(client: Any, scheduler: str, future: Any) -> Any:
    """Wait for a task, as long as the cluster has workers."""
    last_seen = time.monotonic()
    while not future.wrapped_future.done():
        waited = time.monotonic() - last_seen
        if waited > _WORKER_CHECK_SECONDS and client.status == "running" and client.nthreads():
            last_seen = time.monotonic()
        elif waited > _NO_WORKER_TIMEOUT_SECONDS:
            raise UnavailableError(
                f"The Dask scheduler at {scheduler} has had no worker for "
                f"{_NO_WORKER_TIMEOUT_SECONDS} s. Start one, then run again."
            )
        time.sleep(_POLL_SECONDS)
    return future.result()


def _end_job(runner: Any, job: _DaskJob) -> None:
    """Tell every worker to free what it holds for a job."""
    with suppress(OSError):  # a worker that cannot be told ends this job when it gets its next
        runner.client.run(_end_on_worker, job.id, on_error="ignore")
