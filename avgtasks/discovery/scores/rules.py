"""The rules by which a loop of one's own may have numbered its checkpoints and its scores."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from avgtasks.discovery.scores.evidence import Evidence, Save
from avgtasks.discovery.scores.history import stride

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
