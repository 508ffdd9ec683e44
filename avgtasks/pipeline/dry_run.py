"""A dry run: all that a run does up to its verdict, with nothing written to MLflow."""

import dataclasses

from avgtasks.pipeline import aliases, identity
from avgtasks.pipeline.average import average, file_marks, recall
from avgtasks.pipeline.discover import discover
from avgtasks.pipeline.evaluate import evaluate
from avgtasks.pipeline.evaluate.export import PreparedExport
from avgtasks.pipeline.fetch import fetch
from avgtasks.pipeline.promote import ask_gate, outcome_of, verdict_on_record
from avgtasks.pipeline.session import Session
from avgtasks.pipeline.upload import shipment_of, with_notices_of
from avgtasks.pipeline.validate import validate
from avgtasks.recipe import Recipe
from avgtasks.recipe.stage_config import AverageConfig, GateConfig
from avgtasks.records import Evaluation, Outcome, RegisteredAverage, ScratchAverage, Version
from avgtasks.reports import text
from avgtasks.tracking.preflight import check_can_register
from avgtasks.tracking.registry import Registry
from avgtasks.tracking.results import Results


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    """What a run would do. The outcome's `created` and `promoted` are false, as nothing is done."""

    outcome: Outcome
    would_register: bool = False
    would_promote: bool = False


def rehearse(session: Session, recipe: Recipe, force: bool) -> Rehearsal:
    making, config, name = AverageConfig.of(recipe), GateConfig.of(recipe), recipe.registry.name
    selection = discover(session, recipe.source, recipe.select, recipe.average)
    if selection.waiting:
        return Rehearsal(Outcome(name, None, False, False, selection.waiting))
    result: ScratchAverage | RegisteredAverage | None
    result = None if force else recall(session, making, file_marks(session, making, selection))
    if result is None:
        check_can_register(session.connection)
        selection = validate(session, making, selection)
        selection = fetch(session, making.average.section, selection, wait=False)
        result = average(session, making, selection, force=force)

    def settled(version: Version, scores: Evaluation | None) -> Rehearsal | None:
        verdict = None if force else verdict_on_record(session, config, version, scores)
        return Rehearsal(outcome_of(session, version, verdict)) if verdict else None

    if isinstance(result, RegisteredAverage) and (known := settled(result.version, None)):
        return known
    scores = evaluate(session, config, result) if recipe.evaluate else None
    ships_as: PreparedExport | Version
    if isinstance(result, RegisteredAverage):
        ships_as = result.version
    else:
        with session.downloading():
            ships_as = shipment_of(session, config, result, scores)
    if isinstance(ships_as, Version) and (known := settled(ships_as, scores)):
        return known
    return _judged(session, config, result, ships_as, scores)


def _judged(
    session: Session,
    config: GateConfig,
    result: ScratchAverage | RegisteredAverage,
    ships_as: PreparedExport | Version,
    scores: Evaluation | None,
) -> Rehearsal:
    registry, alias = Registry(session.connection, config.register.name), config.alias
    if isinstance(ships_as, Version):
        number, run_id = ships_as.version, ships_as.run_id
        reason, subject = f"Version {number} of {registry.name} is this average.", "It"
        weights = aliases.weight_hashes(registry, session.artifacts, ships_as)
    else:
        Results(session.connection, config.register.experiment).find_experiment()  # or raise
        number, run_id = None, None
        reason, subject = f"A run would register a new version of {registry.name}.", "That"
        weights = [ships_as.build.weights, identity.of_mix(result)]
        result = dataclasses.replace(result, selection=with_notices_of(ships_as, result, config))

    wins = False
    if alias and scores and number and scores.holder_version == number:
        reason += f" It already is {alias}."
    elif config.promote and scores:
        decision = ask_gate(session, config, scores, weights)
        wins, once = decision.wins, " once approved" if config.promote.approval else ""
        fate = f"become {alias}{once}" if wins else f"not be promoted to {alias}"
        reason += f" {subject} would {fate}: {decision.grounds}."
    summary = text.summary(text.Report(config, result, scores))
    metrics = scores.metrics if scores else {}
    outcome = Outcome(registry.name, number, False, False, reason, run_id, metrics, summary)
    return Rehearsal(outcome, would_register=number is None, would_promote=wins)
