"""From ordered series to the chosen checkpoints, with the evidence: for folders and for runs."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from avgtasks.discovery import ambiguity, ordering
from avgtasks.discovery.ambiguity import About, Ambiguity
from avgtasks.discovery.exclusions import FileScreen, set_aside_base
from avgtasks.discovery.selection import Chooser
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import format_for, formats_by_number
from avgtasks.discovery.steps import may_be_from_a_shell, natural_order
from avgtasks.errors import listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import Ref, Skipped
from avgtasks.settings.job import Settings


@dataclass(frozen=True)
class Request:
    """What is asked of the checkpoints."""

    settings: Settings
    # The merge's base, which may lie among the checkpoints.
    base: Checkpoint | None = None
    # Whether two series in one place are refused even where every checkpoint is wanted.
    one_series: bool = False
    # What a user can do about an ambiguity, besides setting `step_format`.
    remedy: str = "Name only the files that you mean"


@dataclass
class Choice:
    """The chosen checkpoints, oldest first, and an account of all the others."""

    refs: list[Ref] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    # The URIs of those that would be chosen, were they not still being written.
    unfinished: list[str] = field(default_factory=list)


def settle(series: Series, request: Request) -> None:
    """Refuse the doubts that the request depends on, and leave out what has no place for it."""
    if request.base:
        set_aside_base(series, request.base)
    for doubt in series.doubts:
        if _matters(doubt, request):
            raise doubt.refusal(request.remedy)
        if doubt.about is About.JOINED and request.settings.needs_order:
            series.notices.append(doubt.problem)
        elif doubt.mixes_series:
            series.notices.append(f"{doubt.problem} They are averaged together.")
    if not series.placed() and (
        request.settings.needs_order or request.settings.rules.steps is not None
    ):
        _place_without_names(series, request)
    by_step = request.settings.takes_the_newest or request.settings.rules.steps is not None
    if by_step and series.placed() and (unplaced := series.unplaced()):
        for reason, odd in _by_oddity(unplaced).items():
            series.skip(odd, reason or "it has no step among the others")
            why = f"as {reason}" if reason else "having no step"
            series.notices.append(f"Left out, {why}: {listing(each.uri for each in odd)}.")
    elif len(series.placed()) > 1:  # a shell's glob names whatever lies beside a series
        for reason, odd in _by_oddity([each for each in series.unplaced() if each.named]).items():
            if reason:
                names = listing(each.uri for each in odd)
                series.notices.append(f"Used because it was named, though {reason}: {names}.")


def _by_oddity(some: Sequence[Listed]) -> dict[str | None, list[Listed]]:
    groups = defaultdict(list)
    for listed in some:
        groups[listed.oddity].append(listed)
    return groups


def _matters(doubt: Ambiguity, request: Request) -> bool:
    if doubt.about is About.RUNS:
        return request.settings.needs_order
    if doubt.about is About.JOINED:
        return False
    if doubt.about is About.SERIES and request.one_series:
        return True
    return doubt.about is About.LEVEL or request.settings.needs_steps


def _place_without_names(series: Series, request: Request) -> None:
    """Take the order from the user, or else from the headers; refuse if neither gives one."""
    paths = [listed.path for listed in series.listed]
    given = all(listed.named for listed in series.listed)
    if len(paths) < 2 or series.basis:
        return
    if given and not may_be_from_a_shell(paths):
        series.basis, series.settled = "the inputs as they were given", True
        return
    ordering.place_by_headers(series)
    count = request.settings.rules.last or request.settings.rules.per_run or 0
    takes_all = count >= len(paths) and set(request.settings.weightings) == {"uniform"}
    if series.placed():
        if given and paths != [listed.path for listed in series.listed]:
            series.notices.append(f"The inputs are in the order of {series.basis}, not as given.")
    elif given and not _has_ten_before_nine(paths):
        series.basis = "the inputs as they were given"
        series.notices.append("Nothing shows these inputs' order, so the last given is the newest.")
    elif request.settings.needs_order and not takes_all:
        problem = (
            f"The newest of {listing(listed.uri for listed in series.listed)} is unknown: they "
            "have no step in their names or their headers, and save times do not survive a copy."
        )
        formats = ambiguity.offers(formats_by_number(paths))
        raise Ambiguity(About.STEPS, problem, formats).refusal(request.remedy)


def _has_ten_before_nine(paths: Sequence[str]) -> bool:
    """Whether names that are alike have their numbers in an order that only a shell would give."""
    are_alike = len({re.sub(r"\d+", "0", path) for path in paths}) == 1
    return are_alike and list(paths) != sorted(paths, key=natural_order)


def choose(
    all_series: Sequence[Series],
    refs: Mapping[Listed, Ref],
    request: Request,
    running: Collection[str],
) -> Choice:
    """Apply a request to series that are settled, and check their order.

    `running` has the ids of the runs whose newest files may be incomplete.
    """
    settings = request.settings
    listed_of = {ref: listed for listed, ref in refs.items()}
    screen = FileScreen(
        listed_of,
        settings.options.section,
        running=running,
        keep_copies=settings.has_numbers,
        keep_named_copies=settings.merge.method != "mean",
        by_age=settings.takes_the_newest,
        base=request.base,
    )
    chooser = Chooser(settings.rules, settings.rules.direction, screen)
    runs = [chooser.in_range([refs[listed] for listed in series.listed]) for series in all_series]
    if settings.rules.rescore:
        chosen = chooser.take([ref for run in runs for ref in run], None, ranked=False)
    else:
        chosen = chooser.choose(runs)

    choice = Choice(chosen, unfinished=screen.unfinished)
    used = {listed_of[ref] for ref in chosen}
    for series, run in zip(all_series, runs, strict=True):
        choice.skipped += series.skipped
        choice.notices += series.notices
        if own := [listed for listed in series.listed if listed in used]:
            _check_order(series, [listed_of[ref] for ref in run], own, request, choice)
    choice.notices += screen.notices
    choice.skipped += chooser.skipped
    choice.skipped += [other for series in all_series for other in series.other_files]
    choice.evidence = list(dict.fromkeys(choice.evidence))
    return choice


def _check_order(
    series: Series, in_range: list[Listed], chosen: list[Listed], request: Request, choice: Choice
) -> None:
    """Add the evidence for a series' order, and refuse what the witnesses contradict."""
    if series.basis is None:
        choice.evidence.append("Nothing gives an order, and the choice needs none.")
        return
    choice.evidence.append(f"The order is that of {series.basis}.")
    if unclear := [doubt.problem for doubt in series.doubts if doubt.about is not About.JOINED]:
        choice.evidence += [f"{problem} The choice does not depend on it." for problem in unclear]
        return
    ordered = [listed for listed in in_range if listed.place] or in_range
    if not request.settings.needs_order:  # then no other header is worth a request
        used = set(chosen)
        ordered = [listed for listed in ordered if listed in used]
    if len(ordered) < 2:
        return
    testimony = ordering.check_order(ordered, chosen)
    choice.evidence += testimony.evidence
    if not (problem := testimony.objection or testimony.remark):
        return
    choice.evidence.append(problem)
    if request.settings.needs_order and testimony.objection and not series.settled:
        spots = [listed.spot for listed in series.listed if listed.spot]
        formats = [format_for(spots, [listed.path for listed in series.listed])] if spots else []
        raise Ambiguity(About.STEPS, problem, ambiguity.offers(formats)).refusal(request.remedy)
    if request.settings.needs_order:
        choice.notices.append(f"{problem} The order is still that of {series.basis}.")
