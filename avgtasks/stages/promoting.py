"""Promote: the verdict, the alias and the report. Call this under the model's lock."""

import dataclasses

from avgtasks.evaluation import gate
from avgtasks.progress import status
from avgtasks.recipe import Recipe
from avgtasks.records import Evaluation, Outcome, Verdict, Version
from avgtasks.reports import plots, text
from avgtasks.stages import identity
from avgtasks.storage.scratch import workspace
from avgtasks.tracking import lineage, registry, results


def promote(
    recipe: Recipe,
    version: Version,
    evaluation: Evaluation | None,
    *,
    approved: bool = False,
    by_hand: bool = False,
) -> Verdict:
    """`by_hand` judges again whatever was decided or rolled back before."""
    alias = recipe.promote.alias if recipe.promote else None
    settings = identity.verdict_settings(recipe)
    if not by_hand and (earlier := _earlier_verdict(version, alias, settings)):
        return earlier
    holder = registry.holder(version.name, alias) if alias else None
    current = evaluation and holder in (evaluation.holder_version, version.version)
    if recipe.evaluate and not current:
        return Verdict(False, f"Version {version.version} needs fresh scores.", needs="scores")

    average = lineage.read(version)
    verdict = _decide(recipe, version, evaluation, holder, by_hand)
    report = text.Report(recipe, average, evaluation, verdict.reason)
    if verdict.promoted and alias and holder != version.version:
        if recipe.promote and recipe.promote.approval and not (approved or by_hand):
            reason = verdict.reason.replace("is now", "is ready to become", 1)
            waiting = text.markdown(dataclasses.replace(report, verdict=reason))
            return Verdict(False, reason, needs="approval", report=waiting)
        registry.move_alias(version, alias, holder)
    if average.key:  # another tool's version keeps its own description and run
        _publish(report, version)
    # Last, so that a run that was killed before this point is completed by the next.
    holds = dataclasses.replace(verdict, promoted=verdict.promoted or holder == version.version)
    registry.record_verdict(version, alias, holds, evaluation, settings)
    return dataclasses.replace(verdict, report=text.markdown(report), summary=text.summary(report))


def outcome_of(version: Version, verdict: Verdict) -> Outcome:
    return Outcome(
        version.name,
        version.version,
        version.created,
        verdict.promoted,
        verdict.reason,
        version.run_id,
        registry.stored_scores(version),
        verdict.summary,
    )


def _earlier_verdict(version: Version, alias: str | None, settings: str) -> Verdict | None:
    same = f"Nothing new: version {version.version} of {version.name} is this average"
    if alias and registry.was_rolled_back(version, alias):
        return Verdict(False, f"{same}, and it was rolled back from {alias}.", repeated=True)
    stored = registry.stored_verdict(version, alias)
    if stored.get("final") and stored["settings"] == settings:
        if alias and stored["promoted"]:
            same += f", and it was promoted to {alias} before"
        elif alias:
            same += f", and it was not promoted: {stored['reason'].partition(': ')[2].rstrip('.')}"
        return Verdict(False, f"{same}.", repeated=True)
    return None


def _decide(
    recipe: Recipe,
    version: Version,
    evaluation: Evaluation | None,
    holder: int | None,
    by_hand: bool,
) -> Verdict:
    subject = f"Version {version.version} of {version.name}"
    if not (recipe.promote and recipe.evaluate and evaluation):
        return Verdict(False, f"{subject} is registered; the recipe has no promote section.")
    alias = recipe.promote.alias
    if holder == version.version:
        unfinished = not by_hand and not registry.stored_verdict(version, alias).get("promoted")
        return Verdict(unfinished, f"{subject} already is {alias}.", repeated=not unfinished)
    verdict = gate.decide(
        evaluation, recipe.evaluate, recipe.promote, recipe.average.search != "none"
    )
    outcome = f"is now {alias}" if verdict.promoted else f"is not promoted to {alias}"
    caveat = "" if evaluation.best_input else " (no best input was at hand to compare it with)"
    return dataclasses.replace(verdict, reason=f"{subject} {outcome}: {verdict.reason}{caveat}.")


@status("Writing the report")
def _publish(report: text.Report, version: Version) -> None:
    registry.describe(version, text.markdown(report, brief=True))
    if version.run_id:
        folder = workspace.new_folder() / "report"
        folder.mkdir()
        plots.draw(report, folder / "report.png")
        (folder / "report.md").write_text(text.markdown(report))
        results.log(
            version.run_id,
            metrics=report.evaluation.metrics if report.evaluation else None,
            folder=folder.parent,
            note=text.markdown(report, brief=True),
        )
