import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from support import language

from avgtasks import InputError, storage
from avgtasks.engine.states import plan_one
from avgtasks.formats.opening import open_checkpoint
from avgtasks.models import load
from avgtasks.models.build import ModelSpec, loader_for
from avgtasks.models.load import BuiltModelLoader
from avgtasks.models.user_code import UserCode

pytestmark = pytest.mark.filterwarnings("ignore")
CPU, TOKENS = torch.device("cpu"), torch.arange(3, 9)[None]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 12}
BASES = {
    "tied": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=True, **SIZES)),
    "untied": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)),
    "bert": lambda: hf.BertModel(hf.BertConfig(**SIZES)),
    "bert without pooler": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES)),
    "roberta": lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**SIZES)),
}
LM, TEXTS = hf.AutoModelForCausalLM, hf.AutoModelForSequenceClassification
CAUSAL, EMBEDDINGS = {"task_type": "CAUSAL_LM"}, ["embed_tokens", "lm_head"]
# The base, its class, its labels, its vocabulary, and the adapter's options.
CASES = {
    "plain": ("tied", LM, None, None, CAUSAL),
    "grown": ("tied", LM, None, 16, CAUSAL),
    "shrunk": ("untied", LM, None, 10, CAUSAL),
    "grown and saved": ("tied", LM, None, 16, CAUSAL | {"modules_to_save": EMBEDDINGS}),
    "grown and targeted": ("untied", LM, None, 16, CAUSAL | {"target_modules": EMBEDDINGS}),
    "new tokens": ("tied", LM, None, 14, CAUSAL | {"trainable_token_indices": [12, 13]}),
    "three labels": ("bert", TEXTS, 3, None, {"task_type": "SEQ_CLS"}),
    "one label, grown": ("tied", TEXTS, 1, 16, {"task_type": "SEQ_CLS"}),
    "nested head": ("roberta", TEXTS, 3, None, {"task_type": "SEQ_CLS"}),
    "tags": ("bert", hf.AutoModelForTokenClassification, 5, None, {"task_type": "TOKEN_CLS"}),
    "auto_mapping": ("bert", TEXTS, 3, None, {"modules_to_save": ["classifier"]}),
}


def train(base, kind, labels, vocabulary, options, **saving):
    """Save a base and an adapter. Returns what PEFT makes of the two, given the sizes."""
    torch.manual_seed(0)
    BASES[base]().save_pretrained("base")

    def sized():
        model = kind.from_pretrained("base", **{"num_labels": labels} if labels else {})
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        return model

    model = peft.get_peft_model(sized(), peft.LoraConfig(r=2, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    model.save_pretrained("adapter", **saving)
    return peft.PeftModel.from_pretrained(sized(), "adapter").merge_and_unload().eval()


def merge(factory=None):
    adapter, code = open_checkpoint(storage.open("adapter")), UserCode(Path.cwd())
    if factory:
        loader = BuiltModelLoader(factory, "the test", code, CPU)
    else:
        loader = loader_for(ModelSpec(device="cpu", device_map="auto"), code, adapter, None)
    return loader.load(plan_one(adapter), "the adapter")


def assert_same_model(ours, theirs):
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(ours(TOKENS).logits, theirs(TOKENS).logits)


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_builds_as_peft_builds_it_and_saves_as_a_folder_that_loads(case):
    expected = train(*CASES[case])
    model = merge()
    assert_same_model(model, expected)
    assert getattr(model, "num_labels", None) == getattr(expected, "num_labels", None)
    model.save_pretrained("merged")
    assert_same_model(type(model).from_pretrained("merged"), expected)

    base = CASES[case][1].from_pretrained("base")
    before = copy.deepcopy(base)
    assert_same_model(merge(lambda: base), expected)
    assert_same_model(base, before)
    assert base.config == before.config


def test_the_class_is_the_one_that_pefts_auto_classes_choose():
    train(*CASES["auto_mapping"])
    expected = peft.AutoPeftModel.from_pretrained("adapter", num_labels=3).merge_and_unload()
    assert_same_model(merge(), expected)


def test_a_vocabulary_gets_the_size_that_peft_takes_from_the_tokenizer():
    train("tied", LM, None, len(language.WORDS), CAUSAL)
    language.tokenizer().save_pretrained("adapter")
    expected = peft.AutoPeftModelForCausalLM.from_pretrained("adapter").merge_and_unload()
    assert_same_model(merge(), expected)


def test_a_class_from_another_package_needs_a_factory():
    train(*CASES["auto_mapping"])
    config = json.loads((path := Path("adapter/adapter_config.json")).read_text())
    config["auto_mapping"]["parent_library"] = "my_models"
    path.write_text(json.dumps(config))
    with pytest.raises(InputError, match="Add model.factory"):
        merge()


def test_a_base_that_is_loaded_here_is_not_copied(monkeypatch):
    expected = train(*CASES["plain"])
    monkeypatch.delattr(load, "cpu_copy")
    assert_same_model(merge(), expected)


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_offloaded_base_stays_offloaded_and_unchanged(wrapped):
    expected = train(*CASES["grown"])
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    device_map |= {"lm_head": "cpu", "model.layers": "disk"}
    base = LM.from_pretrained("base", device_map=device_map, offload_folder="offloaded")
    before = base(TOKENS).logits
    if wrapped:
        base = peft.get_peft_model(base, peft.LoraConfig(r=1, **CAUSAL))
    model = merge(lambda: base)
    assert model.model.layers[0].self_attn.q_proj.weight.is_meta
    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits)
    assert torch.equal((base.unload() if wrapped else base)(TOKENS).logits, before)


def test_new_rows_that_were_not_saved_are_refused():
    train(*CASES["grown and targeted"], save_embedding_layers=False)
    with pytest.raises(InputError, match="embed_tokens.weight.*left random"):
        merge()


def test_a_layer_that_neither_the_base_nor_the_adapter_has_is_refused():
    train("bert without pooler", *CASES["three labels"][1:])
    with pytest.raises(InputError, match="pooler.dense.weight.*left random"):
        merge()
