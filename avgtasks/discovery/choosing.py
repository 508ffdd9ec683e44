"""From ordered series to the chosen checkpoints, with the evidence: for folders and for runs."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from avgtasks.discovery import ambiguity, ordering
from avgtasks.discovery.ambiguity import About, Ambiguity
from avgtasks.discovery.exclusions import FileScreen, set_aside_base
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import format_for, formats_by_number
from avgtasks.discovery.steps import may_be_from_a_shell, natural_order
from avgtasks.errors import listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import Ref, Skipped
from avgtasks.settings.evaluation import Mode
from avgtasks.settings.job import Rules, Settings
from avgtasks.settings.merge import PLAIN, Merge
from avgtasks.settings.options import Weighting, parse_steps


@dataclass(frozen=True)
class SelectionRequest:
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


def resolve_ambiguities(series: Series, request: SelectionRequest) -> None:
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


def _matters(doubt: Ambiguity, request: SelectionRequest) -> bool:
    if doubt.about is About.RUNS:
        return request.settings.needs_order
    if doubt.about is About.JOINED:
        return False
    if doubt.about is About.SERIES and request.one_series:
        return True
    return doubt.about is About.LEVEL or request.settings.needs_steps


def _place_without_names(series: Series, request: SelectionRequest) -> None:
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
    request: SelectionRequest,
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
    chooser = Selector(settings.rules, settings.rules.direction, screen)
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
    series: Series,
    in_range: list[Listed],
    chosen: list[Listed],
    request: SelectionRequest,
    choice: Choice,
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


class CheckpointFilter(Protocol):
    def prepare(self, refs: Sequence[Ref]) -> None:
        """Get ready to be asked about these."""

    def objection(self, ref: Ref, taken: Sequence[Ref]) -> str | None:
        """Why a checkpoint cannot join those already taken, or None."""


def best_first(refs: Sequence[Ref], mode: Mode) -> list[Ref]:
    """Those that have a score, best first. Of two equal ones, the newer comes first."""
    sign = 1 if mode == "min" else -1
    scored = [ref for ref in reversed(refs) if ref.metric is not None]
    return sorted(scored, key=lambda ref: sign * (ref.metric or 0))


def weighted(refs: Sequence[Ref], weighting: Weighting, merge: Merge = PLAIN) -> list[Ref]:
    """The checkpoints with their weights in a mean, or in another merge."""
    weights = merge.amounts(weighting, len(refs))
    return [dataclasses.replace(r, weight=w) for r, w in zip(refs, weights, strict=True)]


class Selector:
    """Narrows the checkpoints of each run, oldest first, and notes why each other one is out."""

    def __init__(
        self, rules: Rules, mode: Mode | None, screen: CheckpointFilter | None = None
    ) -> None:
        self._rules, self._mode, self._screen = rules, mode, screen
        self.skipped: list[Skipped] = []

    def in_range(self, run: Sequence[Ref]) -> list[Ref]:
        """Apply `steps` and `every` to one run."""
        rules, kept = self._rules, list(run)
        if rules.steps is not None:
            low, high = parse_steps(rules.steps)
            inside = [ref for ref in kept if ref.step is not None and low <= ref.step <= high]
            kept = self._keep(kept, inside, f"not within steps {rules.steps}")
        if rules.every:
            # Copies of one checkpoint share a step, and count as one.
            places = [ref.uri if ref.step is None else ref.step for ref in kept]
            newest_first = list(dict.fromkeys(places))[::-1]
            wanted = set(newest_first[:: rules.every])
            thinned = [ref for ref, place in zip(kept, places, strict=True) if place in wanted]
            kept = self._keep(kept, thinned, f"every: {rules.every} counts back from the newest")
        return kept

    def choose(self, runs: Sequence[Sequence[Ref]]) -> list[Ref]:
        """Apply `per_run`, then `best` or `last`."""
        rules = self._rules
        if rules.per_run:
            ranked = self._mode is not None
            runs = [self.take(run, rules.per_run, ranked, " of its run") for run in runs]
        pool = [ref for run in runs for ref in run]
        return self.take(pool, rules.best or rules.last, bool(rules.best))

    def take(self, refs: Sequence[Ref], count: int | None, ranked: bool, of: str = "") -> list[Ref]:
        """The best or the last `count` that the screen lets through, oldest first."""
        order = best_first(refs, self._mode) if ranked and self._mode else list(reversed(refs))
        self._keep(refs, order, "it has no score")
        if count is None:  # of two copies, the one with a step has the right place
            order.sort(key=lambda ref: ref.step is None)
        if self._screen:
            self._screen.prepare(order[:count])
        taken: list[Ref] = []
        for ref in order:
            reason = None
            if len(taken) == count:
                reason = f"not among the {'best' if ranked else 'last'} {count}{of}"
                # Where the cut falls within one step, a copy is harmless and a rival is not.
                if self._screen and not ranked and ref.shares_step_with(taken[-1]):
                    reason = self._screen.objection(ref, taken) or reason
            elif self._screen:
                reason = self._screen.objection(ref, taken)
            if reason:
                self.skipped.append(Skipped(ref.uri, reason))
            else:
                taken.append(ref)
        chosen = set(taken)
        return [ref for ref in refs if ref in chosen]

    def _keep(self, refs: Sequence[Ref], kept: Sequence[Ref], reason: str) -> list[Ref]:
        wanted = set(kept)
        self.skipped += [Skipped(ref.uri, reason) for ref in refs if ref not in wanted]
        return [ref for ref in refs if ref in wanted]
