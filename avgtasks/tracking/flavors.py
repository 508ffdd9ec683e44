"""Writing a result as an MLflow model folder, and loading one through its own flavor."""

import importlib.metadata
import logging
import os
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlflow.pyfunc
import mlflow.pytorch
import torch
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.utils.environment import _mlflow_conda_env, _PythonEnv
from torch import nn

from avgtasks.errors import InputError
from avgtasks.models.modules import PrivateModules

WEIGHTS_ONLY, PT2, PICKLE, TRANSFORMERS = "weights-only", "pt2", "pickle", "transformers"
_TASKS = {
    "text-generation": ("ForCausalLM", "LMHeadModel"),
    "text-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "fill-mask": ("ForMaskedLM",),
    "image-classification": ("ForImageClassification",),
    "audio-classification": ("ForAudioClassification",),
    "automatic-speech-recognition": ("ForCTC", "WhisperForConditionalGeneration"),
}
_GENERATION = ParamSchema(
    [
        ParamSpec("max_new_tokens", "long", 64),
        ParamSpec("do_sample", "boolean", False),
        ParamSpec("temperature", "double", 1.0),
    ]
)
_LOAD_IN_CHILD = "import sys, mlflow.pytorch; mlflow.pytorch.load_model(sys.argv[1])"


def requirements(packages: Iterable[str]) -> list[str]:
    """MLflow's own inference is slow, and pins local builds such as `+cpu` that no index has."""
    names = sorted({"mlflow", "numpy", "torch", *packages})
    return [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in names]


@contextmanager
def _quiet() -> Iterator[None]:
    """Their advice is about choices that were made here, and the report says what matters."""
    levels = {log: log.level for log in map(logging.getLogger, ("mlflow", "torch._export"))}
    try:
        for log in levels:
            log.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)


def describe_weights(folder: Path, name: str) -> None:
    note = "Weights only, with no model around them. Read them with avgtasks.load_weights."
    Model().add_flavor("avgtasks", weights=name, note=note).save(folder / "MLmodel")


def _schema(tensors: Sequence[torch.Tensor]) -> Schema:
    names = [None] if len(tensors) == 1 else [f"input_{i}" for i in range(len(tensors))]
    return Schema(
        [
            TensorSpec(t.numpy().dtype, (-1, *t.shape[1:]) if t.shape else (), name)
            for t, name in zip(tensors, names, strict=True)
        ]
    )


def signature_of(inputs: Sequence[torch.Tensor], output: Any) -> ModelSignature | None:
    """None where numpy has no such dtype."""
    try:
        outputs = _schema([output]) if isinstance(output, torch.Tensor) else None
        return ModelSignature(_schema(inputs), outputs)
    except TypeError:
        return None


def stored_signature(folder: Path) -> ModelSignature | None:
    signature: ModelSignature | None = Model.load(folder).signature
    return signature


def save_pt2(
    folder: Path, model: nn.Module, inputs: Sequence[torch.Tensor], signature: ModelSignature | None
) -> None:
    arrays = tuple(tensor.numpy() for tensor in inputs)  # a Tensor example gets no pyfunc flavor
    with _quiet():
        mlflow.pytorch.save_model(
            model,
            folder,
            serialization_format="pt2",
            input_example=arrays[0] if len(arrays) == 1 else arrays,
            signature=signature,
            pip_requirements=requirements(()),
        )


def save_pickle(
    folder: Path,
    model: nn.Module,
    signature: ModelSignature | None,
    code: Sequence[Path],
    packages: Iterable[str],
) -> None:
    with _quiet():
        mlflow.pytorch.save_model(
            model,
            folder,
            serialization_format="pickle",
            signature=signature,
            code_paths=[str(path) for path in code] or None,
            pip_requirements=requirements(["cloudpickle", *packages]),
        )


def check_loads_elsewhere(folder: Path, hidden: Path | None) -> None:
    """Load a pickle in a fresh process that cannot import the recipe's folder."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    visible = [
        path for path in paths if path and Path(path).resolve() != (hidden and hidden.resolve())
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(visible),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    command = [sys.executable, "-P", "-c", _LOAD_IN_CHILD, str(folder)]
    child = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if child.returncode:
        cause = (child.stderr.strip().splitlines() or ["no message"])[-1]
        raise InputError(
            f"The model can be neither exported nor loaded from a pickle elsewhere ({cause}). "
            "Define it in a module beside the recipe, and import that by an import statement."
        )


def describe_transformers(folder: Path, architecture: str, components: dict[str, Any]) -> bool:
    """Complete a folder that has `model/`. Returns whether it can be served.

    MLflow's own writer needs a tokenizer, asks the hub for a model card and copies the weights.
    """
    import transformers
    from mlflow.transformers.signature import infer_or_get_default_signature

    task = next((t for t, ends in _TASKS.items() if architecture.endswith(ends)), None)
    implementation = transformers.pipelines.check_task(task or "feature-extraction")[1]["impl"]
    flavor = {
        "task": task or "feature-extraction",
        "instance_type": str(getattr(implementation, "__name__", implementation)).rpartition(".")[
            2
        ],
        "pipeline_model_type": architecture,
        "source_model_name": "",
        "model_binary": "model",
        "components": list(components),
        "transformers_version": transformers.__version__,
    }
    for name, component in components.items():
        component.save_pretrained(folder / "components" / name)
        flavor[f"{name}_type"] = type(component).__name__
    model = Model().add_flavor(TRANSFORMERS, **flavor)
    if servable := bool(task and components):
        with _quiet():
            model.signature = infer_or_get_default_signature(SimpleNamespace(task=task))
        if task == "text-generation":  # a served model ignores parameters that this does not name
            model.signature = ModelSignature(
                model.signature.inputs, model.signature.outputs, _GENERATION
            )
        mlflow.pyfunc.add_to_model(
            model, "mlflow.transformers", conda_env="conda.yaml", python_env="python_env.yaml"
        )
    model.save(folder / "MLmodel")
    pinned = requirements(["transformers"])
    (folder / "requirements.txt").write_text("\n".join(pinned))
    _mlflow_conda_env(folder / "conda.yaml", additional_pip_deps=pinned, install_mlflow=False)
    _PythonEnv.current().to_yaml(folder / "python_env.yaml")
    return servable


def load(folder: Path, device: torch.device) -> nn.Module | None:
    """A model through its own flavor, or None if it has none. This trusts the folder."""
    flavors = Model.load(folder).flavors
    if TRANSFORMERS in flavors:
        from mlflow.transformers import load_model

        with _quiet():
            model: nn.Module = load_model(str(folder), return_type="components")["model"]
        return model.to(device)
    if "pytorch" not in flavors:
        return None
    # A pickle must get the classes that it was saved with, not today's of the same names.
    code = folder / (flavors["pytorch"].get("code") or "code")
    named = [path.stem for path in code.glob("*")]
    with _quiet(), PrivateModules(code, named, share=False).in_place() if named else nullcontext():
        model = mlflow.pytorch.load_model(str(folder), map_location="cpu")
    # An exported graph stays on the device that it was exported on.
    return model if isinstance(model, torch.fx.GraphModule) else model.to(device)
