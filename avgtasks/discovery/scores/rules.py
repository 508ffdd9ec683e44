"""The rules that may lead from a checkpoint to the step of its score, and how well each fits."""

import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from avgtasks.discovery.scores.evidence import Evidence, Save, is_evenly_spaced, stride

# The name, the header and the logged step each count from 0 or from 1, so they differ by 1 at most.
_ORIGINS = (0, 1)
_SHIFTS = (0, -1, 1)
# A loop is taken to save or validate at least once in this many epochs.
_MOST_EPOCHS_BETWEEN = 10
# Numbers that run more than this many times as far as others count something else.
_OTHER_UNIT_RATIO = 2
# Fewer saves than this can fall on the improvements by chance.
_MIN_SAVES_ON_IMPROVEMENT = 4
# It takes this many saves to show a schedule, which a final save may then break.
MIN_SAVES_FOR_SCHEDULE = 3
_STEP_IN_NAME = "the step in its name"


@dataclass(frozen=True)
class Rule:
    """One way in which a loop may have numbered its scores, given its checkpoints' numbers."""

    # How to say it, as the end of the sentence "A checkpoint's loss is ...".
    text: str
    # The step at which each save's score would be logged.
    steps: tuple[int | None, ...]
    # Whether a number in the name or the header is that step as it stands.
    exact: bool = False
    # The steps that the first epoch or batch can have under this rule.
    origins: tuple[int, ...] = _ORIGINS
    # The `select.step_offset` that says the same, if there is one.
    offset: int | None = None
    # Whether the saves are known to be numbered in the logged unit, which is batches.
    counts_batches: bool = False
    # How many logged steps one step of a name stands for.
    scale: int = 1

    @property
    def saved_steps(self) -> list[int]:
        """The distinct steps that have a save, sorted."""
        return sorted({step for step in self.steps if step is not None})


def rules_by_number(evidence: Evidence) -> list[Rule]:
    """Return every distinct rule that takes the name's number or a counter, give or take one."""
    saves = evidence.saves
    name_steps = [save.step for save in saves]
    # The newest save of an unfinished run may still be uploading.
    newest = saves[-1] if evidence.finished or len(saves) < 2 else saves[-2]
    ends = [saves[0], newest]
    # The numberings that are within one of the name's, each with how far it is ahead of that.
    name_leads = {_STEP_IN_NAME: 0}
    rules: list[Rule] = []
    for counter in sorted(saves[0].counters.keys() & newest.counters.keys()):
        label = f"the `{counter}` saved in it"
        lead = _lead_over_name(counter, ends)
        in_batches = counter != "epoch"
        if lead is not None and lead in _SHIFTS:
            name_leads[label] = lead
        elif lead is not None:
            rules += _shifted_rules(name_steps, {label: lead}, in_batches, by_name=True)
        elif _may_be_logged(max(end.counters[counter] for end in ends), evidence):
            numbers = [save.counters.get(counter) for save in saves]  # this opens every save
            if _tells_saves_apart(numbers, name_steps):
                rules += _shifted_rules(numbers, {label: 0}, in_batches, by_name=False)
    if name_steps[0] is not None:
        in_batches = all(save.counts_batches for save in saves)
        rules = [*_shifted_rules(name_steps, name_leads, in_batches, by_name=True), *rules]
    # Of two rules that give the same steps, the first is kept, unless only the second is exact.
    distinct: dict[tuple[int | None, ...], Rule] = {}
    for rule in sorted(rules, key=lambda rule: not rule.exact):
        distinct.setdefault(rule.steps, rule)
    return list(distinct.values())


def _lead_over_name(counter: str, saves: Sequence[Save]) -> int | None:
    """Return how far a counter is ahead of the name's number, if that is the same in each save."""
    leads = {None if save.step is None else save.counters[counter] - save.step for save in saves}
    return leads.pop() if len(leads) == 1 else None


def _may_be_logged(highest: int, evidence: Evidence) -> bool:
    """Whether a counter that reaches this value can be in the metric's unit."""
    return highest <= _OTHER_UNIT_RATIO * (evidence.history.steps[-1] + 1)


def _tells_saves_apart(numbers: Sequence[int | None], name_steps: Sequence[int | None]) -> bool:
    """Whether a counter differs between saves at different steps, as a shared epoch does not."""
    pairs = {pair for pair in zip(numbers, name_steps, strict=True) if pair[0] is not None}
    return len(pairs) == len({number for number, _ in pairs})


def _shifted_rules(
    numbers: Sequence[int | None], leads: Mapping[str, int], in_batches: bool, by_name: bool
) -> Iterator[Rule]:
    """Yield the rules that take the first of some numberings, give or take one.

    `leads` says by how much each numbering is ahead of `numbers`.
    """
    first_label, first_lead = next(iter(leads.items()))
    for shift in _SHIFTS:
        offset = first_lead + shift
        # The logged steps can start only where every numbering then starts at 0 or 1 too.
        origins = tuple(
            origin
            for origin in _ORIGINS
            if all(origin - offset + lead in _ORIGINS for lead in leads.values())
        )
        exact_labels = [label for label, lead in leads.items() if lead == offset]
        if origins or exact_labels:
            where = exact_labels[0] if exact_labels else f"{first_label} {shift:+d}"
            yield Rule(
                f"the value at {where}",
                tuple(None if number is None else number + offset for number in numbers),
                exact=bool(exact_labels),
                origins=origins or _ORIGINS,
                offset=offset if by_name else None,
                counts_batches=in_batches,
            )


def rules_by_scale(evidence: Evidence) -> list[Rule]:
    """Return the rules for names that count epochs and scores that count batches, or vice versa."""
    saves, history = evidence.saves, evidence.history
    name_steps = sorted({save.step for save in saves if save.step is not None})
    if len(name_steps) < 2:
        return []
    scales: list[Fraction] = []
    if not saves[0].counts_batches:
        scales += map(Fraction, _epoch_lengths(history.stride))
    if name_steps[-1] > _OTHER_UNIT_RATIO * history.steps[-1]:
        scales += [Fraction(1, length) for length in _epoch_lengths(stride(name_steps))]
    return [
        _scaled_rule(saves, scale, name_origin, origin)
        for scale, name_origin, origin in itertools.product(scales, _ORIGINS, _ORIGINS)
    ]


def _epoch_lengths(interval: int) -> list[int]:
    """Return how many batches an epoch can have, if whole epochs last `interval` batches."""
    epoch_counts = range(1, _MOST_EPOCHS_BETWEEN + 1)
    lengths = [interval // count for count in epoch_counts if interval % count == 0]
    return [length for length in lengths if length > _OTHER_UNIT_RATIO]


def _scaled_rule(saves: Sequence[Save], scale: Fraction, name_origin: int, origin: int) -> Rule:
    """Return the rule by which one step of a name is `scale` logged steps."""

    def logged_step(name_step: int | None) -> int | None:
        if name_step is None:
            return None
        done_by_name = name_step + 1 - name_origin
        done, remainder = divmod(done_by_name * scale.numerator, scale.denominator)
        return None if remainder else done - 1 + origin

    return Rule(
        f"the value at the end of its epoch, with {max(scale, 1 / scale)} steps to an epoch",
        tuple(logged_step(save.step) for save in saves),
        origins=(origin,),
        scale=max(1, int(scale)),
    )


class Fit(enum.IntEnum):
    """How well a usual schedule of saves and validations explains the steps under a rule."""

    IMPOSSIBLE = 0
    # One numbering runs much further than the other: epoch 40 is not step 40.
    OTHER_UNIT = 1
    # It takes something unusual, such as a missing save or a save before training.
    POSSIBLE = 2
    # Saves come every so often, or with the best scores, from the start to the end.
    ORDINARY = 3
    # An irregular series of saves falls exactly on the scores that improved.
    ON_IMPROVEMENT = 4
    # The saves' own numbers are the logged steps, no more and no fewer.
    IDENTICAL = 5


def fit(rule: Rule, evidence: Evidence) -> Fit:
    """Return the best fit of a rule, over the steps at which training may have started."""
    if rule.exact and rule.saved_steps == evidence.history.steps:
        return Fit.IDENTICAL
    return max(fit_from(origin, rule, evidence) for origin in rule.origins)


def fit_from(origin: int, rule: Rule, evidence: Evidence) -> Fit:
    """Return the fit if training starts at step `origin`. An earlier score is then a baseline."""
    history, finished, saved = evidence.history, evidence.ended_at_highest_step, rule.saved_steps
    logged = [step for step in history.steps if step >= origin]
    if not logged or not any(step in history.values for step in saved):
        return Fit.IMPOSSIBLE
    score_interval = stride(logged) if len(logged) > 1 else logged[0] - origin + 1
    missing_scores = max(0, (saved[-1] - logged[-1]) // score_interval)
    saves_are_regular = is_evenly_spaced(saved)
    saved_before_training = saved[0] < origin and saved[0] not in history.values
    if saved_before_training and not saves_are_regular:
        return Fit.IMPOSSIBLE
    # With scores more than two steps apart, a rule that is one off would match none of them.
    cannot_be_one_off = saved[0] == history.steps[0] or score_interval > 2
    scores_may_have_stopped = rule.exact and cannot_be_one_off
    if finished and missing_scores and not scores_may_have_stopped:
        return Fit.IMPOSSIBLE

    values = {step: history.values[step] for step in logged}
    scored = [step for step in saved if step <= logged[-1]]
    if not finished and logged[-1] not in scored:  # the last score's save may be on its way
        del values[logged[-1]]
    # Likewise, the last save's score may be on its way.
    unscored_saves_allowed = 0 if finished else 1
    saves_are_scored = len(saved) - len(scored) <= unscored_saves_allowed
    on_improvement = saves_are_scored and _are_improvements(scored, values)
    if on_improvement and not saves_are_regular and len(scored) >= _MIN_SAVES_ON_IMPROVEMENT:
        return Fit.ON_IMPROVEMENT

    if _runs_much_further(logged, saved) and not (on_improvement or rule.counts_batches):
        return Fit.OTHER_UNIT
    # An evaluator that runs apart from the trainer may lag, but it logs the saves' own numbers.
    evaluator_lags = len(logged) > 1 and set(logged) <= set(saved)
    if _runs_much_further(saved, logged) and not evaluator_lags:
        return Fit.OTHER_UNIT

    scores_may_yet_come = not finished and (missing_scores == 1 or rule.exact)
    validates_to_the_end = missing_scores == 0 or scores_may_yet_come
    validates_from_the_start = logged[0] - score_interval < origin and not saved_before_training
    saves_follow_a_plan = (
        (saves_are_regular and _spans_training(saved, origin, logged[-1], finished))
        or (finished and _ends_with_final_save(saved, origin, logged[-1]))
        or on_improvement
        or _are_best(saved, values)
    )
    if validates_from_the_start and validates_to_the_end and saves_follow_a_plan:
        return Fit.ORDINARY
    return Fit.POSSIBLE


def _runs_much_further(steps: Sequence[int], others: Sequence[int]) -> bool:
    return steps[-1] + 1 > _OTHER_UNIT_RATIO * (others[-1] + 1)


def _spans_training(saved: Sequence[int], origin: int, last_logged: int, finished: bool) -> bool:
    """Whether regular saves cover the whole run, or its end if it keeps only the last few."""
    if finished and saved[-1] == last_logged:
        return True
    interval = stride(saved)
    # In an unfinished run, the save at the last logged step may be on its way.
    due_until = last_logged if finished else last_logged - 1
    next_is_not_due = saved[-1] + interval > due_until
    has_first_save = saved[0] - interval < origin
    keeps_only_the_last = not finished and saved[0] - 2 * interval > origin
    return (has_first_save or keeps_only_the_last) and next_is_not_due


def _ends_with_final_save(saved: Sequence[int], origin: int, last_logged: int) -> bool:
    """Whether regular saves from the start are followed by an early one, when training ended."""
    *regular, final = saved
    if len(regular) < MIN_SAVES_FOR_SCHEDULE or not is_evenly_spaced(regular):
        return False
    interval = stride(regular)
    has_first_save = regular[0] - interval < origin
    return has_first_save and last_logged <= final < regular[-1] + interval


def _are_improvements(saved: Sequence[int], values: dict[int, float]) -> bool:
    """Whether the saves are the last few scores that beat all before them, in either direction."""
    for sign in (1, -1):
        improvements, best = [], float("-inf")
        for step, value in values.items():
            if sign * value > best:
                improvements.append(step)
                best = sign * value
        if saved and improvements[-len(saved) :] == saved:
            return True
    return False


def _are_best(saved: Sequence[int], values: dict[int, float]) -> bool:
    """Whether the saves are those with the lowest scores, or the highest, and at most half."""
    ranked, count = sorted(values, key=values.__getitem__), len(saved)
    lowest, highest = sorted(ranked[:count]), sorted(ranked[-count:])
    return 2 * count <= len(ranked) and saved in (lowest, highest)
