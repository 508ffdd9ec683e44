"""The C kernel against torch, bit for bit. test_arithmetic.py holds both to references."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import merges
from support.tensors import any_finite, load, mean_of, random_states, save_all

from avgtasks import InputError
from avgtasks.engine import kernel, with_torch
from avgtasks.engine.loop import Pass

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
VARIANTS = sorted({kernel.VARIANT or "portable", "portable"})
SIZES = st.sampled_from([1, 7, 63, 64, 65, 1000])
SEEDS = st.integers(0, 2**20)


def outcome(compute):
    try:
        return compute()
    except InputError as error:
        return str(error)


def assert_all_agree(compute):
    """`compute(variant)` gives the same bits, or the same refusal, whatever does the arithmetic."""
    expected = outcome(lambda: compute(None))
    for variant in VARIANTS:
        actual = outcome(lambda variant=variant: compute(variant))
        if isinstance(expected, str):
            assert actual == expected
        else:
            merges.assert_same_bits(actual, expected)


def values(dtype, size, seed, exponent):
    """Of about that magnitude, with both zeros; without an exponent, of any."""
    if exponent is None:
        return any_finite(dtype, size, seed)
    normal = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    return (normal * (normal.abs() > 0.3) * 2.0**exponent).to(dtype)


@settings(max_examples=250)
@given(
    dtypes=st.lists(st.sampled_from(FLOATS), min_size=1, max_size=2),
    weights=st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=20),
    uniform=st.booleans(),
    output=st.sampled_from(["same", "same", "float16", "bfloat16", "float32"]),
    size=SIZES,
    seed=SEEDS,
    exponent=st.none() | st.integers(-140, -120) | st.integers(-26, 13),
)
def test_means_agree(dtypes, weights, uniform, output, size, seed, exponent):
    states = [
        {"w": values(dtypes[n % len(dtypes)], size, seed + n, exponent)}
        for n in range(len(weights))
    ]
    weights = None if uniform else weights
    assert_all_agree(
        lambda variant: mean_of(states, weights, Pass(1, 300, variant=variant), dtype=output)
    )


@pytest.mark.parametrize("method", merges.METHODS)
@settings(max_examples=30)
@given(
    dtype=st.sampled_from(FLOATS),
    weights=st.lists(st.sampled_from([1.0, 0.3, 2.5]), min_size=2, max_size=11),
    scale=st.sampled_from([0.0, 0.4, 1.0, -1.7]),
    size=SIZES,
    seed=SEEDS,
    exponent=st.integers(-24, 12),
)
def test_merges_agree(method, dtype, weights, scale, size, seed, exponent):
    base, *inputs = (
        {"w": values(dtype, size, seed + n, exponent)} for n in range(len(weights) + 1)
    )
    inputs = merges.for_method(method, inputs)
    parameters = {} if method == "model_stock" else {"scale": scale}
    if method not in ("slerp", "model_stock"):
        parameters["weights"] = weights

    def compute(variant):
        how = {"variant": variant, "chunk_elements": 300}
        return merges.merged(inputs, base, method, how=how, **parameters)

    assert_all_agree(compute)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_every_16_bit_value_and_every_midpoint_rounds_as_in_torch(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    every = every[every.isfinite() & (every.abs() < 2.0**120)]
    states = [{"w": every}, {"w": every.roll(1)}]
    assert_all_agree(lambda variant: mean_of(states, how=Pass(variant=variant)))


@pytest.mark.parametrize("method", merges.METHODS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_kernel_declines_no_ordinary_input(method, dtype, monkeypatch):
    monkeypatch.delattr(with_torch, "mean")
    monkeypatch.delattr(with_torch, "merged")
    inputs, base = merges.family({"w": (30, 11)}, dtype, count=10)
    inputs = merges.for_method(method, inputs)
    result = merges.merged(inputs, base, method)["w"]
    merges.assert_rounded(result, merges.reference(method, inputs, base, "w"))


def test_without_the_kernel_torch_gives_the_same_file(cli):
    paths = [str(path) for path in save_all(random_states(dtype=torch.bfloat16))]
    cli("average", *paths, "-o", "with.safetensors")
    script = (
        "import sys; sys.modules['avgtasks.engine.kernel._native'] = None\n"
        "from avgtasks.cli import main\n"
        f"main(['average', *{paths}, '-o', 'without.safetensors']); main(['--version'])"
    )
    assert b"averaging with torch" in subprocess.check_output([sys.executable, "-c", script])
    merges.assert_same_bits(load("without.safetensors"), load("with.safetensors"))
    assert "the C kernel (" in subprocess.getoutput(f"{sys.executable} -m avgtasks --version")


def test_the_kernel_stays_inside_its_buffers():
    source = Path(kernel.__file__).with_name("_native.c")
    flags = "-shared -fPIC -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all".split()
    headers = sysconfig.get_path("include")
    subprocess.run(["gcc", *flags, f"-I{headers}", source, "-o", "_native.so"], check=True)
    runtime = subprocess.getoutput("gcc -print-file-name=libasan.so")
    # With Python's own allocator, small buffers would have no guard zones.
    environment = {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
    }
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "support/kernel_calls.py"],
        env=os.environ | environment | {"PYTHONPATH": os.getcwd()},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    computed, refused = map(int, done.stdout.split())
    assert min(computed, refused) > 200


def test_a_kernel_that_does_not_load_leaves_the_work_to_torch():
    package = shutil.copytree(Path(kernel.__file__).parents[2], "copy/avgtasks")
    for library in Path(package).rglob("_native*.so"):
        library.write_bytes(b"built for another machine")
    command = [sys.executable, "-m", "avgtasks", "--version"]
    assert b"averaging with torch" in subprocess.check_output(command, cwd="copy")
