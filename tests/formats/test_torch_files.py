import os
import sys
import types
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import project
from support.tensors import assert_same, averaged, load, random_states, reference_mean, save_all

import avgtasks


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


def test_foreign_objects_are_kept_and_none_of_their_code_runs(monkeypatch):
    absent = types.ModuleType("not_installed")
    absent.Config = type("Config", (), {"__module__": "not_installed"})
    config, states = absent.Config(), random_states()
    config.depth = 3
    beside = {
        "args": Namespace(lr=0.1),
        "config": config,
        "trap": RunsCode(),
        "best": np.float64(2),
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "not_installed", absent)
        paths = save_all([{"model": state, **beside} for state in states])
    Path("not_installed.py").write_text("import os; os.mkdir('code-ran')")
    monkeypatch.syspath_prepend(".")
    avgtasks.average(paths, "out.pt")
    assert_same(avgtasks.load_weights("out.pt"), reference_mean(states))
    assert not Path("code-ran").exists()

    monkeypatch.setitem(sys.modules, "not_installed", absent)
    result = load("out.pt")
    assert (result["args"], result["config"].depth, result["best"]) == (Namespace(lr=0.1), 3, 2)
    assert Path("code-ran").exists()  # so the trap was real, and is intact


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_every_protocol_in_both_containers(protocol, zipped):
    states = random_states()
    payloads = [
        {"state_dict": s, "path": Path("x"), "tags": {1, 2}, "raw": b"\xff"} for s in states
    ]
    paths = save_all(payloads, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    avgtasks.average(paths, "out.pt")
    result = load("out.pt")
    assert_same(result.pop("state_dict"), reference_mean(states))
    assert result == {"path": Path("x"), "tags": {1, 2}, "raw": b"\xff"}


@pytest.mark.parametrize("zipped", [True, False])
def test_whole_modules(zipped):
    models = [project.build(seed=seed) for seed in range(3)]
    avgtasks.average(save_all(models, _use_new_zipfile_serialization=zipped), "out.pt")
    result = load("out.pt")
    assert isinstance(result.first.weight, torch.nn.Parameter)
    assert_same(result.state_dict(), reference_mean([model.state_dict() for model in models]))


def test_files_saved_on_cuda(monkeypatch):
    states = random_states()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        paths = save_all([{"model": state, "history": torch.ones(2)} for state in states])
    assert b"cuda:3" in paths[0].read_bytes()
    avgtasks.average(paths, "out.pt")
    assert_same(load("out.pt")["model"], reference_mean(states))


def test_the_output_is_a_sound_zip_that_torch_maps():
    states = random_states(2, shapes={"w": (1000, 700)})
    averaged(states)
    assert zipfile.ZipFile("out.pt").testzip() is None
    assert_same(torch.load("out.pt", mmap=True, weights_only=True), reference_mean(states))


@pytest.mark.parametrize(
    "container", ["model", "state_dict", "model_state_dict", "model_state", "module"]
)
def test_the_trainers_own_state_comes_from_the_newest(container):
    payloads = []
    for epoch in range(3):
        model = project.build(seed=epoch)
        optimizer = torch.optim.Adam(model.parameters())
        model(project.inputs()).sum().backward()
        optimizer.step()
        beside = {"optimizer": optimizer.state_dict(), "rng": torch.get_rng_state(), "epoch": epoch}
        payloads.append(
            {container: model.state_dict(), "loss": torch.tensor(epoch + 0.5), **beside}
        )
    expected = reference_mean([payload[container] for payload in payloads])
    result = averaged(payloads)
    assert_same(result[container], expected)
    assert (result["epoch"], result["loss"]) == (2, 2.5)
    assert_same(result["optimizer"]["state"][0], payloads[-1]["optimizer"]["state"][0])
    assert_same(averaged(payloads, weights_only=True), expected)


def test_rival_copies_are_all_averaged_but_a_bare_output_asks_which():
    plain, ema = random_states(), random_states(4)[1:]
    payloads = [{"model": a, "model_ema": b} for a, b in zip(plain, ema, strict=True)]
    assert_same(averaged(payloads)["model_ema"], reference_mean(ema))
    with pytest.raises(avgtasks.InputError, match=r"'model' and 'model_ema'.*--section"):
        averaged(payloads, output="out.safetensors")
    assert_same(
        averaged(payloads, output="out.safetensors", section="model_ema"), reference_mean(ema)
    )


def test_parts_are_joined_under_their_names():
    encoders, decoders = random_states(), random_states(4)[1:]
    nested = [
        {"model": {"encoder": a, "decoder": b}} for a, b in zip(encoders, decoders, strict=True)
    ]
    parts = {"encoder": reference_mean(encoders), "decoder": reference_mean(decoders)}
    joined = {f"{part}.{key}": value for part, own in parts.items() for key, value in own.items()}
    assert_same(averaged(nested, output="out.safetensors"), joined)

    save_all(encoders, "run/epoch_{}/encoder.pt")
    save_all(decoders, "run/epoch_{}/decoder.pt")
    avgtasks.average("run", "folder")
    assert_same(load("folder/decoder.pt"), parts["decoder"])
    assert_same(avgtasks.load_weights("folder"), joined)


def test_wrapper_prefixes_and_key_order_do_not_matter():
    a, b, c = random_states()
    wrapped = {f"module.{key}": value for key, value in reversed(a.items())}
    compiled = {
        key.replace("layer.", "_orig_mod.layer._orig_mod."): value for key, value in b.items()
    }
    assert_same(averaged([wrapped, {"model": compiled}, c]), reference_mean([a, b, c]))


def test_extra_state_comes_from_the_newest():
    states = [
        s | {"layer._extra_state": {"scale": torch.full((n + 1,), 1.0)}}
        for n, s in enumerate(random_states())
    ]
    for weights_only in (True, False):
        assert averaged(states, weights_only=weights_only)["layer._extra_state"]["scale"].shape == (
            3,
        )
    assert avgtasks.load_weights("out.pt")["layer._extra_state"]["scale"].shape == (3,)


def test_a_tie_survives_safetensors():
    states = [{"a": s["layer.bias"], "b": s["layer.bias"]} for s in random_states()]
    averaged(states, output="out.safetensors")
    result = avgtasks.load_weights("out.safetensors")
    assert result["a"].data_ptr() == result["b"].data_ptr()


def test_all_formats_and_dtypes_mix():
    import torch.distributed.checkpoint as dcp

    models = [project.build(seed=seed) for seed in range(5)]
    states = [model.state_dict() for model in models]
    states[0] = models[0].half().state_dict()
    save_all(states[:1], "e0.safetensors")
    save_all(states[1:2], "e1.pt", _use_new_zipfile_serialization=False)
    torch.export.save(torch.export.export(models[2], (project.inputs(),)), "e2.pt2")
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"model": states[3]}, checkpoint_id="e3")
    save_all(states[4:], "e4.anything")
    avgtasks.average(["e0.safetensors", "e1.pt", "e2.pt2", "e3", "e4.anything"], "out.pt")
    assert_same(load("out.pt"), reference_mean(states))


def test_a_prefix_of_keys_is_a_section():
    states = random_states()
    payloads = [
        {"state_dict": s | {"loss.weight": torch.ones(2)}, "callbacks": {"EMA": {"copy": dict(s)}}}
        for s in states
    ]
    avgtasks.average(save_all(payloads), "out.pt", section="layer", weights_only=True)
    assert_same({f"layer.{k}": v for k, v in load("out.pt").items()}, reference_mean(states))
