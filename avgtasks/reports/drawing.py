"""What every picture shares: its colours, its title, and fonts for users' text in any script."""

import functools
import math
import os
import re
import textwrap
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avgtasks import storage
from avgtasks.core.overwriting import is_empty_file, not_ours
from avgtasks.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CHOSEN, OTHER, ACCENT = "#1f5fbf", "#a9afb8", "#d9730d"
CURVES = ("#555b63", ACCENT, "#2a9d62", "#8e5bbf", "#c23b55", "#1a9cb0", "#9a8a1f")
_FONT = "DejaVu Sans"  # matplotlib brings it along
# PNG, SVG and PDF all keep this as plain text, which shows that a picture may be overwritten.
_CREATOR = "Drawn by avgtasks"
# The size of the heading's text.
_CHARACTERS_IN_AN_INCH = 11
_LINE_INCHES = 0.18
_REGULAR_WEIGHT = 400
# matplotlib's settings and its fonts belong to the whole process.
_matplotlib_lock = threading.Lock()


@contextmanager
def drawing(
    path: Path, inches: tuple[float, float], title: str = "", caption: str = ""
) -> Iterator["Figure"]:
    """Yield a figure with the title and the caption above it, and save it when the block ends."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    style: Any = {
        "text.parse_math": False,  # a dollar sign in a user's text is not a formula
        "font.size": 9,
        "font.family": _FONT,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with _matplotlib_lock, rc_context(style):
        columns = int(inches[0] * _CHARACTERS_IN_AN_INCH)
        heading = [shortened(title, columns)] if title else []
        heading += textwrap.wrap(legible(caption), columns, max_lines=4, placeholder=" …")
        size = inches[0], inches[1] + _LINE_INCHES * len(heading)
        figure = Figure(figsize=size, layout="constrained")
        if heading:
            figure.suptitle("\n".join(heading), fontsize=10)
        yield figure
        for text in figure.findobj(Text):
            text.set_fontfamily(_fonts_for(text.get_text()))
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130, metadata={"Creator": _CREATOR})


def picture_path(plot: str | os.PathLike[str]) -> Path:
    """Return the path that a user gave for a picture. Raise if its format is unknown."""
    path = storage.expand_home(plot)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"The plot is {plot}. End its name in .png, .svg or .pdf.")
    return path


def replaceable_picture(plot: str | os.PathLike[str]) -> Path:
    """Return a picture's path. Raise if a file is there that avgtasks has not drawn."""
    path = picture_path(plot)
    is_ours = path.is_file() and _CREATOR.encode() in path.read_bytes()
    if os.path.lexists(path) and not (is_ours or is_empty_file(path)):
        raise not_ours(path)
    return path


def legible(text: str) -> str:
    """Return the text on one line, with Latin letters for any that no installed font has."""
    from anyascii import anyascii

    return "".join(char if _font_with(char) else anyascii(char) for char in " ".join(text.split()))


def _fonts_for(text: str) -> list[str]:
    """Return the usual font, followed by the others that this text needs."""
    needed = {font for char in text if char != "\n" and (font := _font_with(char))}
    return [_FONT, *sorted(needed - {_FONT})]


@functools.cache
def _font_with(char: str) -> str | None:
    """Return an installed font that has a character, and the usual font if that one has it."""
    from matplotlib.font_manager import fontManager, get_font

    # "Last Resort" has a box for every character, and an emoji font has no outlines.
    fonts = [f for f in fontManager.ttflist if not re.search("Last ?Resort|Emoji", f.name)]
    plain = [font for font in fonts if font.style == "normal" and font.weight == _REGULAR_WEIGHT]
    for font in sorted(plain, key=lambda font: (font.name != _FONT, font.name)):
        with suppress(OSError, RuntimeError):  # removed since matplotlib listed it
            if get_font(font.fname).get_char_index(ord(char)):
                return str(font.name)
    return None


def shortened(text: str, most: int) -> str:
    """Return text that a picture can show. A long name loses its middle, as its end tells most."""
    flat = legible(text)
    if len(flat) <= most:
        return flat
    head = most // 3
    tail = most - head - 1
    return f"{flat[:head]}…{flat[-tail:]}"


def legend(axes: "Axes", columns: int = 3) -> None:
    """Put the legend above the frame, where its markers cannot be taken for data."""
    rows = math.ceil(len(axes.get_legend_handles_labels()[1]) / columns)
    gap, row_height = 8, 14  # in points
    axes.set_title(axes.get_title(), pad=gap + row_height * max(rows, 1))
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 0.98)}
    spacing: dict[str, Any] = {"handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 0.8}
    axes.legend(frameon=False, ncols=columns, **spacing, **place)
