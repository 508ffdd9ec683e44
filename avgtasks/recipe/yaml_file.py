"""YAML as its author meant it: values stay text until the recipe's own types read them."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from avgtasks import limits
from avgtasks.errors import InputError

_MOST_VALUES = 100_000  # aliases can multiply a small file without end
_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9])*)")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[0-9]+e[-+]?[0-9]+)", re.I)
_TEXT_UNLESS_DECIMAL = (f"{_TAG}int", f"{_TAG}float", f"{_TAG}str")


def read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(limits.RECIPE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    limits.check(str(path), "the size of the recipe", len(data), limits.RECIPE_BYTES)
    try:
        text = _decode(data).replace("\xa0", " ")  # web pages indent with no-break spaces
        root = yaml.compose(text, yaml.SafeLoader)
        return None if root is None else _Reader(str(path)).value(root, 0, free_form=False)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Flatten it.") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise InputError(
            f"{path}{where} is not valid YAML: {getattr(error, 'problem', None) or error}. Indent "
            "with spaces, and put single quotes around a value that has *, \\ or a final colon."
        ) from None


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")  # what Windows editors call ANSI


class _Reader:
    def __init__(self, name: str) -> None:
        self._name, self._count = name, 0

    def value(self, node: yaml.Node, depth: int, free_form: bool) -> Any:
        self._count += 1
        limits.check(self._name, "the number of values", self._count, _MOST_VALUES)
        limits.check(self._name, "the depth of nesting", depth, limits.NESTING)
        if not node.tag.startswith(_TAG) or "python" in node.tag:
            raise self._error(node, f"the tag {node.tag} is not supported. Write a plain value")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1, free_form) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth, free_form)
        if node.tag == f"{_TAG}null":
            return None
        return _typed(node) if free_form else node.value

    def _mapping(self, node: yaml.Node, depth: int, free_form: bool) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key is not text. Write `name: value`")
            if key.value in own:
                raise self._error(key, f"{key.value!r} appears twice. Keep one")
            value = self.value(child, depth + 1, free_form or key.value == "args")
            if key.tag == f"{_TAG}merge" and isinstance(value, dict):
                merged |= value
            else:
                own[key.value] = value
        return merged | own

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._name}, line {node.start_mark.line + 1}: {problem}.")


def _typed(node: yaml.Node) -> Any:
    """An argument of a user's function. `1e-3` is a number; `10:20` and `007` are not."""
    text = node.value
    if node.tag == f"{_TAG}bool":
        return text.lower() in ("true", "yes", "on")
    if getattr(node, "style", None) is None and node.tag in _TEXT_UNLESS_DECIMAL:
        if _INTEGER.fullmatch(text):
            return int(text)
        if _FLOAT.fullmatch(text):
            return float(text)
    return text
