"""Per-document scores, from results in the shape that the harness gives them."""

import numpy as np
import pytest

from avgtasks.evaluators.harness import scores_in

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(20, 200, 400)
LIKELIHOODS = -LENGTHS * RANDOM.uniform(1, 2, 400)


def bits_per_byte(pairs):
    return -sum(p[0] for p in pairs) / sum(p[1] for p in pairs) / np.log(2)


def results_of(tasks, name, aggregate, answer_filter="none"):
    return {
        "results": {
            task: {
                "alias": task,
                f"{name},{answer_filter}": aggregate(values),
                f"{name}_stderr,none": 1,
            }
            for task, values in tasks.items()
        },
        "samples": {
            task: [{"doc_id": at, "filter": answer_filter, name: v} for at, v in enumerate(values)]
            for task, values in tasks.items()
        },
    }


@pytest.mark.parametrize(
    ("values", "aggregate"),
    [
        (RANDOM.integers(0, 2, 400).astype(float), np.mean),
        (LIKELIHOODS / LENGTHS, lambda values: np.exp(-np.mean(values))),
        (np.stack([LIKELIHOODS, LENGTHS], 1), bits_per_byte),
        (np.stack([LIKELIHOODS, LENGTHS], 1), lambda pairs: 2 ** bits_per_byte(pairs)),
    ],
)
def test_documents_scatter_as_the_metric_does_when_they_are_resampled(values, aggregate):
    scores = scores_in(results_of({"task": values}, "score", aggregate), "score")
    documents = scores.pop("per_example")
    assert scores == dict.fromkeys(["task/score", "score"], aggregate(values))
    draws = np.random.default_rng(1).integers(0, 400, (200, 400))
    exact = np.array([aggregate(values[draw]) for draw in draws])
    np.testing.assert_allclose(documents[draws].mean(1), exact, atol=0.2 * exact.std())


def test_tasks_count_alike_and_a_group_as_it_says():
    results = results_of({"small": [1.0, 1.0], "large": [0.0, 1.0] * 4}, "acc", np.mean)
    scores = scores_in(results, "acc")
    assert (scores["acc"], scores["per_example"].mean(), len(scores["per_example"])) == (
        0.75,
        0.75,
        10,
    )
    results["results"]["both"] = {"acc,none": 0.6}
    results["group_subtasks"] = {"both": ["small", "large"]}
    scores = scores_in(results, "acc")
    assert (scores["acc"], scores["per_example"].mean()) == (0.6, 0.6)


def test_a_metric_that_is_no_mean_has_no_documents():
    results = results_of({"task": [1.0, 2.0, 9.0]}, "middle", np.median, "strict")
    assert scores_in(results, "middle_strict") == {"task/middle_strict": 2, "middle_strict": 2}
