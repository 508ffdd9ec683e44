"""The report as Markdown, for MLflow and Prefect, and as a few lines for a terminal."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from avgtasks.errors import listing
from avgtasks.models.score import legal_key
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import Average, Evaluation, Trial
from avgtasks.reports.search_summary import SearchSummary, candidate_rows
from avgtasks.utils.tables import number, table

_BRIEF_CHARACTERS = 4900  # MLflow's databases cut a description at 5,000
_BRIEF_ROWS = 12
_MOST_ROWS = 500
Row = Sequence[str]


@dataclass(frozen=True)
class Report:
    config: GateConfig
    average: Average
    evaluation: Evaluation | None
    verdict: str = "This version has not been judged yet."

    @property
    def metric(self) -> str:
        return legal_key(self.config.evaluate.metric) if self.config.evaluate else ""

    @property
    def ranking_metric(self) -> str:
        return self.config.ranked_by or self.metric or "score"

    @property
    def winner(self) -> Trial | None:
        selection = self.average.selection
        weights = tuple(ref.weight for ref in selection.checkpoints)
        mine = weights, selection.merge, self.average.refreshed
        for trial in self.average.trials:
            mix = trial.candidate
            if (mix.amounts, mix.merge, mix.refreshed) == mine:
                return trial
        return None

    def findings(self) -> SearchSummary:
        evaluate = self.config.evaluate
        return SearchSummary(
            self.average.selection,
            self.average.trials,
            self.winner,
            self.metric,
            self.ranking_metric,
            evaluate.direction if evaluate else "min",
            {name: scores[self.metric] for name, scores in self.contenders().items() if evaluate},
        )

    def contenders(self) -> dict[str, dict[str, float]]:
        """The scores of the average, the best input and the holder, by a name to show."""
        scores, best = self.evaluation, self.average.best_input
        if scores is None:
            return {}
        named = {
            "average": scores.average,
            f"best input ({best and best.label})": scores.best_input,
            f"holder (version {scores.holder_version})": scores.holder,
        }
        return {name: metrics for name, metrics in named.items() if metrics is not None}


def escaped(text: str) -> str:
    """Escape text for Markdown, so that no link, tag, emphasis or table cell comes from it."""
    flat = " ".join(text.split())
    return re.sub(r"[\\`*\[\]<>|~&#$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", flat)


def _section(title: str, header: Row, rows: Sequence[Row], brief: bool) -> list[str]:
    shown = [header, *rows[: _BRIEF_ROWS if brief else _MOST_ROWS]]
    if brief:  # MLflow shows a description's tables with no space between the columns
        body = textwrap.indent(table(*([" ".join(c.split()) for c in row] for row in shown)), "  ")
    else:
        lines = [f"| {' | '.join(map(escaped, row))} |" for row in shown]
        body = "\n".join([lines[0], "|" + " --- |" * len(header), *lines[1:]])
    more = len(rows) + 1 - len(shown)
    return [f"**{escaped(title)}**", body, *([f"And {more} more."] if more else [])]


def _optional(value: float | None) -> str:
    return "" if value is None else number(value)


def _method(report: Report) -> str:
    selection = report.average.selection
    if report.winner:
        sentences = [report.findings().account()]
    else:
        refreshed = ", with BatchNorm refreshed" if report.average.refreshed else ""
        count = len(selection.used)
        inputs = f"{count} checkpoints" if count > 1 else "one checkpoint"
        sentences = [f"The {'merge' if selection.base else 'average'} of {inputs}{refreshed}."]
    if merged := selection.merged:
        sentences.append(f"{merged.describe()}.")
    return " ".join(sentences)


def _interval(report: Report) -> list[str]:
    scores = report.evaluation
    if not (scores and (interval := scores.interval)):
        return []
    return [
        f"Gain over the {'holder' if scores.holder else 'best input'}: {interval.low:+.4g} to "
        f"{interval.high:+.4g} ({interval.confidence * 100:g}% paired bootstrap interval, "
        f"{interval.examples:,} examples)."
    ]


def _bases(report: Report) -> list[str]:
    """How each score was established, and where."""
    scores, lines = report.evaluation, []
    if scores is None:
        return []
    for who, basis in scores.basis.items():
        lines.append(f"The {who.replace('_', ' ')}'s score is from {basis}.")
    places = {"Averaged": report.average.device, "Scored": scores.device}
    lines.append(" ".join(f"{verb} on {device}." for verb, device in places.items() if device))
    return [line for line in lines if line]


def _score_rows(report: Report) -> list[Row]:
    contenders = report.contenders().values()
    names = sorted(next(iter(contenders), {}), key=lambda name: name != report.metric)
    return [[name, *(_optional(scores.get(name)) for scores in contenders)] for name in names]


def markdown(report: Report, *, brief: bool = False) -> str:
    config, selection = report.config, report.average.selection
    blocks = [f"**{escaped(report.verdict)}**", escaped(_method(report))]
    if selection.notices:
        blocks.append("\n".join(f"- {escaped(notice[:600])}" for notice in selection.notices))
    if config.evaluate and (contenders := report.contenders()):
        function = config.gate_evaluator.name
        blocks += _section(
            f"Scores from {function}", ["metric", *contenders], _score_rows(report), brief
        )
        blocks += _interval(report)
        blocks.append("\n".join(f"- {escaped(line)}" for line in _bases(report)))
    inputs = [
        [
            ref.label,
            "" if ref.step is None else str(ref.step),
            _optional(ref.metric),
            f"{ref.weight:.4g}",
        ]
        for ref in (selection.used if brief else selection.checkpoints)
    ]
    origins = dict.fromkeys(f"run {r.run_id}" for r in selection.checkpoints if r.run_id)
    title = f"Inputs, from {listing(origins, 3)}" if origins else "Inputs"
    blocks += _section(
        title, ["checkpoint", "step", report.ranking_metric, "weight"], inputs, brief
    )
    if report.average.trials and config.evaluate:
        title = f"Candidates, scored by {config.search_evaluator.name}"
        rows = candidate_rows(report.findings().candidates())
        blocks += _section(title, ["candidate", "checkpoints", report.metric], rows, brief)
    if brief:
        ending = "The whole report is among the run's artifacts."
        while len("\n\n".join([*blocks, ending])) > _BRIEF_CHARACTERS:
            blocks.pop()
        blocks.append(ending)
    elif selection.skipped:
        skipped = [[skip.uri, skip.reason] for skip in selection.skipped]
        blocks += _section("Left out", ["checkpoint", "reason"], skipped, brief)
    return "\n\n".join(blocks) + "\n"


def summary(report: Report) -> str:
    """For a terminal: what was averaged, the scores, and what to know. No verdict."""
    lines = [_method(report)]
    contenders = report.contenders()
    width = max(map(len, contenders), default=0)
    for name, scores in contenders.items():
        lines.append(f"  {name:{width}}  {report.metric} {number(scores[report.metric])}")
    notices = [f"Note: {notice}" for notice in report.average.selection.notices]
    return "\n".join([*lines, *_interval(report), *notices])
