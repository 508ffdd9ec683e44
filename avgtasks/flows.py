"""The flow that joins the tasks."""

from pathlib import Path

import httpx
from prefect import flow, get_run_logger

from avgtasks import tasks
from avgtasks.errors import AvgtasksError
from avgtasks.orchestration.approval import approve_if_resumed, refuse_if_cancelled, wait_for_answer
from avgtasks.orchestration.artifacts import link_to_mlflow
from avgtasks.orchestration.deployments import (
    check_keep_is_absolute,
    check_storable,
    with_stored_code,
)
from avgtasks.orchestration.gpu_job import GpuJob, JobRequest, Mailbox, warn_without_gpu
from avgtasks.orchestration.labels import label_flow_run
from avgtasks.orchestration.prefect_private import masking_flow
from avgtasks.orchestration.sessions import flow_session
from avgtasks.orchestration.triggers import FLOW_NAME, check_triggered_for
from avgtasks.pipeline import driver
from avgtasks.pipeline.driver import Built, Result, Stages
from avgtasks.pipeline.promote import outcome_of
from avgtasks.pipeline.session import Session
from avgtasks.recipe import Recipe
from avgtasks.records import (
    Evaluation,
    Outcome,
    RegisteredAverage,
    ScratchAverage,
    Selection,
    Verdict,
    Version,
)
from avgtasks.tracking.results import outcome_label

__all__ = ["BlockedError", "average_checkpoints"]


class BlockedError(AvgtasksError):
    """The gate could not judge the version, so the flow run fails.

    `outcome` is what the flow would have returned.
    """

    outcome: Outcome


@masking_flow(FLOW_NAME)
def average_checkpoints(
    recipe: Recipe | Path,
    *,
    run_id: str | None = None,
    connection: str | None = None,
    tracking_uri: str | None = None,
    dask: str | None = None,
    gpu_deployment: str | None = None,
    gpu_timeout: float = 6 * 3600,
    force: bool = False,
    registry_uri: str | None = None,
    workspace: str | None = None,
) -> Outcome:
    """Average a recipe's checkpoints, then evaluate, register and promote the result.

    Args:
        recipe: What to do; or the path of a recipe file, as in the repository that a worker pulls.
        run_id: Average this MLflow run instead of the recipe's source, unless that is a sweep.
        connection: The name of an MLflow Connection block.
        tracking_uri: MLflow's address, if there is neither a block nor MLFLOW_TRACKING_URI.
        dask: The address of a Dask scheduler, to spread shards or candidates over.
        gpu_deployment: A deployment of `gpu_job`, as FLOW/NAME, which then does the heavy stages.
        gpu_timeout: Seconds to wait for that job, its time in the queue included.
        force: Search and judge again although nothing seems to have changed.
        registry_uri: The registry's address, if neither a block nor MLFLOW_REGISTRY_URI has one.
        workspace: The MLflow workspace, if the block names none.

    Returns:
        The version that is the result, whether this run made and promoted it, and why.

    Raises:
        BlockedError: The version is registered, but would break the alias's clients, or could not
            be compared with its holder.
    """
    file = None
    if not isinstance(recipe, Recipe):
        file, recipe = recipe, Recipe.from_yaml(recipe)
    check_triggered_for(recipe.registry.name)
    check_keep_is_absolute(recipe, file)
    recipe = recipe._for_run(run_id)
    address = {
        "connection": connection,
        "tracking_uri": tracking_uri,
        "registry_uri": registry_uri,
        "workspace": workspace,
    }
    with flow_session(**address) as session:
        job = None
        if gpu_deployment and file:
            # The job may pull a later commit, so it is given this run's recipe and code.
            check_storable({"recipe": recipe.model_dump()}, "A GPU job")
            recipe = with_stored_code(session, recipe)
        if gpu_deployment:
            job = GpuJob(session, gpu_deployment, gpu_timeout, address | {"dask": dask})
        outcome = _run_and_label(_TaskStages(session, recipe, force, dask, job))
    get_run_logger().info("%s", f"{outcome.summary}\n{outcome.reason}".strip())
    if outcome.outcome == "blocked":
        error = BlockedError(outcome.reason)
        error.outcome = outcome
        raise error
    return outcome


def _run_and_label(stages: Stages) -> Outcome:
    """Run the stages, and name the flow run after what came of them."""
    session, name = stages.session, stages.recipe.registry.name
    label_flow_run(name, None, None)
    try:
        refuse_if_cancelled(session, name)
        if resumed := approve_if_resumed(session, name):
            version, alias, verdict = resumed
            outcome = outcome_of(session, version, verdict, alias)
        else:
            outcome = driver.run(stages)
    except Exception as error:
        if not isinstance(error, httpx.HTTPError):  # else Prefect itself is gone
            label_flow_run(name, None, "failed")
        raise
    label_flow_run(name, outcome.version, outcome_label(outcome.outcome, outcome.alias))
    return outcome


@flow(name="average-checkpoints-gpu-job", persist_result=False)
def gpu_job(
    recipe: Recipe,
    mailbox: str,
    connection: str | None = None,
    tracking_uri: str | None = None,
    dask: str | None = None,
    registry_uri: str | None = None,
    workspace: str | None = None,
) -> None:
    """The heavy stages of average-checkpoints, which starts this flow itself."""
    with flow_session(
        connection=connection,
        tracking_uri=tracking_uri,
        registry_uri=registry_uri,
        workspace=workspace,
    ) as session:
        box = Mailbox(session, recipe.registry, mailbox)
        request = warn_without_gpu(box.read_request(), recipe.average.device)
        stages = _TaskStages(session, recipe, request.force, dask)
        if isinstance(request.subject, Selection):
            box.write_reply(stages.build(request.subject))
        else:
            box.write_reply(Built(request.subject, stages.score(request.subject)))


class _TaskStages(Stages):
    """The stages as Prefect tasks. With a GPU job, the heavy ones run there."""

    def __init__(
        self,
        session: Session,
        recipe: Recipe,
        force: bool,
        dask: str | None,
        job: GpuJob | None = None,
    ) -> None:
        super().__init__(session, recipe, force=force)
        self._dask, self._job = dask, job

    def score_curves(self) -> None:
        if not self._job:  # else the evaluator may need the GPU that this worker lacks
            self.report(*tasks.follow(self.recipe).notices)

    def report(self, *notices: str) -> None:
        for notice in notices:
            get_run_logger().warning("%s", notice)

    def discover(self) -> Selection:
        return tasks.discover(self.recipe)

    def validate(self, selection: Selection) -> Selection:
        return tasks.validate(self.recipe, selection)

    def fetch(self, selection: Selection, wait: bool = False) -> Selection:
        if self._dask:  # a cluster's workers fetch their own shards
            return selection
        return tasks.fetch(self.recipe, selection, wait=wait)

    def average(self, selection: Selection) -> ScratchAverage | RegisteredAverage:
        return tasks.average(self.recipe, selection, dask=self._dask, force=self.force)

    def evaluate(self, result: ScratchAverage | RegisteredAverage) -> Evaluation:
        return tasks.evaluate(self.recipe, result)

    def upload(self, result: Result, scores: Evaluation | None) -> Result:
        return tasks.upload(self.recipe, result, scores)

    def register(self, result: Result, scores: Evaluation | None) -> Version:
        version = tasks.register(self.recipe, result, scores)
        link_to_mlflow(self.session.connection, version)
        return version

    def promote(self, version: Version, scores: Evaluation | None) -> Verdict:
        return tasks.promote(
            self.recipe, version, scores, force=self.force, from_alias=self.from_alias
        )

    def build(self, selection: Selection) -> Built:
        if self._job:
            return self._job.run(self.recipe, JobRequest(selection, self.force))
        return super().build(selection)

    def score(self, version: RegisteredAverage) -> Evaluation | None:
        if self._job:
            return self._job.run(self.recipe, JobRequest(version)).scores
        return super().score(version)

    def wait_for_approval(self, version: Version, request: Verdict) -> Verdict | None:
        assert self.gate_config.alias
        return wait_for_answer(self.session, version, self.gate_config.alias, request)
