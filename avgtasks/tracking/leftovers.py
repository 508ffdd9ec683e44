"""Finding the uploads that never became a version."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from avgtasks.tracking import tags
from avgtasks.tracking.connection import Connection, every_page
from avgtasks.tracking.deleting import abandoned_models
from avgtasks.tracking.pruned import Pruned
from avgtasks.tracking.usage import Usage

# A younger upload that has not failed may belong to a run that is still going.
UPLOAD_HOURS = 24
_EXPERIMENTS_IN_A_SEARCH = 100


@dataclass(frozen=True)
class Leftovers:
    runs: tuple[str, ...]
    temporary_models: tuple[str, ...]
    # The runs that are too young to tell.
    recent_runs: tuple[str, ...]
    # The runs that stay because others have added to them, with what they added.
    added_to: dict[str, tuple[str, ...]]


def find(connection: Connection, usage: Usage, model: str, pruned: Sequence[Pruned]) -> Leftovers:
    """What a model's killed and failed runs left, and what an interrupted prune did."""
    scores_of_pruned = {record.run_id: record.scores for record in pruned}
    added_to = {}
    runs: list[str] = []
    recent: list[str] = []
    experiments = set()
    for run in _result_runs(connection, model):
        info, found = run.info, run.data.tags
        experiments.add(info.experiment_id)
        is_of_pruned = info.run_id in scores_of_pruned
        # If its version is gone all the same, a person deleted that, and may want the files.
        was_registered = tags.VERSION in found or "mlflow.note.content" in found
        if was_registered and not is_of_pruned:
            continue
        use = usage.of_run(info.run_id, scores_of_pruned.get(info.run_id, ()), None)
        if use.versions:
            continue
        if use.additions:
            added_to[info.run_id] = use.additions
            continue
        is_over = is_of_pruned or info.status in ("FAILED", "KILLED")
        is_old = time.time() - info.start_time / 1000 > UPLOAD_HOURS * 3600
        (runs if is_over or is_old else recent).append(info.run_id)
    temporary = [each for id in sorted(experiments) for each in abandoned_models(connection, id)]
    return Leftovers(tuple(runs), tuple(temporary), tuple(recent), added_to)


def _result_runs(connection: Connection, model: str) -> Iterator[Any]:
    """The model's runs in every experiment, as there is no recipe to name the one."""
    with connection.client("looking for what killed runs left") as client:
        ids = [each.experiment_id for each in every_page(client.search_experiments)]
        runs = [
            run
            for start in range(0, len(ids), _EXPERIMENTS_IN_A_SEARCH)
            for run in every_page(
                client.search_runs,
                ids[start : start + _EXPERIMENTS_IN_A_SEARCH],
                f"tags.`{tags.SCHEMA}` LIKE '%'",
            )
        ]
    for run in runs:
        # The first release named the model only in the run's name.
        if run.data.tags.get(tags.MODEL) == model or run.info.run_name == f"{model}-average":
            yield run
