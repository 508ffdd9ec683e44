"""The report as Markdown, for MLflow and Prefect, and as a few lines for a terminal."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from avgtasks.errors import listing
from avgtasks.models.score import legal_key
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import Average, Evaluation, OutcomeName, Ref
from avgtasks.reports.search_summary import SearchSummary, candidate_table
from avgtasks.tracking.results import TrainingRun, outcome_label
from avgtasks.utils.tables import number, table

_BRIEF_CHARACTERS = 4900  # MLflow's databases cut a description at 5,000
_BRIEF_ROWS = 12
_CODE_INDENT = "    "  # Markdown takes such lines as they are
_MOST_ROWS = 500
_NOTICE_CHARACTERS = 600
_MARKDOWN_SYNTAX = re.compile(
    r"[\\`*\[\]<>|~&#$]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # an underscore is plain only between two letters or digits
    r"|:(?=//)"  # a URL would become a link
)
Row = Sequence[str]


@dataclass(frozen=True)
class Report:
    """A result with its scores and its verdict."""

    config: GateConfig
    average: Average
    evaluation: Evaluation | None
    verdict: str = "This version has not been judged yet."
    runs: Sequence[TrainingRun] = ()
    outcome: OutcomeName = "registered"

    @property
    def headline(self) -> str:
        """The verdict without the lines that give a remedy."""
        return self.verdict.partition("\n")[0]

    @property
    def metric(self) -> str:
        return legal_key(self.config.evaluate.metric) if self.config.evaluate else ""

    @property
    def ranking_metric(self) -> str:
        return self.config.ranked_by or self.metric or "score"

    def search_summary(self) -> SearchSummary:
        evaluate = self.config.evaluate
        return SearchSummary(
            self.average.selection,
            self.average.trials,
            self.average.winner,
            self.metric,
            self.ranking_metric,
            evaluate.direction if evaluate else "min",
            {name: scores[self.metric] for name, scores in self.contenders().items() if evaluate},
        )

    def contenders(self) -> dict[str, dict[str, float]]:
        """Return the scores of the average and of all that it must beat, by a name to show."""
        if (scores := self.evaluation) is None:
            return {}
        inputs = {f"best input ({scores.best_input_label})": scores.best_input, "base": scores.base}
        holder = {f"holder (version {scores.holder_version})": scores.holder}
        if scores.network is None:
            named = {"average": scores.average, **inputs, **holder}
        else:  # two evaluators, each with its own pair
            named = {"average, served": scores.average, **holder}
            named |= {"average's network": scores.network, **inputs}
        return {name: metrics for name, metrics in named.items() if metrics is not None}


def escaped(text: str) -> str:
    """Escape text for Markdown, so that no link, tag, emphasis or table cell comes from it."""
    flat = " ".join(text.split())
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", flat)


def _titled_table(title: str, header: Row, rows: Sequence[Row], brief: bool) -> list[str]:
    """Return the Markdown blocks of a table with a title."""
    shown = [header, *rows[: _BRIEF_ROWS if brief else _MOST_ROWS]]
    if brief:  # MLflow shows a description's tables with no space between the columns
        flat_rows = [[" ".join(cell.split()) for cell in row] for row in shown]
        body = textwrap.indent(table(*flat_rows), "  ")
    else:
        lines = [f"| {' | '.join(map(escaped, row))} |" for row in shown]
        body = "\n".join([lines[0], "|" + " --- |" * len(header), *lines[1:]])
    blocks = [f"**{escaped(title)}**", body]
    if left_out := len(rows) - len(shown[1:]):
        blocks.append(f"And {left_out} more.")
    return blocks


def _number_or_blank(value: float | None) -> str:
    return "" if value is None else number(value)


def _describe_method(report: Report) -> str:
    selection = report.average.selection
    if report.average.winner:
        sentences = [report.search_summary().describe()]
    else:
        refreshed = ", with BatchNorm refreshed" if report.average.refreshed else ""
        count = len(selection.used)
        inputs = f"{count} checkpoints" if count > 1 else "one checkpoint"
        sentences = [f"The {'merge' if selection.base else 'average'} of {inputs}{refreshed}."]
    if merged := selection.merged:
        sentences.append(f"{merged.describe()}.")
    return " ".join(sentences)


def _describe_interval(report: Report) -> list[str]:
    scores = report.evaluation
    if not (scores and (interval := scores.interval)):
        return []
    return [
        f"Gain over the {'holder' if scores.holder else 'best input'}: {interval.low:+.4g} to "
        f"{interval.high:+.4g} ({interval.confidence * 100:g}% paired bootstrap interval, "
        f"{interval.examples:,} examples)."
    ]


def _describe_release(report: Report) -> list[str]:
    """Return sentences on what a promotion would change, and on what the scores rest."""
    scores, lines = report.evaluation, []
    if scores is None:
        return []
    if scores.holder_version is not None:
        changes = "; ".join(scores.interface_changes) or "same"
        lines.append(f"Interface, against version {scores.holder_version}: {changes}.")
        if report.config.register.package:
            lines[-1] += f" Only {report.config.judge} has seen the values in the answers."
    if scores.holder and scores.holder_on_record is not None:
        today, recorded = number(scores.holder[report.metric]), number(scores.holder_on_record)
        lines.append(
            f"The holder's {report.metric} is {today} today, and {recorded} on its record."
        )
    if scores.examples is not None:
        lines.append(f"Scored on {scores.examples:,} examples.")
    return lines


def _link_to(run: TrainingRun) -> str:
    return f"[{escaped(run.name)}]({run.url})" if run.url else escaped(run.name)


def _describe_scoring(report: Report) -> list[str]:
    """Return sentences on how each score was established, and on which device."""
    scores, lines = report.evaluation, []
    if scores is None:
        return []
    for who, basis in scores.basis.items():
        lines.append(f"The {who.replace('_', ' ')}'s score is from {basis}.")
    places = {"Averaged": report.average.device, "Scored": scores.device}
    lines.append(" ".join(f"{verb} on {device}." for verb, device in places.items() if device))
    return [line for line in lines if line]


def _score_rows(report: Report) -> list[Row]:
    """Return a row for each metric, with the main one first."""
    contenders = report.contenders().values()
    names = sorted(next(iter(contenders), {}), key=lambda name: name != report.metric)
    return [
        [name, *(_number_or_blank(scores.get(name)) for scores in contenders)] for name in names
    ]


def _input_table(report: Report, refs: Sequence[Ref]) -> list[Row]:
    """Return a header and a row for each input, without the columns that would be empty."""
    columns = [
        ["checkpoint", *(ref.label for ref in refs)],
        ["step", *("" if ref.step is None else str(ref.step) for ref in refs)],
        [report.ranking_metric, *(_number_or_blank(ref.metric) for ref in refs)],
        ["weight", *(f"{ref.weight:.4g}" for ref in refs)],
    ]
    filled = [column for column in columns if any(column[1:])]
    return list(zip(*(filled or columns), strict=True))


def _first_sentence(outcome: str, metric: str = "", score: float | None = None) -> str:
    """Return what starts a description. MLflow's list shows its first 29 characters, unrendered."""
    with_score = "" if score is None else f": {metric} {score:.4g}"
    return escaped(f"{outcome.capitalize()}{with_score}.")


def markdown(report: Report, *, brief: bool = False) -> str:
    """Return the report as Markdown. With `brief`, it fits into a description in MLflow."""
    config, selection = report.config, report.average.selection
    blocks = [f"**{escaped(report.headline)}**"]
    if brief:
        scores = report.evaluation.average if report.evaluation else {}
        label = outcome_label(report.outcome)
        blocks.insert(0, _first_sentence(label, report.metric, scores.get(report.metric)))
    if remedy := report.verdict.partition("\n")[2]:
        blocks.append(textwrap.indent(remedy, _CODE_INDENT))
    blocks.append(escaped(_describe_method(report)))
    facts = [f"Training run: {_link_to(run)} ({run.status})." for run in report.runs]
    if facts := facts + [escaped(line) for line in _describe_release(report)]:
        blocks.append("\n".join(f"- {fact}" for fact in facts))
    if selection.notices:
        blocks.append(
            "\n".join(f"- {escaped(notice[:_NOTICE_CHARACTERS])}" for notice in selection.notices)
        )
    if config.evaluate and (contenders := report.contenders()):
        function = " and ".join(dict.fromkeys((config.judge, config.gate_evaluator.name)))
        blocks += _titled_table(
            f"Scores from {function}", ["metric", *contenders], _score_rows(report), brief
        )
        blocks += _describe_interval(report)
        blocks.append("\n".join(f"- {escaped(line)}" for line in _describe_scoring(report)))
    origins = dict.fromkeys(f"run {r.run_id}" for r in selection.checkpoints if r.run_id)
    title = f"Inputs, from {listing(origins, 3)}" if origins else "Inputs"
    header, *rows = _input_table(report, selection.used if brief else selection.checkpoints)
    blocks += _titled_table(title, header, rows, brief)
    if report.average.trials and config.evaluate:
        title = f"Candidates, scored by {config.search_evaluator.name}"
        header, *rows = candidate_table(report.search_summary().candidates(), report.metric)
        blocks += _titled_table(title, header, rows, brief)
    if brief:
        ending = "The whole report is among the run's artifacts."
        while len("\n\n".join([*blocks, ending])) > _BRIEF_CHARACTERS:
            blocks.pop()
        blocks.append(ending)
    elif selection.skipped:
        skipped = [[skip.uri, skip.reason] for skip in selection.skipped]
        blocks += _titled_table("Left out", ["checkpoint", "reason"], skipped, brief)
    return "\n\n".join(blocks) + "\n"


def with_verdict(description: str, outcome: str, verdict: str) -> str:
    """Return a brief report with a later verdict above its own, whose remedy no longer applies."""
    blocks = description.split("\n\n")
    if not blocks[0].startswith("**"):  # the first sentence; 0.1.0 wrote none
        del blocks[0]
    if blocks[1:] and blocks[1].startswith(_CODE_INDENT):
        del blocks[1]
    if blocks and blocks[0].startswith("**"):
        blocks[0] = "Earlier: " + blocks[0].removeprefix("**").removesuffix("**")
    blocks = [_first_sentence(outcome), f"**{escaped(verdict)}**", *blocks]
    return "\n\n".join(blocks)[:_BRIEF_CHARACTERS]


def summary(report: Report) -> str:
    """Return what was averaged, the scores and the notices, for a terminal."""
    lines = [_describe_method(report)]
    contenders = report.contenders()
    width = max(map(len, contenders), default=0)
    for name, scores in contenders.items():
        lines.append(f"  {name:{width}}  {report.metric} {number(scores[report.metric])}")
    lines += [f"Training run: {run.name} ({run.status})." for run in report.runs]
    lines += _describe_release(report)
    notices = [f"Note: {notice}" for notice in report.average.selection.notices]
    return "\n".join([*lines, *_describe_interval(report), *notices])
