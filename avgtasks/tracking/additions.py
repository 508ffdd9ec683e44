"""Finding what others have added to a result's run. Prune keeps a run that has any of it."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from mlflow.entities import LoggedModel, Run

from avgtasks.errors import DamagedError
from avgtasks.storage.source import Folder, read_json
from avgtasks.storage.walk import walk
from avgtasks.tracking import tags
from avgtasks.tracking.artifacts import Artifacts

_OUR_RUN_FILES = re.compile(r"recipe\.yaml|avgtasks\.json|(report|verdicts/\d+)/report\.(md|png)")
_OUR_TAGS = ("avgtasks.", "mlflow.")
# What a model from before 0.2.0 may hold. The lineage of later ones lists their files.
_UNLISTED_MODEL_FILES = re.compile(
    r"MLmodel|avgtasks\.json|conda\.yaml|python_env\.yaml|requirements\.txt"
    r"|(serving_)?input_example\.json|weights\.(safetensors|pt)"
    r"|data/(model\.pt[2h]|pickle_module_info\.txt|inputs\.json)"
    r"|(model|adapter|components|code|serving)/.+"
)
# Loading a model in place, from a local store, leaves these.
_LEFT_BY_LOADING = re.compile(r"registered_model_meta|(.+/)?__pycache__/.+")


def additions(
    artifacts: Artifacts,
    run: Run,
    models: list[LoggedModel],
    scores: Collection[str],
    description: str | None,
) -> list[str]:
    """Describe each model, file, metric, param and tag in a run that avgtasks did not put there.

    `models` are the run's, oldest first. `scores` are the names of its version's latest scores, and
    `description` is that version's, which avgtasks gives to the run as well.
    """
    folder = artifacts.root_folder(run.info.artifact_uri, f"runs:/{run.info.run_id}")
    try:
        has_lineage = tags.LINEAGE_FILE in folder.files
        lineage = read_json(folder.file(tags.LINEAGE_FILE)) if has_lineage else {}
    except DamagedError:
        return [f"a changed {tags.LINEAGE_FILE}"]
    return [
        *_added_models(artifacts, models, lineage),
        *(f"the file {path}" for path in _files_in(folder) if not _OUR_RUN_FILES.fullmatch(path)),
        *(f"the tag {name}" for name in run.data.tags if not name.startswith(_OUR_TAGS)),
        # Only the lineage tells which are ours. It is gone where a prune was interrupted.
        *(_added_values(run, lineage, scores, description) if lineage else ()),
    ]


def _added_values(
    run: Run, lineage: dict[str, Any], scores: Collection[str], description: str | None
) -> Iterator[str]:
    """Describe the metrics, the params and the description that are not ours."""
    first_scores = (lineage.get("evaluation") or {}).get("average") or ()
    prefixes = "", "best_input/", "holder/"
    our_metrics = {prefix + name for name in (*scores, *first_scores) for prefix in prefixes}
    yield from (f"the metric {name}" for name in run.data.metrics if name not in our_metrics)

    our_params = {"inputs"}
    for section, keys in lineage.get("recipe", {}).items():
        if isinstance(keys, dict):
            our_params.update(f"{section}.{key}" for key in keys)
    yield from (f"the param {name}" for name in run.data.params if name not in our_params)

    note = run.data.tags.get("mlflow.note.content")
    if note and description and note != description:
        yield "an edited description"


def _added_models(
    artifacts: Artifacts, models: list[LoggedModel], lineage: dict[str, Any]
) -> Iterator[str]:
    """Describe the models that were logged after ours, and the files that were added to ours."""
    if not lineage:
        # The upload did not finish. Its model was created along with the run, so it is the first.
        yield from (f"the model {model.name}" for model in models[1:])
        return
    uris = [f"models:/{model.model_id}" for model in models]
    our_uri = lineage.get("average", {}).get("uri")
    # Any before ours are empty twins, from a request that was repeated.
    count = uris.index(our_uri) + 1 if our_uri in uris else 0
    yield from (f"the model {model.name}" for model in models[count:])
    if count:
        folder = artifacts.root_folder(models[count - 1].artifact_location, our_uri)
        listed = lineage.get("files")
        for path in _files_in(folder):
            is_ours = path in listed if listed else _UNLISTED_MODEL_FILES.fullmatch(path)
            if not (is_ours or _LEFT_BY_LOADING.fullmatch(path)):
                yield f"the model's file {path}"


def _files_in(root: Folder) -> Iterator[str]:
    for prefix, folder in walk(root, lambda _, below: below.folders):
        yield from (prefix + name for name in folder.files)
