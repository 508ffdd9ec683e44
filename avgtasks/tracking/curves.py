"""Logging a followed training's scores to its own run, which is not changed in any other way."""

import json
import math
import time
from collections.abc import Sequence

from mlflow.entities import Metric

from avgtasks.discovery.runs.tracker import RUNNING_STATUSES
from avgtasks.records import CurvePoint
from avgtasks.tracking import runs, tags
from avgtasks.tracking.connection import Connection
from avgtasks.tracking.results import page_url


def _curve_name(metric: str, window: int) -> str:
    return f"{tags.CURVE_PREFIX}last_{window}/{metric}"


class MlflowCurves:
    """The runs of one MLflow server, as `core/follow.py` needs them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # The steps and values that each run is known to have, for each metric.
        self._logged: dict[tuple[str, str], set[tuple[int, float]]] = {}

    def has_ended(self, run_id: str) -> bool:
        return runs.get_run(self._connection, run_id).info.status not in RUNNING_STATUSES

    def chart_url(self, run_id: str, metric: str, windows: Sequence[int]) -> str | None:
        """Return the page with all the curves in one chart. The run's own has a chart for each."""
        names = [_curve_name(metric, window) for window in windows]
        experiment = runs.get_run(self._connection, run_id).info.experiment_id
        query = {
            "runs": [run_id],
            "experiments": [experiment],
            "metric": names[0],
            "plot_metric_keys": names,
        }
        as_json = {name: json.dumps(value) for name, value in query.items()}
        return page_url(self._connection, "metric", x_axis="step", **as_json)

    def log(self, run_id: str, metric: str, points: Sequence[CurvePoint]) -> bool:
        """Log the finite points that the run lacks, and return whether there were any.

        The run is asked what it has, so no kill repeats a point.
        """
        has_logged = False
        for window in sorted({point.window for point in points}):
            name = _curve_name(metric, window)
            wanted = {(p.step, p.score) for p in points if p.window == window}
            wanted = {(step, score) for step, score in wanted if math.isfinite(score)}
            with self._connection.client(f"logging to run {run_id}") as client:
                # Forgotten until the call has worked, since a failed one may have logged a part.
                logged = self._logged.pop((run_id, name), None)
                if logged is None:
                    history = client.get_metric_history(run_id, name)
                    logged = {(point.step, point.value) for point in history}
                now = int(time.time() * 1000)
                if new := [
                    Metric(name, score, now, step) for step, score in sorted(wanted - logged)
                ]:
                    client.log_batch(run_id, new, synchronous=True)
                    has_logged = True
            self._logged[run_id, name] = logged | wanted
        return has_logged
