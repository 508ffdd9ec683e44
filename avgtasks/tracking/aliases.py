"""Moving an alias, and giving it back."""

from avgtasks import identity
from avgtasks.errors import InputError
from avgtasks.records import Version
from avgtasks.storage.failures import NoAccessError
from avgtasks.tracking import lineage, tags, verdicts
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.registry import Registry


def move(
    registry: Registry, artifacts: Artifacts, version: Version, alias: str, previous: int | None
) -> None:
    """Give a version the alias. That lifts any rollback of its weights."""
    number = version.version
    # Written first: a kill in between must not leave a holder that cannot be rolled back.
    registry.set_tag(number, tags.previous(alias), str(previous or "none"))
    if tags.rolled_back(alias) in registry.tags_of(number):
        registry.delete_tag(number, tags.rolled_back(alias))
    for tag in _holds(registry, artifacts, version, alias) & registry.model_tags().keys():
        registry.delete_model_tag(tag)
    registry.set_alias(alias, number)


def roll_back(registry: Registry, artifacts: Artifacts, alias: str) -> tuple[int, int]:
    """Give the alias back to its previous holder. Returns the old and the new holder."""
    name = registry.name
    if (current := registry.holder(alias)) is None:
        raise InputError(f"There is no {name}@{alias}. Check the model's name and the alias.")
    previous = registry.tags_of(current).get(tags.previous(alias), "")
    if not previous.isdigit():
        raise InputError(
            f"Version {current} of {name} has no recorded predecessor as {alias}: it was the "
            "first, or avgtasks did not promote it. Set the alias in MLflow instead."
        )
    registry.version(int(previous))  # it may have been deleted since
    registry.set_tag(current, tags.rolled_back(alias), previous)
    registry.set_alias(alias, int(previous))
    # After the move, which must not wait for the artifact store.
    reason = f"Version {current} of {name} was rolled back: {alias} is version {previous} again."
    entry = verdicts.Entry(
        event="rollback", alias=alias, promoted=False, reason=reason, holder=int(previous)
    )
    verdicts.record(registry, current, entry, None, stands=False)
    for tag in _holds(registry, artifacts, registry.version(current), alias):
        registry.set_model_tag(tag, str(current))
    return current, int(previous)


def rolled_back_as(
    registry: Registry, artifacts: Artifacts, version: Version, alias: str
) -> str | None:
    """The number under which a version's weights were rolled back from the alias, if they were."""
    holds, held = _holds(registry, artifacts, version, alias), registry.model_tags()
    if found := holds & held.keys():
        return held[min(found)]
    # The first release marked only the version itself, and so does a rollback that is killed.
    for other in registry.with_tag(tags.rolled_back(alias)):
        if holds & _holds(registry, artifacts, other, alias):
            return str(other.version)
    return None


def _holds(registry: Registry, artifacts: Artifacts, version: Version, alias: str) -> set[str]:
    """The tags that hold back a version's weights: by their bits, and by their inputs."""
    hashes = [registry.tags_of(version.version).get(tags.WEIGHTS)]
    try:
        hashes.append(identity.of_mix(lineage.read(artifacts, version)))
    except InputError as error:
        if isinstance(error, NoAccessError):  # otherwise its files are gone
            raise
    return {tags.held_back(alias, found) for found in hashes if found}
