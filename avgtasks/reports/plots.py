"""The report's picture: the score over training, the candidates, and the final comparison."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avgtasks.records import Ref, Trial, single_scores
from avgtasks.reports.drawing import ACCENT, CHOSEN, CURVES, OTHER, drawing, legend, shortened
from avgtasks.reports.search_summary import SearchSummary
from avgtasks.utils.tables import number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# With more checkpoints than this, their names would overlap on the axis.
_MOST_LABELS = 12
# The areas of markers, in square points.
_SMALL_DOT, _LARGE_DOT = 18, 80


def draw(summary: SearchSummary, path: Path, title: str = "", verdict: str = "") -> None:
    """Draw the panels that have something to show, if any has."""
    selection, trials = summary.selection, summary.trials
    has_scores = trials or any(ref.metric is not None for ref in selection.checkpoints)
    scales = {trial.candidate.merge.value("scale") for trial in trials} - {None}
    panels: list[Callable[[Axes, SearchSummary], None]] = []
    if has_scores and len(selection.checkpoints) + len(selection.others) > 1:
        panels.append(_draw_checkpoints)
    if summary.winner and len(selection.checkpoints) > 1:
        panels.append(_draw_candidates)
    if len(scales) > 1:
        panels.append(_draw_merges)
    if summary.contenders:
        panels.append(_draw_gate_scores)
    if not panels:
        return
    inches = max(4.3 * len(panels), 6), 3.4
    with drawing(path, inches, title, verdict) as figure:
        (row,) = figure.subplots(1, len(panels), squeeze=False)
        for axes, panel in zip(row, panels, strict=True):
            panel(axes, summary)


def _checkpoint_scores(summary: SearchSummary) -> dict[Ref, float]:
    """Return the finite scores that training logged, or else those that the search measured."""
    selection = summary.selection
    scores = {ref: ref.metric for ref in (*selection.others, *selection.checkpoints)}
    if all(score is None for score in scores.values()):
        tried = single_scores(summary.trials)
        scores = {selection.checkpoints[position]: score for position, score in tried.items()}
    return {ref: s for ref, s in scores.items() if s is not None and math.isfinite(s)}


def _draw_checkpoints(axes: "Axes", summary: SearchSummary) -> None:
    """Draw each checkpoint's score, with a curve for each training, and mark the averaged ones."""
    selection, metric = summary.selection, summary.ranking_metric
    points = _checkpoint_scores(summary)
    order: Sequence[Ref] = sorted(points, key=lambda r: (r.origin or "", r.step or 0))
    trainings = [list(refs) for _, refs in itertools.groupby(order, lambda ref: ref.origin)]
    has_enough_colors = len(trainings) <= len(CURVES)
    has_a_curve = len(order) > len(trainings)
    by_step = has_enough_colors and has_a_curve and all(ref.step is not None for ref in order)
    x = {ref: (ref.step or 0) if by_step else place for place, ref in enumerate(order)}
    if by_step and len(trainings) > 1:
        names = {run.run_id: run.name for run in selection.runs}
        for refs, color in zip(trainings, CURVES, strict=False):
            name = names.get(refs[-1].run_id or "") or refs[-1].origin or "other"
            line = [x[ref] for ref in refs], [points[ref] for ref in refs]
            axes.plot(*line, ".-", color=color, linewidth=1, label=f" {shortened(name, 24)}")
    else:
        axes.plot(list(x.values()), [points[r] for r in x], ".-" if by_step else ".", color=OTHER)
    chosen = [ref for ref in order if ref.weight]
    largest = max((abs(ref.weight) for ref in chosen), default=1)
    # A weight near zero still gets a marker that can be seen.
    sizes = [15 + 65 * abs(ref.weight) / largest for ref in chosen]
    uneven = len({round(ref.weight, 9) for ref in chosen}) > 1
    weights = "area shows the weight" if uneven else f"weight {largest:.2g} each"
    axes.scatter(
        [x[r] for r in chosen],
        [points[r] for r in chosen],
        sizes,
        CHOSEN,
        zorder=3,
        label=f"averaged, {weights}",
    )
    if by_step:
        axes.set_xlabel("step")
        axes.locator_params(axis="x", integer=True)
    else:
        few = order if len(order) <= _MOST_LABELS else []
        labels = [shortened(ref.label, 22) for ref in few]
        axes.set_xticks([x[ref] for ref in few], labels, rotation=40, ha="right")
    axes.set(title="Checkpoints", ylabel=shortened(metric, 36))
    legend(axes, columns=2)


def _draw_candidates(axes: "Axes", summary: SearchSummary) -> None:
    """Draw each candidate's score against its number of checkpoints."""
    trials = [trial for trial in summary.trials if math.isfinite(trial.score)]
    groups = {
        "tried": ([t for t in trials if not t.candidate.refreshed], OTHER, _SMALL_DOT),
        "BatchNorm refreshed": ([t for t in trials if t.candidate.refreshed], ACCENT, _SMALL_DOT),
        "chosen": ([t for t in trials if summary.is_winner(t)], CHOSEN, _LARGE_DOT),
    }
    for label, (members, color, size) in groups.items():
        if members:
            counts = [len(trial.candidate.members) for trial in members]
            axes.scatter(counts, [trial.score for trial in members], size, color, label=label)
    axes.locator_params(axis="x", integer=True)
    axes.set(
        title="Candidates", xlabel="checkpoints in the mix", ylabel=shortened(summary.metric, 36)
    )
    if trials:
        legend(axes)


def _draw_merges(axes: "Axes", summary: SearchSummary) -> None:
    """Draw the score against the scale, with a line for each method at its best density."""
    assert summary.winner
    winner, sign = summary.winner, summary.sign
    by_method = defaultdict(list)
    for trial in sorted(
        summary.trials, key=lambda trial: trial.candidate.merge.value("scale") or 0
    ):
        mix = trial.candidate
        # Only merges of the winner's checkpoints compare. Model Stock takes no weights.
        is_alike = mix.weights == winner.candidate.weights or mix.merge.method == "model_stock"
        if is_alike and math.isfinite(trial.score):
            by_method[mix.merge.method].append(trial)

    def points(trials: Sequence[Trial]) -> tuple[list[Any], list[float]]:
        return [t.candidate.merge.value("scale") for t in trials], [t.score for t in trials]

    for (method, trials), color in zip(by_method.items(), CURVES, strict=False):
        best = min(trials, key=lambda trial: sign * trial.score)
        if best.candidate.merge.value("scale") is None:
            axes.axhline(best.score, color=color, linestyle=":", label=method)
            continue
        settings = best.candidate.merge.density, best.candidate.refreshed
        line = [t for t in trials if (t.candidate.merge.density, t.candidate.refreshed) == settings]
        axes.plot(*points(line), ".-", color=color, label=method)
        axes.scatter(*points(trials), 10, color, alpha=0.4)
    if winner.candidate.merge.value("scale") is not None:
        axes.scatter(*points([winner]), _LARGE_DOT, CHOSEN, zorder=3, label="chosen")
    axes.set(title="Merges", xlabel="scale", ylabel=shortened(summary.metric, 36))
    legend(axes)


def _draw_gate_scores(axes: "Axes", summary: SearchSummary) -> None:
    """Draw the scores of the average, the best input and the holder, one above the other."""
    scores = summary.contenders
    for place, score in enumerate(scores.values()):
        if math.isfinite(score):
            axes.scatter([score], [place], _LARGE_DOT, OTHER if place else CHOSEN, zorder=3)
            axes.annotate(
                number(score), (score, place), (0, 8), textcoords="offset points", ha="center"
            )
    # What a name has in brackets goes on a second line.
    names = [name.replace(" (", "\n(", 1).split("\n", 1) for name in scores]
    labels = ["\n".join(shortened(line, 24) for line in lines) for lines in names]
    axes.set_yticks(range(len(scores)), labels)
    axes.set_ylim(len(scores) - 0.5, -0.7)
    axes.margins(x=0.25)
    axes.locator_params(axis="x", nbins=4)
    axes.grid(axis="y", color="#e6e8eb")
    better = "higher" if summary.mode == "max" else "lower"
    axes.set_title("The gate's scores", pad=22)
    axes.set_xlabel(f"{shortened(summary.metric, 24)} ({better} is better)")
