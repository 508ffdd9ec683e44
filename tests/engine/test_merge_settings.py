import math
import pickle

import pytest

from avgtasks.errors import InputError
from avgtasks.settings.merge import Layer, Merge
from avgtasks.settings.options import parse_weights


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Merge("tie"), "Did you mean 'ties'"),
        (lambda: Merge(scale=math.inf), "scale is inf"),
        (lambda: Merge(scale="1"), "scale is '1'"),
        (lambda: Merge("ties", density=0), "density is 0"),
        (lambda: Merge("dare_ties", seed=1.5), "seed is 1.5"),
        (lambda: Merge("ties", seed=0), "ignores seed"),
        (lambda: Merge("task_arithmetic", density=0.5), "ignores density"),
        (lambda: Merge("model_stock", scale=1), "ignores scale"),
        (lambda: Merge(layers=[Layer("a", density=1)]), "ignores density in the layer 'a'"),
        (lambda: Merge("slerp", layers=[Layer("a", weights=[1])]), "ignores weights in the"),
        (lambda: Merge("ties", layers=[Layer("a", weights="1,-1")]), "no negative weights in"),
        (lambda: Layer("a"), "sets nothing"),
        (lambda: Layer("", scale=1), "match is ''"),
        (lambda: Layer("a", density=1.5), "density in the layer 'a' is 1.5"),
        (lambda: Layer("a", weights=[0, 0]), "not all zero"),
        (lambda: Merge("ties").check(has_base=False), "needs a base"),
        (lambda: Merge(scale=1).check(has_base=False), "no effect without a base"),
        (lambda: Merge(layers=[Layer("a", scale=1)]).check(has_base=False), "layer 'a' has no"),
        (lambda: Merge().check(has_base=True, weights=(2, -1)), "no negative weights"),
        (lambda: Merge("model_stock").check(has_base=True, weights="sqrt"), "ignores weights"),
        (lambda: Merge("slerp").check_count(2), "takes 1 input"),
        (lambda: Merge("model_stock").check_count(1), "at least 2"),
        (lambda: Merge(layers=[Layer("a", [1, 2])]).check_count(3), "2 weights in the layer"),
        (lambda: parse_weights("1,-inf"), "one number for each"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_settings_are_plain_values():
    merge = Merge("dare_linear", 1, layers=[Layer("a.*", [1, -2], density=1)])
    same = Merge("dare_linear", 1.0, layers=(Layer("a.*", "1,-2", density=1.0),))
    assert {pickle.loads(pickle.dumps(merge))} == {same}
    assert repr(merge) == repr(same)
    assert (merge.value("density"), merge.value("density", merge.layers[0])) == (0.2, 1)


def test_a_scheme_keeps_the_size_of_the_update():
    assert Merge("task_arithmetic").shares("linear", 3) == (0.5, 1, 1.5)
    assert Merge("task_arithmetic").shares("uniform", 3) == (1, 1, 1)
    assert Merge("task_arithmetic").shares((3, -1), 2) == (3, -1)
    assert Merge().shares("linear", 3) == (1, 2, 3)
