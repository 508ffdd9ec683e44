"""A followed training's scores over its steps, as a picture and as a table."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from avgtasks.records import CurvePoint, Followed
from avgtasks.reports.drawing import CHOSEN, CURVES, drawing, legend, shortened
from avgtasks.settings.evaluation import Mode
from avgtasks.storage.scratch import owned_folder
from avgtasks.utils.tables import number, table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STEPS_SHOWN = 12


def drawing_to(path: Path | None, mode: Mode | None) -> Callable[[Followed], None]:
    """Return the function that draws the curves so far, in place of the last picture."""

    def draw(followed: Followed) -> None:
        if path is None or not followed.points:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        # A viewer, or a kill, must not find half of a picture.
        with owned_folder(path.parent, ".avgtasks-picture-") as folder:
            with drawing(folder / path.name, (7, 3.8)) as figure:
                draw_curves(axes := figure.subplots(), followed, mode)
                legend(axes, columns=5)
            (folder / path.name).replace(path)

    return draw


def draw_curves(axes: "Axes", followed: Followed, mode: Mode | None) -> None:
    """Draw a line for the checkpoints alone, and one for each window."""
    colors = itertools.cycle((CHOSEN, *CURVES[1:]))
    for window in sorted({point.window for point in followed.points}):
        own = [point for point in followed.points if point.window == window]
        scores = [point.score if math.isfinite(point.score) else math.nan for point in own]
        color = CURVES[0] if window == 1 else next(colors)
        steps = [point.step for point in own]
        axes.plot(steps, scores, ".-", color=color, linewidth=1, markersize=4, label=_name(window))
    better = {"min": " (lower is better)", "max": " (higher is better)", None: ""}[mode]
    axes.set(xlabel="step", ylabel=shortened(followed.metric, 30) + better)
    axes.locator_params(axis="x", integer=True)


def _name(window: int) -> str:
    return "alone" if window == 1 else f"last {window}"


def latest_scores(points: Sequence[CurvePoint]) -> str:
    """Return a table with a row for each of the latest steps, and a column for each window."""
    scores = {(point.step, point.window): number(point.score) for point in points}
    steps = sorted({point.step for point in points})[-_STEPS_SHOWN:]
    windows = sorted({point.window for point in points})
    rows = [[step, *(scores.get((step, window), "") for window in windows)] for step in steps]
    return table(["step", *map(_name, windows)], *rows)
