"""Prefect still has each private or undocumented name that avgtasks uses. No server is needed."""

import asyncio
import inspect
import json
import pkgutil
from typing import get_args

import httpx
import pytest
from prefect import flow, flow_engine
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.orchestration.routes import ServerRoutes
from prefect.context import FlowRunContext
from prefect.deployments import run_deployment
from prefect.events import Event

from avgtasks.blocks import MlflowConnection
from avgtasks.orchestration import prefect_private


def test_the_app_factory_makes_an_ephemeral_server():
    factory = pkgutil.resolve_name(prefect_private.SERVER_APP_FACTORY)
    assert "ephemeral" in inspect.signature(factory).parameters


@pytest.mark.parametrize("function", [MlflowConnection.load, run_deployment])
def test_an_async_caller_can_get_the_sync_function(function):
    async def call_without_arguments():
        prefect_private.call_sync(function)

    # The message names the function that was chosen, or else the keyword that was not understood.
    with pytest.raises(TypeError, match=rf"\b{function.__name__}\(\) missing 1 required"):
        asyncio.run(call_without_arguments())


def test_an_event_is_posted():
    requests = []

    def answer(request):
        requests.append(request)
        return httpx.Response(404 if "csrf" in request.url.path else 204)

    settings = {"transport": httpx.MockTransport(answer)}
    client = SyncPrefectClient("http://127.0.0.1/api", httpx_settings=settings)
    prefect_private.send_event(client, Event(event="done", resource={"prefect.resource.id": "a"}))
    assert "/events" in get_args(ServerRoutes)
    assert (requests[-1].method, requests[-1].url.path) == ("POST", "/api/events")
    assert [event["event"] for event in json.loads(requests[-1].content)] == ["done"]


@pytest.mark.parametrize("detached", [False, True])
def test_a_flow_run_in_another_process_is_not_local(detached):
    assert {"flow", "flow_run", "detached"} <= set(FlowRunContext.model_fields)
    with FlowRunContext.model_construct(flow="flow", flow_run="run", detached=detached):
        assert prefect_private.local_flow_run() == (None if detached else ("flow", "run"))


def test_an_end_hook_is_added_once_for_each_ending():
    def hook(flow, flow_run, state): ...

    theirs = flow(lambda: None)
    for _ in range(2):
        prefect_private.add_end_hook(theirs, hook)
    for ending in ("completion", "failure", "cancellation", "crashed"):
        assert getattr(theirs, f"on_{ending}_hooks") == [hook]


def test_stored_parameters_are_masked():
    assert ".serialize_parameters(" in inspect.getsource(flow_engine)
    ours = prefect_private.masking_flow("ours")(lambda uri: None)
    assert "hunter2" not in ours.serialize_parameters({"uri": "https://me:hunter2@host/x"})["uri"]
