import os
from pathlib import Path

import mlflow
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from support import language
from support.tensors import assert_same, reference_mean
from transformers import AutoModelForCausalLM

import avgtasks
from avgtasks import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
BEST_3 = {"best": 3, "metric": "eval_loss", "mode": "min"}
GATED = {"evaluate": {"function": "support.language:loss", "metric": "loss"}, "promote": {}}


def pretrained(folder):
    is_adapter = Path(folder, "adapter_config.json").exists()
    return (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(
        folder
    )


@pytest.mark.parametrize(
    "variant",
    [pytest.param(name, marks=pytest.mark.long) for name in ("tied", "sharded")] + ["lora"],
)
def test_the_trainers_best_3_become_a_transformers_version(proxied_team, proxy, variant):
    team = proxied_team
    run_id = language.train(team, variant)
    losses = {
        step: language.loss(pretrained(f"trained/checkpoint-{step}")) for step in range(4, 21, 4)
    }
    best = sorted(sorted(losses, key=losses.get)[:3])
    assert [ref.step for ref in team.select(run_id, **BEST_3).checkpoints] == best

    proxy.log.clear()
    outcome = team.run(run_id, select=BEST_3, **GATED)
    assert proxy.downloaded(r"(optimizer|scheduler|rng_state|training_args)") == 0
    avgtasks.average([f"trained/checkpoint-{step}" for step in best], "local")
    expected = pretrained("local")
    if variant != "lora":
        inputs = [pretrained(f"trained/checkpoint-{step}").state_dict() for step in best]
        assert_same(expected.state_dict(), reference_mean(inputs))
    uri = f"models:/{team.name}/1"
    model = mlflow.transformers.load_model(uri, return_type="components")["model"]
    assert model.lm_head.weight is model.transformer.wte.weight
    assert language.loss(model) == pytest.approx(language.loss(expected), rel=1e-5)
    assert outcome.metrics["loss"] == pytest.approx(language.loss(model), rel=1e-5)
    assert "joined" not in outcome.summary
    if variant == "sharded":
        assert "has no tokenizer" in outcome.summary
    else:
        (text,) = mlflow.pyfunc.load_model(uri).predict("w1 w2", {"max_new_tokens": 1})
        word = language.WORDS[model(torch.tensor([[1, 2]])).logits[0, -1].argmax()]
        assert text in (f"w1 w2 {word}", f"w1 w2{word}")  # transformers' versions differ

    team.client.set_registered_model_alias(team.name, "champion", "1")
    searched = team.run(run_id, average={"search": "greedy"}, **GATED)
    assert searched.metrics["holder/loss"] == pytest.approx(outcome.metrics["loss"], rel=1e-5)
    assert searched.metrics["loss"] <= min(losses.values()) * (1 + 1e-5)


@pytest.mark.long
def test_checkpoints_between_evaluations_have_no_score(team):
    with pytest.raises(InputError, match=r"(?s)no eval_loss was logged at step 4.*select.rescore"):
        team.select(language.train(team, "misaligned"), **BEST_3)


def test_inputs_sharded_differently_and_a_new_dtype():
    models = [language.gpt2() for _ in range(3)]
    for number, model in enumerate(models):
        torch.nn.init.normal_(model.transformer.wte.weight, std=number + 1)
        model.save_pretrained(f"checkpoint-{number}", max_shard_size=f"{3 - number}KB")
    for file in Path("checkpoint-0").glob("model*"):
        file.unlink()
    untied = {k: v for k, v in models[0].state_dict().items() if k != "lm_head.weight"}
    torch.save(untied, "checkpoint-0/pytorch_model.bin")
    avgtasks.average("checkpoint-*", "out", dtype="bfloat16")
    expected = reference_mean([model.state_dict() for model in models])
    assert_same(pretrained("out").state_dict(), {k: v.bfloat16() for k, v in expected.items()})
    assert "model.safetensors.index.json" in os.listdir("out")


def test_adapters_from_different_runs_give_exactly_the_mean_update():
    settings = [
        {},
        {"r": 4, "lora_alpha": 3, "use_rslora": True},
        {"rank_pattern": {"c_fc": 1}, "alpha_pattern": {"c_attn": 5}},
    ]
    merged = []
    for seed, options in enumerate(settings):
        model = language.with_adapter(language.gpt2(), seed, init_lora_weights=False, **options)
        model.save_pretrained(f"seed_{seed}")
        merged.append(model.merge_and_unload().state_dict())
    result = avgtasks.average("seed_*", "out", weights="1,2,5")
    assert "exactly the mean update" in result.notices[0]
    ours = PeftModel.from_pretrained(language.gpt2(), "out").merge_and_unload()
    torch.testing.assert_close(ours.state_dict(), reference_mean(merged, [1, 2, 5]))


def test_dora_across_runs_is_refused():
    for seed in range(2):
        language.with_adapter(language.gpt2(), seed, use_dora=True).save_pretrained(f"seed_{seed}")
    with pytest.raises(InputError, match="Merge each into its base"):
        avgtasks.average("seed_*", "out")


def test_an_adapter_is_merged_into_the_base_and_not_into_the_holder(team):
    sections = GATED | {"model": {"factory": "support.language:gpt2"}}
    for version in (1, 2):
        run_id, merged = team.start(), []
        for step in range(2):
            model = language.with_adapter(language.gpt2(), version, init_lora_weights=False)
            model.base_model.model.transformer.h[0].mlp.c_fc.lora_B.default.weight.data *= step + 1
            model.save_pretrained("adapter")
            team.client.log_artifacts(run_id, "adapter", f"checkpoint-{step}")
            merged.append(model.merge_and_unload().state_dict())
        team.run(run_id, **sections)
        team.client.set_registered_model_alias(team.name, "champion", str(version))
        expected = reference_mean(merged)
        del expected["lm_head.weight"]
        torch.testing.assert_close(team.weights(version), expected)


def test_a_widened_average_is_judged_in_the_dtype_that_is_registered(team):
    run_id = team.start()
    for step in range(2):
        model = language.gpt2().bfloat16()
        model.transformer.wte.weight.data *= step + 1
        model.save_pretrained("saved")
        team.client.log_artifacts(run_id, "saved", f"checkpoint-{step}")
    outcome = team.run(run_id, average={"dtype": "float32"}, **GATED)
    stored = mlflow.transformers.load_model(f"models:/{team.name}/1", return_type="components")
    assert stored["model"].dtype == torch.float32
    assert outcome.metrics["loss"] == pytest.approx(language.loss(stored["model"]), rel=1e-6)
