"""Reading and comparing vocabularies: the token or class that each row of a matrix stands for."""

import json
import posixpath
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from avgtasks.errors import InputError, listing
from avgtasks.formats.checkpoint import Checkpoint, Opener
from avgtasks.formats.sections import words
from avgtasks.storage.source import read_json
from avgtasks.utils import limits

# The token or class name that each row of an embedding or a head stands for, by its id.
Rows = dict[int, str]
# A table of names is called by at least one of these words, and otherwise only by _TABLE_WORDS.
_ROW_WORDS = set(
    "names class classes classnames category categories label labels vocab vocabulary token "
    "tokens word words char chars alphabet tag itos stoi".split()
)
_LABEL_WORDS = set("names class classes classnames category categories label labels tag".split())
_TABLE_WORDS = set(
    "to id ids idx index indices map mapping list dict src tgt source target".split()
)
_TABLE_STEMS = tuple(
    "vocab tokens units labels classes class_names label_encoder id2label label2id".split()
)
_SENTENCEPIECE_SUFFIXES = (".model", ".spm")
# A sentencepiece file is a protobuf message whose field 1 repeats for each piece. A piece is a
# message whose own field 1 is the text. So the file starts with the tag of field 1, which is 0x0a.
_PIECE_FIELD = 1
_SENTENCEPIECE_START = b"\x0a"
# Versions of transformers differ in which tokens of the vocabulary they also list in these files.
_PARTIAL_LISTS = ("tokenizer_config.json", "added_tokens.json")
# What a parser raises for a file that has the name of a vocabulary but another content.
_PARSE_ERRORS = (AttributeError, LookupError, RecursionError, RuntimeError, TypeError, ValueError)
_ROWS_SHOWN = 3


def is_name_table(name: str) -> bool:
    """Whether an entry or a file is named as a table of names, like `classes` or `word2idx`."""
    found = words(name)
    return bool(found & _ROW_WORDS) and found <= _ROW_WORDS | _TABLE_WORDS


def is_label_file(path: str) -> bool:
    """Whether a file is named as a table of a task's classes, rather than of tokens."""
    return bool(words(posixpath.basename(path)) & _LABEL_WORDS)


def rows_of(table: Any) -> Rows:
    """Return the name of each row, from a list of names or a mapping in either direction."""
    if isinstance(table, list | tuple):
        return {row: name for row, name in enumerate(table) if isinstance(name, str)}
    if not isinstance(table, Mapping):
        return {}
    # An id may be written as text. If both sides look like ids, the one with real integers wins,
    # and otherwise the keys do.
    values_are_integers = all(type(value) is int for value in table.values())
    values_look_like_ids = all(str(value).isdecimal() for value in table.values())
    keys_look_like_ids = all(str(key).isdecimal() for key in table)
    if values_are_integers or (values_look_like_ids and not keys_look_like_ids):
        return {int(row): str(name) for name, row in table.items()}
    return {
        int(row): name for row, name in table.items() if str(row).isdecimal() and type(name) is str
    }


class RowDifference(NamedTuple):
    """How two tables of tokens or classes differ."""

    text: str
    # Whether a name has another id, so that a mean would mix rows that mean different things.
    is_moved: bool = False
    sizes_differ: bool = False


def row_difference(theirs: Rows, ours: Rows, *, shared_only: bool = False) -> RowDifference | None:
    """Describe the first few rows whose names differ, or return None if there are none.

    With `shared_only`, a row that only one side has is no difference, unless its name has moved.
    """
    rows = theirs.keys() & ours.keys() if shared_only else theirs.keys() | ours.keys()
    differing = sorted(row for row in rows if theirs.get(row) != ours.get(row))
    # A name such as "N/A" may have several rows, so it has moved only if it keeps none of them.
    kept_names = {name for row, name in ours.items() if theirs.get(row) == name}
    moved_names = (set(theirs.values()) & set(ours.values())) - kept_names
    moved = sorted(row for row, name in theirs.items() if name in moved_names)

    def name(table: Rows, row: int) -> str:
        return reprlib.repr(table[row]) if row in table else "unused"

    shown = [
        f"id {row} is {name(theirs, row)} instead of {name(ours, row)}"
        for row in moved or differing
    ]
    if not shown:
        return None
    return RowDifference(listing(shown, _ROWS_SHOWN), bool(moved), len(theirs) != len(ours))


def chat_template(files: Mapping[str, Opener]) -> object:
    """Return a checkpoint's chat template, from whichever file has it, or None."""
    if "chat_template.jinja" in files:
        return _read_files({"": files["chat_template.jinja"]})[""].decode(errors="replace")
    for name in files.keys() & {"chat_template.json", "tokenizer_config.json"}:
        with suppress(InputError, *_PARSE_ERRORS):  # the file is only copied
            if template := read_json(files[name]()).get("chat_template"):
                return template
    return None


def _parse_tokenizer_json(data: bytes) -> Rows:
    document = json.loads(data)
    vocabulary = (document.get("model") or {}).get("vocab")
    if isinstance(vocabulary, list):  # Unigram has a score beside each token
        vocabulary = [token for token, _ in vocabulary]
    added = document.get("added_tokens") or ()
    return rows_of(vocabulary) | {int(token["id"]): token["content"] for token in added}


def _parse_tokenizer_config(data: bytes) -> Rows:
    added = json.loads(data).get("added_tokens_decoder") or {}
    return {int(row): token["content"] for row, token in added.items()}


def _parse_json_table(data: bytes) -> Rows:
    return rows_of(json.loads(data))


def _parse_lines(data: bytes) -> Rows:
    """Parse a name on each line. Some tools repeat the line's number after it."""
    lines = enumerate(data.decode(errors="replace").rstrip().split("\n"))
    return {row: line.rstrip("\r").removesuffix(f" {row}") for row, line in lines}


def _parse_first_column(data: bytes) -> Rows:
    """Parse lines that have a count or a score after the token."""
    return {
        row: line.rsplit(None, 1)[0] for row, line in _parse_lines(data).items() if line.strip()
    }


def _parse_sentencepiece(data: bytes) -> Rows:
    """Return the pieces, or none if the file is damaged or protobuf is not installed."""
    if not data.startswith(_SENTENCEPIECE_START):
        return {}
    try:  # protobuf comes with MLflow, which a bare GPU box lacks
        from google.protobuf.empty_pb2 import Empty
        from google.protobuf.message import DecodeError
        from google.protobuf.unknown_fields import UnknownFieldSet
    except ImportError:
        return {}

    def piece_fields(message: bytes) -> list[bytes]:
        # Parsed as Empty, every field is an unknown one. So sentencepiece's schema is not needed.
        fields = UnknownFieldSet(Empty.FromString(message))
        return [field.data for field in fields if field.field_number == _PIECE_FIELD]

    try:
        return {
            row: piece_fields(piece)[0].decode() for row, piece in enumerate(piece_fields(data))
        }
    except DecodeError:
        return {}


def _parser_for(name: str) -> Callable[[bytes], Rows] | None:
    """Return the parser for a file of this name, or None if it holds no tokens or class names."""
    stem, suffix = posixpath.splitext(name)
    if name == "tokenizer.json":
        return _parse_tokenizer_json
    if name == "tokenizer_config.json":
        return _parse_tokenizer_config
    if suffix in _SENTENCEPIECE_SUFFIXES:
        return _parse_sentencepiece
    is_fairseq_dictionary = suffix == ".txt" and stem.startswith("dict")
    if suffix == ".tiktoken" or is_fairseq_dictionary:
        return _parse_first_column
    if suffix == ".names":
        return _parse_lines
    if stem.endswith(_TABLE_STEMS) or is_name_table(stem):
        return {".json": _parse_json_table, ".txt": _parse_lines}.get(suffix)
    return None


def _parse_all(files: Mapping[str, bytes]) -> dict[str, Rows]:
    """Return the rows of each file that turns out to have some."""
    tables = {}
    for name, data in files.items():
        parse = _parser_for(name)
        with suppress(*_PARSE_ERRORS):
            if parse and (rows := parse(data)):
                tables[name] = rows
    return tables


def _files_by_folder(files: Mapping[str, Opener]) -> dict[str, dict[str, Opener]]:
    """Return the files that may name rows. Those in one folder describe one tokenizer together."""
    found: dict[str, dict[str, Opener]] = defaultdict(dict)
    for path in sorted(files):
        folder, name = posixpath.split(path)
        if _parser_for(name):
            found[folder][name] = files[path]
    return found


def _read_files(files: Mapping[str, Opener]) -> dict[str, bytes]:
    """Read the files. One that is too large to be a vocabulary counts as empty."""
    contents = {}
    for name, open_file in files.items():
        source = open_file()
        is_small = source.size <= limits.METADATA_BYTES
        contents[name] = source.read(0, source.size) if is_small else b""
    return contents


class Vocabularies:
    """The vocabularies among one checkpoint's files, which those of others are compared with."""

    def __init__(self, files: Mapping[str, Opener]) -> None:
        self._folders = _files_by_folder(files)
        self._contents: dict[str, dict[str, bytes]] = {}

    def differences(self, other_files: Mapping[str, Opener]) -> Iterator[tuple[str, RowDifference]]:
        """Yield a file's path and how it differs, for each folder with another vocabulary."""
        for folder, theirs in _files_by_folder(other_files).items():
            if folder not in self._folders:
                continue
            if folder not in self._contents:
                self._contents[folder] = _read_files(self._folders[folder])
            if found := _first_difference(_read_files(theirs), self._contents[folder]):
                name, difference = found
                yield posixpath.join(folder, name), difference


def _tokenizer_files(files: Mapping[str, Opener]) -> dict[str, Opener]:
    return {path: file for path, file in files.items() if not is_label_file(path)}


def token_difference(
    model: Checkpoint, files: Mapping[str, Opener]
) -> tuple[str, RowDifference] | None:
    """Return a tokenizer file in which a model differs from another's files, and how; or None.

    Class labels are not compared, since a fine-tune may have its own.
    """
    theirs = _tokenizer_files(model.sidecars)
    return next(Vocabularies(_tokenizer_files(files)).differences(theirs), None)


def tokens_in(files: Mapping[str, Opener]) -> Rows:
    """Return the tokens of the tokenizer in a model's top folder, by their ids."""
    top = _files_by_folder(_tokenizer_files(files)).get("", {})
    return _combined(_parse_all(_read_files(top)))


def special_id(files: Mapping[str, Opener], role: str) -> int | None:
    """Return the id of a tokenizer's `eos_token` or the like, or None if its files do not say."""
    if "tokenizer_config.json" not in files:
        return None
    token = read_json(files["tokenizer_config.json"]()).get(role)
    token = token.get("content") if isinstance(token, dict) else token
    return next((row for row, name in tokens_in(files).items() if name == token), None)


def _first_difference(
    theirs: Mapping[str, bytes], ours: Mapping[str, bytes]
) -> tuple[str, RowDifference] | None:
    """Return the first file in which two tokenizers differ, and how; or None."""
    if theirs == ours:  # the usual case, which needs no parsing
        return None
    their_tables, our_tables = _parse_all(theirs), _parse_all(ours)
    compared = [name for name in our_tables if name in their_tables]
    for name in compared:
        is_partial = name in _PARTIAL_LISTS
        if found := row_difference(their_tables[name], our_tables[name], shared_only=is_partial):
            return name, found

    # One tokenizer may be saved in different files on the two sides.
    if found := row_difference(_combined(their_tables), _combined(our_tables), shared_only=True):
        return listing(our_tables), found

    # Sentencepiece files whose pieces could not be read are equal only if their bytes are.
    for name in ours:
        if name in compared or name not in theirs or theirs[name] == ours[name]:
            continue
        if _is_sentencepiece(name, theirs[name]) or _is_sentencepiece(name, ours[name]):
            reason = "compared because protobuf is not installed, or a file is damaged"
            return name, RowDifference(f"the bytes ({reason}) are not the same")
    return None


def _is_sentencepiece(name: str, data: bytes) -> bool:
    return name.endswith(_SENTENCEPIECE_SUFFIXES) and data.startswith(_SENTENCEPIECE_START)


def _combined(tables: Mapping[str, Rows]) -> Rows:
    """Return one tokenizer's rows from all its files. Added tokens and tokenizer.json prevail."""
    combined: Rows = {}
    for name in sorted(tables, key=lambda name: (name == "tokenizer.json", "added" in name)):
        # A tokenizer may put its special tokens before these files' rows, which shifts their ids.
        may_be_shifted = name.endswith((*_SENTENCEPIECE_SUFFIXES, ".tiktoken"))
        if not may_be_shifted and not name.startswith("dict"):
            combined |= tables[name]
    return combined
