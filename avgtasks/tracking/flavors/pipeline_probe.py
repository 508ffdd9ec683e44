"""Trying a stored pipeline as a server would, on the CPU."""

import base64
import io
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

from avgtasks.models import huggingface
from avgtasks.models.memory import free_memory
from avgtasks.models.modules import location_of
from avgtasks.tracking.flavors.common import quiet

_SETTINGS = {
    # `mlflow.pyfunc` has no argument for the device, and would take GPU 0.
    "MLFLOW_DEFAULT_PREDICTION_DEVICE": "-1",
    "MLFLOW_HUGGINGFACE_USE_DEVICE_MAP": "false",
    # A pipeline would set this for good.
    "TOKENIZERS_PARALLELISM": "false",
}
_environment = threading.RLock()
# A text of more tokens than this is not cheap to try.
_LONGEST_PROBE = 1024


@contextmanager
def loading_on_cpu() -> Iterator[None]:
    """Have MLflow load transformers models quietly and on the CPU, whatever its settings are."""
    with _environment, quiet(), huggingface.without_progress_bars():
        before = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
        os.environ.update(_SETTINGS)
        try:
            yield
        finally:
            for name in _SETTINGS:
                del os.environ[name]
            os.environ.update(before)


def serving_problem(folder: Path, task: str | None) -> str | None:
    """Why `mlflow.pyfunc` cannot load a folder, or answer for the task if one is given."""
    try:
        with loading_on_cpu(), _without_traces(folder):
            _try(folder, task)
    except MemoryError:  # that says nothing of the model
        raise
    except Exception as error:
        problem: str | None = summary(error)
    else:
        problem = None
    free_memory()
    return problem


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"


def _try(folder: Path, task: str | None) -> None:
    model = mlflow.pyfunc.load_model(str(folder), suppress_warnings=True)
    if task is not None:
        params = {"max_new_tokens": 1} if task == "text-generation" else None
        model.predict(_inputs(task, model.get_raw_model()), params)


def _inputs(task: str, pipeline: Any) -> Any:
    if task == "image-classification":
        picture = io.BytesIO()
        import_module("PIL.Image").new("RGB", (224, 224), "gray").save(picture, "PNG")
        return [base64.b64encode(picture.getvalue()).decode()]
    if task in ("audio-classification", "automatic-speech-recognition"):
        return _one_second(pipeline.feature_extractor.sampling_rate)
    tokenizer = pipeline.tokenizer
    # From its own vocabulary, since a tokenizer may drop what it does not know.
    special = set(tokenizer.all_special_ids)
    middle = next(n for n in range(len(tokenizer) // 2, -1, -1) if n not in special)
    word = tokenizer.decode([middle])
    if task == "fill-mask":
        return [f"{word} {tokenizer.mask_token}"]
    if task != "text-generation" and tokenizer.model_max_length <= _LONGEST_PROBE:
        return [" ".join([word] * (tokenizer.model_max_length + 1))]
    return [word]


def _one_second(rate: int) -> bytes:
    """A WAV file of faint noise. Silence has no variance to normalise by."""
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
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
