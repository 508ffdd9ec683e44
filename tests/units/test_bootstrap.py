import numpy as np
import pytest

from avgtasks.models.bootstrap import paired_interval

COUNT = 12_000


def with_outliers(generator, *outliers):
    return np.append(generator.normal(0.01, 1, COUNT), outliers)


GAINS = {
    "normal": lambda g: g.normal(0.01, 1, COUNT),
    "skewed": lambda g: g.lognormal(0, 3, COUNT),
    "heavy tails": lambda g: g.standard_cauchy(COUNT),
    "one outlier": lambda g: with_outliers(g, 1e12),
    "outliers both ways": lambda g: with_outliers(g, 1e6, 2e6, -5e5),
    "two clusters": lambda g: g.normal(size=COUNT) + 1e4 * (g.random(COUNT) < 0.02),
    "mostly ties": lambda g: g.exponential(size=COUNT) * (g.random(COUNT) < 0.4),
}


def interval_of(gains, confidence=0.95):
    return paired_interval(gains, np.zeros_like(gains), "max", confidence)


@pytest.mark.parametrize("kind", GAINS)
def test_many_distinct_gains_agree_with_a_plain_bootstrap(kind):
    generator = np.random.default_rng(3)
    gains = GAINS[kind](generator)
    assert len(np.unique(gains)) > 4096
    means = np.array([generator.choice(gains, len(gains)).mean() for _ in range(4000)])
    interval = interval_of(gains)
    # By rank, which is as strict for a narrow side as for a wide one. 0.012 is 3.5 sigma.
    assert (means < interval.low).mean() == pytest.approx(0.025, abs=0.012)
    assert (means > interval.high).mean() == pytest.approx(0.025, abs=0.012)


def test_a_million_gains_have_the_normal_interval():
    gains = np.random.default_rng(0).normal(size=10**6)
    interval, error = interval_of(gains), gains.std() / 1000
    expected = gains.mean() - 1.96 * error, gains.mean() + 1.96 * error
    assert (interval.low, interval.high) == pytest.approx(expected, abs=0.15 * error)
    assert interval.examples == 10**6


def test_few_distinct_gains_are_resampled_one_by_one():
    values = np.arange(300) ** 2 / 7
    drawn = np.random.default_rng(0).multinomial(300, np.full(300, 1 / 300), 4000)
    interval = interval_of(values, 0.5)
    assert [interval.low, interval.high] == list(np.quantile(drawn @ values / 300, [0.25, 0.75]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 50, 5000])
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 1.7e308])
def test_gains_that_are_not_finite_or_overflow_prove_nothing(count, odd):
    interval = interval_of(np.append(1 + np.arange(count), [odd, odd]))
    assert (interval.low, interval.high) == (-np.inf, np.inf)
