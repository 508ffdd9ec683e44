"""Reading a version's tags into events, however incomplete the tags are."""

import json
from datetime import UTC, datetime
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion, ModelVersionTag

import avgtasks
from avgtasks.tracking.read_tags import Event, VersionRecord

CREATED = datetime(2026, 1, 2, tzinfo=UTC)
WON = {"promoted": True, "reason": "Version 2 of net is now champion.", "holder": 1}


def record(tags, source="s3://team/model", number=2):
    stored = [
        ModelVersionTag(f"avgtasks.{name}", value if isinstance(value, str) else json.dumps(value))
        for name, value in {"key": "k", **tags}.items()
    ]
    created = int(CREATED.timestamp() * 1000)
    return VersionRecord(ModelVersion("net", str(number), created, source=source, tags=stored))


def test_only_two_modules_use_the_names_of_the_registrys_tags():
    files = Path(avgtasks.__file__).parent.rglob("*.py")
    users = {path.name for path in files if "RegistryTag" in path.read_text(encoding="utf-8")}
    assert users == {"tags.py", "read_tags.py", "write_tags.py"}


def test_the_first_releases_verdict_and_rollback_become_events():
    old = record({"verdict.champion": WON, "rolled_back.champion": "1", "scores": {"loss": 0.5}})
    won, rollback = old.dated_events
    assert (won.moved_to, won.time, won.has_own_time) == (2, CREATED, False)
    assert (rollback.moved_to, rollback.stored.is_rollback) == (1, True)
    assert (old.scores_at(won.stored), old.scores_at(rollback.stored)) == ({"loss": 0.5}, {})
    assert old.is_from_first_release


def test_a_standing_verdict_counts_once_whether_or_not_it_was_appended():
    event = Event(alias="champion", time=CREATED.isoformat(), scores={"f": float("nan")}, **WON)
    killed = {"verdict.champion": event.to_json(), "build": "b"}
    finished = killed | {"history.0001": event.to_json()}
    assert len(record(killed).events) == len(record(finished).events) == 1
    assert not record(killed).is_from_first_release


def test_a_copy_has_no_past_until_it_wins_itself():
    tags = {"verdict.champion": WON, "previous.champion": "1"}
    copied, promoted = (record(tags, "models:/net/1", number) for number in (3, 2))
    assert (copied.own_events, copied.predecessor("champion")) == ([], None)
    assert (len(promoted.own_events), promoted.predecessor("champion")) == (1, 1)


def test_a_damaged_tag_breaks_only_what_needs_it():
    assert record({"scores": "{", "verdict.champion": WON}).has_final_verdict
    assert record({"history.0001": "{", "build": "b"}).build == "b"
