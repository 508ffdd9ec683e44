"""lm-evaluation-harness's results as named scores, with a score for each document."""

import math
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from avgtasks.models.score import PER_EXAMPLE, Floats, legal_key

Results = Mapping[str, Any]


def scores_in(results: Results, metric: str) -> dict[str, Any]:
    """Each metric as `TASK/NAME`, and as `NAME` for its mean over the tasks that were asked for.

    The documents' scores for `metric` are under `per_example`, where they add up to it.
    """
    subtasks = results.get("group_subtasks") or {}
    below = {name for names in subtasks.values() for name in names}
    # The (task, key in the harness's results) that each of our names is the mean of.
    terms: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for task, values in results["results"].items():
        for key, value in values.items():
            name, _, answer_filter = key.partition(",")
            if answer_filter and isinstance(value, numbers.Real) and not name.endswith("_stderr"):
                is_short = answer_filter == "none" and not metric.endswith(legal_key(key))
                name = name if is_short else key
                terms[legal_key(f"{task}/{name}")].append((task, key))
                if task not in below:
                    terms[legal_key(name)].append((task, key))
    scores: dict[str, Any] = {
        name: sum(results["results"][task][key] for task, key in parts) / len(parts)
        for name, parts in terms.items()
    }
    if metric in terms:
        parts = [_documents(results, task, key) for task, key in terms[metric]]
        if (joined := _joined(parts, scores[metric])) is not None:
            scores[PER_EXAMPLE] = joined
    return scores


def _documents(results: Results, task: str, key: str) -> Floats | None:
    """A number for each document of a task or a group, whose mean is its score."""
    score = results["results"].get(task, {}).get(key)
    if score is None:
        return None
    if children := (results.get("group_subtasks") or {}).get(task):
        return _joined([_documents(results, child, key) for child in children], score)
    name, _, answer_filter = key.partition(",")
    samples = sorted(results["samples"][task], key=lambda sample: sample["doc_id"])
    values = [s[name] for s in samples if name in s and s.get("filter", "none") == answer_filter]
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):  # texts, as BLEU has
        return None
    with np.errstate(all="ignore"):
        return next((found for found in _readings(array) if _has_mean(found, score)), None)


def _readings(values: Floats) -> Iterator[Floats]:
    """The documents' shares in a mean, in bits for each byte, and in a perplexity.

    The last two are no means, so each share is the score plus that document's pull on it.
    """
    if values.ndim == 1 and len(values):
        yield values
        values = np.stack([values, np.ones(len(values))], axis=1)
    if values.ndim == 2 and values.shape[1] == 2:
        log_likelihoods, lengths = values.T
        loss = -log_likelihoods.sum() / lengths.sum()
        pulls = (-log_likelihoods - loss * lengths) / lengths.mean()
        yield (loss + pulls) / math.log(2)
        yield np.exp(loss) * (1 + pulls)


def _joined(parts: list[Floats | None], score: float) -> Floats | None:
    """Several tasks' documents, each counting alike; or with each task counting alike."""
    found = [part for part in parts if part is not None]
    if not found or len(found) < len(parts):
        return None
    total = sum(map(len, found))
    # Around each task's own mean, so that their sizes do not add to the scatter.
    even = [score + (part - part.mean()) * total / (len(found) * len(part)) for part in found]
    pooled = np.concatenate(found)
    if _has_mean(pooled, score) and len({len(part) for part in found}) == 1:
        return pooled
    if _has_mean(np.array([part.mean() for part in found]), score):
        return np.concatenate(even)
    return pooled if _has_mean(pooled, score) else None


def _has_mean(values: Floats, score: float) -> bool:
    return math.isclose(values.mean(), score, rel_tol=1e-6, abs_tol=1e-12)
