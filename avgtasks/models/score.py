"""Calling an evaluator, and reading whatever it returns as named numbers."""

from __future__ import annotations

import math
import numbers
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from avgtasks.errors import InputError, listing, suggestion
from avgtasks.models.user_code import UserCode
from avgtasks.utils import lazy
from avgtasks.utils.lazy import torch
from avgtasks.utils.progress import status

PER_EXAMPLE = "per_example"
# The metric in which an evaluator may say how many examples it has scored.
_EXAMPLES = "examples"
# More numbers than this are per-example scores that were put under the wrong key.
_MOST_METRICS = 1000
# MLflow takes names of 250 characters, and a prefix is added to these.
_LONGEST_KEY = 200
Floats = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Scores:
    """What an evaluator said of one model: its metrics, and perhaps a score for each example."""

    metrics: dict[str, float]
    per_example: Floats | None = None
    # How many examples were scored, if the evaluator says.
    examples: int | None = None


def legal_key(name: str) -> str:
    """Return a name that MLflow accepts for a metric. `acc@1` becomes `acc_at_1`."""
    plain = re.sub(r"[^\w.\- /]", "_", name.replace("@", "_at_"))
    parts = [part if part.strip(".") else "_" for part in plain.split("/") if part]
    return re.sub(r"^\.\.", "_", "/".join(parts))[:_LONGEST_KEY] or "_"


class Evaluator:
    """A recipe's scoring function, with its arguments and the metric that it must return."""

    has_gradients = False

    def __init__(
        self,
        code: UserCode,
        function: str,
        args: Mapping[str, Any],
        metric: str,
        device: torch.device,
    ) -> None:
        self.name, self.metric = function, legal_key(metric)
        self.code, self.device, self._args = code, device, args

    def __call__(self, model: Any, candidate: str) -> Scores:
        """Score a model, which errors call `candidate`."""
        from avgtasks.models.running import running

        what = f"The evaluator {self.name}, given {candidate},"
        with (
            status(f"Scoring {candidate}"),
            running(self.code, self.device, what),
            torch.set_grad_enabled(self.has_gradients),
        ):
            return read_scores(self._result_for(model), self.metric, what)

    def _result_for(self, model: torch.nn.Module) -> Any:
        return self.code.call(self.name, self._args, model)


class ServedEvaluator(Evaluator):
    """A function that scores an `mlflow.pyfunc` model."""

    # As on a server, where a wrapper that forgets `no_grad` fails.
    has_gradients = True


def read_scores(result: Any, metric: str, what: str) -> Scores:
    """Return an evaluator's result as named numbers, or raise if `metric` is not among them.

    The result is a number, a mapping, or an iterator of those, one for each batch. `what` starts
    the sentence of an error.
    """
    if isinstance(result, Iterator):
        scores = _mean_of_batches(result, metric, what)
    else:
        scores = _read_result(result, metric, what)
    if metric not in scores.metrics:
        if not scores.metrics:
            raise InputError(f"{what} returned no {metric!r} as a number. Have it return one.")
        returned = f"returned no {metric!r}, only: {listing(scores.metrics, 20)}"
        remedy = " Name one of them in evaluate.metric, or with --metric."
        hint = suggestion(metric, scores.metrics) or remedy
        raise InputError(f"{what} {returned}.{hint}")
    return scores


def _read_result(result: Any, metric: str, what: str) -> Scores:
    per_example = None
    if isinstance(result, Mapping) and PER_EXAMPLE in result:
        result = dict(result)
        per_example = np.asarray(_without_tensors(result.pop(PER_EXAMPLE)), np.float64).reshape(-1)
    metrics: dict[str, float] = {}
    for path, value in _flatten(result, ()):
        named = isinstance(result, Mapping)
        key = legal_key("/".join(path if named else (metric, *path)))
        if key in metrics:
            raise InputError(f"{what} returned two metrics that are both {key!r}. Rename one.")
        metrics[key] = value
        if len(metrics) > _MOST_METRICS:
            raise InputError(
                f"{what} returned over {_MOST_METRICS} numbers. "
                f"Put per-example scores under the key {PER_EXAMPLE!r}."
            )
    if per_example is not None and per_example.size and not metrics:
        metrics[metric] = float(per_example.mean())
    count = metrics.get(_EXAMPLES, math.nan) if per_example is None else len(per_example)
    return Scores(metrics, per_example, int(count) if math.isfinite(count) else None)


def _is_tensor(value: Any) -> bool:
    return lazy.is_imported() and isinstance(value, torch.Tensor)


def _without_tensors(value: Any) -> Any:
    if _is_tensor(value):
        return value.detach().cpu().double().numpy()
    return [_without_tensors(item) for item in value] if isinstance(value, list | tuple) else value


def _flatten(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], float]]:
    """Yield each number in a nested value, with the keys that lead to it."""
    if _is_tensor(value) or isinstance(value, np.ndarray | np.generic):
        array = _without_tensors(value)
        value = array.item() if array.size == 1 else array.tolist()
    if isinstance(value, numbers.Real):
        yield path, float(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(item, (*path, str(key)))


def _mean_of_batches(batches: Iterator[Any], metric: str, what: str) -> Scores:
    """Return each metric's mean over the batches, weighted by their sizes.

    A batch is a result, or a pair of a result and the number of its examples.
    """
    terms: dict[str, list[tuple[float, float]]] = defaultdict(list)
    examples, counts = [], []
    for batch in batches:
        has_size = isinstance(batch, tuple) and len(batch) == 2 and _is_count(batch[1])
        scores = _read_result(batch[0] if has_size else batch, metric, what)
        count = int(batch[1]) if has_size else scores.examples
        counts.append(count)
        size = 1 if count is None else count
        if size < 0:
            raise InputError(f"{what} yielded a batch size of {size}. Yield (value, batch size).")
        if size:  # the mean of an empty batch may be NaN
            for key, value in scores.metrics.items():
                terms[key].append((value, size))
        if scores.per_example is not None:
            examples.append(scores.per_example)
    metrics = {
        key: sum(value * size for value, size in pairs) / math.fsum(size for _, size in pairs)
        for key, pairs in terms.items()
    }
    total = None if None in counts else sum(filter(None, counts))
    return Scores(metrics, np.concatenate(examples) if examples else None, total)


def _is_count(value: Any) -> bool:
    """Whether a value is one integer, as a batch's size is."""
    if _is_tensor(value):
        return not value.shape and not value.is_floating_point()
    return isinstance(value, numbers.Integral)
