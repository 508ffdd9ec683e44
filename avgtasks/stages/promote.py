"""Promote: the verdict, the alias and the report. Call this under the model's lock."""

import dataclasses

from avgtasks import gate, identity
from avgtasks.progress import status
from avgtasks.recipe.needs import Judging
from avgtasks.records import Evaluation, Outcome, Verdict, Version
from avgtasks.reports import plots, text
from avgtasks.session import Session
from avgtasks.tracking import lineage, verdicts
from avgtasks.tracking.registry import Registry
from avgtasks.tracking.results import Results


def promote(
    session: Session,
    judging: Judging,
    version: Version,
    evaluation: Evaluation | None,
    *,
    approved: bool = False,
    by_hand: bool = False,
) -> Verdict:
    """Judge a version, and move the alias if it wins.

    `by_hand` judges again whatever was decided or rolled back before, and counts as approval.
    """
    registry, alias, number = (
        Registry(session.connection, version.name),
        judging.alias,
        version.version,
    )
    settings = identity.verdict_settings(judging)
    if not by_hand and (earlier := _earlier_verdict(registry, number, alias, settings)):
        return earlier
    holder = registry.holder(alias) if alias else None
    is_current = evaluation and holder in (evaluation.holder_version, number)
    if judging.evaluate and not is_current:
        return Verdict(False, f"Version {number} needs fresh scores.", needs="scores")

    subject = f"Version {number} of {version.name}"
    if not (judging.promote and evaluation):
        verdict = Verdict(False, f"{subject} is registered; the recipe has no promote section.")
    elif holder == number:
        recorded = verdicts.stored_verdict(registry, number, alias).get("promoted")
        unfinished = not by_hand and not recorded
        verdict = Verdict(unfinished, f"{subject} already is {alias}.", repeated=not unfinished)
    else:
        waits = judging.promote.approval and not (approved or by_hand)
        verdict = _gate(judging, subject, evaluation, waits)
    average = lineage.read(session.artifacts, version)
    report = text.Report(judging, average, evaluation, verdict.reason)
    if verdict.needs:
        return dataclasses.replace(verdict, report=text.markdown(report))
    if verdict.promoted and alias and holder != number:
        verdicts.move_alias(registry, number, alias, holder)
    if average.key:  # another tool's version keeps its own description and run
        _publish(session, registry, report, version)
    # Last, so that a run that was killed before this point is completed by the next.
    holds = dataclasses.replace(verdict, promoted=verdict.promoted or holder == number)
    verdicts.record_verdict(registry, number, alias, holds, evaluation, settings)
    return dataclasses.replace(verdict, report=text.markdown(report), summary=text.summary(report))


def outcome_of(session: Session, version: Version, verdict: Verdict) -> Outcome:
    return Outcome(
        version.name,
        version.version,
        version.created,
        verdict.promoted,
        verdict.reason,
        version.run_id,
        verdicts.stored_scores(Registry(session.connection, version.name), version.version),
        verdict.summary,
    )


def _earlier_verdict(
    registry: Registry, number: int, alias: str | None, settings: str
) -> Verdict | None:
    same = f"Nothing new: version {number} of {registry.name} is this average"
    if alias and verdicts.was_rolled_back(registry, number, alias):
        return Verdict(False, f"{same}, and it was rolled back from {alias}.", repeated=True)
    stored = verdicts.stored_verdict(registry, number, alias)
    if not (stored.get("final") and stored["settings"] == settings):
        return None
    if not alias:
        return Verdict(False, f"{same}.", repeated=True)
    if stored["promoted"]:
        return Verdict(False, f"{same}, and it was promoted to {alias} before.", repeated=True)
    return Verdict(False, f"{same}. {stored['reason']}", repeated=True)


def _gate(judging: Judging, subject: str, evaluation: Evaluation, waits: bool) -> Verdict:
    assert judging.promote
    searched, alias = judging.average.search != "none", judging.alias
    decision = gate.decide(evaluation, judging.required_evaluate, judging.promote, searched)
    caveat = "" if evaluation.best_input else " (no best input was at hand to compare it with)"
    grounds = f"{decision.grounds}{caveat}."
    if not decision.wins:
        return Verdict(False, f"{subject} is not promoted to {alias}: {grounds}", decision.final)
    if waits:
        return Verdict(False, f"{subject} is ready to become {alias}: {grounds}", needs="approval")
    return Verdict(True, f"{subject} is now {alias}: {grounds}")


@status("Writing the report")
def _publish(session: Session, registry: Registry, report: text.Report, version: Version) -> None:
    brief = text.markdown(report, brief=True)
    registry.describe(version.version, brief)
    if version.run_id:
        folder = session.scratch.new_folder() / "report"
        folder.mkdir()
        plots.draw(report, folder / "report.png")
        (folder / "report.md").write_text(text.markdown(report), encoding="utf-8")
        metrics = report.evaluation.metrics if report.evaluation else None
        results = Results(session.connection, report.judging.register.experiment)
        results.log(version.run_id, metrics=metrics, folder=folder.parent, note=brief)
