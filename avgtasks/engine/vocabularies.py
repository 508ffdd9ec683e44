"""The token that each row stands for, from the files that tokenizers keep it in."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from avgtasks.formats.checkpoint import Opener
from avgtasks.formats.sections import words

Rows = dict[int, str]
_ROW_WORDS = set(
    "names class classes classnames category categories label labels vocab vocabulary token "
    "tokens word words char chars alphabet tag itos stoi".split()
)
_LABEL_WORDS = set("names class classes classnames category categories label labels tag".split())
_TABLE_WORDS = set(
    "to id ids idx index indices map mapping list dict src tgt source target".split()
)
_LENGTH_DELIMITED, _VARINT = 2, 0
_FIXED_BYTES = {1: 8, 5: 4}


def names_rows(name: str) -> bool:
    """Whether an entry or a file is called a table of names, like `classes` or `word2idx`."""
    found = words(name)
    return bool(found & _ROW_WORDS) and found <= _ROW_WORDS | _TABLE_WORDS


def names_labels(path: str) -> bool:
    """Whether a file is called a table of a task's classes, rather than of tokens."""
    return bool(words(posixpath.basename(path)) & _LABEL_WORDS)


def rows_of(table: Any) -> Rows:
    """The name of each row, from a list of names, or a mapping in either direction."""
    if isinstance(table, list | tuple):
        return {row: name for row, name in enumerate(table) if isinstance(name, str)}
    if not isinstance(table, Mapping):
        return {}
    # An id may be written as text. Where the keys are such too, they are the ids.
    has_text_ids = all(str(row).isdecimal() for row in table.values()) and not all(
        str(name).isdecimal() for name in table
    )
    if has_text_ids or all(type(row) is int for row in table.values()):
        return {int(row): str(name) for name, row in table.items()}
    return {
        int(row): name for row, name in table.items() if str(row).isdecimal() and type(name) is str
    }


def _tokenizer(data: bytes) -> Rows:
    document = json.loads(data)
    vocabulary = (document.get("model") or {}).get("vocab")
    if isinstance(vocabulary, list):  # Unigram has a score beside each token
        vocabulary = [token for token, _ in vocabulary]
    added = document.get("added_tokens") or ()
    return rows_of(vocabulary) | {int(token["id"]): token["content"] for token in added}


def _tokenizer_config(data: bytes) -> Rows:
    added = json.loads(data).get("added_tokens_decoder") or {}
    return {int(row): token["content"] for row, token in added.items()}


def _table(data: bytes) -> Rows:
    return rows_of(json.loads(data))


def _lines(data: bytes) -> Rows:
    return dict(enumerate(line.decode(errors="replace") for line in data.rstrip().splitlines()))


def _first_column(data: bytes) -> Rows:
    """Lines that have a count or a score after the token."""
    return {row: line.rsplit(None, 1)[0] for row, line in _lines(data).items() if line.strip()}


def _sentencepiece(data: bytes) -> Rows:
    """A protobuf whose first field repeats for each piece, and has the text as its own first."""
    return dict(enumerate(next(_first_fields(piece)).decode() for piece in _first_fields(data)))


def _first_fields(message: bytes) -> Iterator[bytes]:
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = message[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number does not end")

    while position < len(message):
        field, kind = divmod(varint(), 8)
        if kind == _VARINT:
            varint()
            continue
        length = varint() if kind == _LENGTH_DELIMITED else _FIXED_BYTES[kind]
        if field == 1:
            yield message[position : position + length]
        position += length


def reader_for(name: str) -> Callable[[bytes], Rows] | None:
    """What parses a file of this name, if it may hold tokens or class names."""
    stem, suffix = posixpath.splitext(name)
    if name == "tokenizer.json":
        return _tokenizer
    if name == "tokenizer_config.json":
        return _tokenizer_config
    if suffix in (".model", ".spm", ".tiktoken"):
        return _first_column if suffix == ".tiktoken" else _sentencepiece
    if suffix == ".txt" and stem.startswith("dict"):
        return _first_column
    lists = ("vocab", "tokens", "units", "labels", "classes", "class_names", "label_encoder")
    if stem.endswith((*lists, "id2label", "label2id")) or names_rows(stem):
        return {".json": _table, ".txt": _lines}.get(suffix)
    return None


def files_by_folder(sidecars: Mapping[str, Opener]) -> dict[str, dict[str, Opener]]:
    """The files that may name rows. Those in one folder describe one tokenizer together."""
    found: dict[str, dict[str, Opener]] = defaultdict(dict)
    for path in sorted(sidecars):
        folder, name = posixpath.split(path)
        if reader_for(name):
            found[folder][name] = sidecars[path]
    return found
