"""Trees that a framework's own writer saves, and whose average its own loader opens."""

from pathlib import Path

import mlflow
import pytest
import torch
from support import language
from support.layouts import files_in, opened
from support.tensors import assert_same, reference_mean
from torch import nn

import avgtasks

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = (10, 20, 30)


def trained_on(model, step):
    """Move every weight a little, and return the new state."""
    generator = torch.Generator().manual_seed(step)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn(parameter.shape, generator=generator)
    return {key: value.clone() for key, value in model.state_dict().items()}


def saved_states(model, save):
    """Save `run/checkpoint-N` at each step, and return the states of the last two."""
    states = []
    for step in STEPS:
        states.append(trained_on(model, step))
        save(f"run/checkpoint-{step}")
    return states[-2:]


def sentence_model():
    from sentence_transformers import SentenceTransformer, models

    language.gpt2().transformer.save_pretrained("base")
    language.tokenizer().save_pretrained("base")
    modules = [models.Transformer("base"), models.Pooling(8), models.Dense(8, 4)]
    return SentenceTransformer(modules=modules, device="cpu")


def test_sentence_transformers():
    model = sentence_model()
    states = saved_states(model, lambda path: model.save(path, create_model_card=False))
    assert avgtasks.average("run", "out", last=2).notices == ()
    loaded = type(model)("out", device="cpu", local_files_only=True)
    assert_same(loaded.state_dict(), reference_mean(states))
    assert loaded.encode(["w1 w2"]).shape == (1, 4)


def test_a_registered_tree_keeps_every_part_and_its_top_model_is_judged(team):
    model, run_id = sentence_model(), team.start()
    states = saved_states(model, lambda path: model.save(path, create_model_card=False))
    team.client.log_artifacts(run_id, "run")
    team.client.set_terminated(run_id)
    source = "def size(model):\n    return model.wte.weight.abs().mean().item()\n"
    team.write_module("judge", source)
    evaluate = {"function": "judge:size", "metric": "size", "mode": "min"}
    outcome = team.run(run_id, select={"last": 2}, evaluate=evaluate)
    assert "2_Dense are in its files, and play no part in its scores" in outcome.summary

    folder = mlflow.artifacts.download_artifacts(f"models:/{team.name}/1")
    loaded = type(model)(f"{folder}/model", device="cpu", local_files_only=True)
    assert_same(loaded.state_dict(), reference_mean(states))
    embeddings = loaded[0].auto_model.wte.weight
    assert outcome.metrics["size"] == pytest.approx(embeddings.abs().mean().item())
    assert opened(folder).is_average


def test_diffusers():
    from diffusers import DDIMScheduler, LDMPipeline, UNet2DModel, VQModel

    sizes = {"block_out_channels": (4,), "layers_per_block": 1, "norm_num_groups": 2}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = UNet2DModel(sample_size=4, add_attention=False, **blocks, **sizes)
    pipeline = LDMPipeline(VQModel(**sizes), unet, DDIMScheduler())

    def models_of(pipeline):
        return nn.ModuleDict({"unet": pipeline.unet, "vqvae": pipeline.vqvae})

    def save(path):
        pipeline.save_pretrained(path, max_shard_size="6KB")

    states = saved_states(models_of(pipeline), save)
    assert avgtasks.average("run", "out", last=2).notices == ()
    assert files_in("out") == files_in("run/checkpoint-30")
    loaded = LDMPipeline.from_pretrained("out", local_files_only=True)
    assert_same(models_of(loaded).state_dict(), reference_mean(states))


def test_accelerate():
    from accelerate import Accelerator

    accelerator, both = Accelerator(cpu=True), nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
    *_, optimizer = accelerator.prepare(*both, torch.optim.Adam(both.parameters()))
    both[1](both[0](torch.ones(3))).sum().backward()
    optimizer.step()
    states = saved_states(both, accelerator.save_state)
    assert avgtasks.average("run", "out", last=2).notices == ()
    assert files_in("out") == files_in("run/checkpoint-30")
    accelerator.load_state("out")
    assert_same(both.state_dict(), reference_mean(states))


def test_peft():
    from peft import PeftModel

    model = language.with_adapter(language.gpt2())
    config = model.peft_config["default"]
    model.add_adapter("second", type(config)(r=3, target_modules=["c_fc"], fan_in_fan_out=True))
    states = saved_states(model, model.save_pretrained)
    avgtasks.average("run", "out", last=2)
    loaded = PeftModel.from_pretrained(language.gpt2(), "out")
    loaded.load_adapter(Path("out/second"), "second")

    def factors(state):
        return {key: value for key, value in state.items() if "lora_" in key}

    assert_same(factors(loaded.state_dict()), factors(reference_mean(states)))
