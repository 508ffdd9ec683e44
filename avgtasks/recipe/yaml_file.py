"""Reading and writing a recipe's YAML.

Values stay text until the recipe's own types read them. Only `args`, whose types are unknown, get
theirs from how they are written: `1e-3` is a number, and `10:20` and `007` are not.
"""

import math
import re
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml

from avgtasks.errors import InputError
from avgtasks.utils import limits

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_MOST_VALUES = 100_000  # aliases can multiply a small file without end

_STANDARD_TAG = "tag:yaml.org,2002:"
_BOOL, _FLOAT, _INT, _MERGE, _NULL, _STR = (
    _STANDARD_TAG + name for name in ("bool", "float", "int", "merge", "null", "str")
)
_KINDS = {_BOOL: "true or false", _FLOAT: "a number", _INT: "a whole number"}
_DECIMAL_INT = re.compile(r"[-+]?(0|[1-9](_?[0-9])*)")
_DECIMAL_FLOAT = re.compile(
    r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[0-9]+e[-+]?[0-9]+)", re.IGNORECASE
)


def read(path: Path) -> Any:
    """Return a file's document as dicts, lists and scalars, or None if it is empty."""
    text = _read_text(path).replace("\xa0", " ")  # web pages indent with no-break spaces
    try:
        root = yaml.compose(text, _Loader)
        return None if root is None else _Reader(str(path)).value(root, depth=0, in_args=False)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Flatten it.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{path}, line {line} holds the unprintable character U+{error.character:04X}. "
            "Save the recipe as plain text in UTF-8."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise InputError(
            f"{path}{where} is not valid YAML: {getattr(error, 'problem', None) or error}. Indent "
            "with spaces, and put single quotes around a value that has *, \\ or a final colon."
        ) from None


def argument(text: str) -> Any:
    """Return the number, boolean, list or mapping that some text spells, or else that text."""
    try:
        root = yaml.compose(text, _Loader)
        value = text if root is None else _Reader("a value").value(root, depth=0, in_args=True)
    except (yaml.YAMLError, InputError, RecursionError):
        return text
    return text if isinstance(value, str) else value


def dump(document: dict[str, Any]) -> str:
    """Write JSON values as YAML that `read` and PyYAML both read back the same.

    The text is ASCII, so neither a file's encoding nor `read`'s leniency about no-break spaces can
    change a value.
    """
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=math.inf)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limits.RECIPE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    limits.check(str(path), "the size of the recipe", len(data), limits.RECIPE_BYTES)
    # Sampling nothing leaves the choice to the byte-order mark and to what decodes. A sample of
    # symbols or comment art would count as a mess, and be refused or taken for another encoding.
    match = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8."
        )
    return str(match)


def _decimal_tag(text: str) -> str | None:
    """Return the tag of a number in decimal notation, or None for any other text."""
    if _DECIMAL_INT.fullmatch(text):
        return _INT
    if _DECIMAL_FLOAT.fullmatch(text):
        return _FLOAT
    return None


class _Loader(yaml.SafeLoader):
    """A YAML loader that takes only decimal notation for a number, unless a tag says otherwise."""

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        written_tag = self.peek_event().tag  # type: ignore[no-untyped-call]
        node = super().compose_scalar_node(anchor)
        is_bare = written_tag is None and node.style is None  # it has neither a tag nor quotes
        if written_tag == "!":  # YAML's short way to say text
            node.tag = _STR
        elif is_bare and node.tag in (_INT, _FLOAT, _STR):
            node.tag = _decimal_tag(node.value) or _STR
        return node


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that also quotes text which only `_Loader` takes for a number, like 12e45."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar(_STR, text, style="'" if _decimal_tag(text) else None)


_Dumper.add_representer(str, _Dumper.represent_text)


class _Reader:
    """A converter of one file's YAML nodes to values, which limits their number and depth."""

    def __init__(self, file_name: str) -> None:
        self._file_name = file_name
        self._count = 0
        self._constructor = yaml.constructor.SafeConstructor()

    def value(self, node: yaml.Node, depth: int, in_args: bool) -> Any:
        self._count += 1
        limits.check(self._file_name, "the number of values", self._count, _MOST_VALUES)
        limits.check(self._file_name, "the depth of nesting", depth, limits.NESTING)
        if not node.tag.startswith(_STANDARD_TAG) or "python" in node.tag:
            raise self._error(node, f"the tag {node.tag} is not supported. Write a plain value")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1, in_args) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth, in_args)
        if node.tag == _NULL:
            return None
        if in_args and node.tag in _KINDS:
            return self._typed(node)
        return node.value

    def _typed(self, node: yaml.Node) -> Any:
        try:
            return self._constructor.construct_object(node)
        except (ValueError, LookupError):
            problem = f"{node.value!r:.60} is not {_KINDS[node.tag]}. Correct it, or tag it !!str"
            raise self._error(node, problem) from None

    def _mapping(self, node: yaml.Node, depth: int, in_args: bool) -> dict[str, Any]:
        written: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key is not text. Write `name: value`")
            value = self.value(child, depth + 1, in_args or key.value == "args")
            if key.tag == _MERGE:
                merged |= self._merge(key, value)
            elif key.value in written:
                raise self._error(key, f"{key.value!r} appears twice. Keep one")
            else:
                written[key.value] = value
        return merged | written

    def _merge(self, key: yaml.Node, value: Any) -> dict[str, Any]:
        """Return the keys that `<<: value` brings in. In a list, the earlier mapping wins."""
        mappings = value if isinstance(value, list) else [value]
        merged: dict[str, Any] = {}
        for mapping in reversed(mappings):
            if not isinstance(mapping, dict):
                raise self._error(
                    key, "<< merges keys and values. Write `<<: *a` or `<<: [*a, *b]`"
                )
            merged |= mapping
        return merged

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._file_name}, line {node.start_mark.line + 1}: {problem}.")
