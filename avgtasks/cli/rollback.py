"""`rollback`: give an alias back to its previous holder, under the same lock as the flow."""

from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.libraries import prepare_libraries


def command(arguments: Namespace) -> Printed:
    prepare_libraries()
    from avgtasks.orchestration.locks import model_lock
    from avgtasks.tracking.address import Address
    from avgtasks.tracking.connection import Connection
    from avgtasks.tracking.registry import Registry
    from avgtasks.tracking.verdicts import roll_back

    registry = Registry(Connection(Address.of_process()), arguments.name)
    with model_lock(arguments.name):
        old, new = roll_back(registry, arguments.alias)
    return (
        f"{arguments.name}@{arguments.alias} is version {new} again. Version {old} stays "
        "registered, and only `avgtasks promote` can give it the alias back."
    ), None
