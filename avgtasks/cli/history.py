"""`history`: who holds each of a model's aliases and why, and the record of each version."""

from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.libraries import importing, quiet_libraries
from avgtasks.reports.drawing import picture_path


def command(arguments: Namespace) -> Printed:
    picture = arguments.plot and picture_path(arguments.plot)
    quiet_libraries()
    with importing():
        from avgtasks.pipeline.session import Session
        from avgtasks.reports import history as report
        from avgtasks.tracking import history
        from avgtasks.tracking.registry import Registry

    with Session() as session:
        found = history.read(Registry(session.connection, arguments.name), session.artifacts)
    text = report.describe(found)
    if picture:
        report.draw(found, picture)
        text += f"\n\nDrew {picture}."
    return text, report.document(found)
