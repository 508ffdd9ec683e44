"""Serves a transformers pipeline as MLflow does, and fills the gaps in that.

This file is copied into model folders, where MLflow imports it. It must not import avgtasks.
"""

import ast
import base64
import io
import wave
from typing import Any

import mlflow.transformers
import numpy as np
import pandas as pd  # type: ignore[import-untyped, unused-ignore]
from mlflow.exceptions import MlflowException


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> "ServedPipeline":
    return ServedPipeline(mlflow.transformers._load_pyfunc(path, model_config))


class ServedPipeline:
    """MLflow's wrapper of a pipeline, with truncation, `top_k`, and WAV files without ffmpeg."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self.pipeline = wrapper, wrapper.pipeline

    def get_raw_model(self) -> Any:
        return self.pipeline

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """Answer for the one column of a DataFrame, which the signature makes of any input.

        With `top_k`, the answer has a row for each of the best labels of each input, best first.
        Its column `input` is the position of the input.
        """
        task, inputs = self.pipeline.task, list(data.iloc[:, 0])
        top_k = (params or {}).get("top_k")
        if top_k is not None and top_k < 1:
            raise MlflowException.invalid_parameter_value(f"top_k is {top_k}. Give 1 or more.")
        options = {} if top_k is None else {"top_k": int(top_k)}

        if task == "token-classification":  # MLflow fails on a text without entities
            return [",".join(token["entity"] for token in found) for found in self.pipeline(inputs)]
        if task == "text-classification":  # MLflow takes a text such as "42" for a number
            texts = [_text_or_pair(text) for text in inputs]
            answer = pd.DataFrame(self.pipeline(texts, truncation=True, **options))
        else:
            if task != "image-classification":
                rate = self.pipeline.feature_extractor.sampling_rate
                inputs = [_samples_or_file(sound, rate) for sound in inputs]
            answer = self._wrapper.predict([{0: item} for item in inputs], options)
        if top_k is None:
            return answer
        # MLflow gives a row for each label of a single sound, and else a row for each input.
        ranked = [answer.to_dict("records")] if "label" in answer else answer.to_numpy()
        return pd.DataFrame(
            {"input": position, "label": entry["label"], "score": entry["score"]}
            for position, entries in enumerate(ranked)
            for entry in entries
        )


def _text_or_pair(text: str) -> Any:
    """A text as it is, unless it spells out a pair of texts in one of MLflow's two ways."""
    if not text.lstrip().startswith(("{", "[[")):
        return text
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return text
    match value:
        case {"text": str(first), "text_pair": str(second)} | [[str(first), str(second)]]:
            return {"text": first, "text_pair": second}
        case {"text": str(only)} if len(value) == 1:
            return only
    return text


def _samples_or_file(sound: bytes, rate: int) -> Any:
    """The samples of a 16-bit mono WAV at the model's rate. Any other file is left to ffmpeg."""
    content = base64.b64decode(sound) if sound.startswith(b"UklGR") else sound  # "RIFF"
    try:
        with wave.open(io.BytesIO(content)) as file:
            if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, rate):
                return sound
            frames = file.readframes(file.getnframes())
    except (wave.Error, EOFError):
        return sound
    # A WAV that was written as a stream may claim to be empty.
    return np.frombuffer(frames, np.int16).astype(np.float32) / 2**15 if frames else sound
