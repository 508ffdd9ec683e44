"""`rollback`: give an alias back to its previous holder, under the same lock as the flow."""

from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.libraries import prepare_libraries


def command(arguments: Namespace) -> Printed:
    prepare_libraries()
    from avgtasks.orchestration.locks import model_lock
    from avgtasks.session import Session
    from avgtasks.tracking.aliases import roll_back
    from avgtasks.tracking.registry import Registry

    with Session() as session, model_lock(arguments.name):
        registry = Registry(session.connection, arguments.name)
        old, new = roll_back(registry, session.artifacts, arguments.alias)
    return (
        f"{arguments.name}@{arguments.alias} is version {new} again. Version {old} stays "
        "registered, and only `avgtasks promote` can give it the alias back."
    ), None
