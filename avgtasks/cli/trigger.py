"""`trigger`: the last line of a training job."""

from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.orchestration import events


def command(arguments: Namespace) -> Printed:
    events.trigger(arguments.name, arguments.run_id)
    return f"Asked the deployment of {arguments.name} to average run {arguments.run_id}.", None
