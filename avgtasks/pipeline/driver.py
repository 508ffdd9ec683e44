"""The order of a run's stages. The flow, a dry run and the idle check all go through `run`.

    follow -> discover -> validate -> fetch -> average -> evaluate -> upload -> register -> promote

They differ only in the `Stages` that they pass.
"""

import copy
import functools
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

from avgtasks.core.keeping import AlreadyFollowedError
from avgtasks.core.select import run_on_selection
from avgtasks.errors import AvgtasksError
from avgtasks.pipeline import aliases, average, fetch, promote, recheck, register
from avgtasks.pipeline.discover import discover, validate, with_run_values
from avgtasks.pipeline.follow import follow
from avgtasks.pipeline.session import Session
from avgtasks.pipeline.shards import Dispatcher
from avgtasks.recipe import Recipe
from avgtasks.recipe.stage_config import AverageConfig, GateConfig
from avgtasks.records import (
    Evaluation,
    Outcome,
    RegisteredAverage,
    ScratchAverage,
    Selection,
    UploadedAverage,
    Verdict,
    Version,
)
from avgtasks.settings.evaluation import Constraint
from avgtasks.settings.options import parse_duration
from avgtasks.tracking import lineage, write_tags
from avgtasks.tracking.connection import check_can_register, check_registry_kind
from avgtasks.tracking.registry import Registry
from avgtasks.utils.progress import tell

Result = ScratchAverage | UploadedAverage | RegisteredAverage
# Each further round means that someone else moved the alias during the scoring.
_MOST_ROUNDS = 10


@dataclass(frozen=True)
class Built:
    """A result that is ready to be registered, with its scores if it has just been scored."""

    result: Result
    scores: Evaluation | None


class Stages:
    """One recipe's stages, run in this process. `avgtasks.tasks` documents each of them.

    Call `register` and `promote` under the model's lock.
    """

    def __init__(self, session: Session, recipe: Recipe, *, force: bool = False) -> None:
        self.session, self.recipe, self.force = session, recipe, force
        self.average_config, self.gate_config = AverageConfig.of(recipe), GateConfig.of(recipe)
        # The alias that a version comes from, if these are the stages of `promote.then`.
        self.from_alias: str | None = None

    def for_next_alias(self) -> Self:
        """Return the stages that judge a version for the alias in `promote.then`."""
        promote, stages = self.recipe.promote, copy.copy(self)
        assert promote
        assert promote.then
        stages.recipe, stages.from_alias = self.recipe._for_alias(promote.then.alias), promote.alias
        stages.gate_config = GateConfig.of(stages.recipe)
        return stages

    def follow(self) -> None:
        """Keep and score the saves that are due, unless another process is following them."""
        if not self.recipe.follow:
            return
        with suppress(AlreadyFollowedError):
            self.report(*follow(self.session, self.recipe, once=True, scores=False).notices)
            try:
                self.score_curves()
            except AvgtasksError as error:  # a curve is no reason to hold up a release
                tell(notice := f"Note: The curves are not complete. {error}")
                self.report(notice)

    def score_curves(self) -> None:
        follow(self.session, self.recipe, once=True)

    def report(self, *notices: str) -> None:
        """Put notices in a flow's log. A command has printed them already."""

    def discover(self) -> Selection:
        source, settings = self.recipe._source_settings(), self.average_config.settings
        # Only once, since a second call means that one of its checkpoints is gone.
        selection, self.session.selection = self.session.selection, None
        selection = selection or discover(self.session, source, settings)
        if selection.waiting:
            return selection
        return with_run_values(self.session, self.recipe.model, selection)

    def validate(self, selection: Selection) -> Selection:
        check_can_register(self.session.connection, self.recipe.registry.name)
        return validate(self.session, self.average_config, selection)

    def fetch(self, selection: Selection, wait: bool = False) -> Selection:
        return fetch.fetch(self.session, self.average_config, selection, wait)

    def average(self, selection: Selection) -> ScratchAverage | RegisteredAverage:
        return self.average_on(None, selection)

    def average_on(
        self, cluster: Dispatcher | None, selection: Selection
    ) -> ScratchAverage | RegisteredAverage:
        session, config = self.session, self.average_config
        if_current = functools.partial(recheck.if_current, session, self.gate_config, selection)
        return average.average(
            session, config, selection, if_current, self._before_search, cluster, self.force
        )

    def _before_search(self, selection: Selection) -> tuple[Constraint, ...]:
        from avgtasks.pipeline.evaluate.before_search import before_search  # late, as in `evaluate`

        return tuple(before_search(self.session, self.gate_config, selection))

    def known(self, selection: Selection) -> RegisteredAverage | None:
        """Return the version that these very files have given before, by metadata alone."""
        cache_keys = average.file_cache_keys(self.average_config, selection)
        return (
            None
            if self.force
            else average.find_version(self.session, self.average_config, cache_keys)
        )

    def if_current(self, selection: Selection) -> RegisteredAverage | None:
        """Return that version, unless it turns out not to be the result any more."""
        known = self.known(selection)
        return known and recheck.if_current(self.session, self.gate_config, selection, known)

    def evaluate(self, result: ScratchAverage | RegisteredAverage) -> Evaluation:
        from avgtasks.pipeline.evaluate import evaluate  # late: an idle run needs no torch

        return evaluate(self.session, self.gate_config, result)

    def upload(self, result: Result, scores: Evaluation | None) -> Result:
        if not isinstance(result, ScratchAverage):
            return result
        from avgtasks.pipeline.upload import upload  # late, as in `evaluate`

        document = self.recipe.model_dump(mode="json", exclude_defaults=True)
        return upload(self.session, self.gate_config, document, result, scores)

    def register(self, result: Result, scores: Evaluation | None) -> Version:
        assert not isinstance(result, ScratchAverage)
        return register.register(self.session, self.gate_config, result, scores)

    def promote(self, version: Version, scores: Evaluation | None) -> Verdict:
        options = promote.PromoteOptions(force=self.force, from_alias=self.from_alias)
        return promote.promote(self.session, self.gate_config, version, scores, options)

    def build(self, selection: Selection) -> Built:
        """Fetch, average, evaluate and upload. A GPU job does these in the flow's place."""
        self.session.check_code(self.average_config.code)
        if known := self.if_current(selection):
            return Built(known, None)
        result = self.average(self.fetch(selection))
        needs_scores = self.recipe.evaluate and isinstance(result, ScratchAverage)
        scores = self.evaluate(result) if needs_scores else None
        return Built(self.upload(result, scores), scores)

    def score(self, version: RegisteredAverage) -> Evaluation | None:
        """Score a version again. A GPU job does this in the flow's place."""
        self.session.check_code(self.average_config.code)
        return self.evaluate(version)

    def wait_for_approval(self, version: Version, request: Verdict) -> Verdict | None:
        """Return the verdict that ends the run, or None if the version must be judged again."""
        return request

    def outcome(self, version: Version, verdict: Verdict) -> Outcome:
        return promote.outcome_of(self.session, version, verdict, self.gate_config.alias)


def run(stages: Stages) -> Outcome:
    """Take a recipe from its checkpoints to a verdict, and then see to `promote.then`."""
    # Looked up first, or a new result each day would keep every version from moving on.
    ready = _ready_for_next_alias(stages)
    first = _run_stages(stages)
    if (ready := _ready_for_next_alias(stages) or ready) is None:
        return first
    known = replace(lineage.read(stages.session.artifacts, ready), cache_keys=())
    second = _judge(stages.for_next_alias(), Built(known, None))
    if second.outcome == "unchanged":
        return first
    is_idle = first.outcome in ("unchanged", "nothing_yet")
    leading = second if is_idle or second.outcome == "blocked" else first
    texts = (first.reason, second.summary, second.reason)
    return replace(leading, summary=first.summary, reason="\n".join(filter(None, texts)))


def _run_stages(stages: Stages) -> Outcome:
    """Run the stages for the recipe's result, and skip what is on record already."""
    # Before discovery, which on Databricks downloads whole files to read their headers.
    check_registry_kind(stages.session.connection.address)
    stages.follow()
    job = functools.partial(_find_or_build, stages)
    built = run_on_selection(stages.session.workspace, stages.discover, job)
    if isinstance(built, str):
        return Outcome(stages.recipe.registry.name, None, False, False, built)
    return _judge(stages, built)


def _find_or_build(stages: Stages, selection: Selection) -> Built | str:
    """Return a selection's result, or why there is none yet."""
    if selection.waiting:
        return selection.waiting
    known = stages.known(selection)
    if known and not recheck.is_due(stages.session, stages.gate_config, selection, known):
        return Built(known, None)
    return stages.build(stages.validate(selection))


def _judge(stages: Stages, built: Built) -> Outcome:
    """Register a result unless it has a version, and reach a verdict on that."""
    version, scores = stages.register(built.result, built.scores), built.scores
    for _ in range(_MOST_ROUNDS):
        verdict = stages.promote(version, scores)
        if verdict.needs == "scores":
            scores = stages.score(built.result.registered(version))
        elif verdict.needs is None:
            return stages.outcome(version, verdict)
        elif ending := stages.wait_for_approval(version, verdict):
            return stages.outcome(version, ending)
    raise AvgtasksError(f"The alias of {version.name} keeps moving. Run again when it is quiet.")


def _ready_for_next_alias(stages: Stages) -> Version | None:
    """Return the version that has held the first alias for as long as `promote.then` asks."""
    promote = stages.recipe.promote
    if not (promote and promote.then):
        return None
    registry = Registry(stages.session.connection, stages.recipe.registry.name)
    holder, since = aliases.held_since(registry, promote.alias) or (None, None)
    if not (holder and since) or registry.holder(promote.then.alias) == holder:
        return None
    is_ready = (datetime.now(UTC) - since).total_seconds() >= parse_duration(promote.then.after)
    return registry.version(holder) if is_ready else None


def plan(session: Session, recipe: Recipe) -> Selection:
    """Return the checkpoints that a run would average, or search among. This writes nothing."""
    stages = Stages(session, recipe)
    config = stages.average_config
    session.check_code(config.code)
    selection = stages.discover()
    if selection.waiting:
        return selection
    selection = validate(session, config, selection)  # whether or not MLflow could register it
    if not recipe.select.rescore:
        return selection
    config = config.for_selection(selection)
    only_rescoring = replace(config, settings=replace(config.settings, search="none"))
    with session.downloading():
        return average.search_with_recipe(session, only_rescoring, selection).selection


def outcome_if_idle(session: Session, recipe: Recipe) -> Outcome | None:
    """Return a run's outcome if it has nothing to do. This does not import Prefect.

    Otherwise the session keeps what was found, so that the flow need not look again.
    """
    stages = _IdleStages(session, recipe)
    try:
        return run(stages)
    except _WorkNeeded:
        session.selection = stages.selection
        return None


class _WorkNeeded(Exception):
    """Raised by `_IdleStages` to end the idle check, when the run has something to do."""


class _IdleStages(Stages):
    """Stages that give up as soon as one would have to average, or to take the model's lock."""

    selection: Selection | None = None

    def discover(self) -> Selection:
        selection = self.selection = super().discover()
        if selection.waiting:  # a typo should not wait for the end of training
            self.session.check_code(self.average_config.code)
        return selection

    def validate(self, selection: Selection) -> Selection:
        return selection

    def build(self, selection: Selection) -> Built:
        if known := self.if_current(selection):
            return Built(known, None)
        raise _WorkNeeded

    def register(self, result: Result, scores: Evaluation | None) -> Version:
        assert isinstance(result, RegisteredAverage)
        version = result.version
        registry = Registry(self.session.connection, version.name)
        is_pruned = registry.pruned(version.version)
        if not (is_pruned or registry.is_settled(version, result.cache_keys)):
            raise _WorkNeeded
        if result.is_rechecked:
            write_tags.set_rechecked(registry, version.version, self.gate_config.alias)
        return version

    def promote(self, version: Version, scores: Evaluation | None) -> Verdict:
        session, config = self.session, self.gate_config
        registry = Registry(session.connection, version.name)
        if config.alias and not aliases.held_since(registry, config.alias):  # moved by hand
            raise _WorkNeeded
        verdict = promote.verdict_on_record(session, config, version, from_alias=self.from_alias)
        if verdict is None or verdict.needs:
            raise _WorkNeeded
        return verdict
