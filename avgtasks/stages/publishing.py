"""Upload, load back, register. Nothing is registered that has not come back intact."""

import dataclasses

import yaml

from avgtasks.errors import UnavailableError
from avgtasks.progress import status
from avgtasks.recipe import Recipe
from avgtasks.records import Average, Evaluation, Version
from avgtasks.reports import text
from avgtasks.stages import exporting, fetching
from avgtasks.storage.disk import open_local
from avgtasks.storage.scratch import workspace
from avgtasks.tracking import artifacts, lineage, registry, results


def upload(recipe: Recipe, average: Average, evaluation: Evaluation | None) -> Average:
    """Log the result as a run and a model, unless it is in MLflow already."""
    if average.uri.startswith("models:/"):
        return average
    with status("Exporting and uploading the model"), artifacts.reading():
        folder, flavor, notices = exporting.export(recipe, average)
        run_id = results.start_run(recipe.registry.experiment, f"{recipe.registry.name}-average")
        with results.failing_on_error(run_id):
            model_id = results.new_model(recipe.registry.experiment, recipe.registry.name, run_id)
            average = dataclasses.replace(
                average,
                uri=f"models:/{model_id}",
                selection=fetching.noted(average.selection, *notices),
                flavor=flavor,
                run_id=run_id,
            )
            lineage.write(folder, recipe, average, evaluation)
            results.upload_model(model_id, folder)
            if not artifacts.same_content(open_local(folder), artifacts.open_uri(average.uri)):
                raise UnavailableError(
                    f"{average.uri} did not come back from the store as it was uploaded, so "
                    "nothing was registered. Check the store, then run again."
                )
            results.finalize_model(run_id, model_id)
            _log_run(recipe, average, evaluation, run_id)
    return average


def _log_run(recipe: Recipe, average: Average, evaluation: Evaluation | None, run_id: str) -> None:
    folder, given = workspace.new_folder(), recipe.model_dump(mode="json", exclude_defaults=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(given, sort_keys=False))
    lineage.write(folder, recipe, average, evaluation)
    params = {
        f"{section}.{key}": value
        for section, keys in given.items()
        if isinstance(keys, dict)
        for key, value in keys.items()
    }
    params["inputs"] = sum(bool(ref.weight) for ref in average.selection.checkpoints)
    results.log(
        run_id, metrics=evaluation.metrics if evaluation else None, params=params, folder=folder
    )
    results.end_run(run_id)


def register(recipe: Recipe, average: Average, evaluation: Evaluation | None) -> Version:
    """The one version of an uploaded result. Call this under the model's lock."""
    name = recipe.registry.name
    if version := registry.find(name, average.key, average.seen):
        registry.remove_copies(version)
        registry.remember(version, average.seen)
    else:
        description = text.markdown(text.Report(recipe, average, evaluation), brief=True)
        version = registry.create(name, average, evaluation, description)
    fresh = average.version is None
    if fresh and average.run_id and not registry.uses_run(name, average.key, average.run_id):
        # Another run registered the same result first.
        results.delete_model(average.uri.removeprefix("models:/"))
        results.delete_run(average.run_id)
    return version
