"""The task of a transformers model, and the tokenizer or processor that its pipeline needs."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from avgtasks.models import huggingface

# By transformers' own tables first: Wav2Vec2ForSequenceClassification takes sound, not text.
_TABLES = {
    "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES": "audio-classification",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES": "image-classification",
    "MODEL_FOR_CTC_MAPPING_NAMES": "automatic-speech-recognition",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES": "automatic-speech-recognition",
}
_ENDINGS = {
    "text-generation": ("ForCausalLM", "LMHeadModel"),
    "text-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "fill-mask": ("ForMaskedLM",),
}
_NEEDS = {
    "image-classification": ["image_processor"],
    "audio-classification": ["feature_extractor"],
    "automatic-speech-recognition": ["tokenizer", "feature_extractor"],
}
_AUTO_CLASSES = {
    "tokenizer": "AutoTokenizer",
    "feature_extractor": "AutoFeatureExtractor",
    "image_processor": "AutoImageProcessor",
}


def task_of(architecture: str) -> str | None:
    """The task under which MLflow can serve a class of transformers, if there is one."""
    tables = import_module("transformers.models.auto.modeling_auto")
    for table, task in _TABLES.items():
        for names in getattr(tables, table).values():
            if architecture in ([names] if isinstance(names, str) else names):
                return task
    return next((task for task, ends in _ENDINGS.items() if architecture.endswith(ends)), None)


def needed_by(task: str) -> list[str]:
    return _NEEDS.get(task, ["tokenizer"])


def saved_in(source: Path, task: str | None) -> list[str]:
    """The components of which a checkpoint's folder has the files."""
    found = ["tokenizer"] if (source / "tokenizer_config.json").exists() else []
    # A processor saves its parts within one file, and a part alone saves a file of its own.
    nested, alone = (
        _read(source / f"{kind}_config.json") for kind in ("processor", "preprocessor")
    )
    is_image = "image_processor_type" in alone or task == "image-classification"
    if "image_processor" in nested or (alone and is_image):
        found.append("image_processor")
    if nested.keys() & {"feature_extractor", "audio_processor"} or (alone and not is_image):
        found.append("feature_extractor")
    return found


def load_component(name: str, source: Path) -> Any:
    auto = getattr(huggingface.library("transformers"), _AUTO_CLASSES[name])
    return auto.from_pretrained(source, trust_remote_code=False)


def longest_input(model_folder: Path, architecture: str) -> int | None:
    """How many tokens a model has positions for, or None if its config sets no limit."""
    kind = getattr(huggingface.library("transformers"), architecture)
    config = kind.config_class.from_pretrained(model_folder)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < 1:
        return None
    with torch.device("meta"):
        layers = kind(config).named_modules()
    for name, layer in layers:
        # RoBERTa and its kin count positions from after the padding token's.
        is_table = name.endswith("position_embeddings") and isinstance(layer, nn.Embedding)
        if is_table and layer.padding_idx is not None:
            return min(positions, int(layer.num_embeddings - layer.padding_idx - 1))
    return positions


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}
