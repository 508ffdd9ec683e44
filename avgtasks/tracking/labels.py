"""The name and the tags by which people find a result's run in MLflow."""

from urllib.parse import urlencode

from mlflow.entities import RunTag

from avgtasks.records import Verdict, Version
from avgtasks.tracking import tags
from avgtasks.tracking.connection import Connection, is_server, tidying


def outcome_label(verdict: Verdict, alias: str | None) -> str:
    """A verdict in a few words."""
    if verdict.needs:
        return f"waiting for {verdict.needs}"
    if verdict.repeated:
        return "nothing new"
    if alias is None:
        return "registered"
    return f"promoted to {alias}" if verdict.promoted else f"not promoted to {alias}"


def run_name(model: str, number: int | None, outcome: str) -> str:
    return f"{model} v{number}: {outcome}" if number else f"{model}: {outcome}"


def label_run(
    connection: Connection, version: Version, outcome: str, links: dict[str, str] | None = None
) -> None:
    """Say on a version's run what became of it. A name that a person has given it stays."""
    if not version.run_id:
        return
    with tidying(), connection.client(f"labelling run {version.run_id}") as client:
        run = client.get_run(version.run_id)
        found = run.data.tags
        if tags.SCHEMA not in found:  # another tool's
            return
        labels = {tags.MODEL: version.name, tags.VERSION: str(version.version)}
        labels |= {tags.OUTCOME: outcome, **(links or {})}
        earlier = run_name(version.name, version.version, found.get(tags.OUTCOME, ""))
        if run.info.run_name in (f"{version.name}-average", earlier):
            labels["mlflow.runName"] = run_name(version.name, version.version, outcome)[:250]
        batch = [RunTag(tag, value) for tag, value in labels.items()]
        client.log_batch(version.run_id, tags=batch, synchronous=True)


def run_url(connection: Connection, run_id: str) -> str | None:
    """A run's page in MLflow's UI. None where MLflow is a database."""
    address = connection.address
    if not (address.public_uri and is_server(address.public_uri)):
        return None
    with connection.client(f"reading run {run_id}") as client:
        experiment = client.get_run(run_id).info.experiment_id
    query = f"?{urlencode({'workspace': address.workspace})}" if address.workspace else ""
    return f"{address.public_uri.rstrip('/')}/#/experiments/{experiment}/runs/{run_id}{query}"
