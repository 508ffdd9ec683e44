"""A dry run: the stages of a real run, except that nothing is written to MLflow."""

import dataclasses

from avgtasks.pipeline import aliases, identity, promote
from avgtasks.pipeline.driver import Result, Stages
from avgtasks.pipeline.evaluate.export import PreparedExport
from avgtasks.pipeline.upload import export_for, with_notices_of
from avgtasks.records import (
    Evaluation,
    Outcome,
    OutcomeName,
    RegisteredAverage,
    ScratchAverage,
    Verdict,
    Version,
)
from avgtasks.reports import text
from avgtasks.tracking import lineage
from avgtasks.tracking.registry import Registry
from avgtasks.tracking.results import Results, training_runs

# MLflow counts versions from 1.
_NOT_REGISTERED = 0


class DryRunStages(Stages):
    """Stages that record nothing.

    After `driver.run`, `would_register` says whether a real run would create a version.
    """

    would_register = False

    _result: Result
    _outcome: OutcomeName
    _scores: Evaluation | None = None
    # The new export, if the result has no version yet.
    _export: PreparedExport | None = None

    def follow(self) -> None:
        return

    def upload(self, result: Result, scores: Evaluation | None) -> Result:
        if not isinstance(result, ScratchAverage):
            return result
        session, config = self.session, self.gate_config
        with session.downloading():
            found = export_for(session, config, result, scores)
        if isinstance(found, Version):
            return lineage.read(session.artifacts, found)
        Results(session.connection, config.register.experiment).find_experiment()  # or raise
        self._export = found
        return dataclasses.replace(result, selection=with_notices_of(found, result, config))

    def register(self, result: Result, scores: Evaluation | None) -> Version:
        self._result = result
        if isinstance(result, RegisteredAverage):
            self._export, self.would_register = None, False
            return result.version
        self.would_register = True
        return Version(self.recipe.registry.name, _NOT_REGISTERED, False, None)

    def promote(self, version: Version, scores: Evaluation | None) -> Verdict:
        session, config = self.session, self.gate_config
        may_reuse_verdict = not (self.would_register or self.force)
        if may_reuse_verdict and (
            verdict := promote.verdict_on_record(session, config, version, scores, self.from_alias)
        ):
            return verdict
        if config.evaluate and scores is None:
            return Verdict(False, "", needs="scores")
        self._scores = scores
        if self.would_register:
            reason, subject = f"A run would register a new version of {version.name}.", "That"
        else:
            reason, subject = f"Version {version.version} of {version.name} is this average.", "It"
        verdict = Verdict(False, "")
        if scores and config.alias:
            verdict = self._alias_verdict(subject, version, scores)
        self._outcome = verdict.outcome(config.alias)
        runs = training_runs(session.connection, self._result.selection)
        summary = text.summary(text.Report(config, self._result, scores, runs=runs))
        return Verdict(False, f"{reason} {verdict.reason}".strip(), summary=summary)

    def _alias_verdict(self, subject: str, version: Version, scores: Evaluation) -> Verdict:
        """Return what would become of the alias."""
        session, config = self.session, self.gate_config
        if scores.holder_version == version.version and not scores.problem:
            return Verdict(False, f"{subject} already is {config.alias}.", repeated=True)
        assert config.alias
        registry, artifacts = Registry(session.connection, version.name), session.artifacts
        if self._export:
            hashes = [self._export.build.weights, identity.of_mix(self._result)]
            held_back = aliases.why_held_back(registry, artifacts, hashes, config.alias)
        else:
            required = config.alias, self.from_alias
            held_back = aliases.why_not_eligible(registry, artifacts, version, required)
        decision = promote.ask_gate(config, scores, held_back)
        return promote.verdict_of(decision, subject, config, version.version, is_dry_run=True)

    def outcome(self, version: Version, verdict: Verdict) -> Outcome:
        if verdict.repeated:
            return super().outcome(version, verdict)
        return Outcome(
            version.name,
            None if self.would_register else version.version,
            created=False,
            promoted=False,
            reason=verdict.reason,
            run_id=version.run_id,
            metrics=self._scores.metrics if self._scores else {},
            summary=verdict.summary,
            outcome=self._outcome,
            alias=self.gate_config.alias,
            holds_alias=bool(self._scores and self._scores.holder_version == version.version),
        )
