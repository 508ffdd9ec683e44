"""Telling whether a registered version is the very model that today's code would export.

Only versions with the result's key are compared, so their inputs and settings are the same.
"""

from collections.abc import Sequence
from pathlib import Path

from avgtasks.errors import InputError
from avgtasks.models import fingerprint
from avgtasks.models.calls import Call
from avgtasks.models.output_diff import (
    EXPORT_TOLERANCE,
    SAME_FLAVOR_TOLERANCE,
    CallResult,
    diff_outputs,
    run_calls,
)
from avgtasks.models.running import running
from avgtasks.models.stored_scoring import ScoreResult, StoredModel, load_temporarily
from avgtasks.pipeline import gate, identity
from avgtasks.pipeline.evaluate.context import EvaluationContext
from avgtasks.pipeline.evaluate.scorers import GateScorer
from avgtasks.records import Version
from avgtasks.storage.failures import NoAccessError
from avgtasks.tracking.flavors import transformers
from avgtasks.tracking.flavors.common import PICKLE, PT2, TRANSFORMERS
from avgtasks.tracking.flavors.export import AVERAGE_NAME, Export
from avgtasks.tracking.flavors.loading import serving_of


class VersionMatcher:
    """Compares registered versions with a new export.

    A version matches if it serves the same requests, gives the same outputs on the example and on
    the evaluator's `calls`, and gets the same scores. `scorer` and `export_result` are None if
    the export was not scored.
    """

    def __init__(
        self,
        context: EvaluationContext,
        scorer: GateScorer | None,
        export: Export,
        export_result: ScoreResult | None,
        calls: Sequence[Call],
        forced: bool,
    ) -> None:
        self._context, self._scorer, self._forced = context, scorer, forced
        self._export, self._export_result = export, export_result
        self._calls = [*export.probes, *calls]
        self._export_model = context.model_in(export.folder, AVERAGE_NAME)
        self._export_outputs: list[CallResult] | None = None

    def compare(self, version: Version) -> tuple[bool, ScoreResult | None]:
        """Return whether a version matches the export, and its own scores if it was scored."""
        registry = self._context.registry
        # The first release's exports took fewer kinds of input. That alone makes no new version.
        strict = self._forced or not registry.read(version.version).is_from_first_release
        try:
            if not self._behaves_alike(version, strict):
                return False, None
            if self._scorer is None or self._export_result is None:
                return True, None
            result = self._scorer.score_version(version, is_holder=False)
            if gate.same_scores(self._export_result.scores.metrics, result.scores.metrics):
                return not (strict and result.flaw), result
            # Different scores prove nothing if the evaluator cannot repeat its own.
            again = self._scorer.score_version(version, is_holder=False)
            is_repeatable = gate.same_scores(result.scores.metrics, again.scores.metrics)
            return not is_repeatable, result
        except NoAccessError:
            raise
        except InputError:  # it does not load any more, or fails where the export does not
            return False, None

    def _behaves_alike(self, version: Version, strict: bool) -> bool:
        """Whether a version is the same as the export, as far as shows without scoring it."""
        folder = self._context.folder_of(version)
        if folder is None or (strict and not self._serves_alike(folder)):
            return False
        ours, theirs = self._export_model, self._context.model_in(folder, version.uri)
        # Only the pytorch flavor stores code or a graph, which can differ under the same weights.
        if not (ours and theirs and {ours.flavor, theirs.flavor} <= {PT2, PICKLE}):
            return self._has_same_weights(folder)
        if not self._calls:
            scores_will_decide = self._export_result is not None and not strict
            return self._has_same_weights(folder) and (
                scores_will_decide or self._have_same_code(ours, theirs)
            )
        # With --force, an edit counts even in a method that none of the calls reaches.
        are_pickles = ours.flavor == theirs.flavor == PICKLE
        if self._forced and are_pickles and not self._have_same_code(ours, theirs):
            return False
        if self._export_outputs is None:
            self._export_outputs = self._outputs_of(ours)
        tolerance = SAME_FLAVOR_TOLERANCE if ours.flavor == theirs.flavor else EXPORT_TOLERANCE
        diff = diff_outputs(self._export_outputs, self._outputs_of(theirs), tolerance)
        if strict and diff.failures:
            return False
        return diff.matched > 0 and not diff.differed

    def _serves_alike(self, folder: Path) -> bool:
        """Whether a server takes the same requests for this folder as for the export."""
        loader, signature = serving_of(folder)
        if (loader, signature) != serving_of(self._export.folder):
            return False
        has_pipeline = bool(loader) and self._export.flavor == TRANSFORMERS
        with self._context.code.active():
            return not has_pipeline or transformers.is_servable(folder)

    def _has_same_weights(self, folder: Path) -> bool:
        return self._weights_hash(self._export.folder) == self._weights_hash(folder)

    def _weights_hash(self, folder: Path) -> str:
        return identity.of_tensors(self._context.session.workspace.open(str(folder)))

    def _have_same_code(self, one: StoredModel, other: StoredModel) -> bool:
        """Whether two models have the same classes, settings and unsaved tensors."""
        return self._code_hash(one) == self._code_hash(other)

    def _code_hash(self, stored: StoredModel) -> str:
        with load_temporarily(stored, self._context.loader) as loaded, self._context.code.active():
            return fingerprint.of_model(loaded.model)

    def _outputs_of(self, stored: StoredModel) -> list[CallResult]:
        context = self._context
        with (
            load_temporarily(stored, context.loader) as loaded,
            running(context.code, context.device, f"Comparing {stored.name}"),
        ):
            return run_calls(loaded.model, self._calls, context.device)
