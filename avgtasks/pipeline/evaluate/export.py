"""Exporting a result for registration, unless a registered version is already the same model."""

import dataclasses
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter

from avgtasks.engine.parts import beside_root
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError, listing
from avgtasks.models.output_diff import short_error
from avgtasks.models.stored_model import ScoreResult
from avgtasks.pipeline import gate, identity
from avgtasks.pipeline.evaluate.context import EvaluationContext
from avgtasks.pipeline.evaluate.existing_version import is_same_model, scores_if_same, small_files
from avgtasks.pipeline.evaluate.scorers import GateScorer, ModelScorer
from avgtasks.records import Build, ScratchAverage, Version
from avgtasks.tracking.flavors.common import PICKLE, PT2
from avgtasks.tracking.flavors.export import AVERAGE_NAME, Export, Exporter, UnsuitableError
from avgtasks.utils.progress import status
from avgtasks.utils.tables import number


@dataclasses.dataclass(frozen=True)
class PreparedExport:
    """An export that waits beside its result to be uploaded."""

    folder: str
    build: Build
    notices: tuple[str, ...]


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
    then = context.config.promote.then if context.config.promote else None
    holder = context.holder(context.config.alias) or context.holder(then.alias if then else None)
    exporter = exporter_for(context, Path(average.path), holder)
    export, result = _scored_export(context, exporter, scorer)
    earlier = context.registry.with_key(average.key)
    for version in reversed(earlier):
        if not is_same_model(context, export, version, average.forced):
            continue
        theirs = None
        if scorer and result:
            theirs = scores_if_same(context, scorer, version, export, result)
        if theirs or result is None:
            shutil.rmtree(export.folder.parent)
            return version, theirs

    weights = identity.of_tensors(exporter.weights)
    newest = max((version.version for version in earlier), default=0)
    # Two runs at once may have other code. Their scores must not count for each other's export.
    scores = result and [result.scores.metrics.get(m) for m in context.config.deciding_metrics]
    measured = [scores, small_files(context, export.folder)]
    build_id = identity.build_id(average.key, weights, export.flavor, newest, measured)
    if earlier:
        export.notices.append(
            f"Version {newest} has the same inputs and settings, but its model does not behave or "
            "serve as this one does."
        )
    if parts := beside_root(plan_one(exporter.weights)):
        kept = "are not in it" if export.flavor in (PT2, PICKLE) else "are in its files"
        export.notices.append(
            f"The version's model is the one in the top folder. The averages of {listing(parts)} "
            f"{kept}, and play no part in its scores."
        )
    build = Build(export.flavor, build_id, weights)
    prepared = PreparedExport(str(export.folder), build, tuple(export.notices))
    # The upload may be another task, which finds the export by this file.
    unfinished = export.folder.with_suffix(".json")
    unfinished.write_text(json.dumps(dataclasses.asdict(prepared)))
    unfinished.replace(_record_path(average, build_id))
    return prepared, result


def exporter_for(context: EvaluationContext, weights: Path, like: Version | None) -> Exporter:
    """Return the exporter of some weights, for the clients of the version `like`."""
    assert context.template
    interface = context.interface_of(like) if like else None
    spec, scratch = context.config.model_spec, context.session.scratch
    return Exporter(
        weights, context.template, spec, context.loader, context.code, scratch, interface
    )


def _scored_export(
    context: EvaluationContext, exporter: Exporter, scorer: GateScorer | None
) -> tuple[Export, ScoreResult | None]:
    """Return the best export on which the evaluator works, with its scores if there is one."""
    if not (isinstance(scorer, ModelScorer) and exporter.stores_code):
        export = best_export(exporter)
        return export, scorer.score_export(export) if scorer else None
    check = _ScoreCheck(context, scorer, exporter)
    exporter.evaluator_call = next(iter(context.evaluator_calls), None)
    export = best_export(exporter, check)
    return export, check.result or scorer.score_export(export)


def best_export(exporter: Exporter, check: Callable[[Export], None] = lambda _: None) -> Export:
    """Return the export in the best flavor, or a pickle if that falls short or fails the check.

    If no pickle can be made either, the first export is kept, with a notice.
    """
    preferred, *fallbacks = exporter.ways()
    first: Export | None = None
    try:
        with status("Exporting the model"):
            first = preferred()
        if first.limit:
            raise UnsuitableError(first.limit)
        check(first)
        return _with_reason_for_pickle(first, "the recipe has no model.example")
    except UnsuitableError as error:
        obstacle = str(error)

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
        return first
    if first:
        shutil.rmtree(first.folder.parent)
    check(export)
    return _with_reason_for_pickle(export, obstacle)


def _with_reason_for_pickle(export: Export, obstacle: str) -> Export:
    if export.flavor == PICKLE:
        notice = f"The model was not exported as pt2 ({obstacle}), so it is a pickle with its code."
        export.notices.insert(0, notice)
    return export


class _ScoreCheck:
    """Checks that a graph or a pickle gets the scores of the model that it was made from.

    An evaluator that looks into a model's layers may find other things there, and raise no error.
    `result` has the scores of the export that passed.
    """

    def __init__(self, context: EvaluationContext, scorer: ModelScorer, exporter: Exporter) -> None:
        self._context, self._scorer, self._exporter = context, scorer, exporter
        self._as_built = self._score_as_built()
        self.result: ScoreResult | None = None

    def __call__(self, export: Export) -> None:
        stored = self._context.model_in(export.folder, f"the {export.flavor} export")
        assert stored
        try:
            result = self._scorer.score_stored(stored, export.folder)
        except InputError as error:
            if not stored.is_graph:
                raise
            cause = short_error(error.__cause__ or error)
            raise UnsuitableError(f"the evaluator fails on it, with {cause}") from None
        as_stored, metrics = result.scores.metrics, self._context.config.deciding_metrics
        if not gate.differ_beyond_noise(
            as_stored, self._as_built, self._score_as_built, metrics, gate.OTHER_FLAVOR_TOLERANCE
        ):
            self.result = result
        elif stored.is_graph:
            self._context.misreads_graphs = True
            raise UnsuitableError("the evaluator gives it other scores than it gives the model")
        else:
            raise InputError(
                f"The evaluator gives the factory's model {_shown(self._as_built, metrics)}, and "
                f"its pickle {_shown(as_stored, metrics)}. A pickle has its own copies of your "
                "classes, for which `isinstance` and `is` do not hold. Compare the names of "
                "classes and the values of enums instead."
            )

    def _score_as_built(self) -> dict[str, float]:
        return self._scorer.score_weights(self._exporter.weights, AVERAGE_NAME).scores.metrics


def _shown(scores: dict[str, float], metrics: list[str]) -> str:
    return listing(f"{name} {number(scores[name])}" for name in metrics if name in scores)
