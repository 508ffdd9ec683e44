import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from avgtasks.models.score import Scores
from avgtasks.search.strategies import SearchSettings, SearchSpace, search
from avgtasks.search.trials import Measure
from avgtasks.settings.evaluation import Constraint


def searched(
    count, measure, method="auto", budget=100, refresh=False, one_run=True, logged=(), guards=()
):
    asked = []

    def score(candidates):
        asked.extend(candidates)
        return [
            found if isinstance(found := measure(c), Measure) else Measure(found)
            for c in candidates
        ]

    pool = SearchSpace(list(map(str, range(count))), one_run, logged)
    return search(pool, SearchSettings(method, "min", budget, refresh, None, guards), score)[
        0
    ], asked


def on_a_line(points, method="auto", budget=100, refresh=None, **options):
    """Checkpoints are points on a line, and the best model is at zero."""

    def distance(mix):
        mean = sum(mix.weights[at] * points[at] for at in mix.members)
        return abs(mean) + (refresh if mix.refreshed else 0)

    return searched(len(points), distance, method, budget, refresh is not None, **options)


def singles_in(asked):
    return [mix.single for mix in asked if mix.single is not None]


@given(
    points=st.lists(st.floats(-9, 9) | st.just(math.nan), min_size=1, max_size=14),
    method=st.sampled_from(["window", "greedy", "auto"]),
    budget=st.integers(1, 60),
    refresh=st.sampled_from([None, -0.1, 0.1]),
    one_run=st.booleans(),
    logged=st.booleans(),
)
def test_never_worse_than_a_scored_checkpoint_never_over_budget_never_twice(
    points, method, budget, refresh, one_run, logged
):
    order = range(len(points)) if logged else ()
    winner, asked = on_a_line(points, method, budget, refresh, one_run=one_run, logged=order)
    assert len(set(asked)) == len(asked) <= budget
    assert all(math.isclose(sum(mix.weights), 1) for mix in asked)
    if finite := [abs(points[at]) for at in singles_in(asked) if math.isfinite(points[at])]:
        assert winner.score <= min(finite)
    if not logged and budget >= 3 * len(points):
        assert sorted(singles_in(asked)) == list(range(len(points)))


def test_greedy_keeps_only_what_improves_the_soup():
    winner, _ = on_a_line([1.0, 1.5, -2.0, 50.0, math.nan], "greedy")
    assert winner.candidate.weights == (0.5, 0, 0.5, 0, 0)


def test_a_window_finds_the_last_few_and_a_scheme():
    assert on_a_line([9, 9, 1, -3, 2], "window")[0].candidate.label == "last 3"
    winner, _ = on_a_line([9, 9, 4, -2], "window")
    assert np.allclose(winner.candidate.weights, [0, 0, 1 / 3, 2 / 3])


@pytest.mark.parametrize(("count", "size"), [(12, 2), (12, 5), (12, 7), (12, 12), (200, 18)])
def test_the_best_window_takes_few_evaluations(count, size):
    def loss(mix):
        is_last = mix.members[0] == count - len(mix.members) and len(set(mix.weights)) <= 2
        return 1 + math.log(len(mix.members) / size) ** 2 if is_last else 99

    winner, _ = searched(count, loss, budget=15)
    assert winner.candidate.label == f"last {size}"


def test_logged_scores_choose_the_checkpoints_that_are_scored_alone():
    points = [(-1) ** at * (1 + abs(at - 20)) for at in range(40)]
    logged = sorted(range(40), key=lambda at: abs(points[at]))
    winner, asked = on_a_line(points, logged=logged)
    assert singles_in(asked) == logged[:3]
    assert winner.score < 0.5
    assert len(asked) < 30


def test_logged_scores_that_the_evaluator_contradicts_are_not_trusted():
    points = [0.01, *range(1, 10)]
    winner, _ = on_a_line(points, logged=range(9, -1, -1))
    assert winner.candidate.single == 0


def test_a_flat_curve_ends_the_search_with_the_widest_mix():
    winner, asked = searched(12, lambda mix: 0.5, budget=30)
    assert (winner.candidate.weights, len(asked)) == (pytest.approx([1 / 12] * 12), 6)


@pytest.mark.parametrize(("cost_of_width", "widest"), [(1e-5, 8), (1e-2, 2)])
def test_within_noise_the_wider_mix_wins(cost_of_width, widest):
    def loss(mix):
        return 2.0 if mix.single is not None else 1 + cost_of_width * len(mix.members)

    winner, _ = searched(8, loss)
    assert winner.candidate.weights == pytest.approx([0] * (8 - widest) + [1 / widest] * widest)


@pytest.mark.parametrize(("scatter", "widest"), [(3.0, 8), (0.0, 2)])
def test_scores_for_each_example_measure_the_noise(scatter, widest):
    def loss(mix):
        noise = np.random.default_rng(len(mix.members)).normal(size=640)
        mean = 5.0 if mix.single is not None else 1 + 0.01 * len(mix.members)
        examples = mean + scatter * (noise - noise.mean())
        return Measure.of(Scores({"loss": mean}, examples), "loss")

    assert len(searched(8, loss)[0].candidate.members) == widest


@pytest.mark.parametrize(("effect", "kept"), [(-0.1, True), (0.0, False), (0.1, False)])
def test_the_evaluator_decides_whether_a_refresh_stays(effect, kept):
    assert on_a_line([1, -2, 3], refresh=effect)[0].candidate.refreshed == kept


@pytest.mark.parametrize("best", [(0.6, 0.3, 0.1), (0.1, 0.2, 0.3, 0.4), (0.8, 0.2)])
def test_across_fine_tunes_each_input_gets_its_own_weight(best):
    def loss(mix):
        return 0.01 + float(np.square(np.subtract(mix.weights, best)).sum())

    winner, _ = searched(len(best), loss, budget=40, one_run=False)
    assert winner.candidate.weights == pytest.approx(best, abs=0.05)
    assert winner.candidate.label.startswith("weights ")


@given(
    points=st.lists(st.floats(-9, 9), min_size=1, max_size=8),
    limit=st.floats(-9, 9),
    budget=st.integers(1, 40),
    one_run=st.booleans(),
)
def test_the_winner_keeps_to_the_guards_if_any_candidate_does(points, limit, budget, one_run):
    def position(mix):
        return float(np.dot(mix.weights, points))

    def measure(mix):
        return Measure(abs(position(mix) - 9), (), {"position": position(mix)})

    guard = Constraint("position", limit, max_drop=None, max_rise=0)
    winner, asked = searched(len(points), measure, budget=budget, one_run=one_run, guards=[guard])
    passing = [mix for mix in asked if position(mix) <= limit]
    assert (position(winner.candidate) <= limit) == bool(passing) != winner.breaks_a_guard
    assert all(winner.score <= measure(mix).score for mix in passing if mix.single is not None)
