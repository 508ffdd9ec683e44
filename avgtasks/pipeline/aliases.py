"""Moving an alias and rolling it back. Call these under the model's lock.

A rollback also holds back the version's weights: the gate does not give them that alias again,
under any version, until a person promotes them.
"""

from collections.abc import Iterable

from avgtasks.errors import InputError
from avgtasks.pipeline import identity
from avgtasks.records import Version
from avgtasks.storage.failures import NoAccessError
from avgtasks.tracking import lineage, write_tags
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.history import ModelHistory
from avgtasks.tracking.read_tags import Event
from avgtasks.tracking.registry import Registry


def move(
    registry: Registry, artifacts: Artifacts, version: Version, alias: str, previous: int | None
) -> None:
    """Give a version the alias that `previous` holds. This lifts any rollback of its weights."""
    number = version.version
    # Written first, so that a kill cannot leave a holder that has nothing to roll back to.
    write_tags.set_predecessor(registry, number, alias, previous)
    replaced = registry.read(previous) if previous else None
    if replaced and alias in replaced.rolled_back_from:
        # A person has given it the alias back in MLflow, so the next rollback must not skip it.
        hold_back(registry, artifacts, replaced.version, alias)
        write_tags.clear_rolled_back(registry, replaced.number, alias)
    if alias in registry.read(number).rolled_back_from:
        write_tags.clear_rolled_back(registry, number, alias)
    write_tags.clear_held_back(registry, alias, weight_hashes(registry, artifacts, version))
    registry.set_alias(alias, number)


def roll_back(registry: Registry, artifacts: Artifacts, alias: str) -> tuple[int, int]:
    """Give the alias back to its previous holder. Return the old holder and the new one."""
    name, model = registry.name, registry.model()
    if (current := model.holders.get(alias)) is None:
        raise InputError(f"There is no {name}@{alias}. Check the model's name and the alias.")
    history = ModelHistory(name, registry.read_all(), model)
    if (previous := next(history.rollback_order(alias), None)) is None:
        raise InputError(
            f"Version {current} of {name} has no recorded predecessor as {alias}: it was the "
            "first, those before it were rolled back, or avgtasks did not promote it. Set the "
            "alias in MLflow instead."
        )
    version = registry.version(current)
    registry.version(previous)  # raises if a person has deleted it
    write_tags.set_rolled_back(registry, current, alias, previous)
    registry.set_alias(alias, previous)
    # The rest comes after the move, which must not wait for the artifact store.
    write_tags.append_event(registry, current, Event.of_rollback(version, alias, previous))
    hold_back(registry, artifacts, version, alias)
    return current, previous


def hold_back(registry: Registry, artifacts: Artifacts, version: Version, alias: str) -> None:
    """Keep the gate from giving the alias to these weights again, under any version."""
    hashes = weight_hashes(registry, artifacts, version)
    write_tags.hold_back(registry, version.version, alias, hashes)


def rolled_back_as(
    registry: Registry, artifacts: Artifacts, hashes: Iterable[str | None], alias: str
) -> str | None:
    """Return the number under which some weights were rolled back from the alias, if they were."""
    known, model = set(filter(None, hashes)), registry.model()
    for weights_hash in sorted(known):
        if (number := model.held_back_as(alias, weights_hash)) is not None:
            return number
    # A rollback may have tagged the version without holding back its weights.
    for other in registry.rolled_back_from(alias):
        if known.intersection(weight_hashes(registry, artifacts, other)):
            return str(other.version)
    return None


def weight_hashes(registry: Registry, artifacts: Artifacts, version: Version) -> list[str]:
    """Return the hashes that identify a version's weights: of their bits, and of their inputs."""
    hashes = [registry.read(version.version).weights_hash]
    try:
        hashes.append(identity.of_mix(lineage.read(artifacts, version)))
    except NoAccessError:
        raise
    except InputError:  # its files are gone
        pass
    return list(dict.fromkeys(filter(None, hashes)))
