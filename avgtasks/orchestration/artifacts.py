"""What a flow run shows in Prefect's UI: its progress, the candidates, the report and a link."""

import contextvars
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import httpx
from prefect.artifacts import (
    create_link_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.context import TaskRunContext

from avgtasks.orchestration.locks import limit_name
from avgtasks.orchestration.prefect_private import call_sync
from avgtasks.orchestration.server import server_url, waiting_for_prefect
from avgtasks.records import Version
from avgtasks.reports import text
from avgtasks.reports.search_summary import candidate_table
from avgtasks.tracking.connection import Connection, best_effort
from avgtasks.tracking.results import run_url
from avgtasks.utils import progress

# How often a task's progress is sent. A task that is over sooner has no progress artifact.
_PROGRESS_SECONDS = 2


def publish_report(model: str, report: str) -> None:
    """Attach a verdict's report to the current task, if there are both."""
    if report and TaskRunContext.get():
        key = limit_name(model)  # a model's name may hold characters that a key may not
        with waiting_for_prefect():
            create_markdown_artifact(report, key, "The avgtasks report")


def publish_candidates(report: text.Report) -> None:
    """Attach the table of a search's candidates to the current task. A failure is ignored."""
    if not (report.average.trials and TaskRunContext.get()):
        return
    header, *rows = candidate_table(report.search_summary().candidates(), report.metric)
    table = [dict(zip(header, row, strict=True)) for row in rows]
    key = f"{limit_name(report.config.register.name)}-candidates"
    with suppress(httpx.HTTPError), waiting_for_prefect():
        call_sync(create_table_artifact, table, key, "The candidates, from the chosen to the worst")


def link_to_mlflow(connection: Connection, version: Version) -> None:
    """Give the current flow run a link to a version's run in MLflow. A failure is ignored."""
    with best_effort(), suppress(httpx.HTTPError):
        if version.run_id and (url := run_url(connection, version.run_id)):
            label = f"Version {version.version} in MLflow"
            with waiting_for_prefect():
                create_link_artifact(url, label, description="The result's run")


@contextmanager
def showing_progress() -> Iterator[None]:
    """Keep a progress artifact for the current task while a block runs, if that takes long."""
    if not (server_url() and TaskRunContext.get()):
        yield
        return
    with progress.watching() as stages:
        artifact = _ProgressArtifact(stages)
        # In a thread, so that the work never waits for Prefect. It needs the task's context.
        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=[artifact.keep_current], daemon=True)
        thread.start()
        try:
            yield
            artifact.has_succeeded = True
        finally:
            artifact.ended.set()
            thread.join(_PROGRESS_SECONDS)


class _ProgressArtifact:
    """Shows how far the outermost of some stages is, among those that know their total."""

    def __init__(self, stages: list[progress.Stage]) -> None:
        self.ended, self.has_succeeded = threading.Event(), False
        self._stages = stages
        self._id: UUID | None = None
        self._shown = (0, "")

    def keep_current(self) -> None:
        while not self.ended.wait(_PROGRESS_SECONDS):
            if counted := [stage for stage in list(self._stages) if stage.total]:
                self._show(100 * counted[0].done // counted[0].total, counted[0].label)
        if self._id and self.has_succeeded:
            self._show(100, self._shown[1])

    def _show(self, percent: int, label: str) -> None:
        if (percent, label) == self._shown:
            return
        with suppress(httpx.HTTPError):
            if self._id:
                call_sync(update_progress_artifact, self._id, percent, label)
            else:
                self._id = call_sync(create_progress_artifact, percent, description=label)
            self._shown = percent, label
