import functools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tensors import (
    any_finite,
    assert_identical,
    assert_same,
    averaged,
    mean_of,
    random_states,
    reference_mean,
)

from avgtasks import InputError
from avgtasks.engine.loop import Pass
from avgtasks.settings.options import normalised

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


WEIGHTS = st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=12)


@pytest.mark.parametrize("dtype", FLOATS)
@settings(max_examples=40)
@given(weights=WEIGHTS, uniform=st.booleans(), seed=st.integers(0, 2**20), wild=st.booleans())
def test_the_mean_is_within_the_documented_bound_of_the_exact_one(
    dtype, weights, uniform, seed, wild
):
    weights = [1.0] * len(weights) if uniform else weights
    torch.manual_seed(seed)
    inputs = [
        any_finite(dtype, 24, seed + i) if wild else torch.randn(24).to(dtype)
        for i in range(len(weights))
    ]
    result = mean_of([{"w": tensor} for tensor in inputs], weights)["w"]
    assert result.dtype == dtype
    info, shares = torch.finfo(dtype), [Fraction(w) / sum(map(Fraction, weights)) for w in weights]
    accumulator = Fraction(1, 2**24 if dtype.itemsize == 2 else 2**53)
    for position, value in enumerate(result.tolist()):
        terms = [
            share * Fraction(t[position].item()) for share, t in zip(shares, inputs, strict=True)
        ]
        rounding = Fraction(info.eps) * (
            abs(Fraction(value)) / 2 + Fraction(info.tiny) * len(terms)
        )
        summing = (len(terms) + 3) * accumulator * sum(map(abs, terms))
        assert abs(Fraction(value) - sum(terms)) <= rounding + summing


@pytest.mark.parametrize("dtype", FLOATS[:3])
@settings(max_examples=25)
@given(weights=WEIGHTS, seed=st.integers(0, 2**20))
def test_equal_inputs_come_out_bit_identical(dtype, weights, seed):
    tensor = torch.cat([any_finite(dtype, 500, seed), torch.tensor([-0.0, math.inf], dtype=dtype)])
    result = mean_of([{"w": tensor.clone()} for _ in weights], weights)["w"]
    assert torch.equal(result.view(BITS[dtype.itemsize]), tensor.view(BITS[dtype.itemsize]))


@pytest.mark.parametrize("dtype", FLOATS)
@settings(max_examples=10)
@given(threads=st.integers(1, 4), chunk=st.integers(3, 900))
def test_threads_and_chunk_size_change_no_bit(dtype, threads, chunk):
    states = random_states(5, dtype, {"a": (283, 37), "b": (5,), "c": (3, 11, 13)})
    states[1]["a"] = states[1]["a"].t().contiguous().t()
    weights = [0.3, 1, 2, 0.7, 5]
    assert_identical(mean_of(states, weights, Pass(threads, chunk)), mean_of(states, weights))


@pytest.mark.parametrize("dtype", FLOATS[:2])
@settings(max_examples=40)
@given(
    count=st.integers(1, 18),
    chunk=st.sampled_from([7, 1024, 1500, 2**18]),
    exponent=st.integers(-26, 12),
)
def test_a_plain_16_bit_mean_has_the_bits_of_an_fp32_sum_in_order(dtype, count, chunk, exponent):
    rows = torch.randn(count, 2500, generator=torch.Generator().manual_seed(count))
    rows = (rows * 2.0**exponent).to(dtype)
    rows[:, :3], rows[-1, 1], rows[0, 2] = -0.0, 0.0, 0.0
    expected = functools.reduce(np.add, rows.float().numpy()) / np.float32(count)
    result = mean_of([{"w": row.clone()} for row in rows], how=Pass(2, chunk))["w"]
    assert torch.equal(result.view(torch.int16), torch.tensor(expected).to(dtype).view(torch.int16))


def test_large_fp16_values_do_not_overflow():
    states = [
        {"w": torch.full((9,), value, dtype=torch.float16)} for value in (40000, 40064, 39936)
    ]
    assert averaged(states)["w"].tolist() == [40000] * 9


def test_fifty_bf16_inputs_lose_nothing():
    states = [{"w": state["w"] + 3} for state in random_states(50, torch.bfloat16, {"w": (999,)})]
    assert_identical(averaged(states), reference_mean(states))


@pytest.mark.parametrize("dtype", FLOATS)
def test_masks_survive(dtype):
    low = torch.finfo(dtype).min
    states = [{"mask": torch.tensor([low, -math.inf, n], dtype=dtype)} for n in (1, 2, 3, 6)]
    assert averaged(states)["mask"].tolist() == [low, -math.inf, 3]


def test_fp64_is_rounded_once_on_its_way_to_fp16():
    just_over_a_tie = 1 + 2**-11 + 2**-40
    state = {"w": torch.tensor([just_over_a_tie], dtype=torch.float64)}
    assert mean_of([state, state], dtype="float16")["w"].item() == 1 + 2**-10


def test_a_result_that_does_not_fit_the_dtype_is_refused():
    with pytest.raises(InputError, match="'w' is too large for float16"):
        mean_of([{"w": torch.tensor([1.0, 7e4])}] * 2, dtype="float16")


@pytest.mark.parametrize(
    ("a", "b", "widest"),
    [
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.float32, torch.float16, torch.float32),
        (torch.bfloat16, torch.float64, torch.float64),
        (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e4m3fn),
        (torch.complex64, torch.complex64, torch.complex64),
    ],
)
def test_same_means_the_widest_dtype(a, b, widest):
    result = averaged([{"w": torch.tensor([1.0, 2]).to(a)}, {"w": torch.tensor([2.0, 4]).to(b)}])[
        "w"
    ]
    assert result.dtype == widest
    assert result.to(torch.complex128).tolist() == [1.5, 3]


@pytest.mark.parametrize(
    ("scheme", "weights"),
    [
        ("linear", [1, 2, 3]),
        ("ema:0.5", [0.25, 0.5, 1]),
        ("sqrt", [1, math.sqrt(2) - 1, math.sqrt(3) - math.sqrt(2)]),
        ("5,0,1", [5, 0, 1]),
    ],
)
def test_weighting_schemes(scheme, weights):
    states = random_states()
    assert_same(averaged(states, weights=scheme), reference_mean(states, weights))


@pytest.mark.parametrize("output", ["out.pt", "out.safetensors"])
def test_views_and_odd_shapes(output):
    def state(seed):
        torch.manual_seed(seed)
        flat, image = torch.randn(700, 900), torch.randn(4, 3, 5, 5)
        return {
            "transposed": flat.t(),
            "sliced": flat[3:600:2, 10::3],
            "row": flat[7],
            "expanded": flat[0, :4].expand(3, 4),
            "channels_last": image.contiguous(memory_format=torch.channels_last),
            "mixed_layout": flat.t().contiguous().t() if seed else flat.clone(),
            "empty": torch.empty(0, 3),
            "scalar": torch.tensor(float(seed)),
        }

    states = [state(seed) for seed in range(3)]
    assert_same(averaged(states, output=output), reference_mean(states))


def test_tied_weights_stay_tied():
    states = [
        {"embed": s["layer.weight"], "head": s["layer.weight"].detach()} for s in random_states()
    ]
    result = averaged(states)
    assert_same(result, reference_mean(states))
    assert result["embed"].data_ptr() == result["head"].data_ptr()


def test_a_tie_in_only_the_newest_does_not_hide_the_others_values():
    tied = torch.ones(3)
    states = [{"a": torch.zeros(3), "b": torch.full((3,), 5.0)}, {"a": tied, "b": tied.detach()}]
    assert_same(averaged(states), reference_mean(states))


def test_counters_take_the_newest_and_equal_integers_are_copied():
    states = [
        {
            "w": torch.tensor([float(n)]),
            "num_batches_tracked": torch.tensor(n),
            "ids": torch.arange(4),
        }
        for n in (10, 20, 30)
    ]
    result = averaged(states)
    assert_identical(result, states[-1] | {"w": torch.tensor([20.0])})


def test_other_integers_need_a_decision():
    states = [{"ids": torch.tensor(ids)} for ids in ([7, -8, 2**62], [2, 1, 2**62 + 3])]
    with pytest.raises(
        InputError, match=r"'ids' is int64, and differs between epoch_0.pt and epoch_1"
    ):
        averaged(states)
    assert averaged(states, integers="newest")["ids"].tolist() == [2, 1, 2**62 + 3]
    assert averaged(states, integers="floor")["ids"].tolist() == [4, -4, 2**62 + 1]


@pytest.mark.parametrize("as_shares", [False, True])
@pytest.mark.parametrize(
    ("weights", "counts"),
    [
        ([1, 3], [1, 3]),
        ([0.1, 0.2, 0.7], [1, 2, 7]),
        ([50_021, 0, 1_281_167], [50_021, 0, 1_281_167]),
        ("linear", [1, 2, 3, 4, 5, 6, 7]),
        ("ema:0.9", [81, 90, 100]),
    ],
)
def test_the_floor_of_a_weighted_mean_is_exact(weights, counts, as_shares):
    if as_shares:  # as a recipe has them
        weights = normalised(counts)
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(-99, 99, (400,), generator=generator) for _ in counts]
    for row in rows:
        row[:200] *= sum(counts)  # these means are whole, so any error shows
    states = [{"w": torch.ones(1), "n": row} for row in rows]
    exact = sum(count * row for count, row in zip(counts, rows, strict=True)) // sum(counts)
    assert torch.equal(averaged(states, weights=weights, integers="floor")["n"], exact)


@pytest.mark.parametrize("culprit", range(3))
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_a_non_finite_value_names_its_file_and_key(culprit, value, dtype):
    states = random_states(dtype=dtype)
    states[culprit]["layer.bias"][2] = value
    with pytest.raises(InputError, match=rf"^epoch_{culprit}.pt: 'layer.bias' holds"):
        averaged(states)


def test_torchs_thread_count_is_left_as_it_was():
    from concurrent.futures import ThreadPoolExecutor

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    mean_of(random_states(), how=Pass(variant=None))
    with ThreadPoolExecutor() as pool:
        assert pool.submit(torch.get_num_threads).result() == 3
    torch.set_num_threads(before)
