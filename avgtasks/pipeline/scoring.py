"""Scoring checkpoints, and mixes of them, with the recipe's evaluator."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from avgtasks.discovery.selection import from_one_run
from avgtasks.evaluators.scripts import named_files
from avgtasks.models.build import no_model
from avgtasks.pipeline import identity
from avgtasks.pipeline.session import Session
from avgtasks.pipeline.shards import Spread, in_this_process
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import Mix, Selection
from avgtasks.search import choice
from avgtasks.search.candidates import Candidate
from avgtasks.search.kept_scores import KeptScores, can_keep
from avgtasks.search.merges import FixedMerge
from avgtasks.search.strategies import SearchSettings
from avgtasks.search.trials import Measure, Scorer
from avgtasks.settings.options import parse_weights
from avgtasks.utils.live_functions import LiveFunction


@contextmanager
def score_candidate(
    session: Session, config: AverageConfig, selection: Selection
) -> Iterator[Callable[[Mix], Measure]]:
    """Open the checkpoints and the model, and give the function that scores a mix of them."""
    spec, code = config.search_evaluator, session.code(config.code)
    newest = session.checkpoints.template(selection, config.average.section)
    with session.loader(config.model_spec, config.code, newest) as loader:
        of_models = None
        if not spec.command:
            if loader is None:
                raise no_model(newest.name)
            of_models = spec.for_models(code, loader.device, newest)

        @choice.unless_too_large
        def score(mix: Mix) -> Measure:
            plan = session.checkpoints.plan(
                choice.members_of(mix, selection), config.average.options
            )
            batches = config.average.refresh_batchnorm if mix.refreshed else None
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
        config: AverageConfig,
        selection: Selection,
        cluster: Spread | None = None,
        force: bool = False,
    ) -> None:
        self._session, self._config, self._cluster = session, config, cluster
        self._kept = _kept_scores(session, config, selection)
        if force:
            self._kept.forget()
        self._selection = choice.without_non_finite(
            selection,
            functools.partial(session.checkpoints.plan, options=config.average.options),
            lambda ref: session.checkpoints.chosen(ref).name,
        )

    @property
    def selection(self) -> Selection:
        return self._selection.with_notices(*self._kept.notices)

    def rescore(self) -> None:
        """Rank the checkpoints by the evaluator, and keep those that `select` asks for."""
        config, spec = self._config, self._config.search_evaluator
        mode, weighting = config.required_evaluate.direction, parse_weights(config.average.weights)
        with self._scorer() as score:
            chosen = choice.rescored(self._selection, score, config.select, mode, weighting)
        self._selection = chosen.with_notices(
            f"Each checkpoint's {spec.metric} is from {spec.name}."
        )

    def search(self) -> choice.SearchResult:
        config, average = self._config, self._config.average
        mode, refresh = config.required_evaluate.direction, average.refresh_batchnorm is not None
        given = FixedMerge(average.merge, average.method is not None) if average.base else None
        with self._scorer() as score:
            found = choice.searched(
                self._selection,
                score,
                SearchSettings(average.search, mode, average.budget, refresh, given),
                one_run=from_one_run(self._selection.checkpoints),
                logged_mode=config.select.direction,
                is_rescored=config.select.rescore,
            )
        self._selection = found.selection
        return dataclasses.replace(found, selection=self.selection)

    @contextmanager
    def _scorer(self) -> Iterator[Scorer]:
        spread = self._cluster or in_this_process(self._session, self._config)
        with spread(score_candidate, self._selection) as score:
            refs = self._selection.checkpoints
            yield self._kept.around(score, refs, in_batches=self._cluster is not None)


def _kept_scores(session: Session, config: AverageConfig, selection: Selection) -> KeptScores:
    spec, base = config.search_evaluator, selection.base
    if not can_keep(selection.with_base):
        return KeptScores(None)
    folder = session.code(config.code).folder
    context = [
        identity.of_scoring(config),
        [session.code_hash(config.code, parts) for parts in (config.model_parts, spec.parts)],
        # The same code may read other data in another project.
        config.code.location or str(folder),
        session.checkpoints.template(selection, config.average.section).config,
        base and (base.digest or (base.uri, base.stamp)),
    ]
    files = list(named_files(folder, spec.command)) if spec.command else []
    # A hash cannot tell two closures apart by the data that they hold.
    is_live = any(isinstance(name, LiveFunction) for name in config.code.parts.functions)
    return KeptScores(context, files, doubted=is_live)
