"""The gate for a command, which is given files and builds its own model from them.

A version's weights are handed over in the format of a training checkpoint. Its score counts only
if the rest of that checkpoint, and the version's stored model, are not those of another model.
"""

import functools
from pathlib import Path

from avgtasks.engine.plan import Plan, validate
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models import fingerprint
from avgtasks.models.answers import AS_EXPORTED, answers_of, compare
from avgtasks.models.calls import Recording
from avgtasks.models.example import example_call
from avgtasks.models.running import running
from avgtasks.models.score import Scores
from avgtasks.models.stored import Judged, StoredModel, loaded
from avgtasks.pipeline import gate
from avgtasks.pipeline.evaluate.judge import Judge, any_surviving_input
from avgtasks.records import Version
from avgtasks.search.candidates import Candidate
from avgtasks.search.transplant import may_describe_a_model, transplanted
from avgtasks.settings.options import Options
from avgtasks.tracking import lineage, tags, verdicts
from avgtasks.tracking.flavors.common import PICKLE, PT2
from avgtasks.tracking.flavors.export import NAME, Export

_OWN_FOLDER = "its stored folder"
_VERSIONS_SEARCHED = 5


class CommandJudge(Judge):
    @property
    def can_score_weights(self) -> bool:
        return True

    def score_weights(
        self, checkpoint: Checkpoint, name: str, section: str | None = None
    ) -> Judged:
        plan = validate([checkpoint], Options(section=section, device="cpu"))
        return Judged(self._run(plan, name), "the command, given its file")

    def score_export(self, export: Export, recording: Recording, strict: bool) -> Judged:
        plan, form = self._as_checkpoint(self._weights_in(export.folder), self.template, NAME)
        return Judged(self._run(plan, NAME), f"the command, given {form}")

    def score_version(self, version: Version, *, is_holder: bool) -> Judged:
        folder = self.folder_of(version)
        weights = self._weights_in(folder) if folder else self.session.checkpoints.open(version.uri)
        stored = self.stored(folder, version.uri)
        doubt, grounds = None, ""
        if stored and stored.flavor in (PT2, PICKLE):
            if self.loader:
                grounds = f"; its stored model ({stored.flavor}) {self._matched(stored)}"
            else:
                doubt = "the recipe has no model.factory to compare its stored model with"

        template, is_foreign = self._template_for(version)
        plan, form = self._as_checkpoint(weights, template, version.uri)
        if is_foreign and form != _OWN_FOLDER:
            doubt = "its own checkpoints are gone, and today's may have another model's settings"
        judged = Judged(self._run(plan, version.uri), f"the command, given {form}{grounds}")
        if doubt is None:
            return judged
        recorded = verdicts.stored_scores(self.registry, version.version)
        if gate.same_scores(judged.scores.metrics, recorded):
            return Judged(judged.scores, f"{judged.basis}; that gives the scores on its record")
        raise InputError(
            f"The command does not give the scores on the record of {version.uri}, and may be "
            f"scoring another model: {doubt}."
        )

    def _run(self, plan: Plan, name: str) -> Scores:
        with Candidate(plan, name).path(self.session.scratch.path()) as path:
            scores = self.spec.for_files(self.code)(path, name)
        return self._checked(Judged(scores, ""), name).scores

    def _weights_in(self, folder: Path) -> Checkpoint:
        """A model folder's weights; or its adapter, if that is what the inputs are."""
        wants_adapter = self.template and self.template.adapter_config
        if wants_adapter and (folder / "adapter").is_dir():
            folder = folder / "adapter"
        return self.session.checkpoints.open(str(folder))

    def _template_for(self, version: Version) -> tuple[Checkpoint | None, bool]:
        """The checkpoint that lends its format, and whether it may bring foreign settings."""
        template = self.template or self._latest_input
        if template is None or not may_describe_a_model(template):
            return template, False
        own = self._input_of(version)
        return own or template, own is None

    @functools.cached_property
    def _latest_input(self) -> Checkpoint | None:
        """A checkpoint of one of the latest versions, for a version that has outlived its own."""
        latest = self.registry.with_tag(tags.KEY)[::-1][:_VERSIONS_SEARCHED]
        return next(filter(None, map(self._input_of, latest)), None)

    def _input_of(self, version: Version) -> Checkpoint | None:
        average = lineage.read(self.session.artifacts, version)
        return any_surviving_input(self.session, average, self.config.average.section)

    def _as_checkpoint(
        self, weights: Checkpoint, template: Checkpoint | None, name: str
    ) -> tuple[Plan, str]:
        """The plan for what the command gets, and what the report calls that."""
        is_folder = bool(weights.shards and (weights.config or weights.adapter_config))
        if is_folder and (template is None or template.shards):
            return validate([weights], Options(device="cpu")), _OWN_FOLDER
        if template is None:
            return plan_one(weights), "its stored weights"
        plan = transplanted(plan_one(weights), template, self.config.average.section, name)
        return plan, "its stored weights in a checkpoint's format"

    def _matched(self, stored: StoredModel) -> str:
        """How a stored model is known to be the recipe's. Raises if it is not."""
        assert self.loader
        example, what = self.config.model.example, f"Comparing {stored.name}"
        with loaded(stored, self.loader) as held:
            calls = list(held.examples)
            if example and not calls:
                calls = [example_call(self.code, example, held.model)]
            with running(self.code, self.device, what):
                theirs = answers_of(held.model, calls, self.device)
                their_make = None if calls else fingerprint.of_model(held.model)
        model = self.loader.load(stored.weights(), stored.name)
        with running(self.code, self.device, what):
            found = compare(theirs, answers_of(model, calls, self.device), AS_EXPORTED)
            if found.agreed and not (found.differed or found.rejections):
                return "gives the outputs of the recipe's model"
            if their_make and their_make == fingerprint.of_model(model):
                return "is made as the recipe's model is"
        raise InputError(
            f"The stored model of {stored.name} is not the recipe's model, so a command that is "
            "given only its weights would score another one. An evaluate.function can score it."
        )
