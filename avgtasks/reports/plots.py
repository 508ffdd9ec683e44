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

_MOST_LABELS = 12


def draw(findings: SearchSummary, path: Path, title: str = "", verdict: str = "") -> None:
    """Draw the panels that have something to show, if any has."""
    selection, trials = findings.selection, findings.trials
    scored = any(ref.metric is not None for ref in selection.checkpoints)
    panels: list[Callable[[Axes, SearchSummary], None]] = []
    if (scored or trials) and len((*selection.checkpoints, *selection.others)) > 1:
        panels.append(_over_training)
    if findings.winner and len(selection.checkpoints) > 1:
        panels.append(_candidates)
    if len({trial.candidate.merge.value("scale") for trial in trials} - {None}) > 1:
        panels.append(_over_scale)
    if findings.contenders:
        panels.append(_comparison)
    if not panels:
        return
    with drawing(path, (max(4.3 * len(panels), 6), 3.4), title, verdict) as figure:
        (row,) = figure.subplots(1, len(panels), squeeze=False)
        for axes, panel in zip(row, panels, strict=True):
            panel(axes, findings)


def _over_training(axes: "Axes", findings: SearchSummary) -> None:
    selection, metric = findings.selection, findings.ranking_metric
    scores = {ref: ref.metric for ref in (*selection.others, *selection.checkpoints)}
    if all(score is None for score in scores.values()):
        tried = single_scores(findings.trials)
        scores = {selection.checkpoints[position]: score for position, score in tried.items()}
    points = {ref: s for ref, s in scores.items() if s is not None and math.isfinite(s)}
    order: Sequence[Ref] = sorted(points, key=lambda r: (r.origin or "", r.step or 0))
    trainings = [list(refs) for _, refs in itertools.groupby(order, lambda ref: ref.origin)]
    has_curves = len(trainings) <= len(CURVES) and len(order) > len(trainings)
    by_step = has_curves and all(ref.step is not None for ref in order)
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


def _candidates(axes: "Axes", findings: SearchSummary) -> None:
    trials = [trial for trial in findings.trials if math.isfinite(trial.score)]
    groups = {
        "tried": ([t for t in trials if not t.candidate.refreshed], OTHER, 18),
        "BatchNorm refreshed": ([t for t in trials if t.candidate.refreshed], ACCENT, 18),
        "chosen": ([t for t in trials if findings.is_winner(t)], CHOSEN, 80),
    }
    for label, (members, color, size) in groups.items():
        if members:
            counts = [len(trial.candidate.members) for trial in members]
            axes.scatter(counts, [trial.score for trial in members], size, color, label=label)
    axes.locator_params(axis="x", integer=True)
    axes.set(
        title="Candidates", xlabel="checkpoints in the mix", ylabel=shortened(findings.metric, 36)
    )
    if trials:
        legend(axes)


def _over_scale(axes: "Axes", findings: SearchSummary) -> None:
    """The merges of the winner's checkpoints: a line for each method, at its best density."""
    assert findings.winner
    winner, sign = findings.winner, -1 if findings.mode == "max" else 1
    by_method = defaultdict(list)
    for trial in sorted(
        findings.trials, key=lambda trial: trial.candidate.merge.value("scale") or 0
    ):
        mix = trial.candidate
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
        axes.scatter(*points([winner]), 80, CHOSEN, zorder=3, label="chosen")
    axes.set(title="Merges", xlabel="scale", ylabel=shortened(findings.metric, 36))
    legend(axes)


def _comparison(axes: "Axes", findings: SearchSummary) -> None:
    scores = findings.contenders
    for place, score in enumerate(scores.values()):
        if math.isfinite(score):
            axes.scatter([score], [place], 80, OTHER if place else CHOSEN, zorder=3)
            axes.annotate(
                number(score), (score, place), (0, 8), textcoords="offset points", ha="center"
            )
    names = [name.replace(" (", "\n(", 1).split("\n", 1) for name in scores]
    labels = ["\n".join(shortened(line, 24) for line in lines) for lines in names]
    axes.set_yticks(range(len(scores)), labels)
    axes.set_ylim(len(scores) - 0.5, -0.7)
    axes.margins(x=0.25)
    axes.locator_params(axis="x", nbins=4)
    axes.grid(axis="y", color="#e6e8eb")
    better = "higher" if findings.mode == "max" else "lower"
    axes.set_title("The gate's scores", pad=22)
    axes.set_xlabel(f"{shortened(findings.metric, 24)} ({better} is better)")
