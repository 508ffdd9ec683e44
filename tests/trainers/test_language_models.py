"""From what a language model's training leaves to a folder that a server opens and chats with."""

import json
import shutil
from pathlib import Path

import mlflow
import pytest
import torch
import transformers as hf
import yaml
from peft import LoraConfig, get_peft_model
from support.shards import save_zero3, train_on_ranks
from support.tensors import load, reference_mean
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed import checkpoint as dcp

import avgtasks
from avgtasks import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
IDS = torch.arange(6, 14)[None]
END = "<|end|>"


def tokenizer(end=None, added=()):
    words = ["</s>", "<unk>", END, *(f"w{n}" for n in range(29))]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    result = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")
    result.add_tokens(list(added))
    if end:
        result.add_special_tokens({"eos_token": end})
        result.chat_template = "{% for m in messages %}{{ m.content }} " + end + " {% endfor %}"
    return result


def base(kind="llama", **changes):
    torch.manual_seed(0)
    sizes = SIZES | HEADS | {"eos_token_id": 0} | changes
    if kind == "moe":
        model = hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_local_experts=4))
    elif kind == "vision":
        image = {"image_size": 28, "patch_size": 14, "num_hidden_layers": 2}
        vision = hf.CLIPVisionConfig(
            hidden_size=8, intermediate_size=8, num_attention_heads=2, **image
        )
        parts = {"text_config": hf.LlamaConfig(**sizes), "vision_config": vision}
        model = hf.LlavaForConditionalGeneration(hf.LlavaConfig(**parts, image_token_index=5))
    else:
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=kind == "tied"))
    model.save_pretrained("base")
    tokenizer().save_pretrained("base")
    return type(model).from_pretrained(Path("base").absolute())


def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    return model.eval()


def assert_same_logits(folder, model):
    result = type(model).from_pretrained(folder)
    torch.testing.assert_close(result(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def assert_ends_its_turn(folder, end=END):
    tokens = hf.AutoTokenizer.from_pretrained(folder)
    assert (bool(tokens.chat_template), tokens.eos_token) == (True, end)
    assert hf.GenerationConfig.from_pretrained(folder).eos_token_id == [tokens.eos_token_id, 0]


def chat_adapters(**settings):
    config = LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM", **settings)
    model = get_peft_model(base(), config)
    for step in (10, 20):
        train(model).save_pretrained(f"run/checkpoint-{step}")
        tokenizer(END).save_pretrained(f"run/checkpoint-{step}")


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_with_their_base_keep_the_runs_tokenizer(use_dora):
    chat_adapters(use_dora=use_dora)
    assert avgtasks.average("run", "out", base="base").notices == ()
    assert_ends_its_turn("out")
    record = json.loads(Path("out/.avgtasks-output.json").read_text())
    assert ([each["step"] for each in record["inputs"]], record["base"]) == ([10, 20], "base")
    assert list(Path("cache/scratch").glob("*")) == []


@pytest.mark.parametrize("average", [{}, {"base": "base"}])
def test_a_registered_chat_model_is_one_folder_and_takes_messages(team, cli, monkeypatch, average):
    monkeypatch.chdir(team.folder)
    chat_adapters()
    register = yaml.safe_load(cli("init", "run").out)["register"] | {"name": team.name}
    assert register["task"] == "llm/v1/chat"
    team.run({"paths": "run"}, register=register, average=average)
    folder = mlflow.artifacts.download_artifacts(f"models:/{team.name}/1")
    assert_ends_its_turn(f"{folder}/model")
    request = {"messages": [{"role": "user", "content": "w1 w2"}], "max_tokens": 3}
    (answer,) = mlflow.pyfunc.load_model(folder).predict(request)
    assert answer["choices"][0]["message"]["role"] == "assistant"


def test_a_chat_task_needs_a_template_before_any_work(team, monkeypatch):
    monkeypatch.chdir(team.folder)
    model = base()
    for step in (1, 2):
        train(model).save_pretrained(f"run/checkpoint-{step}")
        tokenizer().save_pretrained(f"run/checkpoint-{step}")
    with pytest.raises(InputError, match="no chat template"):
        team.run({"paths": "run"}, register={"name": team.name, "task": "llm/v1/chat"})


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"target_modules": ["q_proj"], "use_dora": True}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("tied", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("tied", {"target_modules": ["q_proj", "lm_head"]}),
        ("tied", {"target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ["q_proj"], "init_lora_weights": "pissa"}),
        ("moe", {"target_modules": "all-linear"}),
        ("vision", {"target_modules": ["q_proj", "v_proj"]}),
    ],
)
def test_an_adapter_with_its_base_gives_what_peft_gives(kind, settings):
    model, tokens = base(kind), tokenizer("<|new|>" if "modules_to_save" in settings else None)
    model.resize_token_embeddings(len(tokens))
    tuned = train(get_peft_model(model, LoraConfig(**settings)))
    tuned.save_pretrained("adapter")
    tokens.save_pretrained("adapter")
    avgtasks.average("adapter", "out", base="base")
    result = type(model).from_pretrained("out")
    torch.testing.assert_close(result(IDS).logits, tuned(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("inputs", [["full", "adapter"], ["adapter", "full"]])
def test_a_head_that_one_input_trains_apart_unties_the_result(inputs):
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    tuned = train(get_peft_model(base("tied"), config))
    tuned.save_pretrained("adapter")
    full = train(hf.LlamaForCausalLM.from_pretrained("base"))
    full.save_pretrained("full")
    avgtasks.average(inputs, "out", base="base")
    expected = reference_mean([full.state_dict(), tuned.merge_and_unload().state_dict()])
    torch.testing.assert_close(hf.LlamaForCausalLM.from_pretrained("out").state_dict(), expected)


def test_a_classifiers_adapter_brings_its_labels_settings_and_padding():
    base()
    model = hf.LlamaForSequenceClassification.from_pretrained(
        "base", id2label=dict(enumerate("xyz"))
    )
    config = LoraConfig(target_modules=["q_proj"], task_type="SEQ_CLS")
    train(get_peft_model(model, config)).save_pretrained("adapter")
    model.config.rms_norm_eps, tokens = 1e-3, tokenizer()
    tokens.pad_token = END
    for part in (model.config, tokens):
        part.save_pretrained("adapter")
    avgtasks.average("adapter", "out", base="base")
    result = hf.AutoModelForSequenceClassification.from_pretrained("out").config
    assert (result.id2label[2], result.rms_norm_eps, result.pad_token_id) == ("z", 1e-3, 2)


@pytest.mark.parametrize("rows", [32, 40], ids=["resized", "within the padding"])
def test_appended_tokens_keep_the_rows_of_the_inputs_that_have_them(rows):
    tables = {"base": base(vocab_size=rows).model.embed_tokens.weight.detach().clone()}
    for name, added in (("chat", ["<a>", "<b>"]), ("code", [])):
        model = hf.LlamaForCausalLM.from_pretrained("base")
        model.resize_token_embeddings(max(rows, 32 + len(added)))
        train(model).save_pretrained(name)
        tokenizer(added=added).save_pretrained(name)
        tables[name] = model.model.embed_tokens.weight.detach()
    avgtasks.average(["chat", "code"], "out", base="base", method="task_arithmetic", scale=0.25)
    table = hf.LlamaForCausalLM.from_pretrained("out").model.embed_tokens.weight
    start, chat, code = (own[:32] for own in tables.values())
    torch.testing.assert_close(table[:32], start + 0.25 * (chat + code - 2 * start))
    torch.testing.assert_close(table[32:34], tables["chat"][32:34])
    assert len(hf.AutoTokenizer.from_pretrained("out")) == 34

    tokenizer(added=["<c>"]).save_pretrained("code")
    with pytest.raises(InputError, match="added different tokens"):
        avgtasks.average(["chat", "code"], None, base="base")


def distributed_run(model):
    """Save two steps with the names in memory, and load their mean into the model."""
    states = []
    for step in (1, 2):
        states.append({key: value.clone() for key, value in train(model).state_dict().items()})
        dcp.save({"model": states[-1]}, checkpoint_id=f"run/step-{step}", no_dist=True)
    model.load_state_dict(reference_mean(states))
    return model


@pytest.mark.parametrize("kind", ["moe", "vision"])
def test_a_merge_reaches_weights_that_have_other_names_in_the_base(kind):
    model = distributed_run(base(kind))
    start = type(model).from_pretrained("base")
    avgtasks.average("run", "out", base="base", scale=0, like="base")
    assert_same_logits("out", start)
    model.load_state_dict(avgtasks.average("run", None, base="base", scale=0).state_dict)
    torch.testing.assert_close(model.state_dict(), start.state_dict())


def test_weights_that_stay_unmatched_on_both_sides_are_refused():
    distributed_run(base("moe"))
    with pytest.raises(InputError, match="same weights under other names"):
        avgtasks.average("run", None, base="base/model.safetensors", scale=0.5)


@pytest.mark.parametrize("kind", ["llama", "tied", "moe", "vision"])
@pytest.mark.parametrize("like_has_weights", [True, False])
def test_like_gives_a_folder_with_the_hubs_names(kind, like_has_weights):
    model = distributed_run(base(kind))
    ignore = None if like_has_weights else shutil.ignore_patterns("*.safetensors")
    shutil.copytree("base", "like", ignore=ignore)
    assert avgtasks.average("run", "out/", like="like").notices == ()
    assert_same_logits("out", model)
    assert load("out/model.safetensors").keys() == load("base/model.safetensors").keys()


def test_like_converts_one_input_and_sets_the_dtype():
    distributed_run(base())
    avgtasks.average("run/step-1", "out", like="base", dtype="bfloat16")
    assert hf.AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16
    with pytest.raises(InputError, match="names a folder.*--like"):
        avgtasks.average("run", "hf/")


@pytest.mark.parametrize(
    "changes", [{"num_hidden_layers": 2}, {"vocab_size": 40}, {"kind": "tied"}]
)
def test_like_refuses_another_models_folder(changes):
    distributed_run(base())
    base(**changes)
    with pytest.raises(InputError):
        avgtasks.average("run", "out", like="base")
    assert not Path("out").exists()


def test_like_refuses_other_tokens_and_does_not_hide_moved_classes():
    model = base()
    for name, labels in (("a", "xy"), ("b", "yx")):
        model.config.id2label = dict(enumerate(labels))
        train(model).save_pretrained(name)
    with pytest.raises(InputError, match="other ids"):
        avgtasks.average(["a", "b"], "out", like="base")
    train(get_peft_model(model, LoraConfig(target_modules=["q_proj"]))).save_pretrained("adapter")
    tokenizer(added=["<new>"]).save_pretrained("adapter")
    with pytest.raises(InputError, match="another tokenizer than base"):
        avgtasks.average("adapter", "out", base="base", like="base")


@pytest.mark.long
def test_a_real_fsdp_run_carries_its_own_config():
    model = base("tied")
    tokenizer(END).save_pretrained("base")
    train_on_ranks("fsdp", "base", "run", ranks=3, steps=[10, 20])
    assert avgtasks.average("run", "out").notices == ()
    model.load_state_dict(reference_mean([load(f"whole-{step}.pt") for step in (10, 20)]))
    assert_same_logits("out", model)
    assert_ends_its_turn("out")


def test_a_trainers_zero3_run_carries_its_own_config():
    model, states = base("moe"), []
    for step in (10, 20):
        states.append({key: value.clone() for key, value in train(model).state_dict().items()})
        save_zero3(f"run/checkpoint-{step}/global_step{step}", states[-1], ranks=step // 5)
        model.config.save_pretrained(f"run/checkpoint-{step}")
    avgtasks.average("run", "out")
    model.load_state_dict(reference_mean(states))
    assert_same_logits("out", model)


def test_another_clone_reuses_the_scores_of_a_search_with_like(team):
    model = base()
    for step in (1, 2, 3):
        torch.save(train(model).state_dict(), f"step_{step}.pt")
    shutil.copytree("base", team.folder / "base")
    team.write_module("sizes", "def loss(model): return model.lm_head.weight.square().mean()")
    source = {"paths": str(Path("step_*.pt").absolute())}
    evaluate = {"function": "sizes:loss", "metric": "loss"}
    team.run(source, average={"like": "base", "search": "window"}, evaluate=evaluate)
    team.folder = shutil.copytree(team.folder, team.folder.with_name("clone"))
    average = {"like": "base", "search": "auto"}
    outcome = team.run(source, average=average, evaluate=evaluate, promote={})
    assert "kept from an earlier search" in outcome.summary


def test_another_clone_of_a_recipes_folder_has_the_same_result_until_like_is_edited(team):
    model = base()
    for step in (1, 2):
        torch.save(train(model).state_dict(), team.folder / f"step_{step}.pt")
    shutil.copytree("base", team.folder / "base")
    job = {"source": {"paths": "step_*.pt"}, "average": {"like": "base"}}
    assert team.run(**job).version == 1
    team.folder = shutil.copytree(team.folder, team.folder.with_name("clone"))
    assert team.run(**job).outcome == "unchanged"
    tokenizer(END).save_pretrained(team.folder / "base")
    assert team.run(**job).version == 2
