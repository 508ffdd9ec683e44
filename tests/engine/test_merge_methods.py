import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.merges import (
    METHODS,
    assert_rounded,
    assert_same_bits,
    family,
    for_method,
    merged,
    planned,
    reference,
)

from avgtasks.engine import kernel, outputs, statistics
from avgtasks.errors import InputError, NonFiniteError
from avgtasks.settings.merge import METHODS as TABLE
from avgtasks.settings.merge import Layer

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def states(*rows, dtype=torch.float32):
    return [{"w": torch.tensor(row, dtype=dtype)} for row in rows]


TIES = [(4, -3, 1, 0.5), (2, 5, -1, 0.25), (-1, -6, 3, 0.5), (0, 0, 0, 0)]


@pytest.mark.parametrize(
    ("method", "rows", "parameters", "expected"),
    [
        ("ties", TIES, {"density": 0.5}, (3, -4.5, 3, 0)),
        ("ties", TIES, {"density": 0.5, "weights": [1, 2, 1]}, (8 / 3, 5, 3, 0)),
        ("ties", [(1, -1, 1, -1), (0, 0, 0, 0)], {"density": 0.5}, (1, -1, 0, 0)),
        ("ties", [(2, 1), (-2, -3), (0, 0)], {"density": 1}, (2, -3)),
        ("model_stock", [(5, 0), (3, 4), (0, 0)], {}, (3, 1.5)),
        ("model_stock", [(5, 0), (-4, 3), (0, 0)], {}, (0, 0)),
        ("slerp", [(0, 2), (1, 0)], {}, (0.5**0.5, 2**0.5)),
        ("slerp", [(0, 2), (0, 0)], {}, (0, 1)),
    ],
)
def test_vectors(method, rows, parameters, expected):
    *inputs, base = states(*rows)
    assert merged(inputs, base, method, **parameters)["w"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=30)
@given(data=st.data())
def test_each_method_matches_the_reference(method, data):
    rules = TABLE[method]
    count = data.draw(st.integers(rules.fewest_inputs, min(rules.most_inputs, 4)))
    shape = data.draw(st.sampled_from([(), (1,), (7,), (13, 11), (3, 4, 5)]))
    inputs, base = family({"w": shape}, torch.float64, count, data.draw(st.integers(0, 99)))
    dtype, base_dtype = (data.draw(st.sampled_from(FLOATS)) for _ in range(2))
    inputs, base = [{"w": s["w"].to(dtype)} for s in inputs], {"w": base["w"].to(base_dtype)}
    weights = [0, 0.5, 1, 3, *([-1.25] if rules.takes_negative_weights else [])]
    choices = {
        "weights": st.lists(st.sampled_from(weights), min_size=count, max_size=count).filter(any),
        "scale": st.sampled_from([0, 1]) | st.floats(-2, 2),
        "density": st.floats(0.05, 1),
        "seed": st.integers(0, 2**70),
    }
    parameters = {key: data.draw(choice) for key, choice in choices.items() if rules.takes(key)}
    how = {"chunk_elements": data.draw(st.sampled_from([16, 1000]))}
    result = merged(inputs, base, method, how=how, **parameters)["w"]
    assert result.dtype == dtype
    assert_rounded(result, reference(method, inputs, base, "w", **parameters))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["noise", "few values", "mostly frozen", "all equal"])
@pytest.mark.parametrize("variant", [*sorted({kernel.VARIANT or "portable", "portable"}), None])
def test_the_threshold_is_exact_when_it_takes_several_passes(dtype, kind, variant, monkeypatch):
    monkeypatch.setattr(kernel, "VARIANT", variant)
    monkeypatch.setattr(statistics, "MOST_HELD", 3)
    monkeypatch.setattr(statistics, "_READ_ELEMENTS", 700)
    (state,), _ = family({"w": (3000,)}, count=1)
    values = {
        "noise": state["w"],
        "few values": (2 * state["w"]).round() * (1 + 2.0**-20 * (torch.arange(3000) % 2)),
        "mostly frozen": state["w"] * (state["w"] > 1),
        "all equal": state["w"].sign(),
    }[kind].to(dtype)
    inputs, base = [{"w": values}], {"w": torch.zeros_like(values)}
    for density in (1e-9, 0.1, 0.55):
        result = merged(inputs, base, "ties", density=density)["w"]
        assert torch.equal(result.double(), reference("ties", inputs, base, "w", density=density))


def test_draws_are_unbiased_and_independent():
    ones, zeros = ({k: torch.full((400, 256), v) for k in "ab"} for v in (1.0, 0.0))

    def kept(key="a", weights=(1, 0), **parameters):
        result = merged(
            [ones, ones], zeros, "dare_linear", weights=weights, density=0.25, **parameters
        )
        assert set(result[key].unique().tolist()) == {0, 4}
        return result[key].flatten().numpy() > 0

    first = kept()
    others = [kept("b"), kept(weights=(0, 1)), kept(seed=1)]
    others += [np.roll(first, shift) for shift in (1, 2, 3, 256, 2**16)]
    assert first.mean() == pytest.approx(0.25, abs=0.005)
    assert abs(np.corrcoef([first, *others])[0, 1:]).max() < 0.012


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_what_is_equal_everywhere_keeps_its_bits(method, dtype):
    low = torch.finfo(dtype).min
    inputs, base = family({"w": (9,)}, dtype)
    same = {
        "bias": torch.tensor([-math.inf, -0.0, 0, low, low, 1e-40, 0.3], dtype=dtype),
        "zeros": -torch.zeros(3, dtype=dtype),
        "empty": torch.zeros(0, 2, dtype=dtype),
        "ids": torch.arange(4),
    }
    *inputs, base = (s | {k: v.clone() for k, v in same.items()} for s in (*inputs, base))
    scale = {} if method == "model_stock" else {"scale": -0.7}
    result = merged(for_method(method, inputs), base, method, **scale)
    assert_same_bits({key: result[key] for key in same}, same)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("culprit", ["input 0", "the base"])
def test_what_is_not_finite_is_refused_even_where_it_is_dropped(method, value, culprit):
    inputs, base = family({"w": (50,)})
    (base if culprit == "the base" else inputs[0])["w"][7] = value
    parameters = {"density": 0.01} if TABLE[method].takes("density") else {}
    parameters |= {"scale": 0.5} if method == "mean" else {}
    with pytest.raises(NonFiniteError, match=f"{culprit}: 'w' holds"):
        merged(for_method(method, inputs), base, method, **parameters)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e4m3fn])
def test_overflow_is_an_error(dtype):
    top = torch.finfo(dtype).max
    *inputs, base = states((0, -top), (0, top), dtype=dtype)
    with pytest.raises(InputError, match="'w' is too large for"):
        merged(inputs, base, "task_arithmetic", weights=[-1])


def test_sums_beyond_fp16_are_fine_if_the_result_fits():
    *inputs, base = states((60000,), (60000,), (-60000,), dtype=torch.float16)
    assert merged(inputs, base, "task_arithmetic", scale=0.25)["w"].item() == 0
    wider = merged(inputs, base, "task_arithmetic", options={"dtype": "float32"})
    assert wider["w"].item() == 180000


@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_model_stock_of_many_inputs_has_the_mean_of_all_pairs_cosines(size):
    inputs, base = family({"w": (300, 250)}, torch.float64, count=20)
    inputs[3] = base
    expected = reference("model_stock", inputs, base, "w")
    *inputs, base = ({"w": state["w"] * size} for state in (*inputs, base))
    torch.testing.assert_close(merged(inputs, base, "model_stock")["w"] / size, expected)


@pytest.mark.parametrize("size", [1e-200, 1e-12, 1e200])
def test_norms_have_no_floor_and_no_ceiling(size):
    *inputs, base = states((5 * size, 0), (3 * size, 4 * size), (0, 0), dtype=torch.float64)
    assert (merged(inputs, base, "model_stock")["w"] / size).tolist() == pytest.approx([3, 1.5])


@pytest.mark.parametrize("method", METHODS)
def test_complex_numbers_are_pairs_of_reals(method):
    inputs, base = family({"w": (40, 2)})
    inputs = for_method(method, inputs)
    *complexes, start = ({"w": torch.view_as_complex(s["w"])} for s in (*inputs, base))
    result = merged(complexes, start, method, how={"chunk_elements": 16})["w"]
    assert torch.equal(torch.view_as_real(result), merged(inputs, base, method)["w"])


def test_the_ends_of_the_way_are_exact():
    inputs, base = family({"w": (500,)}, torch.bfloat16)
    inputs[0]["w"] *= 1e-9
    assert_same_bits(
        merged(inputs, base, weights=[1, 2, 4]), merged(inputs, None, weights=[1, 2, 4])
    )
    assert_same_bits(merged(inputs, base, scale=0), base)
    assert_same_bits(merged(inputs[:1], base, "slerp", scale=1), inputs[0])
    assert_same_bits(merged(inputs[:1], base, "slerp", scale=0), base)


def test_tensors_that_are_not_weights():
    def state(value, mask):
        return {
            "fc.weight": torch.full((2,), float(value)),
            "bn.running_var": torch.full((2,), float(value)),
            "bn.num_batches_tracked": torch.tensor(value),
            "attention_mask": torch.tensor(mask),
        }

    inputs, base = [state(1, [0.0, 1]), state(3, [1.0, 0])], state(9, [1.0, 1])
    result = merged(inputs, base, "task_arithmetic", weights=[2, -0.5])
    assert [v.tolist() for v in result.values()] == [[-4, -4], [2, 2], 3, [1, 0]]


def test_spectral_norm_is_fitted_to_the_merged_weight():
    torch.manual_seed(0)
    layers = [torch.nn.utils.spectral_norm(torch.nn.Linear(6, 5)) for _ in range(3)]
    *inputs, base = (dict(layer.state_dict()) for layer in layers)
    result = merged(inputs, base, "task_arithmetic", weights=[1, -1])
    sigma = result["weight_u"] @ result["weight_orig"] @ result["weight_v"]
    norm = torch.linalg.matrix_norm(result["weight_orig"], 2)
    assert sigma.item() == pytest.approx(norm.item(), rel=1e-3)


def test_the_first_layer_that_matches_applies():
    inputs, base = family({"a.weight": (30,), "a.bias": (30,), "b.weight": (30,)})
    layers = [
        Layer("a.bias", density=0.9),
        Layer("a.*", weights=[1, 2, 3], scale=2),
        Layer("a.weight", scale=5),
    ]
    plan = planned(inputs, base, "ties", scale=0.5, layers=layers)
    result = outputs.in_memory(plan)
    for name, parameters in {
        "a.bias": {"scale": 0.5, "density": 0.9},
        "a.weight": {"scale": 2, "weights": [1, 2, 3]},
        "b.weight": {"scale": 0.5},
    }.items():
        assert_rounded(result[name], reference("ties", inputs, base, name, **parameters))
    assert ["'a.weight' has no effect" in notice for notice in plan.notices] == [False, False, True]

    result = merged(inputs, None, layers=[Layer("b.*", weights=[1, 0, 0])])
    assert_same_bits(result, merged(inputs, None) | {"b.weight": inputs[0]["b.weight"]})
    with pytest.raises(InputError, match=r"'bias' matches no weight.*Did you mean '\*bias\*'"):
        planned(inputs, base, layers=[Layer("bias", scale=1)])
