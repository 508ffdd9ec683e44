import functools
import pickle
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import accelerate
import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from avgtasks import InputError
from avgtasks.engine.states import as_checkpoint, plan_one
from avgtasks.models import running
from avgtasks.models.load import BuiltModelLoader, TransformersLoader
from avgtasks.models.placement import (
    cpu_copy,
    device_map_of,
    gather,
    held_tensors,
    map_for,
    move_tensors,
    place,
)
from avgtasks.models.user_code import UserCode

CPU, META = torch.device("cpu"), torch.device("meta")
TOKENS = torch.arange(6)[None]
Pair = namedtuple("Pair", "first second")


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    return LlamaForCausalLM(config).eval()


def plan_of(model):
    state = {key: value for key, value in model.state_dict().items() if key != "lm_head.weight"}
    return plan_one(as_checkpoint(state, "weights"))


def assert_answers_like(model, expected):
    for _ in range(2):  # an offloaded layer forgets its weights after a call
        torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits)


def from_folder(*on_disk):
    layers = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    device_map = dict.fromkeys([*layers, "model.rotary_emb"], "cpu") | dict.fromkeys(
        on_disk, "disk"
    )
    return LlamaForCausalLM.from_pretrained("base", device_map=device_map, offload_folder="off")


ON_DISK = {"model": "disk", "lm_head": "disk"}
FACTORIES = {
    "a layer on disk": lambda: from_folder("model.layers.1"),
    "tied layers on disk": lambda: from_folder("model.embed_tokens", "lm_head"),
    "dispatched": lambda: accelerate.dispatch_model(llama(0), ON_DISK, offload_dir="off"),
    "hooks without a map": lambda: accelerate.cpu_offload(llama(0), CPU),
}


def offloaded(model):
    return {name for name, value in model.state_dict().items() if value.is_meta}


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("kind", FACTORIES)
def test_an_offloaded_model_gets_each_set_of_weights_and_stays_offloaded(kind, cached):
    llama(0).save_pretrained("base")
    before, on_meta = Path("base/model.safetensors").read_bytes(), offloaded(FACTORIES[kind]())
    assert on_meta
    factory = functools.cache(FACTORIES[kind]) if cached else FACTORIES[kind]
    loader = BuiltModelLoader(factory, "the test", UserCode(Path.cwd()), CPU)
    for seed, on_cpu in enumerate([False, False, True, False], 1):
        model = loader.load(plan_of(llama(seed)), "weights", on_cpu=on_cpu)
        assert_answers_like(model, llama(seed))
        assert offloaded(model) == (set() if on_cpu else on_meta)
        if on_cpu:
            pickled = pickle.dumps(model)
            assert b"accelerate" not in pickled
            assert b"hf_device_map" not in pickled
            assert model.lm_head.weight is model.model.embed_tokens.weight
            spread = place(pickle.loads(pickled), CPU, loader.device_map)
            assert offloaded(spread) == on_meta
            assert_answers_like(spread, llama(seed))
    assert Path("base/model.safetensors").read_bytes() == before


@pytest.mark.parametrize("kind", FACTORIES)
def test_a_cpu_copy_shares_nothing_with_its_model(kind):
    llama(0).save_pretrained("base")
    model = FACTORIES[kind]()
    twin = cpu_copy(model)
    assert_answers_like(twin, llama(0))
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    for parameter in twin.parameters():
        parameter.data.zero_()
    assert_answers_like(model, llama(0))
    assert offloaded(model)


def test_layers_that_a_map_lacks_go_to_the_device():
    model = place(llama(0), META, {"model.layers.1": "cpu", "model.layers.7": "cpu"})
    assert model.hf_device_map["model.layers.0"] == model.hf_device_map["lm_head"] == "meta"
    assert "model.layers.7" not in model.hf_device_map
    assert model.model.layers[1].mlp.up_proj._hf_hook.weights_map["weight"].device == CPU


def test_a_model_that_wraps_a_spread_one_is_not_moved():
    llama(0).save_pretrained("base")
    model = nn.ModuleDict({"body": from_folder("model.layers.1"), "head": nn.Linear(2, 2)})
    assert device_map_of(model).items() >= {"body.model.layers.1": "disk", "head": "cpu"}.items()
    assert place(model, META).head.weight.device == CPU


def two_layers(last=CPU):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device=last))
    model[1].mask = torch.ones(2, device=last)
    return model


def test_a_model_that_is_spread_by_hand_stays_so_and_gets_no_hooks():
    assert device_map_of(two_layers()) is None
    device_map = device_map_of(two_layers(META))
    for model in (place(two_layers(META), CPU), place(two_layers(), CPU, device_map)):
        on_meta = {name for name, tensor in held_tensors(model).items() if tensor.is_meta}
        assert on_meta == {"1.weight", "1.bias", "1.mask"}
        assert not hasattr(model, "_hf_hook")


@pytest.mark.parametrize("build", [lambda: two_layers(META), lambda: two_layers().to(META)])
def test_weights_that_cannot_hold_values_are_refused(build):
    loader = BuiltModelLoader(build, "the test", UserCode(Path.cwd()), CPU)
    with pytest.raises(InputError, match="on the meta device"):
        loader.load(plan_of(two_layers()), "weights")
    with pytest.raises(InputError, match="on the meta device"):
        gather(build())


def test_tensors_move_wherever_a_model_keeps_them():
    model = two_layers()
    model(torch.ones(2)).sum().backward()
    model.kept = {"list": [torch.ones(1)], "pair": Pair(1, model[0].weight), "model": model}
    model.notes = SimpleNamespace(result=model(torch.ones(2)), hidden=(nn.LSTM(1, 1),))
    move_tensors(model, lambda _: META)
    assert model.kept["pair"].second is model[0].weight
    moved = [model[0].weight.grad, model[1].mask, model.kept["list"][0], model.notes.result]
    assert all(tensor.is_meta for tensor in [*moved, *model.notes.hidden[0]._flat_weights])


@pytest.mark.parametrize("strategy", ["auto", "balanced", "balanced_low_0", "sequential"])
def test_a_strategy_spreads_whole_blocks_over_the_gpus(strategy, monkeypatch):
    room = {0: 2800, 1: 2800, 2: 2800, "cpu": 10**6}
    monkeypatch.setattr(accelerate.utils.modeling, "get_max_memory", lambda m=None: m or dict(room))
    device_map = map_for(llama(0), torch.device("cuda", 0), strategy)
    assert len(set(device_map.values())) > 1
    assert not any("mlp" in name for name in device_map)
    assert map_for(llama(0), CPU, strategy) is None


def test_an_unknown_strategy_is_refused():
    with pytest.raises(InputError, match="Use one of: auto"):
        map_for(llama(0), CPU, "even")


def test_a_large_model_gives_up_its_weights_for_the_next(monkeypatch):
    monkeypatch.setattr(running, "_SMALL_BYTES", 0)
    config = llama(0).config.to_dict() | {"architectures": ["LlamaForCausalLM"]}
    loader = TransformersLoader(config, UserCode(Path.cwd()), CPU, "auto")
    first, second = (loader.load(plan_of(llama(seed)), "weights") for seed in (1, 2))
    assert all(parameter.is_meta for parameter in first.parameters())
    loader.release()
    assert_answers_like(second, llama(2))
