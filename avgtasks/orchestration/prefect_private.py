"""Every use of a name that Prefect keeps private or leaves out of its guides.

None of them has a public equivalent. tests/units/test_prefect_private.py fails when one is gone.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.events import Event

from avgtasks.redaction import masked

P = ParamSpec("P")
R = TypeVar("R")

# Builds the server's ASGI app. It is only named here, as importing it takes seconds.
SERVER_APP_FACTORY = "prefect.server.api.server:create_app"


def call_sync(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call one of Prefect's functions that would return a coroutine to an async caller."""
    return function(*args, **kwargs, _sync=True)


def send_event(client: SyncPrefectClient, event: Event) -> None:
    """Send an event, and return once the server has it.

    `emit_event` works in the background, so a process that then exits may lose the event.
    """
    client.request("POST", "/events", json=[event.model_dump(mode="json")]).raise_for_status()


def local_flow_run() -> tuple[Flow[..., Any], FlowRun] | None:
    """Return the current flow and its run, unless there is none or it runs in another process."""
    context = FlowRunContext.get()
    if context and context.flow and context.flow_run and not context.detached:
        return context.flow, context.flow_run
    return None


def add_end_hook(
    flow: Flow[..., Any], hook: Callable[[Flow[..., Any], FlowRun, State], None]
) -> None:
    """Have a flow call `hook` whenever a run ends, even a run that has already started."""
    if hook not in flow.on_completion_hooks:
        for add in (flow.on_completion, flow.on_failure, flow.on_cancellation, flow.on_crashed):
            add(hook)


class _MaskingFlow(Flow[P, R]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return dict(masked(super().serialize_parameters(parameters)))


def masking_flow(name: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Return a decorator like `@flow`, whose runs store masked parameters, and no result."""
    return lambda function: _MaskingFlow(function, name=name, persist_result=False)
