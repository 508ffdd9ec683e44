import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

BASE = "distilbert/distilbert-base-uncased"
TUNED = f"{BASE}-finetuned-sst-2-english"


def test_a_classifier_is_pulled_halfway_back_to_its_base(cli):
    done = cli("average", f"hf://{TUNED}", "--base", f"hf://{BASE}", "--scale", 0.5, "-o", "half")
    assert done.status == 0, done.err
    assert "classifier.weight" in done.err
    assert "vocab_transform.weight" in done.err

    load = AutoModelForSequenceClassification.from_pretrained
    half, report = load("half", output_loading_info=True)
    assert not any(report.values())
    base = AutoModel.from_pretrained(BASE).state_dict()
    for key, tuned in load(TUNED).state_dict().items():
        start = base[key.removeprefix("distilbert.")] if "classifier" not in key else tuned
        expected = (start.double() + tuned.double()) / 2
        assert torch.equal(half.state_dict()[key], expected.float()), key

    texts = ["A wonderful film.", "A dull and dreadful film."]
    batch = AutoTokenizer.from_pretrained("half")(texts, padding=True, return_tensors="pt")
    labels = [half.config.id2label[int(at)] for at in half(**batch).logits.argmax(1)]
    assert labels == ["POSITIVE", "NEGATIVE"]
