"""Scoring checkpoints, and mixes of them, with the recipe's evaluator."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from avgtasks import identity
from avgtasks.discovery.selection import from_one_run
from avgtasks.evaluators.scripts import named_files
from avgtasks.live_functions import LiveFunction
from avgtasks.models.build import no_model
from avgtasks.options import parse_weights
from avgtasks.recipe.needs import Making
from avgtasks.records import Mix, Selection
from avgtasks.search import choice
from avgtasks.search.candidates import Candidate
from avgtasks.search.kept_scores import KeptScores, can_keep
from avgtasks.search.merges import Given
from avgtasks.search.strategies import Settings
from avgtasks.search.trials import Measure, Scorer
from avgtasks.session import Session
from avgtasks.stages.average.spread import Spread, in_this_process


@contextmanager
def score_candidate(
    session: Session, making: Making, selection: Selection
) -> Iterator[Callable[[Mix], Measure]]:
    """Open the checkpoints and the model, and give the function that scores a mix of them."""
    spec, code = making.search_evaluator, session.code(making.code)
    newest = session.checkpoints.template(selection, making.average.section)
    with session.loader(making.model_spec, making.code, newest) as loader:
        of_models = None
        if not spec.command:
            if loader is None:
                raise no_model(newest.name)
            of_models = spec.for_models(code, loader.device, newest)

        @choice.unless_too_large
        def score(mix: Mix) -> Measure:
            plan = session.checkpoints.plan(
                choice.members_of(mix, selection), making.average.options
            )
            batches = making.average.refresh_batchnorm if mix.refreshed else None
            candidate = Candidate(plan, f"the candidate {mix.name!r}", loader, batches)
            if of_models:
                return Measure.of(of_models(candidate.model(), candidate.name), spec.metric)
            with candidate.path(session.scratch.path()) as path:
                return Measure.of(spec.for_files(code)(path, candidate.name), spec.metric)

        yield score


class Scoring:
    """Rescores and searches one selection. No candidate is scored twice, in this run or a later.

    `force` drops the scores of earlier runs.
    """

    def __init__(
        self,
        session: Session,
        making: Making,
        selection: Selection,
        cluster: Spread | None = None,
        force: bool = False,
    ) -> None:
        self._session, self._making, self._cluster = session, making, cluster
        self._kept = _kept_scores(session, making, selection)
        if force:
            self._kept.forget()
        self._selection = choice.without_non_finite(
            selection,
            functools.partial(session.checkpoints.plan, options=making.average.options),
            lambda ref: session.checkpoints.chosen(ref).name,
        )

    @property
    def selection(self) -> Selection:
        return self._selection.with_notices(*self._kept.notices)

    def rescore(self) -> None:
        """Rank the checkpoints by the evaluator, and keep those that `select` asks for."""
        making, spec = self._making, self._making.search_evaluator
        mode, weighting = making.required_evaluate.direction, parse_weights(making.average.weights)
        with self._scorer() as score:
            chosen = choice.rescored(self._selection, score, making.select, mode, weighting)
        self._selection = chosen.with_notices(
            f"Each checkpoint's {spec.metric} is from {spec.name}."
        )

    def search(self) -> choice.Found:
        making, average = self._making, self._making.average
        mode, refresh = making.required_evaluate.direction, average.refresh_batchnorm is not None
        given = Given(average.merge, average.method is not None) if average.base else None
        with self._scorer() as score:
            found = choice.searched(
                self._selection,
                score,
                Settings(average.search, mode, average.budget, refresh, given),
                one_run=from_one_run(self._selection.checkpoints),
                logged_mode=making.select.direction,
                is_rescored=making.select.rescore,
            )
        self._selection = found.selection
        return dataclasses.replace(found, selection=self.selection)

    @contextmanager
    def _scorer(self) -> Iterator[Scorer]:
        spread = self._cluster or in_this_process(self._session, self._making)
        with spread(score_candidate, self._selection) as score:
            refs = self._selection.checkpoints
            yield self._kept.around(score, refs, in_batches=self._cluster is not None)


def _kept_scores(session: Session, making: Making, selection: Selection) -> KeptScores:
    spec, base = making.search_evaluator, selection.base
    if not can_keep(selection.with_base):
        return KeptScores(None)
    folder = session.code(making.code).folder
    context = [
        identity.of_scoring(making),
        [session.code_hash(making.code, parts) for parts in (making.model_parts, spec.parts)],
        # The same code may read other data in another project.
        making.code.location or str(folder),
        session.checkpoints.template(selection, making.average.section).config,
        base and (base.digest or (base.uri, base.stamp)),
    ]
    files = list(named_files(folder, spec.command)) if spec.command else []
    # A hash cannot tell two closures apart by the data that they hold.
    is_live = any(isinstance(name, LiveFunction) for name in making.code.parts.functions)
    return KeptScores(context, files, doubted=is_live)
