"""The name, the tags and the links by which people find a flow run in Prefect."""

import re
from contextlib import suppress

import httpx
from prefect import get_client
from prefect.artifacts import create_link_artifact
from prefect.runtime import flow_run

from avgtasks.orchestration.events import resource_id
from avgtasks.orchestration.server import server_url
from avgtasks.records import Version
from avgtasks.tracking import tags
from avgtasks.tracking.connection import Connection, best_effort
from avgtasks.tracking.results import run_name, run_url

_VERSION, _OUTCOME = "avgtasks.version.", "avgtasks.outcome."


def version_tag(number: int) -> str:
    return f"{_VERSION}{number}"


def label_flow_run(model: str, number: int | None, outcome: str) -> None:
    """Name and tag the current flow run, which must be of our own flow."""
    kept = [tag for tag in flow_run.tags if not tag.startswith((_VERSION, _OUTCOME))]
    ours = [resource_id(model), _OUTCOME + re.sub(r"\s", "-", outcome)]
    if number:
        ours.append(version_tag(number))
    # A label is not worth a failed run.
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        name, labels = run_name(model, number, outcome), list(dict.fromkeys(kept + ours))
        client.update_flow_run(flow_run.id, name=name, tags=labels)


def link_to_mlflow(connection: Connection, version: Version) -> None:
    """Give the current flow run a link to a version's run."""
    with best_effort(), suppress(httpx.HTTPError):
        if version.run_id and (url := run_url(connection, version.run_id)):
            text = f"Version {version.version} in MLflow"
            create_link_artifact(url, text, description="The result's run")


def links_to_prefect() -> dict[str, str]:
    """The tags that lead from a result's run in MLflow to the current flow run, if there is one."""
    if not flow_run.id:
        return {}
    links = {tags.FLOW_RUN: str(flow_run.id)}
    if server_url() and flow_run.ui_url:
        links[tags.FLOW_RUN_URL] = re.sub(r"(?<=://)[^/]*@", "", flow_run.ui_url)
    return links
