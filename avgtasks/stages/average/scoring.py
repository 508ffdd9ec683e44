"""Scoring checkpoints, and mixes of them, with the recipe's evaluator."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from avgtasks.discovery.selection import Chooser, from_one_run, weighted
from avgtasks.engine import outputs
from avgtasks.errors import InputError, NonFiniteError
from avgtasks.models.build import no_model
from avgtasks.models.score import Evaluator
from avgtasks.options import parse_weights
from avgtasks.recipe.needs import Making
from avgtasks.records import Mix, Ref, Selection, Skipped, Trial
from avgtasks.search.candidates import Candidate
from avgtasks.search.strategies import Search, single
from avgtasks.session import Session
from avgtasks.stages.average.spread import Spread


@contextmanager
def score_candidate(
    session: Session, making: Making, selection: Selection
) -> Iterator[Callable[[Mix], float]]:
    """Open the checkpoints and the model, and give the function that scores a mix of them."""
    refs, evaluate = selection.checkpoints, making.required_evaluate
    newest = session.checkpoints.all_chosen(refs)[-1]
    with session.loader(making.model_spec, making.code, newest) as loader:
        if loader is None:
            raise no_model(newest.name)
        evaluator = Evaluator(
            loader.code, evaluate.function, evaluate.args, evaluate.metric, loader.device
        )

        def score(mix: Mix) -> float:
            members = [dataclasses.replace(refs[at], weight=mix.weights[at]) for at in mix.members]
            plan = session.checkpoints.plan(members, making.average.options)
            batches = making.average.refresh_batchnorm if mix.refreshed else None
            candidate = Candidate(plan, f"the candidate {mix.label!r}", loader, batches)
            return evaluator(candidate.model(), candidate.name).metrics[evaluator.metric]

        yield score


def without_non_finite(session: Session, making: Making, selection: Selection) -> Selection:
    """Leave out each checkpoint that holds NaN, or an infinity that the others lack."""
    while True:
        refs = weighted(selection.checkpoints, "uniform")
        try:
            outputs.dry_run(session.checkpoints.plan(refs, making.average.options))
            return selection.with_checkpoints(refs)
        except NonFiniteError as error:
            if len(refs) == 1:
                raise
            names = [session.checkpoints.chosen(ref).name for ref in refs]
            culprit = refs.pop(names.index(error.checkpoint))
            skipped = (*selection.skipped, Skipped(culprit.uri, error.problem))
            selection = dataclasses.replace(selection, checkpoints=tuple(refs), skipped=skipped)
            selection = selection.with_notices(f"{culprit.label} is left out: it is not finite.")


def rescore(session: Session, making: Making, selection: Selection, spread: Spread) -> Selection:
    """Rank the checkpoints by the evaluator, and keep those that `select` asks for."""
    selection = without_non_finite(session, making, selection)
    refs, evaluate, select = selection.checkpoints, making.required_evaluate, making.select
    labels = [ref.label for ref in refs]
    with spread(score_candidate, selection) as score:
        scores = score([single(position, labels) for position in range(len(refs))])
    runs: dict[str | None, list[Ref]] = {}
    for ref, value in zip(refs, scores, strict=True):
        metric = value if math.isfinite(value) else None
        origin = ref.origin if select.per_run else None
        runs.setdefault(origin, []).append(dataclasses.replace(ref, metric=metric, weight=0.0))
    chooser = Chooser(select, evaluate.direction)
    chosen = chooser.choose(list(runs.values()))
    if len(chosen) < (needed := select.best or select.last or 1):
        raise InputError(
            f"{needed} checkpoints are needed, and only {len(chosen)} have finite weights and a "
            f"finite {evaluate.metric}. Ask for fewer in select."
        )
    others = [ref for run in runs.values() for ref in run if ref not in chosen]
    return Selection(
        tuple(weighted(chosen, parse_weights(making.average.weights))),
        selection.skipped + tuple(chooser.skipped),
        (*selection.notices, f"Each checkpoint's {evaluate.metric} is from {evaluate.function}."),
        others=tuple(ref for ref in others if ref.metric is not None),
        evidence=selection.evidence,
    )


def search(making: Making, selection: Selection, spread: Spread) -> tuple[Trial, list[Trial]]:
    """The best mix, and every one that was tried."""
    refs, average = selection.checkpoints, making.average
    known = {}
    if making.select.rescore:
        known = {at: ref.metric for at, ref in enumerate(refs) if ref.metric is not None}
    labels = [ref.label for ref in refs]
    if len(set(labels)) < len(labels):
        labels = [f"{label} #{number}" for number, label in enumerate(labels, 1)]
    mode, refresh = making.required_evaluate.direction, average.refresh_batchnorm is not None
    with spread(score_candidate, selection) as score:
        strategy = Search(labels, score, mode, average.budget, refresh, known)
        return strategy.run(average.search, from_one_run(refs))
