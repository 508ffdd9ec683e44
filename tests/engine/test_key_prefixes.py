"""Finding a model's keys under the prefixes that wrappers add."""

import pytest

from avgtasks.engine.key_prefixes import find_under_prefixes, wrapper_prefix


def test_a_prefix_ends_at_a_dot():
    keys = ["fc.weight", "ema.fc.weight", "ema.fc.bias", "other_fc.weight"]
    found = find_under_prefixes(["fc.weight", "fc.bias"], keys)
    assert found == {"": {"fc.weight"}, "ema.": {"fc.weight", "fc.bias"}}


@pytest.mark.parametrize(
    ("keys", "names", "prefix"),
    [
        (["net.fc.weight", "net.fc.bias"], ["fc.weight", "fc.bias"], "net."),
        (["net.fc.weight", "loss.weight"], ["fc.weight"], ""),
        (["net.net.weight"], ["net.weight", "weight"], "net."),
        (["net.fc.weight"], ["head.weight"], ""),
    ],
)
def test_a_wrapper_is_the_shortest_best_prefix_of_all_keys(keys, names, prefix):
    assert wrapper_prefix(keys, names) == prefix
