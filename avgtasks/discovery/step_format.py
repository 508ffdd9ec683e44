"""`step_format`: a pattern that says which paths are the series, and where their step is."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from avgtasks.discovery.names import ANY_STEP, Label, Style, parse
from avgtasks.settings.options import check_step_format

_PIECE = re.compile(r"\{\w*(?::[^{}]*)?\}|.", re.S)
_NUMBER = r"\d+(?:\.\d+)?"
_WILDCARDS = {"*": "[^/]*?", "?": "[^/]"}


class Spot(NamedTuple):
    """Where a path has its step."""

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
    """Matches the last names of a path, or all of it if the format starts with `./` or `/`."""

    def __init__(self, text: str) -> None:
        self.text = check_step_format(text)
        start = "^" if text.startswith(("./", "/")) else "(?:^|/)"
        pieces = _PIECE.findall(text.removeprefix("./").rstrip("/"))
        self._pattern = re.compile(start + "".join(map(_translated, pieces)) + r"\Z", re.ASCII)

    def find(self, path: str) -> Spot | None:
        plain = path.removeprefix("./").rstrip("/")
        match = self._pattern.search(plain)
        offset = 2 if path.startswith("./") else 0
        return (
            Spot(path, offset + match.start("step"), offset + match.end("step")) if match else None
        )


def _translated(piece: str) -> str:
    if piece[1:-1].partition(":")[0] == "step":
        return rf"(?<!\d)(?P<step>{ANY_STEP})(?!\d)"
    if len(piece) > 1:  # another placeholder, such as {loss}
        return _NUMBER
    return _WILDCARDS.get(piece) or re.escape(piece)


def steps_at(spots: Sequence[Spot]) -> list[int]:
    """The number at each spot. Dates are YYYYMMDD, and then hhmmss if any has a time."""
    style = Style(thousands=True)
    numbers = [parse(spot.path[spot.start : spot.end], style).numbers[0] for spot in spots]
    days = all(number.label is Label.DATE and not number.value % 10**6 for number in numbers)
    return [int(number.value) // (10**6 if days else 1) for number in numbers]


def format_for(wanted: Sequence[Spot], paths: Sequence[str]) -> str | None:
    """The shortest format that finds these spots; if possible, one that fits no other path."""
    wanted_paths, loose = {spot.path for spot in wanted}, None
    for text in _formats(wanted):
        step_format = StepFormat(text)
        if all(step_format.find(spot.path) == spot for spot in wanted):
            if not any(step_format.find(path) for path in paths if path not in wanted_paths):
                return text
            loose = text
    return loose


def formats_by_number(paths: Sequence[str]) -> list[str | None]:
    """A format for each whole number that differs among the commonest kind of these paths."""
    kinds = defaultdict(list)
    for path in paths:
        kinds[re.sub(_NUMBER, "0", path)].append(list(re.finditer(_NUMBER, path)))
    formats = []
    for column in zip(*max(kinds.values(), key=len), strict=True):
        if all(match[0].isdigit() for match in column) and len({m[0] for m in column}) > 1:
            formats.append(format_for([Spot(m.string, *m.span()) for m in column], paths))
    return formats


def _formats(spots: Sequence[Spot]) -> Iterator[str]:
    """Formats for these spots, the shorter and looser first."""
    for wildcard in ("*", "{n}"):
        before = _generalised([spot.before.removeprefix("./") for spot in spots], wildcard)
        after = _generalised([spot.after for spot in spots], wildcard)
        names = before.split("/")
        for count in range(1, len(names) + 1):
            yield "/".join(names[-count:]) + "{step}" + after
        if not before.startswith("/"):
            yield f"./{before}{{step}}{after}"


def _generalised(texts: Sequence[str], wildcard: str) -> str:
    """One pattern for some texts: a wildcard stands wherever they differ."""
    texts = [re.sub(r"[{}]", "?", text) for text in texts]
    if len({text.count("/") for text in texts}) == 1 and "/" in texts[0]:
        levels = zip(*(text.split("/") for text in texts), strict=True)
        return "/".join(_generalised(names, wildcard) for names in levels)
    rows = [re.split(f"({_NUMBER})", text) for text in texts]
    if len({tuple(row[::2]) for row in rows}) == 1:
        return "".join(c[0] if len(set(c)) == 1 else wildcard for c in zip(*rows, strict=True))
    end = os.path.commonprefix([text[::-1] for text in texts])[::-1]
    return os.path.commonprefix([text.removesuffix(end) for text in texts]) + "*" + end
