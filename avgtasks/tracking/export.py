"""Turning a result into the MLflow model folder that suits it, and proving that it loads."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from avgtasks import storage
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError
from avgtasks.formats import pt2
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.layout import open_checkpoint
from avgtasks.models import batches, huggingface
from avgtasks.models.build import ModelSpec
from avgtasks.models.exported import load_exported
from avgtasks.models.imports import bundle
from avgtasks.models.load import ModelLoader
from avgtasks.models.running import CPU, running
from avgtasks.models.user_code import UserCode, blamed
from avgtasks.storage.copies import link, local_copy
from avgtasks.storage.scratch import Scratch
from avgtasks.tracking import flavors

_EXAMPLE_ROWS = 4
# The folder, its flavor, and what its user should know.
Export = tuple[Path, str, list[str]]


def export(
    path: Path,
    template: Checkpoint,
    spec: ModelSpec,
    loader: ModelLoader | None,
    code: UserCode,
    scratch: Scratch,
) -> Export:
    """Export the weights at `path`, whose newest input was `template`."""
    result = open_checkpoint(storage.open(str(path)))
    folder = scratch.new_folder() / "model"
    if not (spec.factory and spec.example) and (kind := huggingface.architecture(result.config)):
        link(path, folder / "model")
        with code.active():
            return _transformers(folder, kind.__name__, path)
    if not (loader and (spec.factory or template.format == pt2.FORMAT or template.adapter_config)):
        link(path, folder / path.name)
        flavors.describe_weights(folder, path.name)
        notice = "This version is weights only: read it with avgtasks.load_weights."
        return folder, flavors.WEIGHTS_ONLY, [f"{notice} Add model.factory to register a model."]

    model: Any = loader.load(plan_one(result), "the average", CPU)
    with running(code, CPU, "Exporting the average"):
        if result.adapter_config and hasattr(model, "save_pretrained") and not spec.example:
            with huggingface.without_progress_bars():
                model.save_pretrained(folder / "model")
            link(path, folder / "adapter")
            folder, flavor, notices = _transformers(folder, type(model).__name__, path)
            notices.append("The adapter is merged into its base; adapter/ has it too.")
            return folder, flavor, notices
        if spec.factory:
            return _from_factory(spec, code, folder, model)
        with blamed(f"Exporting {template.name} for every batch size (add model.factory instead)"):
            if spec.example:
                inputs = _example(spec, code, model)
            else:
                _, (given, _) = load_exported(local_copy(template.sources[0], scratch), CPU)
                inputs = [tensor.cpu() for tensor in given]
            with torch.no_grad():
                signature = flavors.signature_of(inputs, model(*inputs))
            if template.wrapper:
                described = local_copy(template.wrapper.file("MLmodel"), scratch)
                signature = flavors.stored_signature(described) or signature
            _save_pt2(code, folder, model, inputs, signature)
    return folder, flavors.PT2, []


def _transformers(folder: Path, architecture: str, own: Path) -> Export:
    transformers, components = huggingface.library("transformers"), {}
    with blamed("Loading the checkpoint's tokenizer or processor"):
        if (own / "tokenizer_config.json").exists():
            components["tokenizer"] = transformers.AutoTokenizer.from_pretrained(own)
        if (own / "preprocessor_config.json").exists():
            is_image = "image_processor_type" in (own / "preprocessor_config.json").read_text()
            name = "image_processor" if is_image else "feature_extractor"
            auto = (
                transformers.AutoImageProcessor if is_image else transformers.AutoFeatureExtractor
            )
            components[name] = auto.from_pretrained(own)
    servable = flavors.describe_transformers(folder, architecture, components)
    with (
        blamed("Loading the average with mlflow.transformers"),
        huggingface.without_progress_bars(),
    ):
        flavors.load(folder, CPU)
    notice = (
        "This version has no pipeline to serve, as the checkpoint has no tokenizer or MLflow no "
        "task for it (give the Trainer a processing_class). Load it with "
        "mlflow.transformers.load_model(uri, return_type='components')."
    )
    return folder, flavors.TRANSFORMERS, [] if servable else [notice]


def _example(spec: ModelSpec, code: UserCode, model: nn.Module) -> Any:
    """The user's batch as a list of positional tensors, or as it is if it is a dict."""
    name = spec.example or ""
    with running(code, CPU, f"The example {name}"):
        batch = code.resolve(name)()
    if isinstance(batch, Mapping):
        return batches.to_device(batch, CPU)
    if isinstance(batch, tuple | list):
        batch = batch[: len(batches.required_inputs(model)) or 1]
    items = batch if isinstance(batch, tuple | list) else [batch]
    if not all(isinstance(item, torch.Tensor | np.ndarray) for item in items):
        raise InputError(f"{name} returned no batch. Return a tensor, or a tuple or dict of them.")
    return [torch.as_tensor(item).detach().to(CPU) for item in items]


def _rows(inputs: Sequence[torch.Tensor], count: int) -> list[torch.Tensor]:
    return [t[torch.arange(count) % len(t)] if t.shape else t for t in inputs]


def _save_pt2(
    code: UserCode, folder: Path, model: nn.Module, inputs: Sequence[torch.Tensor], signature: Any
) -> None:
    # An export from one row fixes the batch size at one.
    flavors.save_pt2(folder, model, _rows(inputs, _EXAMPLE_ROWS), signature)
    loaded = flavors.load(folder, CPU)
    assert loaded is not None
    for count in (1, 2, _EXAMPLE_ROWS + 3):
        batch = _rows(inputs, count)
        with torch.no_grad():
            with running(code, CPU, "Checking the export"):
                expected = model(*batch)
            with running(code, CPU, "Checking the export"):
                torch.testing.assert_close(
                    loaded(*batch), expected, equal_nan=True, rtol=1e-3, atol=1e-4
                )


def _from_factory(spec: ModelSpec, code: UserCode, folder: Path, model: nn.Module) -> Export:
    signature, obstacle, notices = None, "the recipe has no model.example", []
    if spec.example:
        inputs = _example(spec, code, model)
        with blamed(f"The model, given the batch from {spec.example},"), torch.no_grad():
            output = (
                batches.call(model, inputs, CPU) if isinstance(inputs, dict) else model(*inputs)
            )
        if isinstance(inputs, dict) or len(inputs) > 1 or not isinstance(output, torch.Tensor):
            notices.append(
                "MLflow serves only models with one tensor in and one out. Load this version "
                "with mlflow.pytorch.load_model."
            )
        obstacle = "its example is a dict"
        if isinstance(inputs, list):
            signature = flavors.signature_of(inputs, output)
            try:
                _save_pt2(code, folder, model, inputs, signature)
            except Exception as error:
                obstacle = (
                    f"{type(error).__name__}: {(str(error).strip() or '?').splitlines()[0][:160]}"
                )
                shutil.rmtree(folder, ignore_errors=True)
            else:
                return folder, flavors.PT2, notices

    copy = folder.with_name("code")
    packages = bundle(code.folder, {type(layer).__module__ for layer in model.modules()}, copy)
    with blamed("Pickling the model"):
        flavors.save_pickle(folder, model, signature, sorted(copy.iterdir()), packages)
    flavors.check_loads_elsewhere(folder, hidden=code.folder)
    notice = f"The model was not exported as pt2 ({obstacle}), so it is a pickle with its code."
    return folder, flavors.PICKLE, [notice, *notices]
