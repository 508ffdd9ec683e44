"""Choosing among listed checkpoints, for folders and for runs alike.

A lister calls `resolve_ambiguities` on each series. `choose` then applies the rules of `select`
with a `Selector`, and checks the order of what was chosen.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from avgtasks.discovery import ordering
from avgtasks.discovery.names import mask_digits, may_be_from_a_shell, natural_order, parse
from avgtasks.discovery.one_series import NO_STEP
from avgtasks.discovery.screening import FileScreen
from avgtasks.discovery.series import AmbiguousError, Listed, Series
from avgtasks.discovery.step_format import format_for, formats_by_number
from avgtasks.errors import listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import Ref, Skipped
from avgtasks.settings.evaluation import Mode, rank
from avgtasks.settings.job import Rules, Settings
from avgtasks.settings.merge import PLAIN, Merge
from avgtasks.settings.options import Weighting, parse_steps


@dataclass(frozen=True)
class SelectionRequest:
    """The settings to choose by."""

    settings: Settings
    # The merge's base, which may lie among the checkpoints.
    base: Checkpoint | None = None


@dataclass
class Choice:
    """The chosen checkpoints, oldest first, and why each of the others is left out."""

    refs: list[Ref] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    # The URIs of those that would be chosen, were they not still being written.
    unfinished: list[str] = field(default_factory=list)


def resolve_ambiguities(series: Series, settings: Settings) -> None:
    """Raise for an ambiguity that the result depends on.

    If the settings go by steps, checkpoints without one are left out of the series.
    """
    for ambiguity in series.ambiguities:
        if not ambiguity.only_order or settings.needs_order or _steps_matter(series, settings):
            raise ambiguity
    has_step_range = settings.rules.steps is not None
    if not series.placed() and (settings.needs_order or has_step_range):
        _order_without_steps_in_names(series, settings)
    if not series.placed():
        return
    if has_step_range and (odd := [each.uri for each in series.placed() if each.step is None]):
        problem = "A range of steps needs whole numbers, and so does follow"
        raise AmbiguousError(f"{problem}; unlike in {listing(odd, 3)}.")
    goes_by_step = settings.takes_the_newest or has_step_range
    by_reason = defaultdict(list)
    for listed in series.unplaced():
        by_reason[listed.outlier_reason or NO_STEP].append(listed)
    for reason, unplaced in by_reason.items():
        named = [listed.uri for listed in unplaced if listed.named]
        if goes_by_step:
            series.skip(unplaced, reason)
            series.notices += [f"Left out, as {reason}: {listing(named)}."] if named else []
        elif named and reason != NO_STEP:  # a shell's glob names whatever lies beside a series
            series.notices.append(f"Used because it was named, though {reason}: {listing(named)}.")


def _steps_matter(series: Series, settings: Settings) -> bool:
    """Whether the settings go by steps, and some checkpoint's own step is in doubt."""
    labels = (parse(listed.label()) for listed in series.listed)
    return settings.needs_steps and not all(name.has_step for name in labels)


def _order_without_steps_in_names(series: Series, settings: Settings) -> None:
    """Take the order from the user, or else from the headers. Raise if neither gives one."""
    paths = [listed.path for listed in series.listed]
    are_named = all(listed.named for listed in series.listed)
    if len(paths) < 2 or series.ordered_by:
        return
    if are_named and not may_be_from_a_shell(paths):
        series.ordered_by, series.order_is_fixed = "the inputs as they were given", True
        return
    ordering.place_by_headers(series)
    count = settings.rules.last or settings.rules.per_run or 0
    takes_all = count >= len(paths) and set(settings.weightings) == {"uniform"}
    if series.placed():
        if are_named and paths != [listed.path for listed in series.listed]:
            series.notices.append(
                f"The inputs are in the order of {series.ordered_by}, not as given."
            )
    elif are_named and not _has_ten_before_nine(paths):
        series.ordered_by = "the inputs as they were given"
        series.notices.append("Nothing shows these inputs' order, so the last given is the newest.")
    elif settings.needs_order and not takes_all:
        problem = (
            f"The newest of {listing(listed.uri for listed in series.listed)} is unknown: they "
            "have no steps of one training in their names or their headers, and save times do not "
            "survive a copy."
        )
        if formats := formats_by_number(paths):
            problem += " A step_format helps only if its number really is the step."
        raise AmbiguousError(problem, formats, only_order=True)


def _has_ten_before_nine(paths: Sequence[str]) -> bool:
    """Whether similar names are out of numeric order, as a shell's glob leaves them."""
    are_alike = len(set(map(mask_digits, paths))) == 1
    return are_alike and list(paths) != sorted(paths, key=natural_order)


def choose(
    all_series: Sequence[Series],
    refs: Mapping[Listed, Ref],
    request: SelectionRequest,
    running: Collection[str],
) -> Choice:
    """Choose from series whose ambiguities are resolved, and check their order.

    `running` has the ids of the runs whose newest files may be incomplete.
    """
    settings = request.settings
    listed_of = {ref: listed for listed, ref in refs.items()}
    file_filter = FileScreen(
        listed_of,
        settings.options.section,
        running=running,
        keep_copies=settings.has_explicit_weights,
        keep_named_copies=settings.merge.method != "mean",
        by_age=settings.takes_the_newest,
        base=request.base,
    )
    selector = Selector(settings.rules, settings.rules.direction, file_filter)
    runs = [selector.in_range([refs[listed] for listed in series.listed]) for series in all_series]
    if settings.rules.rescore:
        chosen = selector.take([ref for run in runs for ref in run], None, ranked=False)
    else:
        chosen = selector.choose(runs)

    choice = Choice(chosen, unfinished=file_filter.unfinished)
    used = {listed_of[ref] for ref in chosen}
    for series, run in zip(all_series, runs, strict=True):
        choice.skipped += series.skipped
        choice.notices += series.notices
        if own := [listed for listed in series.listed if listed in used]:
            _check_order(series, [listed_of[ref] for ref in run], own, request, choice)
    choice.notices += file_filter.notices
    choice.skipped += selector.skipped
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
    """Add the evidence for a series' order. Raise if headers or save times contradict it."""
    if series.ordered_by is None:
        choice.evidence.append("Nothing gives an order, and the choice needs none.")
        return
    choice.evidence.append(f"The order is that of {series.ordered_by}.")
    if unclear := series.ambiguities:
        choice.evidence += [f"{problem} The choice does not depend on it." for problem in unclear]
        return
    ordered = [listed for listed in in_range if listed.sort_key] or in_range
    if not request.settings.needs_order:  # then no other header is worth a request
        used = set(chosen)
        ordered = [listed for listed in ordered if listed in used]
    if len(ordered) < 2:
        return
    check = ordering.check_order(ordered, chosen)
    choice.evidence += check.evidence
    if not (problem := check.objection or check.remark):
        return
    choice.evidence.append(problem)
    if request.settings.needs_order and check.objection and not series.order_is_fixed:
        spans = [listed.step_span for listed in series.listed if listed.step_span]
        formats = [format_for(spans, [listed.path for listed in series.listed])] if spans else []
        raise AmbiguousError(problem, formats, only_order=True)
    if request.settings.needs_order:
        choice.notices.append(f"{problem} The order is still that of {series.ordered_by}.")


def best_first(refs: Sequence[Ref], mode: Mode) -> list[Ref]:
    """Return the checkpoints that have a score, best first. The newer wins a tie."""
    scores = {position: ref.metric for position, ref in enumerate(refs) if ref.metric is not None}
    return [refs[position] for position in rank(scores, mode)]


def weighted(refs: Sequence[Ref], weighting: Weighting, merge: Merge = PLAIN) -> list[Ref]:
    """Return the checkpoints with their weights in a mean, or in another merge."""
    weights = merge.amounts(weighting, len(refs))
    return [dataclasses.replace(r, weight=w) for r, w in zip(refs, weights, strict=True)]


class Selector:
    """The rules of `select`, applied to each run's checkpoints, which come oldest first.

    It reads no files itself. `skipped` collects why each checkpoint is left out.
    """

    def __init__(
        self, rules: Rules, mode: Mode | None, file_filter: FileScreen | None = None
    ) -> None:
        self._rules, self._mode, self._filter = rules, mode, file_filter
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

    def take(
        self, refs: Sequence[Ref], count: int | None, ranked: bool, scope: str = ""
    ) -> list[Ref]:
        """Return the best or the last `count` that pass the filter, oldest first.

        `scope` ends the reason that the others get, as in "not among the last 3 of its run".
        """
        order = best_first(refs, self._mode) if ranked and self._mode else list(reversed(refs))
        self._keep(refs, order, "it has no score")
        if count is None:  # of two copies, the one with a step has the right place
            order.sort(key=lambda ref: ref.step is None)
        if self._filter:
            self._filter.prepare(order[:count])
        taken: list[Ref] = []
        for ref in order:
            reason = None
            if len(taken) == count:
                reason = f"not among the {'best' if ranked else 'last'} {count}{scope}"
                # If the cut falls between two files of one step, the filter raises unless they
                # hold the same weights.
                if self._filter and not ranked and ref.shares_step_with(taken[-1]):
                    reason = self._filter.reason_to_skip(ref, taken) or reason
            elif self._filter:
                reason = self._filter.reason_to_skip(ref, taken)
            if reason:
                self.skipped.append(Skipped(ref.uri, reason))
            else:
                taken.append(ref)
        chosen = set(taken)
        return [ref for ref in refs if ref in chosen]

    def _keep(self, refs: Sequence[Ref], kept: Sequence[Ref], reason: str) -> list[Ref]:
        """Return `kept` in the order of `refs`, and note the reason for the rest."""
        wanted = set(kept)
        self.skipped += [Skipped(ref.uri, reason) for ref in refs if ref not in wanted]
        return [ref for ref in refs if ref in wanted]
