"""Exporting a result for registration, unless a registered version is already the same model."""

import dataclasses
import json
import shutil
from pathlib import Path

from pydantic import TypeAdapter

from avgtasks.engine.parts import beside_root
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError, listing
from avgtasks.models.calls import CallRecorder
from avgtasks.models.shadow_run import NotEquivalentError
from avgtasks.models.stored_scoring import ScoreResult
from avgtasks.pipeline import identity
from avgtasks.pipeline.evaluate.context import EvaluationContext
from avgtasks.pipeline.evaluate.existing_version import VersionMatcher
from avgtasks.pipeline.evaluate.scorers import GateScorer
from avgtasks.records import Build, ScratchAverage, Version
from avgtasks.tracking.flavors.common import PICKLE, PT2
from avgtasks.tracking.flavors.export import Export, Exporter
from avgtasks.utils.progress import status


@dataclasses.dataclass(frozen=True)
class PreparedExport:
    """An export that waits beside its result to be uploaded."""

    folder: str
    build: Build
    notices: tuple[str, ...]
    model_code: str | None


def find(average: ScratchAverage, build_id: str) -> PreparedExport | None:
    """Return the export that `prepare` has made of this result under that id, if there is one."""
    file = _record_path(average, build_id)
    return TypeAdapter(PreparedExport).validate_json(file.read_bytes()) if file.is_file() else None


def _record_path(average: ScratchAverage, build_id: str) -> Path:
    return Path(average.path).with_name(f"{Path(build_id).name}.json")


def prepare(
    context: EvaluationContext, average: ScratchAverage, scorer: GateScorer | None = None
) -> tuple[PreparedExport | Version, ScoreResult | None]:
    """Return a new export of a result, or the registered version that is the same model.

    Its scores are returned with it if there is a `scorer`.
    """
    session, config, registry = context.session, context.config, context.registry
    model_code = session.code_hash(config.code, config.model_parts)
    known = registry.with_cache_key([identity.cache_key_of_result(average, model_code)])
    if known and not average.forced:
        return known, scorer.score_version(known, is_holder=False) if scorer else None

    template = session.workspace.template(average.selection, config.average.section)
    path = Path(average.path)
    exporter = Exporter(
        path, template, config.model_spec, context.loader, context.code, session.scratch
    )
    earlier = registry.with_key(average.key)
    attempts = _ExportAttempts(exporter, scorer, has_example=bool(config.model.example))
    export, result = attempts.best_export()
    calls = attempts.recorder.calls
    matcher = VersionMatcher(context, scorer, export, result, calls, average.forced)
    for version in reversed(earlier):
        is_same, versions_result = matcher.compare(version)
        if is_same:
            shutil.rmtree(export.folder.parent)
            return version, versions_result

    weights = identity.of_tensors(exporter.weights)
    newest = max((version.version for version in earlier), default=0)
    build_id = identity.build_id(average.key, model_code, weights, export.flavor, newest)
    if earlier:
        export.notices.append(
            f"Version {newest} has the same inputs and settings, but its model does not behave or "
            "serve as this one does."
        )
    if parts := beside_root(plan_one(exporter.weights)):
        kept = "are in its files" if export.flavor not in (PT2, PICKLE) else "are not in it"
        export.notices.append(
            f"The version's model is the one in the top folder. The averages of {listing(parts)} "
            f"{kept}, and play no part in its scores."
        )
    build = Build(export.flavor, build_id, weights)
    prepared = PreparedExport(str(export.folder), build, tuple(export.notices), model_code)
    # The upload may be another task, which finds the export by this file.
    unfinished = export.folder.with_suffix(".json")
    unfinished.write_text(json.dumps(dataclasses.asdict(prepared)))
    unfinished.replace(_record_path(average, build_id))
    return prepared, result


class _ExportAttempts:
    """Tries the best flavor for a result, and falls back on a pickle."""

    def __init__(self, exporter: Exporter, scorer: GateScorer | None, has_example: bool) -> None:
        self._exporter, self._scorer, self._has_example = exporter, scorer, has_example
        # The calls that the evaluator made on the export that was scored last.
        self.recorder = CallRecorder()

    def best_export(self) -> tuple[Export, ScoreResult | None]:
        """Return the first export that does all that the model does and the evaluator asks.

        If no pickle can be made either, a limited first export is kept, with a notice.
        """
        preferred, *fallbacks = self._exporter.ways()
        first: Export | None = None
        try:
            with status("Exporting the model"):
                first = preferred()
            if first.limit:
                raise NotEquivalentError(first.limit)
            return self._scored(first, strict=True)
        except NotEquivalentError as error:
            obstacle, self._exporter.evaluator_call = str(error), error.call

        try:
            if not fallbacks:
                raise InputError(
                    f"The average cannot be exported: {obstacle}. Add model.factory, which returns "
                    "the nn.Module."
                )
            with status("Exporting the model as a pickle"):
                export = fallbacks[0]()
        except InputError as error:
            if first is None:
                raise
            why = f" A pickle would not have that limit, but failed: {error}" if fallbacks else ""
            first.notices.append(f"This version falls short of the model: {obstacle}.{why}")
            return self._scored(first, strict=False)
        if first:
            shutil.rmtree(first.folder.parent)
        return self._scored(export, strict=True, obstacle=obstacle)

    def _scored(
        self, export: Export, strict: bool, obstacle: str = "the recipe has no model.example"
    ) -> tuple[Export, ScoreResult | None]:
        """Return an export with its scores. For a pickle, `obstacle` says why it is no pt2."""
        is_pickle = export.flavor == PICKLE
        if is_pickle:
            export.notices.insert(
                0,
                f"The model was not exported as pt2 ({obstacle}), so it is a pickle with its code.",
            )
        if self._scorer is None:
            return export, None
        self.recorder.clear()
        result = self._scorer.score_export(export, self.recorder, strict)
        if is_pickle and not self._has_example and self.recorder.calls:
            self._exporter.serve_as_called(export, self.recorder.calls[0])
        return export, result
