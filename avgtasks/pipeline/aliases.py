"""Moving an alias, and giving it back."""

from collections.abc import Iterable

from avgtasks.errors import InputError
from avgtasks.pipeline import identity
from avgtasks.records import Version
from avgtasks.storage.failures import NoAccessError
from avgtasks.tracking import history, lineage, tags, verdicts
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.registry import Registry


def move(
    registry: Registry, artifacts: Artifacts, version: Version, alias: str, previous: int | None
) -> None:
    """Give a version the alias. That lifts any rollback of its weights."""
    number = version.version
    # Written first: a kill in between must not leave a holder that cannot be rolled back.
    registry.set_tag(number, tags.previous(alias), str(previous or "none"))
    if previous and tags.rolled_back(alias) in registry.tags_of(previous):
        # A person has given it the alias back in MLflow, so the next rollback must not skip it.
        hold_back(registry, artifacts, registry.version(previous), alias)
        registry.delete_tag(previous, tags.rolled_back(alias))
    if tags.rolled_back(alias) in registry.tags_of(number):
        registry.delete_tag(number, tags.rolled_back(alias))
    holds = _holds(weight_hashes(registry, artifacts, version), alias)
    for tag in holds & registry.model_tags().keys():
        registry.delete_model_tag(tag)
    registry.set_alias(alias, number)


def roll_back(registry: Registry, artifacts: Artifacts, alias: str) -> tuple[int, int]:
    """Give the alias back to its previous holder. Returns the old and the new holder."""
    name = registry.name
    if (current := registry.holder(alias)) is None:
        raise InputError(f"There is no {name}@{alias}. Check the model's name and the alias.")
    previous = next(history.rollback_order(registry, registry.listing(), alias, current), None)
    if previous is None:
        raise InputError(
            f"Version {current} of {name} has no recorded predecessor as {alias}: it was the "
            "first, those before it were rolled back, or avgtasks did not promote it. Set the "
            "alias in MLflow instead."
        )
    version = registry.version(current)
    registry.version(previous)  # it may have been deleted since
    registry.set_tag(current, tags.rolled_back(alias), str(previous))
    registry.set_alias(alias, previous)
    # After the move, which must not wait for the artifact store.
    entry = verdicts.rollback_entry(version, alias, previous)
    verdicts.record(registry, current, entry, None, stands=False)
    hold_back(registry, artifacts, version, alias)
    return current, previous


def hold_back(registry: Registry, artifacts: Artifacts, version: Version, alias: str) -> None:
    """Keep the gate from giving the alias to these weights again, under any version."""
    for tag in _holds(weight_hashes(registry, artifacts, version), alias):
        registry.set_model_tag(tag, str(version.version))


def rolled_back_as(
    registry: Registry, artifacts: Artifacts, hashes: Iterable[str | None], alias: str
) -> str | None:
    """The number under which some weights were rolled back from the alias, if they were."""
    holds, held = _holds(hashes, alias), registry.model_tags()
    if found := holds & held.keys():
        return held[min(found)]
    # The first release marked only the version itself, and so does a rollback that is killed.
    for other in registry.with_tag(tags.rolled_back(alias)):
        if holds & _holds(weight_hashes(registry, artifacts, other), alias):
            return str(other.version)
    return None


def weight_hashes(registry: Registry, artifacts: Artifacts, version: Version) -> list[str | None]:
    """What stands for a version's weights: the hash of their bits, and that of their inputs."""
    hashes = [registry.tags_of(version.version).get(tags.WEIGHTS)]
    try:
        hashes.append(identity.of_mix(lineage.read(artifacts, version)))
    except InputError as error:
        if isinstance(error, NoAccessError):  # otherwise its files are gone
            raise
    return hashes


def _holds(hashes: Iterable[str | None], alias: str) -> set[str]:
    return {tags.held_back(alias, found) for found in hashes if found}
