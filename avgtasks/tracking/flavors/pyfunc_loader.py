"""Serves a PyTorch model that has several inputs or outputs, which MLflow's own loader cannot.

avgtasks copies this file into such a model, so it imports nothing from avgtasks.
"""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

# The file that says how the named inputs make up the model's arguments.
LAYOUT = "data/inputs.json"


def to_numpy(tensor: torch.Tensor) -> Any:
    """A tensor as an array. numpy lacks bfloat16, which becomes float32."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()


def named_outputs(output: Any, name: str = "") -> dict[str, torch.Tensor]:
    """The tensors in an output: by their keys, or as output_0, output_1 and so on."""
    if isinstance(output, torch.Tensor):
        return {name: output}
    parts: Mapping[Any, Any] = {}
    if isinstance(output, Mapping):
        parts = output
    elif dataclasses.is_dataclass(output):
        parts = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    elif hasattr(output, "_asdict"):
        parts = output._asdict()
    elif isinstance(output, tuple | list):
        parts = {at if name else f"output_{at}": part for at, part in enumerate(output)}
    named: dict[str, torch.Tensor] = {}
    for key, part in parts.items():
        named |= named_outputs(part, f"{name}.{key}" if name else str(key))
    return named


class Served:
    def __init__(self, folder: Path, device: str) -> None:
        self._layout = json.loads((folder / LAYOUT).read_text())
        self._device = device
        import mlflow.pytorch  # late, as it takes seconds where Lightning is installed

        self._model = mlflow.pytorch.load_model(str(folder), device=device)

    def get_raw_model(self) -> Any:
        return self._model

    def predict(self, data: Any, params: Any = None) -> Any:
        """Answer a dict of arrays, or one array, with the same."""
        inputs = data if isinstance(data, Mapping) else {"": data}
        args, kwargs = (self._built(self._layout[part], inputs) for part in ("args", "kwargs"))
        with torch.no_grad():
            outputs = named_outputs(self._model(*args, **kwargs))
        arrays = {name: to_numpy(tensor) for name, tensor in outputs.items()}
        return arrays.get("", arrays)

    def _built(self, node: dict[str, Any], inputs: Mapping[str, Any]) -> Any:
        if "input" in node:
            tensor = torch.from_numpy(np.array(inputs[node["input"]]))
            return tensor.to(self._device, getattr(torch, node["dtype"]))
        if "dict" in node:
            return {key: self._built(item, inputs) for key, item in node["dict"]}
        if "list" in node:
            return [self._built(item, inputs) for item in node["list"]]
        if "tuple" in node:
            return tuple(self._built(item, inputs) for item in node["tuple"])
        return node["constant"]


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> Served:
    device = (model_config or {}).get("device") or os.environ.get(
        "MLFLOW_DEFAULT_PREDICTION_DEVICE"
    )
    return Served(Path(path), device or ("cuda" if torch.cuda.is_available() else "cpu"))
