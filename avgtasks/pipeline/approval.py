"""A person's answer to a request for approval. Call this under the model's lock.

The request is an event on the version's record, so the answer needs neither the recipe nor a run.
"""

import dataclasses
import shlex

from avgtasks.errors import InputError
from avgtasks.pipeline import aliases
from avgtasks.pipeline.session import Session
from avgtasks.records import Verdict, Version
from avgtasks.tracking import write_tags
from avgtasks.tracking.read_tags import Event
from avgtasks.tracking.registry import Registry


def how_to_answer(version: Version, alias: str) -> str:
    """Return the lines that give the two commands."""
    arguments = shlex.join([version.name, "--version", str(version.version), "--alias", alias])
    return f"To approve: `avgtasks approve {arguments}`\nTo refuse: `avgtasks refuse {arguments}`"


def approve(session: Session, version: Version, alias: str, by: str) -> Verdict:
    """Give the alias to a version that waits for it. Raise if the request no longer holds."""
    registry, number = Registry(session.connection, version.name), version.version
    request = open_request(registry, version, alias)
    holder, required = registry.holder(alias), (alias, request.from_alias)
    if clause := aliases.why_not_eligible(registry, session.artifacts, version, required):
        raise InputError(
            f"Version {number} of {version.name} cannot be approved: {clause}. Only "
            f"`avgtasks promote` can give it {alias}."
        )
    if holder not in (request.holder, number):
        raise InputError(
            f"{version.name}@{alias} has moved since version {number} was judged. Run the recipe "
            "again, or use `avgtasks promote`, to judge it against today's holder."
        )
    if holder != number:
        aliases.move(registry, session.artifacts, version, alias, holder)
    reason = f"Version {number} of {version.name} is now {alias}, approved by {by}."
    answer = dataclasses.replace(request, event="approval", promoted=True, reason=reason, by=by)
    return _record(session, version, answer)


def refuse(session: Session, version: Version, alias: str, by: str) -> Verdict:
    """Keep the alias from a version that waits for it, and from its weights, for good."""
    registry = Registry(session.connection, version.name)
    request = open_request(registry, version, alias)
    aliases.hold_back(registry, session.artifacts, version, alias, is_refused=True)
    reason = f"Version {version.version} of {version.name} was refused for {alias} by {by}."
    return _record(
        session, version, dataclasses.replace(request, event="refusal", reason=reason, by=by)
    )


def open_request(registry: Registry, version: Version, alias: str) -> Event:
    """Return a version's request for approval. Raise if it has none for this alias."""
    record = registry.read(version.version)
    if request := record.open_request(alias):
        return request
    latest = record.latest_verdict(alias) or next(reversed(record.own_events), None)
    raise InputError(
        f"Version {version.version} of {version.name} does not wait for approval as {alias}. "
        + (latest.reason.partition("\n")[0] if latest else "Check the number and --alias.")
    )


def _record(session: Session, version: Version, answer: Event) -> Verdict:
    """Make an answer the version's verdict."""
    registry = Registry(session.connection, version.name)
    answer, verdict = (
        dataclasses.replace(answer, final=True),
        Verdict(answer.promoted, answer.reason),
    )
    write_tags.append_event(registry, version.version, answer, stands=True)
    aliases.show_outcome(registry, version, verdict.outcome(answer.alias))
    return verdict
