"""Give a flow run the name, the tags and the links by which people find it in Prefect."""

import re
from contextlib import suppress

import httpx
from prefect import get_client
from prefect.artifacts import create_link_artifact
from prefect.runtime import flow_run

from avgtasks.orchestration.events import resource_id
from avgtasks.orchestration.server import server_url, waiting_for_prefect
from avgtasks.records import Version
from avgtasks.tracking import tags
from avgtasks.tracking.connection import Connection, best_effort
from avgtasks.tracking.results import run_name, run_url

_VERSION_PREFIX = "avgtasks.version."
_OUTCOME_PREFIX = "avgtasks.outcome."
_CREDENTIALS_IN_URL = re.compile(r"(?<=://)[^/]*@")


def version_tag(number: int) -> str:
    """Return the tag of the flow runs whose result is this version."""
    return f"{_VERSION_PREFIX}{number}"


def label_flow_run(model: str, number: int | None, outcome: str) -> None:
    """Name and tag the current flow run after its version and outcome. Only our flow calls this."""
    kept = [tag for tag in flow_run.tags if not tag.startswith((_VERSION_PREFIX, _OUTCOME_PREFIX))]
    added = [resource_id(model), _OUTCOME_PREFIX + re.sub(r"\s", "-", outcome)]
    if number:
        added.append(version_tag(number))
    new_tags = list(dict.fromkeys(kept + added))
    # A label is not worth a failed run.
    with suppress(httpx.HTTPError), waiting_for_prefect(), get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, name=run_name(model, number, outcome), tags=new_tags)


def link_to_mlflow(connection: Connection, version: Version) -> None:
    """Give the current flow run a link to a version's run in MLflow. A failure is ignored."""
    with best_effort(), suppress(httpx.HTTPError):
        if version.run_id and (url := run_url(connection, version.run_id)):
            text = f"Version {version.version} in MLflow"
            with waiting_for_prefect():
                create_link_artifact(url, text, description="The result's run")


def links_to_prefect() -> dict[str, str]:
    """Return the MLflow tags that lead from a result's run to the current flow run, if any."""
    if not flow_run.id:
        return {}
    links = {tags.FLOW_RUN: str(flow_run.id)}
    if server_url() and flow_run.ui_url:
        links[tags.FLOW_RUN_URL] = _CREDENTIALS_IN_URL.sub("", flow_run.ui_url)
    return links
