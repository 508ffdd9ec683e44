from math import nan

import numpy as np
import pytest
from scipy import stats

from avgtasks.models.bootstrap import paired_interval
from avgtasks.pipeline.gate import decide, differ_beyond_noise
from avgtasks.recipe import Evaluate, Promote
from avgtasks.records import Evaluation, Interval
from avgtasks.reports.text import escaped


def promoted(ours, best, holder, mode="max", interval=None, others=({}, {}), **promote):
    theirs = None if holder is None else {"m": holder, **others[1]}
    scores = Evaluation({"m": ours, **others[0]}, {"m": best}, theirs and 1, theirs, None, interval)
    return decide(scores, Evaluate(function="a:b", metric="m", mode=mode), Promote(**promote)).wins


@pytest.mark.parametrize(
    ("ours", "best", "holder", "min_gain", "expected"),
    [
        (0.9, 0.9, None, 0, True),
        (0.89, 0.9, None, 0, False),
        (0.89, 0.9, 0.5, 0, False),
        (0.9, 0.8, 0.9, 0, False),
        (0.93, 0.8, 0.92, 0.01, False),
        (0.94, 0.8, 0.92, 0.01, True),
        (nan, 0.8, None, 0, False),
        (nan, nan, nan, 0, False),
        (0.5, nan, nan, 0, True),
    ],
)
def test_the_rule_in_both_directions(ours, best, holder, min_gain, expected):
    assert promoted(ours, best, holder, min_gain=min_gain) == expected
    assert promoted(-ours, -best, holder and -holder, "min", min_gain=min_gain) == expected


def test_a_guard_bounds_how_much_worse_another_metric_gets():
    def passes(name, ours, theirs, bound):
        return promoted(1, 0, 0, others=({name: ours}, {name: theirs}), guards={name: bound})

    assert passes("recall", 0.92, 0.93, 0.01)
    assert not passes("recall", 0.91, 0.93, 0.01)
    assert not passes("recall", nan, 0.93, 0.01)
    assert passes("loss", 0.1, 0.5, 0.01)
    assert not passes("loss", 0.6, 0.5, 0.01)
    assert not passes("diceLoss", 9, 0.1, 0.01)
    with pytest.raises(ValueError, match="say which way 'brier' must not move"):
        passes("brier", 9, 0.1, 0.01)
    assert not passes("size", 7, 5, {"max_rise": 1})


def test_confidence_needs_an_interval_above_zero():
    assert promoted(1, 0, 0.5, interval=Interval(0.01, 0.9, 0.95, 9), confidence=0.95)
    assert not promoted(1, 0, 0.5, interval=Interval(-0.01, 0.9, 0.95, 9), confidence=0.95)
    assert not promoted(1, 0, 0.5, confidence=0.95)


def test_the_interval_agrees_with_scipys():
    generator = np.random.default_rng(1)
    theirs = generator.normal(size=400) * 10
    ours = theirs - generator.exponential(size=400)
    expected = stats.bootstrap(
        [theirs - ours], np.mean, method="percentile", random_state=generator
    )
    interval = paired_interval(ours, theirs, "min", 0.95)
    assert (interval.low, interval.high) == pytest.approx(expected.confidence_interval, abs=0.01)


def test_users_text_stays_text_in_a_report():
    from markdown_it import MarkdownIt

    text = "a|b *c* <img src=x> [d](e) `f` _g_ val_loss &amp; \\"
    (inline,) = MarkdownIt().parseInline(escaped(text))
    assert [(token.type, token.content) for token in inline.children] == [("text", text)]


@pytest.mark.parametrize(
    ("noise", "shift", "fewest", "most"),
    [(0, 0, 0, 0), (0, 1e-4, 2000, 2000), (1, 0, 0, 3), (1e-3, 0.1, 2000, 2000)],
)
def test_a_difference_counts_only_beyond_the_evaluators_noise(noise, shift, fewest, most):
    draw = np.random.default_rng(0)

    def score(mean=1 + shift):
        return {"m": mean + noise * draw.normal()}

    differing = sum(differ_beyond_noise(score(1), score(), score, ["m"]) for _ in range(2000))
    assert fewest <= differing <= most
