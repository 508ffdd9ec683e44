"""`rollback`: give an alias back to its previous holder, under the same lock as the flow."""

from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.libraries import prepare_libraries

# A run holds the lock for seconds, and whoever rolls back is in a hurry.
_LOCK_SECONDS = 30


def command(arguments: Namespace) -> Printed:
    prepare_libraries()
    from avgtasks.orchestration.locks import model_lock
    from avgtasks.pipeline.aliases import roll_back
    from avgtasks.pipeline.session import Session
    from avgtasks.tracking.registry import Registry
    from avgtasks.tracking.results import label_run

    with Session() as session, model_lock(arguments.name, _LOCK_SECONDS):
        registry = Registry(session.connection, arguments.name)
        old, new = roll_back(registry, session.artifacts, arguments.alias)
        label_run(session.connection, registry.version(old), f"rolled back from {arguments.alias}")
    return (
        f"{arguments.name}@{arguments.alias} is version {new} again. Version {old} stays "
        "registered, and only `avgtasks promote` can give it the alias back."
    ), None
