"""A model's history as text for a terminal, as a JSON document, and as a picture."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avgtasks.errors import InputError, listing
from avgtasks.reports.drawing import ACCENT, CHOSEN, OTHER, drawing, legend, shortened
from avgtasks.tracking.history import ModelHistory
from avgtasks.tracking.read_tags import DatedEvent, VersionRecord
from avgtasks.utils.tables import number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A version's inputs, as `tracking.history.inputs_of` returns them.
Inputs = list[dict[str, Any]] | None

_SCORES_SHOWN, _INPUTS_SHOWN, _PRUNED_SHOWN = 6, 12, 30
_EVENT_FIELDS = ("event", "time", "alias", "promoted", "reason", "holder", "scores", "by")
# Only the latest moves get a label in the picture, or the labels would overlap.
_MOVES_LABELLED = 15
# The time axis has a margin even if all events came in the same second.
_LEAST_MARGIN = timedelta(seconds=5)


def document(history: ModelHistory, inputs: Mapping[int, Inputs]) -> dict[str, Any]:
    """Return what `history --json` prints. `inputs` has each version's, by its number."""
    return {
        "name": history.name,
        "aliases": history.holders,
        "reasons": {alias: _why_it_is_held(history, alias) for alias in history.holders},
        "versions": [
            _version_document(history, record, inputs[record.number])
            for record in history.versions.values()
        ],
        "pruned": list(history.pruned),
    }


def _version_document(
    history: ModelHistory, record: VersionRecord, inputs: Inputs
) -> dict[str, Any]:
    events = map(dataclasses.asdict, record.own_events)
    return {
        "version": record.number,
        "created": record.created.isoformat(),
        "aliases": history.aliases_of(record.number),
        "ours": record.is_ours,
        "run_id": record.version.run_id,
        "flavor": record.flavor,
        "inputs": inputs,
        "base": record.base,
        "scores": record.scores,
        "events": [{name: event[name] for name in _EVENT_FIELDS} for event in events],
    }


def describe(history: ModelHistory, inputs: Mapping[int, Inputs]) -> str:
    """Return the text for a terminal. The aliases come last, so that they stay on the screen."""
    blocks = [
        _describe_version(history, record, inputs[record.number])
        for record in history.versions.values()
    ]
    if history.pruned:
        blocks.append(f"Pruned versions: {listing(history.pruned, _PRUNED_SHOWN)}.")
    for alias, holder in history.holders.items():
        move = history.latest_move(alias)
        since = f", since {_when(move)}" if move and move.has_own_time else ""
        reason = _why_it_is_held(history, alias)
        blocks.append(f"{history.name}@{alias} is version {holder}{since}.\n  {reason}")
    if not history.holders:
        blocks.append(f"No version of {history.name} has an alias.")
    return "\n\n".join(blocks)


def _why_it_is_held(history: ModelHistory, alias: str) -> str:
    move = history.latest_move(alias)
    return move.stored.reason if move else "It was set in MLflow, or by another tool."


def _when(event: DatedEvent) -> str:
    return f"{event.time:%Y-%m-%d %H:%M} UTC" if event.has_own_time else "Undated"


def _describe_version(history: ModelHistory, record: VersionRecord, inputs: Inputs) -> str:
    held = "".join(f" @{alias}" for alias in history.aliases_of(record.number))
    origin = "" if record.is_ours else ", not by avgtasks"
    lines = [
        f"Version {record.number}{held}, registered {record.created:%Y-%m-%d %H:%M} UTC{origin}"
    ]
    if inputs is None:
        lines.append("Inputs: its lineage file cannot be read")
    elif inputs:
        lines.append(f"Inputs: {_describe_inputs(inputs)}")
    if base := record.base:
        lines.append(f"Base: {base['uri']}")
    if record.scores:
        scores = (f"{name} {number(score)}" for name, score in record.scores.items())
        lines.append(f"Scores: {listing(scores, _SCORES_SHOWN)}")
    for event in record.dated_events:
        is_confirmed = event.stored.event == "confirmed"
        what = "The code changed, and the scores did not." if is_confirmed else event.stored.reason
        lines.append(f"{_when(event)}: {what.splitlines()[0]}")
    return "\n  ".join(lines)


def _describe_inputs(inputs: list[dict[str, Any]]) -> str:
    """Return the inputs' names and their common folder, with their weights if those differ."""
    shared = os.path.commonprefix([each["uri"] for each in inputs]).rpartition("/")[0]
    # The root, or a scheme such as "runs:", is no folder worth naming.
    is_folder = shared.rstrip("/") and not shared.rstrip("/").endswith(":")
    folder = f"{shared}/" if is_folder else ""
    names = [each["uri"].removeprefix(folder) for each in inputs]
    weights_differ = len({number(each["weight"]) for each in inputs}) > 1
    if weights_differ:
        names = [f"{name} ({each['weight']:.3g})" for name, each in zip(names, inputs, strict=True)]
    return listing(names, _INPUTS_SHOWN) + (f" in {folder}" if folder else "")


@dataclass(frozen=True)
class VersionScore:
    """A version's score at one time."""

    time: datetime
    version: int
    # NaN where this metric was not measured.
    score: float


@dataclass
class Timeline:
    """What the picture shows of one alias."""

    metric: str
    # Each time that the alias moved, or that its holder was scored again.
    holder: list[VersionScore] = field(default_factory=list)
    promotions: list[VersionScore] = field(default_factory=list)
    rollbacks: list[VersionScore] = field(default_factory=list)
    losers: list[VersionScore] = field(default_factory=list)


def timeline_of(history: ModelHistory, alias: str) -> Timeline | None:
    """Return an alias's scores by the metric that was judged last, or None if it has no score."""
    events = history.events(alias)
    if not (scored := [scores for scores in map(history.scores_at, events) if scores]):
        return None
    metric = next(iter(scored[-1]))  # the main metric comes first
    timeline = Timeline(metric)
    latest_score: dict[int, float] = {}
    for event in events:
        holder, scores = event.stored.holder, history.scores_at(event)
        if holder and (holders_score := scores.get(f"holder/{metric}")) is not None:
            latest_score[holder] = holders_score
            if not event.moved_to:
                timeline.holder.append(VersionScore(event.time, holder, holders_score))
        if metric in scores:
            latest_score[event.version] = scores[metric]
        version = event.moved_to or event.version
        point = VersionScore(event.time, version, latest_score.get(version, math.nan))
        if event.moved_to:
            timeline.holder.append(point)
            moves = timeline.rollbacks if event.stored.is_rollback else timeline.promotions
            moves.append(point)
        elif not event.stored.promoted and event.stored.final and not event.stored.is_rollback:
            timeline.losers.append(point)
    return timeline


def draw(history: ModelHistory, path: Path) -> None:
    """Draw a panel for each alias, with its holder's score over time."""
    judged = {event.alias for record in history.versions.values() for event in record.own_events}
    found = {alias: timeline_of(history, alias) for alias in sorted(filter(None, judged))}
    timelines = {alias: timeline for alias, timeline in found.items() if timeline}
    if not timelines:
        raise InputError(
            f"No version of {history.name} was scored for an alias, so there is nothing to draw. "
            "Leave out --plot."
        )
    inches = (8, 0.5 + 3.4 * len(timelines))
    with drawing(path, inches, history.name) as figure:
        rows = figure.subplots(len(timelines), 1, squeeze=False)
        for (axes,), (alias, timeline) in zip(rows, timelines.items(), strict=True):
            axes.set_title(f"{shortened(alias, 40)} is {_describe_holder(history, alias)}")
            _draw_timeline(axes, timeline)


def _describe_holder(history: ModelHistory, alias: str) -> str:
    if not (holder := history.holders.get(alias)):
        return "free"
    caveat = "" if history.latest_move(alias) else ", by a move made elsewhere that is not drawn"
    return f"version {holder}{caveat}"


def _draw_timeline(axes: "Axes", timeline: Timeline) -> None:
    from matplotlib import dates

    def coordinates(points: list[VersionScore]) -> tuple[Any, list[float]]:
        return [point.time for point in points], [point.score for point in points]

    axes.step(*coordinates(timeline.holder), where="post", color=CHOSEN, label="the holder's score")
    for label, points, color, marker in (
        ("promoted", timeline.promotions, CHOSEN, "o"),
        ("rolled back to", timeline.rollbacks, ACCENT, "D"),
        ("not promoted", timeline.losers, OTHER, "x"),
    ):
        if points:
            axes.scatter(*coordinates(points), s=36, c=color, marker=marker, label=label, zorder=3)
    moves = sorted(timeline.promotions + timeline.rollbacks, key=lambda point: point.time)
    for point in moves[-_MOVES_LABELLED:]:
        if math.isfinite(point.score):
            place: Any = point.time, point.score
            axes.annotate(f"v{point.version}", place, xytext=(5, 6), textcoords="offset points")
    times = [point.time for point in timeline.holder + timeline.losers]
    margin = max((max(times) - min(times)) / 15, _LEAST_MARGIN)
    limits: Any = min(times) - margin, max(times) + margin
    axes.set_xlim(*limits)
    axes.margins(y=0.12)
    locator = dates.AutoDateLocator(minticks=3, maxticks=8)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    axes.set(xlabel="time (UTC)", ylabel=shortened(timeline.metric, 40))
    legend(axes, columns=4)
