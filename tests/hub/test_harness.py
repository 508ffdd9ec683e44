"""lm-evaluation-harness as the evaluator, with a task file of our own."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from avgtasks.evaluators.harness import HarnessEvaluator
from avgtasks.models.user_code import UserCode
from avgtasks.recipe.sections import Harness

PAIRS = [
    (f"The {animal} sat on the", ending)
    for animal in ("cat", "dog", "bird", "child", "king", "frog")
    for ending in (" floor", " bench")
]
TASK = """
task: sitting
dataset_path: json
dataset_kwargs: {{data_files: {{test: {data}}}}}
test_split: test
output_type: loglikelihood
doc_to_text: "{{{{context}}}}"
doc_to_target: "{{{{ending}}}}"
metric_list:
  - {{metric: perplexity, aggregation: perplexity, higher_is_better: false}}
  - {{metric: acc, aggregation: mean, higher_is_better: true}}
"""


@torch.no_grad()
def perplexity(model, tokenizer):
    total = 0.0
    for context, ending in PAIRS:
        (token,) = tokenizer.encode(ending)
        logits = model(torch.tensor([tokenizer.encode(context)])).logits[0, -1]
        total += logits.log_softmax(0)[token].item()
    return math.exp(-total / len(PAIRS))


def test_distilgpt2_is_judged_with_no_code_and_an_interval(team, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    data = tmp_path / "sitting.jsonl"
    data.write_text("".join(json.dumps({"context": c, "ending": e}) + "\n" for c, e in PAIRS))
    (team.folder / "sitting.yaml").write_text(TASK.format(data=data))
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    expected, norm = perplexity(model, tokenizer), model.transformer.ln_f
    original, run_id = norm.bias.detach().clone(), team.start()
    # Two checkpoints that are off in opposite ways, so that their mean is the model itself.
    floor, bench = model.lm_head.weight[tokenizer.encode(" floor bench")].detach()
    shift = 3 * (floor - bench)
    alone = []
    for step, sign in ((1, -0.5), (2, 0.5)):
        norm.bias.data = original + sign * shift
        alone.append(perplexity(model, tokenizer))
        model.save_pretrained(folder := tmp_path / f"checkpoint-{step}")
        tokenizer.save_pretrained(folder)
        team.client.log_artifacts(run_id, str(folder), folder.name)
    team.client.set_terminated(run_id)

    evaluate = {"lm_eval": {"tasks": ["sitting.yaml"]}, "metric": "perplexity"}
    outcome = team.run(run_id, evaluate=evaluate, promote={"confidence": 0.95})
    assert outcome.promoted
    assert outcome.metrics["sitting/perplexity"] == pytest.approx(expected, rel=1e-3)
    assert outcome.metrics["best_input/perplexity"] == pytest.approx(min(alone), rel=1e-3)
    assert "12 examples" in outcome.summary


def test_embeddings_that_were_loaded_apart_are_scored_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    data = tmp_path / "sitting.jsonl"
    data.write_text("".join(json.dumps({"context": c, "ending": e}) + "\n" for c, e in PAIRS))
    (tmp_path / "sitting.yaml").write_text(TASK.format(data=data))
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    model.lm_head.weight = torch.nn.Parameter(0.5 * model.lm_head.weight.detach())
    expected = perplexity(model, tokenizer)

    section = Harness(tasks=["sitting.yaml"], tokenizer="distilbert/distilgpt2").model_dump()
    cpu = torch.device("cpu")
    scores = HarnessEvaluator(UserCode(tmp_path), section, "perplexity", cpu, None)(model, "it")
    assert scores.metrics["perplexity"] == pytest.approx(expected, rel=1e-3)
    assert model.lm_head.weight is not model.transformer.wte.weight
