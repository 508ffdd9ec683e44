"""Letting an evaluator choose among checkpoints, with the pipeline's search and no server."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from avgtasks.discovery.selection import PlainRules
from avgtasks.errors import InputError
from avgtasks.evaluators.command import CommandEvaluator
from avgtasks.evaluators.scripts import named_files, script_files
from avgtasks.local.evaluation import Evaluation
from avgtasks.local.mixing import Mixer
from avgtasks.models import fingerprint
from avgtasks.models.score import Scores, legal_key, read_scores
from avgtasks.models.user_code import UserCode, blamed
from avgtasks.records import Mix, Selection, Trial
from avgtasks.reports.search_summary import SearchSummary
from avgtasks.search import choice
from avgtasks.search.candidates import Candidate
from avgtasks.search.kept_scores import KeptScores, can_keep
from avgtasks.search.merges import FixedMerge
from avgtasks.search.strategies import SearchSettings
from avgtasks.search.trials import Measure
from avgtasks.settings.evaluation import USUAL_BUDGET, USUAL_TIMEOUT_SECONDS
from avgtasks.settings.options import Weighting
from avgtasks.utils.live_functions import LiveFunction


class LocalSearch:
    """Scores mixes of some inputs. Each candidate is written into `folder`, and then removed."""

    def __init__(self, evaluation: Evaluation, mixer: Mixer, folder: Path) -> None:
        self._evaluation, self._mixer, self._folder = evaluation, mixer, folder
        self._metric = legal_key(evaluation.metric or "score")
        self._code = UserCode(Path.cwd())

    def run(
        self, selection: Selection, weighting: Weighting, *, names_method: bool, force: bool
    ) -> SearchSummary:
        """Choose. With `force`, earlier scores are used only if one of them comes out again."""
        evaluation, mode = self._evaluation, self._evaluation.direction
        kept, winner = self._kept_scores(selection, force), None
        selection = choice.without_non_finite(
            selection, self._mixer.plan, lambda ref: self._mixer.open(ref).name
        )
        if evaluation.best:
            rules, scored = PlainRules(best=evaluation.best), selection.checkpoints
            score = kept.around(self._scorer(selection), scored, in_batches=False)
            selection = choice.rescored(selection, score, rules, mode, weighting)
            trials: Sequence[Trial] = choice.single_trials(scored, score)
        if evaluation.search != "none":
            refs = selection.checkpoints
            given = FixedMerge(selection.merge, names_method) if selection.base else None
            found = choice.searched(
                selection,
                kept.around(self._scorer(selection), refs, in_batches=False),
                SearchSettings(
                    evaluation.search, mode, evaluation.budget or USUAL_BUDGET, given=given
                ),
                one_run=all(ref.step is not None for ref in refs),
                is_rescored=bool(evaluation.best),
            )
            selection, winner, trials = found.selection, found.winner, found.trials
            if not math.isfinite(winner.score):
                raise InputError(f"No candidate has a finite {self._metric}. Check the evaluator.")
        selection = selection.with_notices(*kept.notices)
        return SearchSummary(selection, trials, winner, self._metric, self._metric, mode)

    def _scorer(self, selection: Selection) -> Callable[[Sequence[Mix]], list[Measure]]:
        @choice.unless_too_large
        def score(mix: Mix) -> Measure:
            name = f"the candidate {mix.name!r}"
            plan = self._mixer.plan(choice.members_of(mix, selection))
            with Candidate(plan, name).path(self._folder) as path:
                return Measure.of(self._evaluator(path, name), self._metric)

        return lambda mixes: [score(mix) for mix in mixes]

    @functools.cached_property
    def _evaluator(self) -> Callable[[Path, str], Scores]:
        evaluate, timeout = self._evaluation.evaluate, self._evaluation.timeout
        if isinstance(evaluate, str):
            seconds = timeout or USUAL_TIMEOUT_SECONDS
            return CommandEvaluator(self._code, evaluate, self._metric, seconds)
        assert evaluate

        def call(path: Path, name: str) -> Scores:
            what = f"The evaluator {LiveFunction(evaluate)}, given {name},"
            with blamed(what):
                return read_scores(evaluate(path), self._metric, what)

        return call

    def _kept_scores(self, selection: Selection, force: bool) -> KeptScores:
        evaluate, folder = self._evaluation.evaluate, self._code.folder
        if not (isinstance(evaluate, str) and can_keep(selection.with_base)):
            return KeptScores(None)
        scripts = fingerprint.of_scripts(script_files(folder, [evaluate], []))
        config = self._mixer.open(selection.checkpoints[-1]).config
        options = repr(self._mixer.options)
        context = [evaluate, scripts, folder, self._metric, options, config, selection.base]
        return KeptScores(context, list(named_files(folder, evaluate)), doubted=force)
