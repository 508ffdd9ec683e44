"""Starting a deployment's run, and waiting for it or for its events."""

import re
import subprocess

from prefect.client.schemas import filters

from support.servers import wait_for

FLOW = "average-checkpoints"


def start(prefect, name, **options):
    deployment = prefect.read_deployment_by_name(f"{FLOW}/{name}")
    return prefect.create_flow_run_from_deployment(deployment.id, **options)


def finished(prefect, flow_run):
    def final_state():
        state = prefect.read_flow_run(flow_run.id).state
        return state.is_final() and state

    return wait_for(final_state, f"the end of {flow_run.name}", 300)


def run(prefect, name, **options):
    return finished(prefect, start(prefect, name, **options))


def runs_of(prefect, name, flow=FLOW):
    deployment = prefect.read_deployment_by_name(f"{flow}/{name}")
    wanted = filters.FlowRunFilter(deployment_id={"any_": [deployment.id]})
    return prefect.read_flow_runs(flow_run_filter=wanted)


def events_of(prefect, team, count):
    query = {"filter": {"resource": {"id": [f"avgtasks.model.{team.name}"]}, "order": "ASC"}}

    def arrived():
        events = prefect.request("POST", "/events/filter", json=query).json()["events"]
        return len(events) >= count and events

    return [
        (e["event"].rpartition(".")[2], e["payload"]["version"])
        for e in wait_for(arrived, "events", 60)
    ]


def commit_to_a_repository(folder):
    """Make a folder the repository that its prefect.yaml pulls."""
    file = folder / "prefect.yaml"
    file.write_text(re.sub(r"https://\S+", folder.as_uri(), file.read_text()))
    git = "git -c user.name=test -c user.email=test@example.com"
    commands = f"{git} init -q && {git} add . && {git} commit -qm all"
    subprocess.run(commands, shell=True, cwd=folder, check=True)
