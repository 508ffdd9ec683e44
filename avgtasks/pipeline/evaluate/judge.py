"""The gate's evaluator, applied to exports, registered versions and bare weights."""

from collections.abc import Callable
from pathlib import Path

from avgtasks.engine.base_alignment import base_weights
from avgtasks.engine.devices import resolve_device
from avgtasks.engine.digests import Digests
from avgtasks.engine.lora.applied import full_models, is_adapter
from avgtasks.engine.names import weights_of
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError
from avgtasks.evaluators.spec import EvaluatorSpec
from avgtasks.formats.checkpoint import Checkpoint, Weight
from avgtasks.formats.opening import MLMODEL
from avgtasks.models.build import no_model
from avgtasks.models.calls import Recording
from avgtasks.models.load import ModelLoader
from avgtasks.models.score import Evaluator
from avgtasks.models.stored import Judged, StoredModel, StoredScorer
from avgtasks.pipeline import gate, identity
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import Average, Ref, Version
from avgtasks.storage.copies import local_copy
from avgtasks.storage.failures import NoAccessError
from avgtasks.storage.source import Folder
from avgtasks.tracking import lineage, verdicts
from avgtasks.tracking.flavors.export import NAME, Export
from avgtasks.tracking.flavors.stored import stored_model
from avgtasks.tracking.registry import Registry


class Judge:
    """Scores with a function or the harness. `template` is the result's newest input."""

    def __init__(
        self,
        session: Session,
        config: GateConfig,
        loader: ModelLoader | None,
        template: Checkpoint | None,
    ) -> None:
        self.session, self.config, self.loader, self.template = session, config, loader, template
        self.code, self.device = session.code(config.code), resolve_device(config.average.device)
        self.registry = Registry(session.connection, config.register.name)
        self._folders: dict[str, Path | None] = {}

    @property
    def spec(self) -> EvaluatorSpec:
        return self.config.gate_evaluator

    @property
    def can_score_weights(self) -> bool:
        return self.loader is not None

    def _evaluator(self, folder: Path | None = None) -> Evaluator:
        """The evaluator. For the model in `folder`, the harness takes that model's tokenizer."""
        spec, described_by = self.spec, self.template
        if spec.lm_eval and folder and (own := self.session.checkpoints.open(str(folder))).sidecars:
            described_by = own
        return spec.for_models(self.code, self.device, described_by)

    def folder_of(self, version: Version) -> Path | None:
        """A version's MLflow model folder on this machine, if it is one."""
        if version.uri not in self._folders:
            item = self.session.artifacts.open(version.uri)
            is_model = isinstance(item, Folder) and MLMODEL in item.files
            self._folders[version.uri] = (
                local_copy(item, self.session.scratch) if is_model else None
            )
        return self._folders[version.uri]

    def stored(self, folder: Path | None, name: str) -> StoredModel | None:
        """The model in a folder, or None if there are only weights."""
        if folder is None:
            return None
        strategy = self.config.model.device_map
        return stored_model(folder, name, self.code, self.device, self.loader, strategy)

    def score_export(self, export: Export, recording: Recording, strict: bool) -> Judged:
        """Score a new export. With `strict`, it must itself do all that the evaluator asks."""
        if (stored := self.stored(export.folder, NAME)) is None:
            raise no_model(self.template.name if self.template else NAME)
        scorer = self._scorer(export.folder)
        score = scorer.score_new if strict else scorer.score
        return self._checked(score(stored, recording), stored.name)

    def score_version(self, version: Version, *, is_holder: bool) -> Judged:
        folder = self.folder_of(version)
        if stored := self.stored(folder, version.uri):
            return self._checked(self._scorer(folder).score(stored), version.uri)
        if self.loader is None:
            raise InputError(f"{version.uri} holds no model to run. Add model.factory.")
        judged = self.score_weights(self.session.checkpoints.open(version.uri), version.uri)
        grounds = self._grounds_for_todays_model(version, judged, is_holder)
        return Judged(judged.scores, f"{judged.basis}, as it has no stored model; {grounds}")

    def score_weights(
        self, checkpoint: Checkpoint, name: str, section: str | None = None
    ) -> Judged:
        """Score weights in the recipe's model."""
        if self.loader is None:
            raise no_model(checkpoint.name)
        scores = self._evaluator()(self.loader.load(plan_one(checkpoint, section), name), name)
        return self._checked(
            Judged(scores, f"its weights in the model from {self.loader.origin}"), name
        )

    def _grounds_for_todays_model(self, version: Version, judged: Judged, is_holder: bool) -> str:
        """Why the recipe's model is the one that a weights-only version is meant for."""
        config, number = self.config, version.version
        latest = verdicts.latest_scored(self.registry, number)
        todays = identity.of_model_section(identity.model_section(config.model))
        if latest:
            todays_code = self.session.code_hash(config.code, config.model_parts)
            is_recorded = (latest.model, latest.model_code) == (todays, todays_code)
        else:
            section = lineage.model_section(self.session.artifacts, version)
            is_recorded = section is not None and identity.of_model_section(section) == todays
        if is_recorded:
            return "its recorded model section is the recipe's"
        recorded = verdicts.stored_scores(self.registry, number)
        if gate.same_scores(judged.scores.metrics, recorded):
            return "that gives the scores on its record"
        if not is_holder:
            return "the recipe's model section is now recorded for it"
        raise InputError(
            f"{version.uri} is weights only, and is not on record with this recipe's model section "
            f"and code. If this is its model, say so with `avgtasks promote --version {number}`."
        )

    def _scorer(self, folder: Path | None) -> StoredScorer:
        return StoredScorer(self._evaluator(folder), self.loader, bool(self.config.model.factory))

    def _checked(self, judged: Judged, name: str) -> Judged:
        if promote := self.config.promote:
            gate.check_guarded(judged.scores.metrics, promote, self.spec.name, name)
        return judged


def surviving_input(
    session: Session, average: Average, ref: Ref, section: str | None
) -> Checkpoint | None:
    """One of a result's inputs, if it is still there. A merge's adapter also needs its base."""
    checkpoint = _surviving(session, ref, lambda found: weights_of(found, section))
    if not (checkpoint and average.selection.base and is_adapter(checkpoint, section)):
        return checkpoint
    base = _surviving(session, average.selection.base, lambda found: base_weights(found, section))
    return base and full_models([checkpoint], base, section)[0][0]


def _surviving(
    session: Session, ref: Ref, weights_in: Callable[[Checkpoint], dict[str, Weight]]
) -> Checkpoint | None:
    """The checkpoint, if it is still there with the same weights."""
    try:
        checkpoint = session.checkpoints.open(ref.uri)
        if ref.stamp and checkpoint.stamp == ref.stamp:
            return checkpoint
        return checkpoint if Digests().of(weights_in(checkpoint)) == ref.digest else None
    except NoAccessError:
        raise
    except InputError:
        return None


def any_surviving_input(
    session: Session, average: Average, section: str | None
) -> Checkpoint | None:
    """The newest of a result's inputs that is still there."""
    newest_first = reversed(average.selection.used)
    found = (surviving_input(session, average, ref, section) for ref in newest_first)
    return next(filter(None, found), None)
