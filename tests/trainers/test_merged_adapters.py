"""PEFT adapters and their base, from a recipe to a full model that transformers loads."""

import json
import shutil

import mlflow
import pytest
import torch
from support import language
from transformers import GPT2LMHeadModel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_adapters_are_searched_gated_and_served_as_a_full_model(team, cli):
    language.gpt2().save_pretrained(base := team.folder / "base")
    language.tokenizer().save_pretrained(base)
    losses = []
    for seed in range(2):
        model = language.with_adapter(GPT2LMHeadModel.from_pretrained(base), seed, r=2 + seed)
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(5):
            optimizer.zero_grad()
            model(language.sentences(), labels=language.sentences()).loss.backward()
            optimizer.step()
        model.save_pretrained(team.folder / f"adapter-{'ab'[seed]}")
        losses.append(language.loss(model.eval()))
    shutil.copy(language.__file__, team.folder / "words.py")
    sections = {
        "average": {"base": "base", "search": "auto", "budget": 12},
        "evaluate": {"function": "words:loss", "metric": "loss"},
        "promote": {"alias": "champion"},
    }
    source = {"paths": ["adapter-a", "adapter-b"]}

    outcome = team.run(source, **sections)
    assert outcome.promoted
    assert outcome.metrics["best_input/loss"] == pytest.approx(min(losses), rel=1e-5)
    served = mlflow.transformers.load_model(f"models:/{team.name}@champion").model
    assert type(served) is GPT2LMHeadModel
    assert language.loss(served) == pytest.approx(outcome.metrics["loss"], rel=1e-5)
    assert outcome.metrics["loss"] < min(losses)
    again = team.run(source, force=True, **sections)
    assert (again.created, again.metrics["best_input/loss"]) == (
        False,
        pytest.approx(min(losses), rel=1e-5),
    )


def test_an_adapters_scale_is_part_of_a_result(team):
    language.gpt2().save_pretrained(base := team.folder / "base")
    model = language.with_adapter(GPT2LMHeadModel.from_pretrained(base), init_lora_weights=False)
    model.save_pretrained(team.folder / "adapter")
    file, key = team.folder / "adapter/adapter_config.json", "transformer.h.0.mlp.c_fc.weight"
    updates = []
    for alpha in (8, 16):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_alpha": alpha}))
        outcome = team.run({"paths": "adapter"}, average={"base": "base"})
        updates.append(team.weights(outcome.version)[key] - language.gpt2().state_dict()[key])
    assert updates[0].any()
    torch.testing.assert_close(updates[1], 2 * updates[0])
