"""`serve`: a recipe as a deployment that this process runs."""

from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.deploy import prepare


def command(arguments: Namespace) -> Printed:
    deployments, how = prepare(arguments)
    from avgtasks.orchestration.deployments import serve

    print(f"Serving until Ctrl-C. {how}", flush=True)
    serve(deployments)
    return "Stopped. The schedule is paused.", None
