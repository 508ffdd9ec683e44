import base64
import io
import json
import os
import sys
import wave
from pathlib import Path

import mlflow
import numpy as np
import pytest
import requests
import torch
import transformers as hf
from PIL import Image
from support import language, servers
from tokenizers import Tokenizer, models, pre_tokenizers

from avgtasks.tracking.flavors.transformers import describe, is_servable, load

pytestmark = pytest.mark.filterwarnings("ignore")
CPU, FOLDER, LONG = torch.device("cpu"), Path("version"), "w3 w4 " * 100
LAYERS = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
LAYERS |= {"num_hidden_layers": 1, "initializer_range": 0.5}
TEXT = LAYERS | {"vocab_size": 21, "max_position_embeddings": 16}
SOUND = LAYERS | {"conv_dim": [4], "conv_stride": [40], "conv_kernel": [40], "vocab_size": 6}
SOUND |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}


@pytest.fixture(autouse=True)
def offline_and_seeded(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)


def tokenizer(**options):
    vocabulary = {word: number for number, word in enumerate([*language.WORDS, "MASK"])}
    words = Tokenizer(models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "w19", "mask_token": "MASK"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, **special | options)


def described(model, *parts):
    for saved in (model.eval(), *parts):
        saved.save_pretrained(FOLDER / "model")
    return describe(FOLDER.absolute(), type(model).__name__, None)


def served(model, *parts):
    assert described(model, *parts) == []
    return mlflow.pyfunc.load_model(str(FOLDER))


def classifier(kind=hf.BertForSequenceClassification):
    return kind(kind.config_class(num_labels=3, **TEXT))


def ranking(logits, top_k):
    scores, labels = logits.softmax(-1).topk(top_k)
    return [
        {"input": row, "label": f"LABEL_{label}", "score": pytest.approx(score, abs=1e-5)}
        for row in range(len(logits))
        for label, score in zip(labels[row].tolist(), scores[row].tolist(), strict=True)
    ]


def text_logits(model, texts, longest=16):
    rows = [tokenizer()(text, return_tensors="pt").input_ids[:, :longest] for text in texts]
    return torch.cat([model(row).logits for row in rows])


@pytest.mark.parametrize(
    ("kind", "limit", "longest"),
    [
        (hf.BertForSequenceClassification, {}, 16),
        (hf.BertForSequenceClassification, {"model_max_length": 9}, 9),
        (hf.RobertaForSequenceClassification, {"model_max_length": 512}, 14),
    ],
)
def test_a_text_classifier_truncates_and_takes_top_k(kind, limit, longest):
    model = classifier(kind)
    pyfunc = served(model, tokenizer(**limit))
    for given in (LONG, ["42"], ["w5", LONG, "{w2"]):
        logits = text_logits(model, [given] if isinstance(given, str) else given, longest)
        best = [{"label": row["label"], "score": row["score"]} for row in ranking(logits, 1)]
        assert pyfunc.predict(given).to_dict("records") == best
        for top_k in (1, 2, 9):
            answer = pyfunc.predict(given, {"top_k": top_k})
            assert answer.to_dict("records") == ranking(logits, min(top_k, 3))
    pair = json.dumps({"text": "w2", "text_pair": "w3"})
    assert pyfunc.predict([pair]).equals(pyfunc.predict(["[['w2', 'w3']]"]))
    assert not pyfunc.predict([pair]).equals(pyfunc.predict(["w2"]))
    with pytest.raises(mlflow.MlflowException, match="1 or more"):
        pyfunc.predict("w2", {"top_k": 0})


def test_a_server_answers_without_avgtasks():
    model, texts = classifier(), ["w5", LONG]
    assert described(model, tokenizer()) == []
    Path("hidden").mkdir()
    Path("hidden/avgtasks.py").write_text("raise ImportError('not on a server')")
    port = servers.free_port()
    command = [servers.BIN / "mlflow", "models", "serve", "-m", FOLDER.absolute()]
    command += ["--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    server = servers.Server(command, "server", PYTHONPATH=os.path.abspath("hidden"))
    server.url = f"http://127.0.0.1:{port}"

    def ask(**body):
        reply = requests.post(f"{server.url}/invocations", json=body, timeout=60)
        assert reply.ok, reply.text
        return reply.json()["predictions"]

    with server:
        assert [set(row) for row in ask(inputs=texts)] == [{"label", "score"}] * 2
        for some in (texts, texts[1:]):
            assert ask(inputs=some, params={"top_k": 2}) == ranking(text_logits(model, some), 2)


def test_a_token_classifier_truncates_and_may_find_nothing():
    model = classifier(hf.BertForTokenClassification)
    pyfunc = served(model, tokenizer())
    assert [len(tags.split(",")) for tags in pyfunc.predict(["w2 w3", LONG])] == [2, 16]
    pyfunc.get_raw_model().model.config.id2label = dict.fromkeys(range(3), "O")
    assert pyfunc.predict("w2") == [""]


def test_fill_mask_refuses_a_text_that_truncation_could_rob_of_its_mask():
    pyfunc = served(hf.BertForMaskedLM(hf.BertConfig(**TEXT)), tokenizer())
    assert len(pyfunc.predict(["w2 MASK", "MASK w3"])) == 2
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        pyfunc.predict(f"{LONG} MASK")


def test_text_generation_keeps_its_params():
    (text,) = served(language.gpt2(), language.tokenizer()).predict("w1 w2", {"max_new_tokens": 3})
    assert text.count("w") == 5


def sound(seed):
    samples, file = np.random.default_rng(seed).integers(-9000, 9000, 1600, np.int16), io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue(), samples.astype(np.float32) / 32768


def wav2vec2():
    Path("vocab.json").write_text(json.dumps({c: n for n, c in enumerate(["<pad>", *"|abcd"])}))
    letters = hf.Wav2Vec2CTCTokenizer("vocab.json")
    processor = hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), letters)
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SOUND)), processor


def whisper():
    sizes = {"d_model": 8, "vocab_size": 8, "max_source_positions": 50, "num_mel_bins": 8}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = hf.WhisperConfig(begin_suppress_tokens=None, **sizes, **ids)
    letters = hf.WhisperTokenizer({c: n for n, c in enumerate(["<|endoftext|>", *"abcdefg"])}, [])
    extractor = hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    return hf.WhisperForConditionalGeneration(config), hf.WhisperProcessor(extractor, letters)


@pytest.mark.parametrize("make", [wav2vec2, whisper])
def test_speech_models_that_save_a_processor_answer(make):
    pyfunc = served(*make())
    assert (FOLDER / "model/processor_config.json").exists()
    file, samples = sound(0)
    expected = mlflow.transformers.load_model(str(FOLDER), device="cpu")(samples)["text"]
    assert pyfunc.predict(file) == pyfunc.predict(base64.b64encode(file)) == [expected.strip()]


def test_an_audio_classifier_takes_top_k():
    model = hf.Wav2Vec2ForSequenceClassification(hf.Wav2Vec2Config(num_labels=3, **SOUND))
    pyfunc = served(model, extractor := hf.Wav2Vec2FeatureExtractor())
    files, samples = zip(sound(0), sound(1), strict=True)
    logits = model(**extractor(list(samples), sampling_rate=16000, return_tensors="pt")).logits
    assert len(pyfunc.predict(files[0])) == 3
    for count in (1, 2):
        answer = pyfunc.predict(list(files[:count]), {"top_k": 2})
        assert answer.to_dict("records") == ranking(logits[:count], 2)


def test_an_image_classifier_takes_top_k():
    config = hf.ViTConfig(image_size=8, patch_size=4, num_labels=3, **LAYERS)
    model, processor = hf.ViTForImageClassification(config), hf.ViTImageProcessor(size=8)
    pyfunc = served(model, processor)
    picture, file = Image.new("RGB", (9, 9), "red"), io.BytesIO()
    picture.save(file, "PNG")
    logits = model(**processor([picture] * 2, return_tensors="pt")).logits
    for count in (1, 2):
        answer = pyfunc.predict([base64.b64encode(file.getvalue()).decode()] * count, {"top_k": 2})
        assert answer.to_dict("records") == ranking(logits[:count], 2)
    assert "pillow==" in (FOLDER / "requirements.txt").read_text()


UNSERVABLE = {
    "has no tokenizer": lambda: [classifier()],
    "has no feature extractor": lambda: [wav2vec2()[0], wav2vec2()[1].tokenizer],
    "no task for BertModel": lambda: [hf.BertModel(hf.BertConfig(**TEXT)), tokenizer()],
    "mask_token": lambda: [hf.BertForMaskedLM(hf.BertConfig(**TEXT)), language.tokenizer()],
    "IndexError": lambda: [
        hf.BertForSequenceClassification(hf.BertConfig(**TEXT | {"vocab_size": 2})),
        tokenizer(),
    ],
}


@pytest.mark.parametrize("cause", UNSERVABLE)
def test_a_version_that_cannot_answer_says_why_and_still_loads(cause):
    model, *parts = UNSERVABLE[cause]()
    (notice,) = described(model, *parts)
    assert cause in notice
    assert list(mlflow.models.Model.load(FOLDER).flavors) == ["transformers"]
    assert not is_servable(FOLDER)
    torch.testing.assert_close(load(FOLDER, CPU).state_dict(), model.state_dict())


def test_is_servable_loads_the_pipeline_and_leaves_no_trace():
    paths, environment = list(sys.path), dict(os.environ)
    described(classifier(), tokenizer())
    assert is_servable(FOLDER)
    assert (sys.path, dict(os.environ)) == (paths, environment)
    assert not list(FOLDER.rglob("__pycache__"))
    (FOLDER / "components/tokenizer/tokenizer.json").write_text("{")
    assert not is_servable(FOLDER)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_folder_from_mlflows_own_writer_loads_without_touching_a_gpu(adapted, monkeypatch):
    language.gpt2().save_pretrained("base")
    model = hf.GPT2LMHeadModel.from_pretrained("base")
    if adapted:
        model = language.with_adapter(model, init_lora_weights=False).eval()
    pipeline = hf.pipeline("text-generation", model, tokenizer=language.tokenizer(), device="cpu")
    options = {"base_model_path": os.path.abspath("base")} if adapted else {}
    mlflow.transformers.save_model(pipeline, FOLDER, pip_requirements=[], **options)
    monkeypatch.setattr(mlflow.transformers, "is_gpu_available", lambda: pytest.fail("a GPU"))
    monkeypatch.setenv("MLFLOW_HUGGINGFACE_USE_DEVICE_MAP", "true")
    assert language.loss(load(FOLDER, CPU, "auto")) == pytest.approx(language.loss(model))
    assert all(parameter.is_meta for parameter in load(FOLDER, torch.device("meta")).parameters())
    assert is_servable(FOLDER)
