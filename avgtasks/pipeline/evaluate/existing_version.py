"""Telling whether a version with a result's key is the very model that today's code exports."""

from collections.abc import Sequence
from pathlib import Path

from avgtasks.errors import InputError
from avgtasks.models import fingerprint
from avgtasks.models.answers import AS_BEFORE, AS_EXPORTED, Answer, answers_of, compare
from avgtasks.models.calls import Call
from avgtasks.models.running import running
from avgtasks.models.stored import Judged, StoredModel, loaded
from avgtasks.pipeline import gate, identity
from avgtasks.pipeline.evaluate.judge import Judge
from avgtasks.records import Version
from avgtasks.storage.failures import NoAccessError
from avgtasks.tracking import tags
from avgtasks.tracking.flavors import transformers
from avgtasks.tracking.flavors.common import PICKLE, PT2, TRANSFORMERS
from avgtasks.tracking.flavors.export import NAME, Export
from avgtasks.tracking.flavors.stored import serving_of


class TwinSearch:
    """Holds versions to an export: to its answers on the example and on the evaluator's `calls`,
    to its scores if it was `judged`, and to the requests that it serves."""

    def __init__(
        self,
        judge: Judge,
        export: Export,
        judged: Judged | None,
        calls: Sequence[Call],
        forced: bool,
    ) -> None:
        self._judge, self._export, self._judged, self._forced = judge, export, judged, forced
        self._calls = [*export.probes, *calls]
        self._ours = judge.stored(export.folder, NAME)
        self._our_answers: list[Answer] | None = None

    def compare(self, version: Version) -> tuple[bool, Judged | None]:
        """Whether a version is the export's twin; and if so, its own scores if any are wanted."""
        judge = self._judge
        # The first release's exports took fewer kinds of input. That alone makes no new version.
        strict = self._forced or tags.BUILD in judge.registry.tags_of(version.version)
        try:
            if not self._behaves_alike(version, strict):
                return False, None
            if self._judged is None:
                return True, None
            theirs = judge.score_version(version, is_holder=False)
            if gate.same_scores(self._judged.scores.metrics, theirs.scores.metrics):
                return not (strict and theirs.flaw), theirs
            # An evaluator that cannot repeat its own scores shows no difference either.
            again = judge.score_version(version, is_holder=False)
            return not gate.same_scores(theirs.scores.metrics, again.scores.metrics), theirs
        except NoAccessError:
            raise
        except InputError:  # it does not load any more, or fails where the export does not
            return False, None

    def _behaves_alike(self, version: Version, strict: bool) -> bool:
        export, folder = self._export, self._judge.folder_of(version)
        if folder is None or (strict and not self._serves_alike(folder)):
            return False
        theirs = self._judge.stored(folder, version.uri)
        if not (self._ours and theirs and {export.flavor, theirs.flavor} <= {PT2, PICKLE}):
            return self._weights_in(export.folder) == self._weights_in(folder)
        if not self._calls:
            same_weights = self._weights_in(export.folder) == self._weights_in(folder)
            is_scored = self._judged is not None and not strict
            return same_weights and (
                is_scored or self._make_of(self._ours) == self._make_of(theirs)
            )
        # Nothing may have called the method that was edited.
        are_pickles = export.flavor == theirs.flavor == PICKLE
        if self._forced and are_pickles and self._make_of(self._ours) != self._make_of(theirs):
            return False
        if self._our_answers is None:
            self._our_answers = self._answers(self._ours)
        tolerance = AS_BEFORE if export.flavor == theirs.flavor else AS_EXPORTED
        found = compare(self._our_answers, self._answers(theirs), tolerance)
        return bool(found.agreed) and not found.differed and not (strict and found.rejections)

    def _serves_alike(self, folder: Path) -> bool:
        ours = self._export
        loader, signature = serving_of(folder)
        if (loader, signature) != serving_of(ours.folder):
            return False
        with self._judge.code.active():
            return not (loader and ours.flavor == TRANSFORMERS) or transformers.is_servable(folder)

    def _weights_in(self, folder: Path) -> str:
        return identity.of_tensors(self._judge.session.checkpoints.open(str(folder)))

    def _answers(self, stored: StoredModel) -> list[Answer]:
        judge = self._judge
        with (
            loaded(stored, judge.loader) as held,
            running(judge.code, judge.device, f"Comparing {stored.name}"),
        ):
            return answers_of(held.model, self._calls, judge.device)

    def _make_of(self, stored: StoredModel) -> str:
        """What a model that nothing calls is made of."""
        with loaded(stored, self._judge.loader) as held, self._judge.code.active():
            return fingerprint.of_model(held.model)
