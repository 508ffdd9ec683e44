import os
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.merges import (
    METHODS,
    assert_rounded,
    assert_same_bits,
    family,
    for_method,
    merged,
    opened,
    planned,
    reference,
    written,
)
from support.tensors import load, save_all

from avgtasks.engine import loop, outputs, states
from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.merge import Statistics
from avgtasks.engine.names import weights_of
from avgtasks.engine.review import review
from avgtasks.errors import ChangedError, DamagedError
from avgtasks.settings.merge import Layer
from avgtasks.storage.disk import FileSource

SHAPES = {"large.weight": (700, 401), "a.bias": (33,), "b.bias": (33,), "scalar": ()}


def scaled(method):
    return {} if method == "model_stock" else {"scale": 0.7}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_chunks_threads_shards_and_layouts_change_no_bit(method, dtype):
    inputs, base = family(SHAPES, dtype)
    inputs, parameters = for_method(method, inputs), scaled(method)
    expected = merged(inputs, base, method, how={"threads": 1}, **parameters)
    for name in SHAPES:
        assert_rounded(expected[name], reference(method, inputs, base, name, **parameters))
    how = {"threads": 3, "chunk_elements": 4099}
    assert_same_bits(merged(inputs, base, method, how=how, **parameters), expected)

    turned = [s | {"large.weight": s["large.weight"].T.contiguous().T} for s in inputs]
    paths = save_all(turned)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(base, checkpoint_id="base", no_dist=True)
    gathered = {}
    for number, names in enumerate([["b.bias", "large.weight"], ["scalar", "a.bias"]]):
        shard = planned(paths, "base", method, **parameters).only(names)
        outputs.write(shard, Path(f"{number}.pt"), "entries", loop.Pass())
        gathered |= weights_of(opened(f"{number}.pt"), None)
    plan = planned(paths, "base", method, **parameters).with_results(gathered)
    assert_same_bits(load(written(plan, "out.pt")), expected)


@pytest.mark.parametrize("method", ["dare_linear", "ties"])
@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
@pytest.mark.parametrize("in_base", ["wte.weight", "lm_head.weight"])
def test_tied_weights_stay_tied(method, suffix, in_base):
    inputs, base = family({"wte.weight": (20, 8), "fc.weight": (8, 8)})
    expected = reference(method, inputs, base, "wte.weight", scale=2)
    copy = torch.clone if suffix == "safetensors" else torch.detach
    paths = save_all(
        [{"lm_head.weight": copy(s["wte.weight"])} | s for s in inputs], "{}." + suffix
    )
    base[in_base] = base.pop("wte.weight")
    plan = planned(paths, base, method, layers=[Layer("lm_head.*", scale=2)])
    assert plan.notices == ["The layer 'lm_head.*' sets scale 2.0 for lm_head.weight, wte.weight."]
    for name in ("wte.weight", "lm_head.weight"):
        target = torch.empty(20, 8)
        states.fill_into(plan, [(name, target)])
        assert_rounded(target, expected)
    if suffix == "pt":
        result, empty = load(written(plan, "out.pt")), states.skeleton(plan)
        assert result["wte.weight"].data_ptr() == result["lm_head.weight"].data_ptr()
        assert empty["wte.weight"] is empty["lm_head.weight"]


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, fill = [], FileSource.fill

    def counting(source, offset, buffer):
        sizes.append(len(buffer))
        fill(source, offset, buffer)

    monkeypatch.setattr(FileSource, "fill", counting)
    return sizes


def test_statistics_are_found_when_needed_and_reused(bytes_read):
    inputs, base = family({"a": (600, 500), "b": (600, 500)}, torch.float16)
    *inputs, base = map(opened, save_all([*inputs, base], "{}.safetensors"))
    shared = {"statistics": Statistics()}

    def tensors_read(inputs, method, **parameters):
        bytes_read.clear()
        plan = planned(inputs, base, method, plan=shared, **parameters)
        assert bytes_read == []
        outputs.in_memory(plan.only(["a"]))
        return sum(bytes_read) / 600_000 - len(inputs) - 1  # beyond the merge's own pass

    assert tensors_read(inputs, "model_stock") == 4
    assert tensors_read(inputs[1:], "model_stock") == 0
    assert tensors_read(inputs, "ties") == 12
    assert tensors_read(inputs[::2], "ties", scale=1.5) == 0
    assert tensors_read(inputs, "ties", density=0.5) == 6


def test_the_base_is_hashed_and_checked_in_the_pass(bytes_read):
    inputs, base = family({"w": (600, 500)})
    *inputs, path = save_all([*inputs, base])
    plan = planned(inputs, path, "dare_ties")
    weights = tensors_in(weights_of(plan.base, None))
    digests = Digests(weights.values())
    outputs.in_memory(plan, loop.Pass(digests=digests))
    bytes_read.clear()
    digest = digests.of(weights)
    assert (bytes_read, digest) == ([], Digests().of(weights_of(opened(base), None)))

    os.utime(path, (0, 0))
    with pytest.raises(ChangedError, match=path.name):
        outputs.in_memory(plan)
    data = bytearray(path.read_bytes())
    data[len(data) // 2 // 4 * 4] ^= 1
    path.write_bytes(data)
    with pytest.raises(DamagedError, match=f"{path.name} is damaged"):
        merged(inputs, path, "ties")


def test_an_unrelated_base_gets_a_notice():
    (inputs, base), (_, other) = (family({"fc.weight": (40, 40)}, seed=seed) for seed in (0, 1))
    assert review(planned(inputs, base, "ties")) == []
    (notice,) = review(planned(inputs[:1], other, "slerp"))
    assert "the base, looks unrelated" in notice
