import copy
import shutil
from pathlib import Path

import pytest
import torch
from support.layouts import files_in
from support.merges import assert_same_bits, merged, planned, reference, written

import avgtasks
from avgtasks.engine.review import review
from avgtasks.errors import InputError

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 30}


def llama(**settings):
    config = transformers.LlamaConfig(**SMALL | {"intermediate_size": 12} | settings)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL))


def adapt(model, folder, **settings):
    """Save an adapter with random values, and return the model that PEFT merges from it."""
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 3} | settings))
    with torch.no_grad():
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn_like(parameter)
    wrapped.save_pretrained(folder)
    return wrapped.merge_and_unload().eval()


def assert_like(folder, expected, **keywords):
    loaded = type(expected).from_pretrained(folder, **keywords)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), atol=1e-6, rtol=1e-6)


PATTERNS = {"rank_pattern": {"q_proj": 5}, "alpha_pattern": {"layers.1.mlp.up_proj": 1}}
BOTH_ENDS = ["embed_tokens", "lm_head"]


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (llama, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
        (llama, {"target_modules": ["q_proj", *BOTH_ENDS]}),
        (llama, {"modules_to_save": ["lm_head", "input_layernorm"]}),
        (gpt2, {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
        (gpt2, {"target_modules": ["attn.c_proj"]}),
        (lambda: llama(tie_word_embeddings=True), {"modules_to_save": BOTH_ENDS}),
        (lambda: llama(tie_word_embeddings=True), {"modules_to_save": ["lm_head"]}),
    ],
)
def test_an_adapter_stands_for_what_peft_merges(make, settings):
    torch.manual_seed(0)
    model = make()
    model.save_pretrained("base", max_shard_size="3KB")
    Path("base/vocab.json").write_text("{}")
    expected = adapt(model, "adapter", **settings)
    plan = planned(["adapter"], "base", "task_arithmetic")
    assert_like(written(plan, "out"), expected)
    assert {name for name in files_in("base") if "safetensors" not in name} <= files_in("out")
    assert review(plan) == []


@pytest.mark.parametrize(
    ("family", "saved_as", "labels", "task"),
    [
        ("Bert", "Model", 2, "SEQ_CLS"),
        ("Bert", "ForSequenceClassification", 5, "SEQ_CLS"),
        ("Roberta", "ForMaskedLM", 2, "SEQ_CLS"),
        ("Roberta", "ForMaskedLM", 2, "TOKEN_CLS"),
        ("Llama", "ForCausalLM", 2, "SEQ_CLS"),
    ],
)
def test_an_adapters_head_decides_the_class_and_the_labels(family, saved_as, labels, task):
    config = getattr(transformers, f"{family}Config")(
        **SMALL, intermediate_size=12, num_labels=labels
    )
    getattr(transformers, family + saved_as)(config).save_pretrained("base")
    name = family + (
        "ForTokenClassification" if task == "TOKEN_CLS" else "ForSequenceClassification"
    )
    model = getattr(transformers, name).from_pretrained(
        "base", num_labels=3, ignore_mismatched_sizes=True
    )
    expected = adapt(model, "adapter", task_type=task)
    assert_like(written(planned(["adapter"], "base"), "out"), expected)
    assert transformers.AutoConfig.from_pretrained("out").architectures == [name]


def test_a_head_that_is_saved_under_another_name_is_replaced():
    config = transformers.GPTNeoXConfig(**SMALL, intermediate_size=12)
    (model := transformers.GPTNeoXForCausalLM(config)).save_pretrained("base")
    head = next(name for name, _ in model.named_children() if name != "gpt_neox")
    expected = adapt(model, "adapter", modules_to_save=[head])
    assert_like(written(planned(["adapter"], "base"), "out"), expected)


def test_an_adapter_that_names_another_base_is_pointed_out():
    for name in ("first", "second"):
        llama().save_pretrained(name)
    adapt(transformers.LlamaForCausalLM.from_pretrained("first"), "adapter")
    assert planned(["adapter"], "first").notices == []
    assert "were trained on first" in planned(["adapter"], "second").notices[0]


def test_trainers_folders_stand_for_their_final_models():
    (model := llama()).save_pretrained("base")
    tuned = []
    for task in ("code", "legal"):
        for step in (10, 20):
            adapt(model, f"tasks/{task}/checkpoint-{step}")
        tuned.append(adapt(model, f"tasks/{task}").state_dict())
    for inputs in ("tasks", ["tasks/code", "tasks/legal"]):
        avgtasks.average(inputs, "out", base="base", method="task_arithmetic", force=True)
        for name, value in avgtasks.load_weights("out").items():
            expected = reference("task_arithmetic", tuned, model.state_dict(), name)
            torch.testing.assert_close(value, expected.float())


def test_the_base_is_no_input_however_it_is_spelt():
    for name in ("base", "code", "legal"):
        llama().save_pretrained(f"models/{name}")
    shutil.copytree("models/base", "copy")
    for inputs, base in [
        ("models/*/model.safetensors", "models/base"),
        ("models", "models/base/model.safetensors"),
        ("models", "copy"),
    ]:
        result = avgtasks.average(inputs, None, base=base, scale=0.5)
        assert [Path(each.path).parts[1] for each in result.inputs] == ["code", "legal"]


def test_a_folder_that_holds_the_base_stands_for_the_fine_tunes():
    gpt2().transformer.save_pretrained("gpt2/base")
    for name in ("code", "legal"):
        gpt2().save_pretrained(f"gpt2/{name}")
    for inputs in ("gpt2", "gpt2/*"):
        result = avgtasks.average(inputs, None, base="gpt2/base", method="ties")
        assert [each.path for each in result.inputs] == ["gpt2/code", "gpt2/legal"]


def test_convolutions_in_a_torch_file():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.Linear(4, 4))
    torch.save({"model": model.state_dict(), "epoch": 2}, "base.pt")
    expected = adapt(model, "adapter", target_modules=["0", "1"]).state_dict()
    result = torch.load(written(planned(["adapter"], "base.pt"), "out.pt"))
    torch.testing.assert_close(result, {"model": expected, "epoch": 2})
    assert_same_bits(merged(["adapter"], "base.pt", how={"chunk_elements": 4}), result["model"])


@pytest.mark.parametrize("method", ["ties", "model_stock", "dare_linear"])
def test_adapters_of_any_rank_mix_with_full_models(method):
    torch.manual_seed(0)
    model = gpt2()
    model.transformer.save_pretrained("base")
    tuned = [
        adapt(model, f"adapter{rank}", r=rank, target_modules=targets).state_dict()
        for rank, targets in {2: ["c_attn"], 4: ["c_fc", "c_attn"], 7: "all-linear"}.items()
    ]
    inputs = ["adapter2", tuned[1], "adapter7"]
    result = merged(inputs, "base", method)
    for name in result.keys() - {"lm_head.weight"}:
        expected = reference(method, tuned, model.state_dict(), name)
        torch.testing.assert_close(result[name].double(), expected, atol=1e-5, rtol=0)
    assert_same_bits(merged(inputs, "base", method, how={"chunk_elements": 7}), result)


def test_an_update_below_the_bases_precision_is_not_lost():
    model = llama().bfloat16()
    model.save_pretrained("base")
    exact = adapt(copy.deepcopy(model).double(), "adapter", lora_alpha=0.001).state_dict()
    result = merged(["adapter"], "base", scale=1000)
    name = "model.layers.0.self_attn.q_proj.weight"
    expected = reference("mean", [exact], model.state_dict(), name, scale=1000)
    torch.testing.assert_close(result[name], expected.bfloat16())


def test_refusals():
    llama().save_pretrained("base")
    adapt(llama(), "dora", use_dora=True)
    adapt(llama(), "plain")
    adapt(llama(hidden_size=16), "wider")
    adapt(llama(num_hidden_layers=3), "deeper")
    for adapter, base, message in [
        ("dora", "base/model.safetensors", "uses DoRA.*a transformers model's"),
        ("plain/adapter_model.safetensors", "base", "without its folder"),
        ("wider", "base", "size mismatch"),
        ("deeper", "base", "does not fit its base.*layers.2"),
    ]:
        with pytest.raises(InputError, match=f"(?s){message}"):
            planned([adapter], base)
    with pytest.raises(InputError, match="The base, plain, holds an adapter"):
        planned(["base"], "plain")
