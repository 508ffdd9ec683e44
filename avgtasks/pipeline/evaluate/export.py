"""What a result ships as: a new export, or a version that already behaves as that would."""

import dataclasses
import json
import shutil
from pathlib import Path

from pydantic import TypeAdapter

from avgtasks.engine.parts import beside_root
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError, listing
from avgtasks.models.calls import Recording
from avgtasks.models.stored import Judged
from avgtasks.models.witness import NotFollowedError
from avgtasks.pipeline import identity
from avgtasks.pipeline.evaluate.existing_version import TwinSearch
from avgtasks.pipeline.evaluate.judge import Judge
from avgtasks.records import Build, ScratchAverage, Version
from avgtasks.tracking import tags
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
    """The export that `prepare` has made of this result under that id."""
    file = _file(average, build_id)
    return TypeAdapter(PreparedExport).validate_json(file.read_bytes()) if file.is_file() else None


def _file(average: ScratchAverage, build_id: str) -> Path:
    return Path(average.path).with_name(f"{Path(build_id).name}.json")


def prepare(
    judge: Judge, average: ScratchAverage, *, scoring: bool
) -> tuple[PreparedExport | Version, Judged | None]:
    """Export a result, unless a version of it is known or proves the same. Score it if asked."""
    session, config = judge.session, judge.config
    model_code = session.code_hash(config.code, config.model_parts)
    known = judge.registry.with_mark([identity.mark_of_key(average, model_code)])
    if known and not average.forced:
        return known, judge.score_version(known, is_holder=False) if scoring else None

    template = session.checkpoints.template(average.selection, config.average.section)
    exporter = Exporter(
        Path(average.path), template, config.model_spec, judge.loader, judge.code, session.scratch
    )
    earlier = judge.registry.with_tag(tags.KEY, average.key)
    recording = Recording()
    export, judged = _best_export(judge, exporter, recording if scoring else None)
    twins = TwinSearch(judge, export, judged, recording.calls, average.forced)
    for version in reversed(earlier):
        is_twin, its_scores = twins.compare(version)
        if is_twin:
            shutil.rmtree(export.folder.parent)
            return version, its_scores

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
    shipment = PreparedExport(str(export.folder), build, tuple(export.notices), model_code)
    unfinished = export.folder.with_suffix(".json")
    unfinished.write_text(json.dumps(dataclasses.asdict(shipment)))
    unfinished.replace(_file(average, build_id))
    return shipment, judged


def _best_export(
    judge: Judge, exporter: Exporter, recording: Recording | None
) -> tuple[Export, Judged | None]:
    """The first kind of export that does what the model does, and what the evaluator asks."""
    first, *fallbacks = exporter.ways()
    unfollowed: Export | None = None
    try:
        with status("Exporting the model"):
            unfollowed = first()
        if unfollowed.limit:
            raise NotFollowedError(unfollowed.limit)
        return _scored(judge, exporter, unfollowed, recording, strict=True)
    except NotFollowedError as error:
        obstacle, exporter.sent = str(error), error.call

    try:
        if not fallbacks:
            raise InputError(
                f"The average cannot be exported: {obstacle}. Add model.factory, which returns "
                "the nn.Module."
            )
        with status("Exporting the model as a pickle"):
            export = fallbacks[0]()
    except InputError as error:
        if unfollowed is None:
            raise
        why = f" A pickle would not have that limit, but failed: {error}" if fallbacks else ""
        unfollowed.notices.append(f"This version falls short of the model: {obstacle}.{why}")
        return _scored(judge, exporter, unfollowed, recording, strict=False)
    if unfollowed:
        shutil.rmtree(unfollowed.folder.parent)
    return _scored(judge, exporter, export, recording, strict=True, obstacle=obstacle)


def _scored(
    judge: Judge,
    exporter: Exporter,
    export: Export,
    recording: Recording | None,
    strict: bool,
    obstacle: str = "the recipe has no model.example",
) -> tuple[Export, Judged | None]:
    if export.flavor == PICKLE:
        notice = f"The model was not exported as pt2 ({obstacle}), so it is a pickle with its code."
        export.notices.insert(0, notice)
    if recording is None:
        return export, None
    recording.clear()
    judged = judge.score_export(export, recording, strict)
    if export.flavor == PICKLE and not judge.config.model.example and recording.calls:
        exporter.serve_as_called(export, recording.calls[0])
    return export, judged
