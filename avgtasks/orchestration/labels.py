"""Give a flow run the name and the tags by which people find it, in Prefect and from MLflow."""

import re
from contextlib import suppress

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.runtime import flow_run

from avgtasks.orchestration.events import resource_id
from avgtasks.orchestration.prefect_private import local_flow_run
from avgtasks.orchestration.server import server_url, waiting_for_prefect
from avgtasks.tracking import tags
from avgtasks.tracking.results import run_name

_VERSION_PREFIX = "avgtasks.version."
_OUTCOME_PREFIX = "avgtasks.outcome."
_ASKING_PREFIX = "avgtasks.asks-for."
WAITING_TAG = f"{_OUTCOME_PREFIX}waiting-for-approval"
_CREDENTIALS_IN_URL = re.compile(r"(?<=://)[^/]*@")


def alias_asked_by(run: FlowRun) -> str | None:
    """Return the alias for which a flow run has paused. One that only ended as waiting has none."""
    return _tag_after(_ASKING_PREFIX, run)


def version_of(run: FlowRun) -> int | None:
    """Return the number of the version that is a flow run's result."""
    number = _tag_after(_VERSION_PREFIX, run) or ""
    return int(number) if number.isdigit() else None


def _tag_after(prefix: str, run: FlowRun) -> str | None:
    return next((tag.removeprefix(prefix) for tag in run.tags if tag.startswith(prefix)), None)


def label_flow_run(
    model: str, number: int | None, outcome: str | None, asks_for: str | None = None
) -> None:
    """Name and tag the current flow run after its version and outcome. Only our flow calls this."""
    running = local_flow_run()
    assert running
    # A label is not worth a failed run.
    with suppress(httpx.HTTPError), waiting_for_prefect(), get_client(sync_client=True) as client:
        relabel(client, running[1], model, number, outcome, asks_for)


def relabel(
    client: SyncPrefectClient,
    run: FlowRun,
    model: str,
    number: int | None,
    outcome: str | None,
    asks_for: str | None = None,
) -> None:
    """Replace a flow run's name and our tags on it. Without an outcome, the name is the model's."""
    ours = _VERSION_PREFIX, _OUTCOME_PREFIX, _ASKING_PREFIX
    new_tags = [tag for tag in run.tags if not tag.startswith(ours)] + [resource_id(model)]
    if outcome:
        new_tags.append(_OUTCOME_PREFIX + re.sub(r"\s", "-", outcome))
    if number:
        new_tags.append(f"{_VERSION_PREFIX}{number}")
    if asks_for:
        new_tags.append(_ASKING_PREFIX + asks_for)
    name = run_name(model, number, outcome) if outcome else model
    client.update_flow_run(run.id, name=name, tags=list(dict.fromkeys(new_tags)))


def links_to_prefect() -> dict[str, str]:
    """Return the MLflow tags that lead from a result's run to the current flow run, if any."""
    if not flow_run.id:
        return {}
    links = {tags.FLOW_RUN: str(flow_run.id)}
    if server_url() and flow_run.ui_url:
        links[tags.FLOW_RUN_URL] = _CREDENTIALS_IN_URL.sub("", flow_run.ui_url)
    return links
