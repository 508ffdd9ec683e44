import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from avgtasks import InputError
from avgtasks.search.strategies import Search


def search(points, method="auto", budget=100, refresh=None):
    """Checkpoints are points on a line, and the best model is at zero."""
    asked = []

    def score(candidates):
        asked.extend(candidates)
        means = [
            sum(w * p for w, p in zip(c.weights, points, strict=True) if w) for c in candidates
        ]
        return [
            abs(m) + (refresh if c.refreshed else 0) for m, c in zip(means, candidates, strict=True)
        ]

    labels = list(map(str, range(len(points))))
    winner, _ = Search(labels, score, "min", budget, refresh is not None).run(method, one_run=True)
    return winner, asked


@given(
    points=st.lists(st.floats(-9, 9), min_size=1, max_size=14),
    method=st.sampled_from(["window", "greedy", "auto"]),
    spare=st.integers(1, 40),
    refresh=st.sampled_from([None, -0.1, 0.1]),
)
def test_never_worse_than_one_checkpoint_never_over_budget_never_twice(
    points, method, spare, refresh
):
    winner, asked = search(points, method, len(points) + spare, refresh)
    assert winner.score <= min(map(abs, points))
    assert len(set(asked)) == len(asked) <= len(points) + spare


def test_greedy_keeps_only_what_improves_the_soup():
    winner, _ = search([1.0, 1.5, -2.0, 50.0, math.nan], "greedy")
    assert winner.candidate.weights == (0.5, 0, 0.5, 0, 0)


def test_a_window_finds_the_last_few_and_a_scheme():
    assert search([9, 9, 1, -3, 2], "window")[0].candidate.label == "last 3"
    winner, _ = search([9, 9, 4, -2], "window")
    assert np.allclose(winner.candidate.weights, [0, 0, 1 / 3, 2 / 3])


def test_ties_go_to_the_simpler_candidate():
    winner, _ = search([0.0, 0.0, 0.0], refresh=0.0)
    assert (winner.candidate.weights, winner.candidate.refreshed) == ((0, 0, 1), False)


@pytest.mark.parametrize(("effect", "kept"), [(-0.1, True), (0.1, False)])
def test_the_evaluator_decides_whether_a_refresh_stays(effect, kept):
    assert search([1, -2, 3], refresh=effect)[0].candidate.refreshed == kept


def test_a_budget_that_cannot_pay_for_the_singles():
    with pytest.raises(InputError, match=r"average.budget \(3\) must be higher"):
        search([1, 2, 3], budget=3)
