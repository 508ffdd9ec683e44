"""The rules that may lead from a checkpoint to the step of its score."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from avgtasks.discovery.scores.evidence import Evidence, Save, stride

# The name, the header and the logged step each count from 0 or from 1, so they differ by 1 at most.
_ORIGINS = (0, 1)
_SHIFTS = (0, -1, 1)
# A loop is taken to save or validate at least once in this many epochs.
_MOST_EPOCHS_BETWEEN = 10
# Numbers that run more than this many times as far as others count something else.
_OTHER_UNIT_RATIO = 2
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
