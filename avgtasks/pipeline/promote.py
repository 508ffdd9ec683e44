"""Promote: the verdict, the alias and the report. Call this under the model's lock."""

import dataclasses
from datetime import UTC, datetime
from typing import Literal

from avgtasks.errors import AvgtasksError, InputError
from avgtasks.pipeline import aliases, approval, gate, identity
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import Evaluation, Outcome, Verdict, Version
from avgtasks.reports import plots, text
from avgtasks.storage.copies import link
from avgtasks.tracking import lineage, write_tags
from avgtasks.tracking.read_tags import Event, VersionRecord
from avgtasks.tracking.registry import Registry
from avgtasks.tracking.results import (
    Results,
    label_run,
    outcome_label,
    rewrite_description,
    training_runs,
)
from avgtasks.utils.progress import status

_BY_A_FLOW = "the flow that called promote"


@dataclasses.dataclass(frozen=True)
class PromoteOptions:
    """What a person has asked for, beyond the recipe."""

    approved: bool = False
    # Judge again, whatever was decided before.
    force: bool = False
    # Who runs `avgtasks promote`. That judges again even after a rollback, and counts as approval.
    person: str | None = None
    # Why the version gets the alias even if it loses.
    override: str | None = None
    # The alias that the version comes from, under `promote.then`.
    from_alias: str | None = None
    # The id of the current flow run, if it is on a Prefect server.
    flow_run: str | None = None


def promote(
    session: Session,
    config: GateConfig,
    version: Version,
    evaluation: Evaluation | None,
    options: PromoteOptions,
) -> Verdict:
    """Judge a version, put that on record, and move the alias if it wins."""
    if verdict := _if_pruned(session, version):
        if options.person:
            raise InputError(
                f"Version {version.version} of {version.name} has been pruned, so no alias moved. "
                "`avgtasks run --force` registers its average again."
            )
        return verdict
    return _Promotion(session, config, version, options).run(evaluation)


def _if_pruned(session: Session, version: Version) -> Verdict | None:
    if not Registry(session.connection, version.name).pruned(version.version):
        return None
    reason = (
        f"Nothing new: this average was version {version.version} of {version.name}, which was "
        "pruned. `avgtasks run --force` registers it again."
    )
    return Verdict(False, reason, repeated=True)


def verdict_on_record(
    session: Session,
    config: GateConfig,
    version: Version,
    evaluation: Evaluation | None = None,
    from_alias: str | None = None,
) -> Verdict | None:
    """A version's verdict, if it needs no new one. This writes nothing, and so needs no lock."""
    registry = Registry(session.connection, version.name)
    holder = registry.holder(config.alias) if config.alias else None
    promotion = _Promotion(session, config, version, PromoteOptions(from_alias=from_alias))
    return _if_pruned(session, version) or promotion.earlier_verdict(evaluation, holder)


def ask_gate(config: GateConfig, evaluation: Evaluation, held_back: str | None) -> gate.Decision:
    """Whether a result wins. `held_back` says how a person has ruled it out, if one has."""
    assert config.promote
    if held_back:
        return gate.Decision(False, held_back)
    searched = config.average.search != "none"
    decision = gate.decide(evaluation, config.required_evaluate, config.promote, searched)
    caveats = []
    if evaluation.inputs_break_guards:
        caveats.append("each of its inputs alone breaks a guard")
    elif not evaluation.best_input:
        caveats.append("no best input was at hand to compare it with")
    if config.average.base and not evaluation.base:
        caveats.append("its base could not be scored")
    if not (caveats and decision.final):
        return decision
    return dataclasses.replace(decision, grounds=f"{decision.grounds} ({'; '.join(caveats)})")


def verdict_of(
    decision: gate.Decision,
    subject: str,
    config: GateConfig,
    number: int | None,
    *,
    is_approved: bool = False,
    is_dry_run: bool = False,
) -> Verdict:
    """Turn the gate's decision into a verdict, whose reason starts with `subject`."""
    assert config.promote
    alias, grounds = config.promote.alias, decision.grounds
    if not decision.final:
        verb = "would be" if is_dry_run else "is"
        override = (
            f"`avgtasks promote RECIPE --version {number or 'N'} --alias {alias} --override REASON`"
        )
        reason = (
            f"{subject} {verb} blocked from {alias}: {grounds}\n{override} moves it regardless."
        )
        return Verdict(False, reason, final=False)
    if not decision.wins:
        verb = "would not be" if is_dry_run else "is not"
        return Verdict(False, f"{subject} {verb} promoted to {alias}: {grounds}.")
    if config.promote.approval and not is_approved:
        fate = (
            f"would become {alias} once approved" if is_dry_run else f"is ready to become {alias}"
        )
        return Verdict(False, f"{subject} {fate}: {grounds}.", needs="approval")
    verb = "would become" if is_dry_run else "is now"
    return Verdict(True, f"{subject} {verb} {alias}: {grounds}.")


def outcome_of(session: Session, version: Version, verdict: Verdict, alias: str | None) -> Outcome:
    registry = Registry(session.connection, version.name)
    record = registry.pruned(version.version) or registry.read(version.version)
    return Outcome(
        version.name,
        version.version,
        version.created,
        verdict.promoted,
        verdict.reason,
        version.run_id,
        record.scores,
        verdict.summary,
        verdict.outcome(alias),
        alias,
        holds_alias=alias is not None and registry.holder(alias) == version.version,
    )


class _Promotion:
    def __init__(
        self,
        session: Session,
        config: GateConfig,
        version: Version,
        options: PromoteOptions,
    ) -> None:
        self._session, self._config = session, config
        self._version, self._options = version, options
        self._registry = Registry(session.connection, version.name)
        self._alias, self._number = config.alias, version.version
        self._settings = identity.verdict_settings(config)
        self._subject = f"Version {version.version} of {version.name}"

    def run(self, evaluation: Evaluation | None) -> Verdict:
        registry, alias, number = self._registry, self._alias, self._number
        holder = None
        if alias:
            aliases.record_move_by_hand(registry, self._session.artifacts, alias)
            holder = registry.holder(alias)
        if not self._are_scores_for(evaluation, holder):
            evaluation = None
        earlier = self.earlier_verdict(evaluation, holder)
        if earlier and earlier.needs == "approval" and self._options.approved:
            assert alias
            return approval.approve(self._session, self._version, alias, _BY_A_FLOW)
        if earlier:
            return earlier
        if self._config.evaluate and not (evaluation or self._options.override):
            return Verdict(False, f"Version {number} needs fresh scores.", needs="scores")

        verdict = self._decide(evaluation, holder)
        if verdict.needs and alias:
            reason = f"{verdict.reason}\n{approval.how_to_answer(self._version, alias)}"
            verdict = dataclasses.replace(verdict, reason=reason)
        average = lineage.read(self._session.artifacts, self._version)
        runs = training_runs(self._session.connection, average.selection)
        outcome = verdict.outcome(alias)
        report = text.Report(self._config, average, evaluation, verdict.reason, runs, outcome)
        if verdict.promoted and alias and holder != number:
            artifacts = self._session.artifacts
            if holder and self._options.override:  # or the next change of data would undo this
                aliases.hold_back(
                    registry, artifacts, registry.version(holder), alias, is_refused=True
                )
            aliases.move(registry, artifacts, self._version, alias, holder)
        # Why a holder won stays its standing verdict, however often it is judged again.
        stands = verdict.promoted or holder != number
        summary = text.summary(report)
        entry = self._entry(verdict, evaluation, holds=verdict.promoted or holder == number)
        # Another tool's version keeps its own description and run.
        if average.key and (warning := self._publish(report, stands)):
            summary += f"\nWarning: {warning}"
        if average.key and stands:
            label_run(self._session.connection, self._version, outcome_label(outcome, alias))
        # Last, so that a run that was killed before this point is completed by the next.
        write_tags.append_event(registry, number, entry, evaluation, stands)
        return dataclasses.replace(verdict, report=text.markdown(report), summary=summary)

    def _are_scores_for(self, evaluation: Evaluation | None, holder: int | None) -> bool:
        """Whether the scores are this version's, and against the alias's present holder."""
        if evaluation is None or holder not in (evaluation.holder_version, self._number):
            return False
        build = self._registry.read(self._number).build
        return evaluation.subject in (self._version.uri, build)

    def earlier_verdict(self, evaluation: Evaluation | None, holder: int | None) -> Verdict | None:
        """The verdict on record, if nothing has happened that could change it."""
        if self._options.person:
            return None
        alias, record = self._alias, self._registry.read(self._number)
        latest = record.latest_verdict(alias)
        if holder != self._number and alias in record.rolled_back_from:
            ending = f", and it was rolled back from {alias}."
        elif latest and latest.event == "refusal":
            ending = f". {latest.reason}"
        elif latest is None or self._is_outdated(latest, record, evaluation):
            return None
        elif not latest.final:
            is_waiting = self._is_waiting(latest, holder)
            return (
                Verdict(False, latest.reason, needs="approval", repeated=True)
                if is_waiting
                else None
            )
        else:
            ending = self._describe_standing(latest, holder)
        reason = (
            f"Nothing new: version {self._number} of {self._version.name} is this average{ending}"
        )
        if self._config.evaluate:
            scored_at = datetime.now(UTC) if evaluation else record.scored_at(alias)
            reason += f" It was last scored on {scored_at:%Y-%m-%d at %H:%M} UTC."
        return Verdict(False, reason, repeated=True)

    def _is_outdated(
        self, latest: Event, record: VersionRecord, evaluation: Evaluation | None
    ) -> bool:
        """Whether a verdict was reached under other settings, or on other scores, than today's."""
        if self._options.force or latest.settings != self._settings:
            return True
        if evaluation and not evaluation.is_as_on_record:
            return True
        # A version is judged again for its first alias only if its scores there have changed.
        scored_for = [event.alias for event in record.events if event.scores]
        from_alias = self._options.from_alias
        return from_alias is not None and scored_for[-1:] == [from_alias]

    def _is_waiting(self, latest: Event, holder: int | None) -> bool:
        """Whether an event is a request for approval that a person could still grant."""
        needs_approval = bool(self._config.promote and self._config.promote.approval)
        is_open = latest.event == "request" and latest.holder == holder
        return needs_approval and is_open and not self._held_back()

    def _describe_standing(self, latest: Event, holder: int | None) -> str:
        """Return how a sentence about an unchanged version goes on: its verdict, and the holder."""
        alias = self._alias
        if not alias:
            return "."
        if latest.promoted:
            ending, holder_then = f", and it was promoted to {alias} before.", self._number
        else:
            ending, holder_then = f". {latest.reason}", latest.holder or 0
        if holder is None and holder_then:
            ending += f" No version has {alias} now; `avgtasks promote` judges this one again."
        elif holder and holder != holder_then:
            ending += f" Since then, version {holder} has become {alias}."
        return ending

    def _decide(self, evaluation: Evaluation | None, holder: int | None) -> Verdict:
        config, alias, subject, options = self._config, self._alias, self._subject, self._options
        if not (config.promote and alias):
            return Verdict(False, f"{subject} is registered; the recipe has no promote section.")
        if holder == self._number and evaluation and evaluation.problem and not options.person:
            return Verdict(False, f"{subject} stays {alias}, but {evaluation.problem}", final=False)
        if holder == self._number:
            standing = self._registry.read(self._number).standing_verdict(alias)
            unfinished = not options.person and not (standing and standing.promoted)
            return Verdict(unfinished, f"{subject} already is {alias}.", repeated=not unfinished)
        decision = self._gate(evaluation)
        if options.override:
            answer = "agreed" if decision.wins else "said no"
            return Verdict(
                True,
                f"{subject} is now {alias} by override ({options.override}). The gate {answer}: "
                f"{decision.grounds.splitlines()[0].rstrip('.')}.",
            )
        is_approved = options.approved or bool(options.person)
        return verdict_of(decision, subject, config, self._number, is_approved=is_approved)

    def _gate(self, evaluation: Evaluation | None) -> gate.Decision:
        if evaluation is None:
            return gate.Decision(False, "it has no current scores")
        return ask_gate(self._config, evaluation, self._held_back())

    def _held_back(self) -> str | None:
        if self._options.person:
            return None
        required, artifacts = (self._alias, self._options.from_alias), self._session.artifacts
        return aliases.why_not_eligible(self._registry, artifacts, self._version, required)

    def _entry(self, verdict: Verdict, evaluation: Evaluation | None, holds: bool) -> Event:
        config = self._config
        options, promote = self._options, config.promote
        entry = Event(
            alias=self._alias,
            promoted=holds,
            reason=verdict.reason,
            final=verdict.final and not verdict.needs,
            settings=self._settings,
            from_alias=options.from_alias,
        )
        if verdict.needs:
            entry = dataclasses.replace(entry, event="request", flow_run=options.flow_run)
        elif verdict.promoted and options.person:
            kind: Literal["override", "verdict"] = "override" if options.override else "verdict"
            entry = dataclasses.replace(entry, event=kind, by=options.person)
        elif verdict.promoted and options.approved and promote and promote.approval:
            entry = dataclasses.replace(entry, event="approval", by=_BY_A_FLOW)
        if evaluation is None:
            return entry
        return dataclasses.replace(
            entry,
            holder=evaluation.holder_version,
            scores=gate.deciding_scores(evaluation, config.deciding_metrics),
            examples=evaluation.examples if verdict.final else None,
            device=evaluation.device,
        )

    @status("Writing the report")
    def _publish(self, report: text.Report, stands: bool) -> str | None:
        """Store the report with the version's run. Returns a warning if that fails."""
        version = self._version
        try:
            if stands:
                brief = text.markdown(report, brief=True)
                rewrite_description(self._registry, version.version, lambda _: brief)
            if not version.run_id:
                return None
            root = self._session.scratch.new_folder()
            record = self._registry.read(version.version)
            place = len(record.events) + 1
            (folder := root / "verdicts" / f"{place:04}").mkdir(parents=True)
            title = f"{version.name}, version {version.version}"
            plots.draw(report.search_summary(), folder / "report.png", title, report.headline)
            (folder / "report.md").write_text(text.markdown(report), encoding="utf-8")
            if stands:
                link(folder, root / "report")
            results = Results(self._session.connection, self._config.register.experiment)
            if report.evaluation and report.evaluation.metrics != record.scores:
                model_id = self._session.artifacts.logged_model_id(version.uri)
                results.log_scores(version.run_id, model_id, report.evaluation)
            results.log_files(version.run_id, root)
        except (AvgtasksError, OSError) as error:
            return f"The verdict is on record, but its report could not be stored. {error}"
        return None
