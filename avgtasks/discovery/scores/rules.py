"""The rules by which a loop of one's own may have numbered its checkpoints and its scores."""

import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from avgtasks.discovery.scores.evidence import Evidence, Save, is_even, stride

# Each of the name, the header and the logged step counts from 0 or from 1.
_ORIGINS = (0, 1)
_SHIFTS = (0, -1, 1)
_MOST_EPOCHS_BETWEEN = 10
_NAME = "the step in its name"


@dataclass(frozen=True)
class Rule:
    """The step at which each save's score would be logged, if it has one."""

    text: str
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
    def saved(self) -> list[int]:
        return sorted({step for step in self.steps if step is not None})


def rules_by_number(evidence: Evidence) -> list[Rule]:
    """Every distinct rule that takes the name's number or a counter, give or take one."""
    saves = evidence.saves
    names = [save.step for save in saves]
    # The newest of an unfinished run may still be uploading.
    ends = [saves[0], saves[-1 if evidence.finished or len(saves) < 2 else -2]]
    like_names: dict[str, int] = {}
    rules: list[Rule] = []
    for counter in sorted(ends[0].counters.keys() & ends[1].counters.keys()):
        label = f"the `{counter}` saved in it"
        leads = {None if end.step is None else end.counters[counter] - end.step for end in ends}
        lead = leads.pop() if len(leads) == 1 else None
        in_batches = counter != "epoch"
        if lead is not None and lead in _SHIFTS:
            like_names[label] = lead
        elif lead is not None:
            rules += _shifted(names, {label: lead}, in_batches, by_name=True)
        elif _may_be_logged(evidence, max(end.counters[counter] for end in ends)):
            numbers = [save.counters.get(counter) for save in saves]
            if _tells_apart(numbers, names):
                rules += _shifted(numbers, {label: 0}, in_batches, by_name=False)
    if names[0] is not None:
        in_batches = all(save.counts_batches for save in saves)
        rules = [*_shifted(names, {_NAME: 0} | like_names, in_batches, by_name=True), *rules]
    # Of two that agree, the first is kept, unless only the second is exact.
    distinct: dict[tuple[int | None, ...], Rule] = {}
    for rule in sorted(rules, key=lambda rule: not rule.exact):
        distinct.setdefault(rule.steps, rule)
    return list(distinct.values())


def rules_by_scale(evidence: Evidence) -> list[Rule]:
    """The rules for names that count epochs and scores that count batches, or the reverse."""
    saves, history = evidence.saves, evidence.history
    names = sorted({save.step for save in saves if save.step is not None})
    if len(names) < 2:
        return []
    scales: list[Fraction] = []
    if not saves[0].counts_batches:
        scales += map(Fraction, _epoch_lengths(history.stride))
    if names[-1] > 2 * history.steps[-1]:
        scales += [Fraction(1, length) for length in _epoch_lengths(stride(names))]
    return [
        _scaled(saves, scale, name_origin, origin)
        for scale, name_origin, origin in itertools.product(scales, _ORIGINS, _ORIGINS)
    ]


def _may_be_logged(evidence: Evidence, highest: int) -> bool:
    """Whether a counter can be in the metric's unit. If not, no other header need be read."""
    return highest <= 2 * (evidence.history.steps[-1] + 1)


def _tells_apart(numbers: Sequence[int | None], names: Sequence[int | None]) -> bool:
    """Whether saves at different steps differ in a counter, unlike two within one epoch."""
    pairs = {pair for pair in zip(numbers, names, strict=True) if pair[0] is not None}
    return len(pairs) == len({number for number, _ in pairs})


def _shifted(
    numbers: Sequence[int | None], leads: Mapping[str, int], in_batches: bool, by_name: bool
) -> Iterator[Rule]:
    """The rules for numberings that differ from `numbers` only by their constant `leads`."""
    first_label, first_lead = next(iter(leads.items()))
    for shift in _SHIFTS:
        offset = first_lead + shift
        origins = tuple(
            origin
            for origin in _ORIGINS
            if all(origin - offset + lead in _ORIGINS for lead in leads.values())
        )
        exact = [label for label, lead in leads.items() if lead == offset]
        if origins or exact:
            yield Rule(
                f"the value at {exact[0] if exact else f'{first_label} {shift:+d}'}",
                tuple(None if number is None else number + offset for number in numbers),
                exact=bool(exact),
                origins=origins or _ORIGINS,
                offset=offset if by_name else None,
                counts_batches=in_batches,
            )


def _epoch_lengths(batches: int) -> list[int]:
    """How many batches an epoch can have, if something happens once in this many."""
    epochs = range(1, _MOST_EPOCHS_BETWEEN + 1)
    return [batches // count for count in epochs if batches % count == 0 and batches > 2 * count]


def _scaled(saves: Sequence[Save], scale: Fraction, name_origin: int, origin: int) -> Rule:
    def logged_step(name: int | None) -> int | None:
        if name is None:
            return None
        done, part = divmod((name + 1 - name_origin) * scale.numerator, scale.denominator)
        return None if part else done - 1 + origin

    return Rule(
        f"the value at the end of its epoch, with {max(scale, 1 / scale)} steps to an epoch",
        tuple(logged_step(save.step) for save in saves),
        origins=(origin,),
        scale=max(1, int(scale)),
    )


# Fewer saves than this can fall on the improvements by chance.
_TELLING_SAVES = 4


class Fit(enum.IntEnum):
    IMPOSSIBLE = 0
    # One series runs much further than the other: epoch 40 is not step 40.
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
    if rule.exact and rule.saved == evidence.history.steps:
        return Fit.IDENTICAL
    return max(fit_from(origin, rule, evidence) for origin in rule.origins)


def fit_from(origin: int, rule: Rule, evidence: Evidence) -> Fit:
    """The fit if training starts at step `origin`, so that an earlier score is a baseline."""
    history, finished, saved = evidence.history, evidence.ended_at_highest_step, rule.saved
    logged = [step for step in history.steps if step >= origin]
    if not logged or not any(step in history.values for step in saved):
        return Fit.IMPOSSIBLE
    every = stride(logged) if len(logged) > 1 else logged[0] - origin + 1
    overdue = max(0, (saved[-1] - logged[-1]) // every)  # validations that never came
    regular = is_even(saved)
    before_training = saved[0] < origin and saved[0] not in history.values
    scores_may_have_stopped = rule.exact and (saved[0] == history.steps[0] or every > 2)
    if (before_training and not regular) or (finished and overdue and not scores_may_have_stopped):
        return Fit.IMPOSSIBLE

    values = {step: history.values[step] for step in logged}
    scored = [step for step in saved if step <= logged[-1]]
    if not finished and logged[-1] not in scored:  # its save may be on its way
        del values[logged[-1]]
    on_improvement = len(saved) - len(scored) <= (not finished) and _improves(scored, values)
    if on_improvement and not regular and len(scored) >= _TELLING_SAVES:
        return Fit.ON_IMPROVEMENT
    if logged[-1] + 1 > 2 * (saved[-1] + 1) and not (on_improvement or rule.counts_batches):
        return Fit.OTHER_UNIT
    evaluator_lags = len(logged) > 1 and set(logged) <= set(saved)
    if saved[-1] + 1 > 2 * (logged[-1] + 1) and not evaluator_lags:
        return Fit.OTHER_UNIT

    # An evaluator that runs apart from the trainer may lag, but it logs the saves' own numbers.
    in_time = overdue == 0 or (not finished and (overdue == 1 or rule.exact))
    validates_throughout = logged[0] - every < origin and not before_training and in_time
    saves_by_plan = (
        (regular and _spans_training(saved, origin, logged[-1], finished))
        or (finished and _ends_with_final_save(saved, origin, logged[-1]))
        or on_improvement
        or _are_best(saved, values)
    )
    return Fit.ORDINARY if validates_throughout and saves_by_plan else Fit.POSSIBLE


def _spans_training(saved: Sequence[int], origin: int, last: int, finished: bool) -> bool:
    """Whether regular saves miss no turn, except that a run may keep only the last ones."""
    if finished and saved[-1] == last:
        return True
    every = stride(saved)
    next_is_not_due = saved[-1] + every > last - (not finished)
    keeps_last = not finished and saved[0] - 2 * every > origin
    return (saved[0] - every < origin or keeps_last) and next_is_not_due


def _ends_with_final_save(saved: Sequence[int], origin: int, last: int) -> bool:
    """Whether regular saves from the start are followed by an early one, when training ended."""
    *inner, final = saved
    if len(inner) < 3 or not is_even(inner):
        return False
    return inner[0] - stride(inner) < origin and last <= final < inner[-1] + stride(inner)


def _improves(saved: Sequence[int], values: dict[int, float]) -> bool:
    """Whether the saves are the last few scores that beat all before them, in either direction."""
    for sign in (1, -1):
        records, best = [], float("-inf")
        for step, value in values.items():
            if sign * value > best:
                records.append(step)
                best = sign * value
        if saved and records[-len(saved) :] == saved:
            return True
    return False


def _are_best(saved: Sequence[int], values: dict[int, float]) -> bool:
    """Whether the saves are the few with the lowest scores, or the highest."""
    ranked, count = sorted(values, key=values.__getitem__), len(saved)
    return 2 * count <= len(ranked) and saved in (sorted(ranked[:count]), sorted(ranked[-count:]))
