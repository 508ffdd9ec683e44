"""Uploading a result and reading it back, so that nothing damaged is registered."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from avgtasks.errors import UnavailableError
from avgtasks.pipeline.evaluate.context import open_context
from avgtasks.pipeline.evaluate.export import PreparedExport, find, prepare
from avgtasks.pipeline.register import scores_of
from avgtasks.pipeline.session import Session
from avgtasks.recipe import yaml_file
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import (
    Average,
    Evaluation,
    RegisteredAverage,
    ScratchAverage,
    Selection,
    UploadedAverage,
    Version,
)
from avgtasks.storage.copies import link, same_content
from avgtasks.tracking import lineage, tags
from avgtasks.tracking.connection import best_effort
from avgtasks.tracking.registry import Registry
from avgtasks.tracking.results import Results
from avgtasks.utils.progress import status

# What MLflow shows beside each logged model. Its run has the whole recipe.
_MAIN_SECTIONS = ("select", "average")
_OPTIMISTIC = (
    "The search is judged on the data that it searched, so its score is optimistic. Give "
    "promote an evaluator on held-out data."
)


def upload(
    session: Session,
    config: GateConfig,
    recipe: dict[str, Any],
    average: ScratchAverage,
    evaluation: Evaluation | None,
) -> UploadedAverage | RegisteredAverage:
    """Log the export that was scored as a run and a model, unless it has a version already.

    `recipe` is only put on record.
    """
    with session.downloading():
        export = export_for(session, config, average, evaluation)
        if isinstance(export, Version):
            known = lineage.read(session.artifacts, export)
            return dataclasses.replace(known, cache_keys=average.cache_keys, is_rechecked=True)
        average = dataclasses.replace(average, selection=with_notices_of(export, average, config))
        evaluation = scores_of(export.build.id, evaluation)
        with status("Uploading the model"):
            return _upload(session, config, recipe, average, export, evaluation)


def with_notices_of(export: PreparedExport, average: Average, config: GateConfig) -> Selection:
    """Return a result's selection, with the notices about its export and its score."""
    selection = average.selection.with_notices(*export.notices)
    is_optimistic = average.trials and not (config.is_held_out or config.served)
    return selection.with_notices(_OPTIMISTIC) if is_optimistic else selection


def export_for(
    session: Session, config: GateConfig, average: ScratchAverage, evaluation: Evaluation | None
) -> PreparedExport | Version:
    """Return the export that was scored, or else a new one, or its version if it has one."""
    registry = Registry(session.connection, config.register.name)
    export: PreparedExport | Version | None = None
    if evaluation:
        for version in registry.with_key(average.key):
            if version.uri == evaluation.subject:
                return version
        export = find(average, evaluation.subject)
    if export is None:
        with open_context(session, config, average.selection) as context:
            export, _ = prepare(context, average)
    if isinstance(export, Version):
        return export
    return registry.with_build(average.key, export.build.id) or export


def _upload(
    session: Session,
    config: GateConfig,
    recipe: dict[str, Any],
    average: ScratchAverage,
    export: PreparedExport,
    evaluation: Evaluation | None,
) -> UploadedAverage:
    name, open_uri = config.register.name, session.artifacts.open
    results = Results(session.connection, config.register.experiment)
    link(Path(export.folder), folder := session.scratch.new_folder() / "model")
    with results.new_run(f"{name}-average", name) as run_id:
        model_id = results.new_model(name, run_id, params=_params(recipe, average, _MAIN_SECTIONS))
        uploaded = average.uploaded(model_id, run_id, export.build)
        lineage.write(folder, recipe, uploaded, evaluation)
        results.upload_model(uploaded.model_id, folder)
        if not same_content(open_uri(str(folder)), open_uri(uploaded.uri)):
            raise UnavailableError(
                f"{uploaded.uri} did not come back from the store as it was uploaded, so nothing "
                "was registered. Check the store, then run again."
            )
        results.finalize_model(run_id, uploaded.model_id)
        _log_run(session, results, folder / tags.LINEAGE_FILE, recipe, uploaded)
        if evaluation:
            results.log_scores(run_id, model_id, evaluation)
    return uploaded


def _log_run(
    session: Session,
    results: Results,
    lineage_file: Path,
    recipe: dict[str, Any],
    average: UploadedAverage,
) -> None:
    """Give a result's run its recipe, its lineage, and links to the models that it was made of."""
    run_id, folder = average.run_id, session.scratch.new_folder()
    link(lineage_file, folder / tags.LINEAGE_FILE)
    (folder / "recipe.yaml").write_text(yaml_file.dump(recipe), encoding="utf-8")
    results.log_files(run_id, folder)
    results.log_params(run_id, _params(recipe, average, recipe))
    uris = [ref.uri for ref in average.selection.only_used().with_base]
    with best_effort():  # an input may have been deleted by now
        results.log_input_models(run_id, filter(None, map(session.artifacts.logged_model_id, uris)))


def _params(recipe: dict[str, Any], average: Average, sections: Iterable[str]) -> dict[str, object]:
    """Return the number of inputs, a search's choice, and the keys in some sections of a recipe."""
    params: dict[str, object] = {tags.INPUT_COUNT: len(average.selection.used)}
    if average.winner:
        params[tags.CHOSEN_CANDIDATE] = average.winner.candidate.name
    for section in sections:
        if isinstance(keys := recipe.get(section), dict):
            params |= {f"{section}.{key}": value for key, value in keys.items()}
    return params
