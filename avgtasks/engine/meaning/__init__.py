"""Comparing what travels with the weights: equal shapes do not make rows mean the same."""

import posixpath
import reprlib
from collections.abc import Iterator, Mapping, Sequence

from avgtasks.engine.meaning import settings, vocabularies
from avgtasks.engine.meaning.settings import Description
from avgtasks.engine.meaning.vocabularies import Rows
from avgtasks.errors import listing
from avgtasks.formats.checkpoint import Checkpoint, Opener
from avgtasks.utils import limits

_ROWS_SHOWN = 3
_UNPARSED = (AttributeError, LookupError, RecursionError, RuntimeError, TypeError, ValueError)


def differences(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """Notices about tokens, class names and settings that are not those of the newest input."""
    *older, newest = checkpoints
    ours, tokenizers = settings.describe(newest), _Tokenizers(newest.sidecars)
    # By subject: the inputs that differ from the newest, each with what it has instead.
    rows: dict[str, dict[str, str]] = {}
    values: dict[str, str] = {}
    for other in older:
        theirs = settings.describe(other)
        found = {
            f"tokens or labels ({path})": difference
            for path, difference in tokenizers.differences(other.sidecars)
        }
        for path in [path for path in ours if path in theirs]:
            place = f"{path}: " if path else ""
            for key, difference in _name_differences(theirs[path], ours[path]):
                found[f"class or token names ({place}{key})"] = difference
            for key, own, newest_value in _setting_differences(theirs[path], ours[path]):
                values.setdefault(
                    place + key, f"{own} in {other.name}, {newest_value} in the newest"
                )
        for subject, difference in found.items():
            rows.setdefault(subject, {})[other.name] = difference
    notices = [_rows_notice(subject, by_input) for subject, by_input in rows.items()]
    if values:
        shown = listing((f"{key} ({both})" for key, both in sorted(values.items())), 12)
        notices.append(f"The configs differ in {shown}; the newest's is kept.")
    return notices


def token_difference(model: Checkpoint, base: Checkpoint) -> tuple[str, str] | None:
    """A tokenizer's file in which a model differs from its base, and how. Labels may differ."""

    def tokenizer_files(checkpoint: Checkpoint) -> dict[str, Opener]:
        files = checkpoint.sidecars.items()
        return {path: file for path, file in files if not vocabularies.names_labels(path)}

    return next(_Tokenizers(tokenizer_files(base)).differences(tokenizer_files(model)), None)


def _rows_notice(subject: str, by_input: Mapping[str, str]) -> str:
    name, difference = next(iter(by_input.items()))
    first = f"In {name}, " if len(by_input) > 1 else "There, "
    return (
        f"The {subject} of {listing(by_input, 3)} are not the newest's. {first}{difference}. Rows "
        "with different meanings are mixed, which spoils them. Unless they were only renamed, "
        "leave out what differs, or put its rows in the newest's order first."
    )


def _row_difference(theirs: Rows, ours: Rows, *, shared_only: bool = False) -> str | None:
    """The first few rows that have other names, or None if there are none."""
    rows = theirs.keys() & ours.keys() if shared_only else theirs.keys() | ours.keys()
    differing = sorted(row for row in rows if theirs.get(row) != ours.get(row))

    def name(table: Rows, row: int) -> str:
        return reprlib.repr(table[row]) if row in table else "unused"

    shown = (f"id {row} is {name(theirs, row)} instead of {name(ours, row)}" for row in differing)
    return listing(shown, _ROWS_SHOWN) if differing else None


def _name_differences(theirs: Description, ours: Description) -> Iterator[tuple[str, str]]:
    said = set()  # `id2label` and `label2id` say the same
    for key in [key for key in ours.names if key in theirs.names]:
        difference = _row_difference(theirs.names[key], ours.names[key])
        if difference and difference not in said:
            said.add(difference)
            yield key, difference


def _setting_differences(theirs: Description, ours: Description) -> Iterator[tuple[str, str, str]]:
    """Each key whose values differ, with both as text. A missing key counts as None."""
    keys = theirs.settings.keys() & ours.settings.keys()
    if keys and theirs.versions == ours.versions:
        keys = theirs.settings.keys() | ours.settings.keys()
    for key in keys:
        if (own := theirs.settings.get(key)) != (newest := ours.settings.get(key)):
            yield key, reprlib.repr(own), reprlib.repr(newest)


class _Tokenizers:
    """The newest input's vocabularies. A file is parsed only if another input's bytes differ."""

    def __init__(self, newest: Mapping[str, Opener]) -> None:
        self._folders = vocabularies.files_by_folder(newest)
        self._bytes: dict[Opener, bytes] = {}

    def differences(self, other: Mapping[str, Opener]) -> Iterator[tuple[str, str]]:
        """For each folder whose vocabulary is not the newest's, a file and the difference."""
        for folder, files in vocabularies.files_by_folder(other).items():
            if folder in self._folders and (found := self._compare(files, self._folders[folder])):
                name, difference = found
                yield posixpath.join(folder, name), difference

    def _compare(
        self, theirs: Mapping[str, Opener], ours: Mapping[str, Opener]
    ) -> tuple[str, str] | None:
        """The first file that shows a difference, and that difference."""
        own = {name: _read(opener) for name, opener in theirs.items()}
        for opener in set(ours.values()) - self._bytes.keys():
            self._bytes[opener] = _read(opener)
        newest = {name: self._bytes[opener] for name, opener in ours.items()}
        if own == newest:
            return None
        tables = [{name: _parse(name, data) for name, data in f.items()} for f in (own, newest)]
        a, b = ({name: rows for name, rows in found.items() if rows} for found in tables)
        for name in [name for name in b if name in a]:
            # Versions of transformers differ in which tokens of the vocabulary they also list here.
            is_partial = name in ("tokenizer_config.json", "added_tokens.json")
            if difference := _row_difference(a[name], b[name], shared_only=is_partial):
                return name, difference
        # One tokenizer may be saved in different files.
        difference = _row_difference(_merged(a), _merged(b), shared_only=True)
        return (listing(b), difference) if difference else None


def _read(opener: Opener) -> bytes:
    source = opener()
    return source.read(0, source.size) if source.size <= limits.METADATA_BYTES else b""


def _parse(name: str, data: bytes) -> Rows:
    """A file's rows; none if it only has the name of such a file."""
    reader = vocabularies.reader_for(name)
    try:
        return reader(data) if reader else {}
    except (StopIteration, *_UNPARSED):
        return {}


def _merged(tables: Mapping[str, Rows]) -> Rows:
    """One tokenizer's rows. Some tokenizers shift sentencepiece's ids, so those do not count."""
    merged: Rows = {}
    for name in sorted(tables, key=lambda name: (name == "tokenizer.json", "added" in name)):
        if not name.endswith((".model", ".spm", ".tiktoken")) and not name.startswith("dict"):
            merged |= tables[name]
    return merged
