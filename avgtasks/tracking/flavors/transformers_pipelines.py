"""A transformers model's pipeline: its task, the components it needs, and whether it serves.

A pipeline is tried as a server would try it, but on the CPU.
"""

import base64
import io
import json
import os
import sys
import threading
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
import torch
from torch import nn

from avgtasks.models import huggingface
from avgtasks.models.isolated_imports import location_of
from avgtasks.models.running import free_memory
from avgtasks.models.transformers_private import audio_or_image_task
from avgtasks.tracking.flavors.common import quiet

# How the names of the classes for each task on text end.
_ENDINGS = {
    "text-generation": ("ForCausalLM", "LMHeadModel"),
    "text-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "fill-mask": ("ForMaskedLM",),
}
# The components of each pipeline that needs anything but a tokenizer alone.
_COMPONENTS_OF_TASK = {
    "image-classification": ["image_processor"],
    "audio-classification": ["feature_extractor"],
    "automatic-speech-recognition": ["tokenizer", "feature_extractor"],
}
_AUTO_CLASSES = {
    "tokenizer": "AutoTokenizer",
    "feature_extractor": "AutoFeatureExtractor",
    "image_processor": "AutoImageProcessor",
}
_CPU_ENVIRONMENT = {
    # `mlflow.pyfunc` has no argument for the device, and would take GPU 0.
    "MLFLOW_DEFAULT_PREDICTION_DEVICE": "-1",
    "MLFLOW_HUGGINGFACE_USE_DEVICE_MAP": "false",
    # A pipeline would set this for good.
    "TOKENIZERS_PARALLELISM": "false",
}
_environment_lock = threading.RLock()
# A text of more tokens than this is not cheap to try.
_LONGEST_PROBE = 1024
_ERROR_CHARACTERS = 300


def task_of(architecture: str) -> str | None:
    """Return the task under which MLflow can serve a class of transformers, if there is one."""
    # This comes first, since Wav2Vec2ForSequenceClassification takes sound and not text.
    if task := audio_or_image_task(architecture):
        return task
    return next((task for task, ends in _ENDINGS.items() if architecture.endswith(ends)), None)


def needed_by(task: str) -> list[str]:
    """Return the components that a task's pipeline needs."""
    return _COMPONENTS_OF_TASK.get(task, ["tokenizer"])


def saved_in(source: Path, task: str | None) -> list[str]:
    """Return the components of which a checkpoint's folder has the files."""
    found = ["tokenizer"] if (source / "tokenizer_config.json").exists() else []
    # A processor saves its parts within one file, and a part alone saves a file of its own.
    nested = _read_json(source / "processor_config.json")
    alone = _read_json(source / "preprocessor_config.json")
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
    """Return how many tokens a model has positions for, or None if its config sets no limit."""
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


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}


@contextmanager
def loading_on_cpu() -> Iterator[None]:
    """Have MLflow load transformers models quietly and on the CPU, whatever its settings are."""
    with _environment_lock, quiet(), huggingface.without_progress_bars():
        before = {name: os.environ[name] for name in _CPU_ENVIRONMENT if name in os.environ}
        os.environ.update(_CPU_ENVIRONMENT)
        try:
            yield
        finally:
            for name in _CPU_ENVIRONMENT:
                del os.environ[name]
            os.environ.update(before)


def serving_problem(folder: Path, task: str | None) -> str | None:
    """Return why `mlflow.pyfunc` cannot load a folder, or None if it can.

    If a task is given, the model must also answer a request.
    """
    try:
        with loading_on_cpu(), _without_traces(folder):
            _load_and_predict(folder, task)
    except MemoryError:  # that says nothing of the model
        raise
    except Exception as error:
        problem: str | None = error_summary(error)
    else:
        problem = None
    free_memory()
    return problem


def error_summary(error: Exception) -> str:
    """Return an error's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_ERROR_CHARACTERS].rstrip('.')}"


def _load_and_predict(folder: Path, task: str | None) -> None:
    model = mlflow.pyfunc.load_model(str(folder), suppress_warnings=True)
    if task is not None:
        params = {"max_new_tokens": 1} if task == "text-generation" else None
        model.predict(_sample_request(task, model.get_raw_model()), params)


def _sample_request(task: str, pipeline: Any) -> Any:
    """Return a small input of the kind that a task takes."""
    if task == "image-classification":
        picture = io.BytesIO()
        import_module("PIL.Image").new("RGB", (224, 224), "gray").save(picture, "PNG")
        return [base64.b64encode(picture.getvalue()).decode()]
    if task in ("audio-classification", "automatic-speech-recognition"):
        return _one_second_of_noise(pipeline.feature_extractor.sampling_rate)
    tokenizer = pipeline.tokenizer
    # From its own vocabulary, since a tokenizer may drop what it does not know.
    special = set(tokenizer.all_special_ids)
    middle = next(n for n in range(len(tokenizer) // 2, -1, -1) if n not in special)
    word = tokenizer.decode([middle])
    if task == "llm/v1/chat":
        return {"messages": [{"role": "user", "content": word}], "max_tokens": 1}
    if task == "llm/v1/completions":
        return {"prompt": word, "max_tokens": 1}
    if task == "fill-mask":
        return [f"{word} {tokenizer.mask_token}"]
    if task != "text-generation" and tokenizer.model_max_length <= _LONGEST_PROBE:
        # One token too many, which the served model must truncate.
        return [" ".join([word] * (tokenizer.model_max_length + 1))]
    return [word]


def _one_second_of_noise(rate: int) -> bytes:
    """Return a WAV file of faint noise. Silence has no variance to normalise by."""
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))  # mono, 16 bits, not compressed
        file.writeframes(np.random.default_rng(0).integers(-99, 99, rate, np.int16).tobytes())
    return sound.getvalue()


@contextmanager
def _without_traces(folder: Path) -> Iterator[None]:
    """Leave no bytecode in the folder, and none of the folder's code in this process."""
    code, writes_no_bytecode = (folder / "code").absolute(), sys.dont_write_bytecode
    known = set(sys.modules)
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_no_bytecode
        sys.path[:] = [path for path in sys.path if not Path(path).absolute().is_relative_to(code)]
        for name in sys.modules.keys() - known:
            if (place := location_of(sys.modules[name])) and place.is_relative_to(code):
                del sys.modules[name]
