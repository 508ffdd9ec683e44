"""A model's history as text for a terminal, and as a JSON document."""

import dataclasses
import math
import os
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avgtasks.errors import InputError, listing
from avgtasks.reports.drawing import ACCENT, CHOSEN, OTHER, drawing, legend, shortened
from avgtasks.tracking import tags
from avgtasks.tracking.history import Event, History, Story
from avgtasks.utils.tables import number

_MOST_SCORES, _MOST_INPUTS = 6, 12
_NO_RECORD = "It was set in MLflow, or by another tool."


def document(history: History) -> dict[str, Any]:
    return {
        "name": history.name,
        "aliases": history.holders,
        "reasons": {alias: _why(history, alias) for alias in history.holders},
        "versions": [_version_document(history, story) for story in history.versions],
        "pruned": list(history.pruned),
    }


def _version_document(history: History, story: Story) -> dict[str, Any]:
    listed = story.listed
    fields = "event", "time", "alias", "promoted", "reason", "holder", "scores"
    entries = [dataclasses.asdict(event.entry) for event in story.events]
    return {
        "version": listed.number,
        "created": listed.created.isoformat(),
        "aliases": _aliases_of(history, story),
        "ours": listed.is_ours,
        "run_id": listed.version.run_id,
        "flavor": listed.tags.get(tags.FLAVOR),
        "inputs": story.inputs,
        "base": story.base,
        "scores": story.scores,
        "events": [{field: entry[field] for field in fields} for entry in entries],
    }


def describe(history: History) -> str:
    """The versions, oldest first, and then the aliases, which so stay on the screen."""
    blocks = [_describe_version(history, story) for story in history.versions]
    if history.pruned:
        blocks.append(f"Pruned versions: {listing(history.pruned, 30)}.")
    for alias, holder in history.holders.items():
        move = history.latest_move(alias)
        since = f", since {_when(move)}" if move and move.entry.time else ""
        blocks.append(
            f"{history.name}@{alias} is version {holder}{since}.\n  {_why(history, alias)}"
        )
    if not history.holders:
        blocks.append(f"No version of {history.name} has an alias.")
    return "\n\n".join(blocks)


def _why(history: History, alias: str) -> str:
    move = history.latest_move(alias)
    return move.entry.reason if move else _NO_RECORD


def _aliases_of(history: History, story: Story) -> list[str]:
    return [alias for alias, holder in history.holders.items() if holder == story.listed.number]


def _when(event: Event) -> str:
    return f"{event.time:%Y-%m-%d %H:%M} UTC" if event.entry.time else "Undated"


def _describe_version(history: History, story: Story) -> str:
    listed = story.listed
    held = "".join(f" @{alias}" for alias in _aliases_of(history, story))
    origin = "" if listed.is_ours else ", not by avgtasks"
    lines = [
        f"Version {listed.number}{held}, registered {listed.created:%Y-%m-%d %H:%M} UTC{origin}"
    ]
    if story.inputs is None:
        lines.append("Inputs: its lineage file cannot be read")
    elif story.inputs:
        lines.append(f"Inputs: {_describe_inputs(story.inputs)}")
    if story.base:
        lines.append(f"Base: {story.base['uri']}")
    if story.scores:
        scores = (f"{name} {number(score)}" for name, score in story.scores.items())
        lines.append(f"Scores: {listing(scores, _MOST_SCORES)}")
    for event in story.events:
        is_confirmed = event.entry.event == "confirmed"
        what = "The code changed, and the scores did not." if is_confirmed else event.entry.reason
        lines.append(f"{_when(event)}: {what}")
    return "\n  ".join(lines)


def _describe_inputs(inputs: list[dict[str, Any]]) -> str:
    shared = os.path.commonprefix([each["uri"] for each in inputs]).rpartition("/")[0]
    folder = f"{shared}/" if shared.rstrip("/") and not shared.rstrip("/").endswith(":") else ""
    names = [each["uri"].removeprefix(folder) for each in inputs]
    if len({number(each["weight"]) for each in inputs}) > 1:
        names = [f"{name} ({each['weight']:.3g})" for name, each in zip(names, inputs, strict=True)]
    return listing(names, _MOST_INPUTS) + (f" in {folder}" if folder else "")


if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS = 15
_LEAST_MARGIN = timedelta(seconds=5)


@dataclass(frozen=True)
class Point:
    time: datetime
    version: int
    # NaN where this metric was not measured.
    score: float


@dataclass
class Timeline:
    metric: str
    # Each time that the alias moved, or that its holder was scored again.
    holder: list[Point] = field(default_factory=list)
    promotions: list[Point] = field(default_factory=list)
    rollbacks: list[Point] = field(default_factory=list)
    losers: list[Point] = field(default_factory=list)


def timeline_of(history: History, alias: str) -> Timeline | None:
    """An alias's scores by the metric that was judged last. None if it has no score."""
    events = history.events(alias)
    stored = {story.listed.number: story.scores for story in history.versions}

    def scores_at(event: Event) -> dict[str, float]:
        # The first release kept scores only with the version.
        is_undated_verdict = event.entry.time is None and event.entry.event == "verdict"
        return stored.get(event.version, {}) if is_undated_verdict else event.entry.scores

    metric = next((next(iter(s)) for s in map(scores_at, reversed(events)) if s), None)
    if metric is None:
        return None
    timeline, latest = Timeline(metric), dict[int, float]()
    for event in events:
        entry, scores = event.entry, scores_at(event)
        if entry.holder and (again := scores.get(f"holder/{metric}")) is not None:
            latest[entry.holder] = again
            if not event.moved_to:
                timeline.holder.append(Point(event.time, entry.holder, again))
        if metric in scores:
            latest[event.version] = scores[metric]
        subject = event.moved_to or event.version
        point = Point(event.time, subject, latest.get(subject, math.nan))
        if event.moved_to:
            timeline.holder.append(point)
            (timeline.rollbacks if entry.event == "rollback" else timeline.promotions).append(point)
        elif not entry.promoted:
            timeline.losers.append(point)
    return timeline


def draw(history: History, path: Path) -> None:
    judged = {event.entry.alias for story in history.versions for event in story.events}
    found = {alias: timeline_of(history, alias) for alias in sorted(filter(None, judged))}
    timelines = {alias: timeline for alias, timeline in found.items() if timeline}
    if not timelines:
        raise InputError(
            f"No version of {history.name} was scored for an alias, so there is nothing to draw. "
            "Leave out --plot."
        )
    with drawing(path, (8, 0.5 + 3.4 * len(timelines)), history.name) as figure:
        rows = figure.subplots(len(timelines), 1, squeeze=False)
        for (axes,), (alias, timeline) in zip(rows, timelines.items(), strict=True):
            axes.set_title(f"{shortened(alias, 40)} is {_state(history, alias)}")
            _panel(axes, timeline)


def _state(history: History, alias: str) -> str:
    if not (holder := history.holders.get(alias)):
        return "free"
    caveat = "" if history.latest_move(alias) else ", by a move made elsewhere that is not drawn"
    return f"version {holder}{caveat}"


def _panel(axes: "Axes", timeline: Timeline) -> None:
    from matplotlib import dates

    def coordinates(points: list[Point]) -> tuple[Any, list[float]]:
        return [point.time for point in points], [point.score for point in points]

    axes.step(*coordinates(timeline.holder), where="post", color=CHOSEN, label="the holder's score")
    for label, points, color, marker in (
        ("promoted", timeline.promotions, CHOSEN, "o"),
        ("rolled back to", timeline.rollbacks, ACCENT, "D"),
        ("not promoted", timeline.losers, OTHER, "x"),
    ):
        if points:
            axes.scatter(*coordinates(points), 36, color, marker=marker, label=label, zorder=3)
    moves = sorted(timeline.promotions + timeline.rollbacks, key=lambda point: point.time)
    for point in moves[-_MOST_LABELS:]:
        if math.isfinite(point.score):
            place: Any = point.time, point.score
            axes.annotate(f"v{point.version}", place, (5, 6), textcoords="offset points")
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
