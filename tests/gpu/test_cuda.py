"""These need only torch, numpy, safetensors and pytest."""

import math

import pytest
import torch
from support import merges
from support.tensors import assert_identical, averaged, random_states

from avgtasks import InputError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPES = {"large": (3001, 2003), "odd": (77,), "scalar": (), "empty": (0, 3)}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("weights", ["uniform", "ema:0.7"])
@pytest.mark.parametrize("output", ["same", "float16"])
def test_cuda_gives_the_cpus_bits(dtype, weights, output):
    states = [
        s | {"ids": torch.arange(5), "view": s["large"].t()}
        for s in random_states(7, dtype, SHAPES)
    ]
    options = {"weights": weights, "dtype": output}
    assert_identical(
        averaged(states, device="cuda", **options), averaged(states, device="cpu", **options)
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_masks_are_kept_and_nan_is_refused(dtype):
    low = torch.finfo(dtype).min
    states = [{"mask": torch.tensor([low, -math.inf, n], dtype=dtype)} for n in (1, 2, 3, 6)]
    assert averaged(states, device="cuda")["mask"].tolist() == [low, -math.inf, 3]
    states[2]["mask"][2] = math.nan
    with pytest.raises(InputError, match=r"epoch_2.pt: 'mask' holds NaN"):
        averaged(states, device="cuda")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("method", merges.METHODS)
def test_merges_give_the_cpus_bits(dtype, method):
    inputs, base = merges.family(SHAPES, dtype)
    inputs = merges.for_method(method, inputs)
    parameters = {} if method == "model_stock" else {"scale": 0.7}
    if method not in ("slerp", "model_stock"):
        parameters["weights"] = [1, 0.3, 2]
    on_gpu = merges.merged(inputs, base, method, options={"device": "cuda"}, **parameters)
    merges.assert_same_bits(on_gpu, merges.merged(inputs, base, method, **parameters))
