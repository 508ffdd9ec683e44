import copy
import json
from pathlib import Path

import pytest
import torch
from support.merges import assert_rounded, family, merged, planned, written
from support.tensors import save_all

from avgtasks.engine import outputs
from avgtasks.errors import InputError, MismatchError

transformers = pytest.importorskip("transformers")
BERT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}


def bert(kind, **settings):
    config = transformers.BertConfig(**BERT | {"vocab_size": 30} | settings)
    return getattr(transformers, f"Bert{kind}")(config)


def shifted(model):
    """A fine-tune in which every weight has grown by 1."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1
    return model


def assert_halfway(result, tuned, new=()):
    for name, value in tuned.items():
        expected = value.double() - (0 if name.startswith(tuple(new)) else 0.5)
        torch.testing.assert_close(result[name].double(), expected, atol=1e-6, rtol=0, msg=name)


@pytest.mark.parametrize(
    ("start", "end", "new", "dropped"),
    [
        ("Model", "ForSequenceClassification", ["classifier"], None),
        ("ForPreTraining", "Model", [], "cls.predictions"),
        ("ForMaskedLM", "ForSequenceClassification", ["classifier", "bert.pooler"], "cls."),
        ("ForPreTraining", "ForMaskedLM", [], "cls.seq_relationship"),
        ("ForSequenceClassification", "ForSequenceClassification", ["classifier"], None),
    ],
)
def test_transformers_classes(start, end, new, dropped):
    bert(start, num_labels=5).save_pretrained("base")
    kind = getattr(transformers, f"Bert{end}")
    tuned = shifted(kind.from_pretrained("base", num_labels=3, ignore_mismatched_sizes=True))
    tuned.save_pretrained("tuned")
    plan = planned(["tuned"], "base", scale=0.5)
    assert_halfway(kind.from_pretrained(written(plan, "out")).state_dict(), tuned.state_dict(), new)
    notices = "\n".join(plan.notices)
    assert len(plan.notices) == bool(new) + bool(dropped)
    assert all(name in notices for name in [*new, dropped or ""])


@pytest.mark.parametrize("section", [None, "state_dict", "net"])
def test_a_lightning_file_and_a_bare_base_with_old_names(section):
    model = bert("ForMaskedLM")
    old = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value.clone()
        for key, value in model.state_dict().items()
        if "decoder" not in key
    }
    torch.save(old | {"bert.embeddings.position_ids": torch.arange(5)}, "base.bin")
    tuned = shifted(model).state_dict()
    torch.save({"state_dict": {f"net.{k}": v for k, v in tuned.items()}, "epoch": 3}, "a.ckpt")
    plan = planned(["a.ckpt"], "base.bin", scale=0.5, options={"section": section})
    result = torch.load(written(plan, "out.ckpt"))["state_dict"]
    assert_halfway({k.removeprefix("net."): v for k, v in result.items()}, tuned)
    assert plan.notices == []


@pytest.mark.parametrize("ties", [True, False])
def test_a_head_that_only_the_fine_tune_stores(ties):
    config = transformers.GPT2Config(
        n_embd=8, n_layer=1, n_head=2, vocab_size=30, tie_word_embeddings=ties
    )
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.save_pretrained("base")
    tuned = {key: value.clone() for key, value in shifted(model).state_dict().items()}
    tuned["lm_head.weight"] += 2
    result = merged([tuned], "base", scale=0.5)
    expected = tuned.pop("lm_head.weight") - (1.5 if ties else 0)
    torch.testing.assert_close(result["lm_head.weight"], expected)
    assert_halfway(result, tuned)


def test_each_side_keeps_another_name_of_a_tied_weight():
    (tuned,), base = family({"embed.weight": (9, 4), "fc.weight": (4, 4)}, count=1)
    expected = (tuned["embed.weight"].double() + base["embed.weight"]) / 2
    tuned["head.weight"] = tuned.pop("embed.weight")
    assert_rounded(merged([tuned], base, scale=0.5)["head.weight"], expected)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_weight_norm_old_and_new():
    base = torch.nn.Sequential(torch.nn.utils.weight_norm(torch.nn.Linear(3, 4))).state_dict()
    model = torch.nn.Sequential(torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 4)))
    model.load_state_dict(copy.deepcopy(base))
    tuned = shifted(model).state_dict()
    assert_halfway(merged([tuned], base, scale=0.5), tuned)


def test_copies_of_a_model_on_either_side():
    _, base = family({"a.weight": (3, 3), "b.weight": (3, 3)})
    tuned = {key: value + 1 for key, value in base.items()}
    torch.save({"model": tuned, "model_ema": copy.deepcopy(tuned)}, "both.pt")
    result = torch.load(written(planned(["both.pt"], base, scale=0.5), "out.pt"))
    assert_halfway(result["model"], tuned)
    assert_halfway(result["model_ema"], tuned)

    torch.save({"model": tuned, "model_ema": base}, "base.pt")
    with pytest.raises(MismatchError, match="fit both 'model' and 'model_ema'.*--section"):
        planned([tuned], "base.pt", scale=0.5)
    assert_halfway(merged([tuned], "base.pt", scale=0.5, options={"section": "model_ema"}), tuned)


def test_trees_of_parts():
    _, unet = family({"in.weight": (3, 3), "mid.weight": (3, 3)})
    _, vae = family({"in.weight": (2, 2), "up.weight": (2, 2)})
    for name, part in {"unet": unet, "vae": vae}.items():
        save_all([part, {k: v + 1 for k, v in part.items()}], f"v{{}}/{name}/weights.safetensors")
    written(planned(["v1"], "v0", scale=0.5), "out")
    for name in ("unet", "vae"):
        tuned = merged([f"v1/{name}"], None)
        assert_halfway(merged([f"out/{name}"], None), tuned)
        assert_halfway(merged([f"v1/{name}"], "v0", scale=0.5), tuned)


@pytest.mark.parametrize("keys", ["strict", "common"])
@pytest.mark.parametrize("size", [29, 32])
def test_other_sizes_of_vocabulary_are_refused(size, keys):
    base, tuned = bert("Model").state_dict(), bert("ForMaskedLM", vocab_size=size).state_dict()
    message = rf"vocabularies differ: 'bert.embeddings.word_emb.*\({size}, 8\) in input 0.*the base"
    with pytest.raises(MismatchError, match=message):
        planned([tuned], base, options={"keys": keys})


def test_other_tokens_are_refused_and_other_labels_are_not():
    for name, labels in {"base": "a\nb", "tuned": "yes\nno"}.items():
        bert("Model").save_pretrained(name)
        Path(name, "vocab.json").write_text(json.dumps({"x": 0, "y": 1}))
        Path(name, "labels.txt").write_text(labels)
    outputs.dry_run(planned(["tuned"], "base", "ties"))
    Path("tuned/vocab.json").write_text(json.dumps({"y": 0, "x": 1}))
    with pytest.raises(MismatchError, match="vocab.json of tuned, id 0 is 'y'.*word_embeddings"):
        planned(["tuned"], "base", "ties")


def test_a_wrong_base_is_refused():
    tuned = bert("Model").state_dict()
    with pytest.raises(MismatchError, match=r"intermediate.dense.weight' is float32 \(12, 8\)"):
        planned([tuned], bert("Model", intermediate_size=16).state_dict())
    with pytest.raises(MismatchError, match="matches 0 of the 39 weights"):
        planned([tuned], {"conv.weight": torch.zeros(8, 8), "conv.bias": torch.zeros(8)})
    with pytest.raises(InputError, match="quantised"):
        planned([tuned], tuned | {"fc.qweight": torch.zeros(2)})
    with pytest.raises(MismatchError, match="'encoder.weight' is"):
        planned([{"encoder.weight": torch.zeros(5, 2)}], {"encoder.weight": torch.zeros(4, 2)})


def test_new_tensors_get_the_plain_mean_whatever_the_weights():
    inputs, base = family({"0.weight": (4, 4), "2.weight": (3, 4), "2.bias": (3,)}, count=2)
    base |= {"2.weight": torch.zeros(7, 4), "2.bias": torch.zeros(7)}
    result = merged(inputs, base, "task_arithmetic", weights=[1, -1], scale=3)
    assert_rounded(result["2.bias"], (inputs[0]["2.bias"].double() + inputs[1]["2.bias"]) / 2)
