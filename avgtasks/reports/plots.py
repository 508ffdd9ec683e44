"""The report's picture: the score over training, the candidates, and the final comparison."""

import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avgtasks.records import Ref, single_scores
from avgtasks.reports.findings import Findings
from avgtasks.tables import number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHOSEN, _OTHER, _ACCENT = "#1f5fbf", "#a9afb8", "#d9730d"
_MOST_LABELS = 12
# matplotlib's settings and its fonts belong to the whole process.
_drawing = threading.Lock()


def draw(findings: Findings, path: Path) -> None:
    """Draw the panels that have something to show, if any has."""
    selection, trials = findings.selection, findings.trials
    scored = any(ref.metric is not None for ref in selection.checkpoints)
    panels: list[Callable[[Axes, Findings], None]] = []
    if scored or trials:
        panels.append(_over_training)
    if findings.winner:
        panels.append(_candidates)
    if findings.contenders:
        panels.append(_comparison)
    if not panels:
        return
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # A dollar sign in a user's text is not a formula.
    with _drawing, rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(4.3 * len(panels), 3.4), layout="constrained")
        (row,) = figure.subplots(1, len(panels), squeeze=False)
        for axes, panel in zip(row, panels, strict=True):
            axes.spines[["top", "right"]].set_visible(False)
            panel(axes, findings)
        figure.savefig(path, dpi=130)


def _legend(axes: "Axes") -> None:
    """Put the legend above the frame, where its markers cannot be taken for data."""
    axes.set_title(axes.get_title(), pad=22)
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 0.98)}
    axes.legend(frameon=False, ncols=3, handletextpad=0.1, columnspacing=0.8, **place)


def _over_training(axes: "Axes", findings: Findings) -> None:
    selection, metric = findings.selection, findings.ranking_metric
    scores = {ref: ref.metric for ref in (*selection.others, *selection.checkpoints)}
    if all(score is None for score in scores.values()):
        tried = single_scores(findings.trials)
        scores = {selection.checkpoints[position]: score for position, score in tried.items()}
    points = {ref: s for ref, s in scores.items() if s is not None and math.isfinite(s)}
    by_step = len({ref.run_id for ref in points}) == 1 and all(r.step is not None for r in points)
    order: Sequence[Ref] = sorted(points, key=lambda r: (r.run_id or "", r.step or 0))
    x = {ref: (ref.step or 0) if by_step else place for place, ref in enumerate(order)}
    axes.plot(list(x.values()), [points[r] for r in x], ".-" if by_step else ".", color=_OTHER)
    chosen = [ref for ref in order if ref.weight]
    largest = max((ref.weight for ref in chosen), default=1)
    sizes = [15 + 65 * ref.weight / largest for ref in chosen]
    uneven = len({round(ref.weight, 9) for ref in chosen}) > 1
    weights = "area shows the weight" if uneven else f"weight {largest:.2g} each"
    axes.scatter(
        [x[r] for r in chosen],
        [points[r] for r in chosen],
        sizes,
        _CHOSEN,
        zorder=3,
        label=f"averaged, {weights}",
    )
    if by_step:
        axes.set_xlabel("step")
        axes.locator_params(axis="x", integer=True)
    else:
        few = order if len(order) <= _MOST_LABELS else []
        axes.set_xticks([x[r] for r in few], [r.label[:22] for r in few], rotation=40, ha="right")
    axes.set(title="Checkpoints", ylabel=metric[:40])
    _legend(axes)


def _candidates(axes: "Axes", findings: Findings) -> None:
    trials = [trial for trial in findings.trials if math.isfinite(trial.score)]
    groups = {
        "tried": ([t for t in trials if not t.candidate.refreshed], _OTHER, 18),
        "BatchNorm refreshed": ([t for t in trials if t.candidate.refreshed], _ACCENT, 18),
        "chosen": ([t for t in trials if findings.is_winner(t)], _CHOSEN, 80),
    }
    for label, (members, color, size) in groups.items():
        if members:
            counts = [len(trial.candidate.members) for trial in members]
            axes.scatter(counts, [trial.score for trial in members], size, color, label=label)
    axes.locator_params(axis="x", integer=True)
    axes.set(title="Candidates", xlabel="checkpoints in the mix", ylabel=findings.metric[:40])
    if trials:
        _legend(axes)


def _comparison(axes: "Axes", findings: Findings) -> None:
    scores = findings.contenders
    for place, score in enumerate(scores.values()):
        if math.isfinite(score):
            axes.scatter([score], [place], 80, _OTHER if place else _CHOSEN, zorder=3)
            axes.annotate(
                number(score), (score, place), (0, 8), textcoords="offset points", ha="center"
            )
    axes.set_yticks(range(len(scores)), [name[:44].replace(" (", "\n(") for name in scores])
    axes.set_ylim(len(scores) - 0.5, -0.7)
    axes.margins(x=0.25)
    axes.locator_params(axis="x", nbins=4)
    axes.grid(axis="y", color="#e6e8eb")
    better = "higher" if findings.mode == "max" else "lower"
    axes.set_title("The gate's scores", pad=22)
    axes.set_xlabel(f"{findings.metric[:40]} ({better} is better)")
