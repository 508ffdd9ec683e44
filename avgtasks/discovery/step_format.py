"""`step_format`, a pattern that says which paths are the series and where their step is.

`StepFormat` applies one, and `format_for` writes one that an error can offer.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from avgtasks.discovery.names import ANY_STEP, ONE_DAY, Label, NumberStyle, parse
from avgtasks.settings.options import check_step_format

# A placeholder such as `{step}` or `{step:02d}`, or else one character.
_TOKEN = re.compile(r"\{\w*(?::[^{}]*)?\}|.", re.S)
_NUMBER = r"\d+(?:\.\d+)?"
_WILDCARDS = {"*": "[^/]*?", "?": "[^/]"}


class StepSpan(NamedTuple):
    """The characters of a path that are its step."""

    path: str
    start: int
    end: int

    @property
    def before(self) -> str:
        return self.path[: self.start]

    @property
    def after(self) -> str:
        return self.path[self.end :]


class StepFormat:
    """A pattern for the end of a path, or for all of it if it starts with `./` or `/`."""

    def __init__(self, text: str) -> None:
        self.text = check_step_format(text)
        start = "^" if text.startswith(("./", "/")) else "(?:^|/)"
        tokens = _TOKEN.findall(text.removeprefix("./").rstrip("/"))
        self._pattern = re.compile(start + "".join(map(_as_regex, tokens)) + r"\Z", re.ASCII)

    def find(self, path: str) -> StepSpan | None:
        """Return where a path has its step, or None if the path does not match."""
        match = self._pattern.search(path.removeprefix("./").rstrip("/"))
        if not match:
            return None
        offset = len("./") if path.startswith("./") else 0
        return StepSpan(path, offset + match.start("step"), offset + match.end("step"))


def _as_regex(token: str) -> str:
    if token[1:-1].partition(":")[0] == "step":
        return rf"(?<!\d)(?P<step>{ANY_STEP})(?!\d)"
    if len(token) > 1:  # another placeholder, such as {loss}
        return rf"-?{_NUMBER}(?:e-\d+)?"
    return _WILDCARDS.get(token) or re.escape(token)


def steps_at(spans: Sequence[StepSpan]) -> list[int]:
    """Return the number in each span. Dates are YYYYMMDD, and then hhmmss if any has a time."""
    style = NumberStyle(thousands=True)
    numbers = [parse(span.path[span.start : span.end], style).numbers[0] for span in spans]
    are_days = all(number.label is Label.DATE and number.value % ONE_DAY == 0 for number in numbers)
    return [int(number.value) // (ONE_DAY if are_days else 1) for number in numbers]


def format_for(wanted: Sequence[StepSpan], paths: Sequence[str]) -> str | None:
    """Return the shortest format that finds these spans, and none of the other paths.

    If every format also matches an unwanted path, return the strictest.
    """
    wanted_paths = {span.path for span in wanted}
    strictest = None
    for text in _candidate_formats(wanted):
        step_format = StepFormat(text)
        if all(step_format.find(span.path) == span for span in wanted):
            if not any(step_format.find(path) for path in paths if path not in wanted_paths):
                return text
            strictest = text
    return strictest


def formats_by_number(paths: Sequence[str]) -> list[str | None]:
    """Return a format for each whole number that differs among the commonest kind of paths."""
    numbers_by_kind = defaultdict(list)
    for path in paths:
        numbers_by_kind[re.sub(_NUMBER, "0", path)].append(list(re.finditer(_NUMBER, path)))
    formats = []
    for column in zip(*max(numbers_by_kind.values(), key=len), strict=True):
        texts = {match[0] for match in column}
        if len(texts) > 1 and all(text.isdigit() for text in texts):
            spans = [StepSpan(match.string, *match.span()) for match in column]
            formats.append(format_for(spans, paths))
    return formats


def _candidate_formats(spans: Sequence[StepSpan]) -> Iterator[str]:
    """Yield formats for these spans, the shorter and looser first."""
    for wildcard in ("*", "{n}"):
        before = _common_pattern([span.before.removeprefix("./") for span in spans], wildcard)
        after = _common_pattern([span.after for span in spans], wildcard)
        names = before.split("/")
        for count in range(1, len(names) + 1):
            yield "/".join(names[-count:]) + "{step}" + after
        if not before.startswith("/"):
            yield f"./{before}{{step}}{after}"


def _common_pattern(texts: Sequence[str], wildcard: str) -> str:
    """Return one pattern for some texts, with `wildcard` wherever their numbers differ."""
    texts = [re.sub(r"[{}]", "?", text) for text in texts]  # braces would be placeholders
    have_one_depth = len({text.count("/") for text in texts}) == 1
    if have_one_depth and "/" in texts[0]:
        levels = zip(*(text.split("/") for text in texts), strict=True)
        return "/".join(_common_pattern(names, wildcard) for names in levels)
    # Each row has a text's numbers at its odd indices, and what lies between at the even ones.
    rows = [re.split(f"({_NUMBER})", text) for text in texts]
    differ_only_in_numbers = len({tuple(row[::2]) for row in rows}) == 1
    if differ_only_in_numbers:
        columns = zip(*rows, strict=True)
        return "".join(column[0] if len(set(column)) == 1 else wildcard for column in columns)
    suffix = os.path.commonprefix([text[::-1] for text in texts])[::-1]
    prefix = os.path.commonprefix([text.removesuffix(suffix) for text in texts])
    return f"{prefix}*{suffix}"
