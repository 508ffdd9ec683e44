"""What every picture shares: its colours, its title, and lettering that can be read."""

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
from avgtasks.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CHOSEN, OTHER, ACCENT = "#1f5fbf", "#a9afb8", "#d9730d"
CURVES = ("#555b63", ACCENT, "#2a9d62", "#8e5bbf", "#c23b55", "#1a9cb0", "#9a8a1f")
_FONT = "DejaVu Sans"  # matplotlib brings it along
# Each of the three formats keeps this as plain text.
_MARK = "Drawn by avgtasks"
_CHARACTERS_IN_AN_INCH = 11
_LINE_INCHES = 0.18
# matplotlib's settings and its fonts belong to the whole process.
_turn = threading.Lock()


@contextmanager
def drawing(
    path: Path, inches: tuple[float, float], title: str = "", caption: str = ""
) -> Iterator["Figure"]:
    """A figure that is saved when the block ends. The title and the caption go above it."""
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
    with _turn, rc_context(style):
        columns = int(inches[0] * _CHARACTERS_IN_AN_INCH)
        heading = [shortened(title, columns)] if title else []
        heading += textwrap.wrap(legible(caption), columns, max_lines=4, placeholder=" …")
        size = inches[0], inches[1] + _LINE_INCHES * len(heading)
        figure = Figure(figsize=size, layout="constrained")
        if heading:
            figure.suptitle("\n".join(heading), fontsize=10)
        yield figure
        for text in figure.findobj(Text):
            others = {
                font for char in text.get_text() if char != "\n" and (font := _font_with(char))
            }
            text.set_fontfamily([_FONT, *sorted(others - {_FONT})])
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130, metadata={"Creator": _MARK})


def picture_path(plot: str | os.PathLike[str]) -> Path:
    path = storage.expand_home(plot)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"The plot is {plot}. End its name in .png, .svg or .pdf.")
    return path


def is_our_picture(path: Path) -> bool:
    return path.is_file() and _MARK.encode() in path.read_bytes()


def legible(text: str) -> str:
    """The text on one line, with Latin letters for any that no installed font has."""
    from anyascii import anyascii

    return "".join(char if _font_with(char) else anyascii(char) for char in " ".join(text.split()))


@functools.cache
def _font_with(char: str) -> str | None:
    from matplotlib.font_manager import fontManager, get_font

    # "Last Resort" has a box for every character, and an emoji font has no outlines.
    fonts = [f for f in fontManager.ttflist if not re.search("Last ?Resort|Emoji", f.name)]
    plain = [font for font in fonts if font.style == "normal" and font.weight == 400]
    for font in sorted(plain, key=lambda font: (font.name != _FONT, font.name)):
        with suppress(OSError, RuntimeError):  # removed since matplotlib listed it
            if get_font(font.fname).get_char_index(ord(char)):
                return str(font.name)
    return None


def shortened(text: str, most: int) -> str:
    """Users' text as a picture can show it. A long name loses its middle, as its end tells most."""
    flat = legible(text)
    return flat if len(flat) <= most else f"{flat[: most // 3]}…{flat[most // 3 + 1 - most :]}"


def legend(axes: "Axes", columns: int = 3) -> None:
    """Put the legend above the frame, where its markers cannot be taken for data."""
    rows = math.ceil(len(axes.get_legend_handles_labels()[1]) / columns)
    axes.set_title(axes.get_title(), pad=8 + 14 * max(rows, 1))
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 0.98)}
    spacing: dict[str, Any] = {"handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 0.8}
    axes.legend(frameon=False, ncols=columns, **spacing, **place)
