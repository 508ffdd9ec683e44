"""What a registered model keeps of each pruned version, so that its result is not made again."""

import dataclasses
import json
from collections.abc import Sequence

from pydantic import TypeAdapter

from avgtasks.records import Evaluation, RegisteredAverage, Selection, Version
from avgtasks.tracking import tags
from avgtasks.tracking.registry import TAG_CHARACTERS, Listed, Registry

_MOST_MARKS = 60


@dataclasses.dataclass(frozen=True)
class Pruned:
    version: int
    key: str
    # The newest last.
    marks: tuple[str, ...]
    scores: dict[str, float]
    run_id: str | None

    def as_average(self, name: str, marks: tuple[str, ...]) -> RegisteredAverage:
        """A stand-in for the result, which the later stages hand on untouched."""
        version = Version(name, self.version, False, None)
        return RegisteredAverage(
            key=self.key, selection=Selection(), best_input=None, marks=marks, version=version
        )

    def as_evaluation(self) -> Evaluation:
        return Evaluation(self.scores, None)


_PRUNED = TypeAdapter(Pruned)


def records(registry: Registry) -> list[Pruned]:
    """Oldest first. If pruning was cut off, the version of one may still be there."""
    texts = [text for tag, text in registry.model_tags().items() if tag.startswith(tags.PRUNED)]
    found = [_PRUNED.validate_python(json.loads(text)) for text in texts]
    return sorted(found, key=lambda record: record.version)


def record_of(registry: Registry, number: int) -> Pruned | None:
    """The record of a version, if pruning has deleted it."""
    record = next((each for each in records(registry) if each.version == number), None)
    return record if record and not registry.has(number) else None


def find(registry: Registry, marks: Sequence[str], key: str | None) -> Pruned | None:
    """The pruned version that these marks stand for, or that was the last to have this key."""
    for record in reversed(records(registry)):
        is_known = not set(marks).isdisjoint(record.marks)
        is_same = is_known or (record.key == key and not registry.with_tag(tags.KEY, key))
        if is_same and not registry.has(record.version):
            return record
    return None


def write(registry: Registry, listed: Listed) -> None:
    stored = json.loads(listed.tags.get(tags.SCORES, "{}"))
    scores = {
        n: score for n, score in stored.items() if not n.startswith(("best_input/", "holder/"))
    }
    marks = tuple(tags.suffixes(listed.tags, tags.mark("")))
    _store(
        registry, Pruned(listed.number, listed.tags[tags.KEY], marks, scores, listed.version.run_id)
    )


def remember(registry: Registry, record: Pruned, marks: Sequence[str]) -> None:
    if new := [mark for mark in dict.fromkeys(marks) if mark not in record.marks]:
        _store(registry, dataclasses.replace(record, marks=(*record.marks, *new)))


def _store(registry: Registry, record: Pruned) -> None:
    document = dataclasses.asdict(dataclasses.replace(record, marks=record.marks[-_MOST_MARKS:]))
    while len(text := json.dumps(document)) > TAG_CHARACTERS:
        document["scores"].popitem()
    registry.set_model_tag(tags.pruned(record.version), text)
