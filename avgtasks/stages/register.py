"""Register: upload, read back, and create a version. Nothing damaged is registered."""

import dataclasses
from pathlib import Path
from typing import Any

from avgtasks.errors import UnavailableError
from avgtasks.progress import status
from avgtasks.recipe import yaml_file
from avgtasks.recipe.needs import Judging
from avgtasks.records import Evaluation, RegisteredAverage, ScratchAverage, UploadedAverage, Version
from avgtasks.reports import text
from avgtasks.session import Session
from avgtasks.storage.copies import same_content
from avgtasks.tracking import lineage
from avgtasks.tracking.export import export
from avgtasks.tracking.registry import Registry
from avgtasks.tracking.results import Results


def upload(
    session: Session,
    judging: Judging,
    recipe: dict[str, Any],
    average: ScratchAverage,
    evaluation: Evaluation | None,
) -> UploadedAverage:
    """Log the result as a run and a model. `recipe` is only put on record."""
    name = judging.register.name
    results = Results(session.connection, judging.register.experiment)
    with status("Exporting and uploading the model"), session.downloading():
        template = session.checkpoints.chosen(average.selection.checkpoints[-1])
        with session.loader(judging.model_spec, judging.code, template) as loader:
            folder, flavor, notices = export(
                Path(average.path),
                template,
                judging.model_spec,
                loader,
                session.code(judging.code),
                session.scratch,
            )
        if average.trials and not (judging.promote and judging.promote.function):
            notices.append(
                "The search is judged on the data that it searched, so its score is optimistic. "
                "Set promote.function to an evaluator on held-out data."
            )
        average = dataclasses.replace(average, selection=average.selection.with_notices(*notices))
        with results.new_run(f"{name}-average") as run_id:
            uploaded = average.uploaded(results.new_model(name, run_id), run_id, flavor)
            lineage.write(folder, recipe, uploaded, evaluation)
            results.upload_model(uploaded.model_id, folder)
            open_uri = session.artifacts.open
            if not same_content(open_uri(str(folder)), open_uri(uploaded.uri)):
                raise UnavailableError(
                    f"{uploaded.uri} did not come back from the store as it was uploaded, so "
                    "nothing was registered. Check the store, then run again."
                )
            results.finalize_model(run_id, uploaded.model_id)
            _log_run(results, session.scratch.new_folder(), recipe, uploaded, evaluation)
    return uploaded


def _log_run(
    results: Results,
    folder: Path,
    recipe: dict[str, Any],
    average: UploadedAverage,
    evaluation: Evaluation | None,
) -> None:
    (folder / "recipe.yaml").write_text(yaml_file.dump(recipe), encoding="utf-8")
    lineage.write(folder, recipe, average, evaluation)
    params: dict[str, object] = {"inputs": len(average.selection.used)}
    for section, keys in recipe.items():
        if isinstance(keys, dict):
            params |= {f"{section}.{key}": value for key, value in keys.items()}
    metrics = evaluation.metrics if evaluation else None
    results.log(average.run_id, metrics=metrics, params=params, folder=folder)


def register(
    session: Session,
    judging: Judging,
    average: UploadedAverage | RegisteredAverage,
    evaluation: Evaluation | None,
) -> Version:
    """The one version of a result. Call this under the model's lock."""
    registry = Registry(session.connection, judging.register.name)
    if isinstance(average, RegisteredAverage):
        version: Version | None = average.version
    else:
        version = registry.find(average.key, average.marks)
    if version:
        registry.remove_copies(version)
        registry.remember(version, average.marks)
    else:
        assert isinstance(average, UploadedAverage)
        description = text.markdown(text.Report(judging, average, evaluation), brief=True)
        version = registry.create(average, evaluation, description)
    if isinstance(average, UploadedAverage) and not registry.uses(average):
        # Another run registered the same result first.
        results = Results(session.connection, judging.register.experiment)
        results.delete_model(average.model_id)
        results.delete_run(average.run_id)
    return version
