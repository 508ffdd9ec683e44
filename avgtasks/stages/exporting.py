"""Turning a result into the MLflow model folder that suits it, and proving that it loads."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from avgtasks.errors import InputError
from avgtasks.evaluation import batchnorm, hosts, huggingface
from avgtasks.evaluation.scoring import repeatable
from avgtasks.evaluation.user_code import blamed, resolve
from avgtasks.formats import pt2
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.recipe import Recipe
from avgtasks.records import Average
from avgtasks.stages import code, models
from avgtasks.storage.scratch import workspace
from avgtasks.tracking import artifacts, flavors

_CPU = torch.device("cpu")
_EXAMPLE_ROWS = 4
# The folder, its flavor, and what its user should know.
Export = tuple[Path, str, list[str]]


def export(recipe: Recipe, average: Average) -> Export:
    path, template = Path(average.uri), models.template_of(average)
    result = artifacts.open_checkpoint(average.uri)
    folder = workspace.new_folder() / "model"
    wants_pytorch = recipe.model.factory and recipe.model.example
    if not wants_pytorch and (kind := huggingface.architecture(result.config)):
        _link(path, folder / "model")
        return _transformers(folder, kind.__name__, path)
    if not (host := models.host_for(recipe, template) if _has_model(recipe, template) else None):
        _link(path, folder / path.name)
        flavors.describe_weights(folder, path.name)
        notice = "This version is weights only: read it with avgtasks.load_weights."
        return folder, flavors.WEIGHTS_ONLY, [f"{notice} Add model.factory to register a model."]

    model = models.loaded(host, result, "the average")
    if result.adapter_config and hasattr(model, "save_pretrained") and not recipe.model.example:
        with huggingface.without_progress_bars():
            merged: Any = model
            merged.save_pretrained(folder / "model")
        _link(path, folder / "adapter")
        folder, flavor, notices = _transformers(folder, type(model).__name__, path)
        return (
            folder,
            flavor,
            [*notices, "The adapter is merged into its base; adapter/ has it too."],
        )
    if not recipe.model.factory:
        return _from_template(recipe, folder, template, result)
    return _from_factory(recipe, folder, model.to(_CPU))


def _has_model(recipe: Recipe, template: Checkpoint) -> bool:
    return bool(recipe.model.factory or template.format == pt2.FORMAT or template.adapter_config)


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, copy_function=_link_file)
    else:
        _link_file(source, target)


def _link_file(source: str | Path, target: str | Path) -> None:
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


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
        flavors.load(folder, _CPU)
    notice = (
        "This version has no pipeline to serve, as the checkpoint has no tokenizer or MLflow no "
        "task for it (give the Trainer a processing_class). Load it with "
        "mlflow.transformers.load_model(uri, return_type='components')."
    )
    return folder, flavors.TRANSFORMERS, [] if servable else [notice]


def _example(recipe: Recipe, model: nn.Module) -> Any:
    """The user's batch as a list of positional tensors, or as it is if it is a dict."""
    name = recipe.model.example or ""
    with blamed(f"The example {name}"), repeatable():
        batch = resolve(name)()
    if isinstance(batch, Mapping):
        return batchnorm.to_device(batch, _CPU)
    if isinstance(batch, tuple | list):
        batch = batch[: len(batchnorm.required_inputs(model)) or 1]
    items = batch if isinstance(batch, tuple | list) else [batch]
    if not all(isinstance(item, torch.Tensor | np.ndarray) for item in items):
        raise InputError(f"{name} returned no batch. Return a tensor, or a tuple or dict of them.")
    return [torch.as_tensor(item).detach().to(_CPU) for item in items]


def _rows(inputs: Sequence[torch.Tensor], count: int) -> list[torch.Tensor]:
    return [t[torch.arange(count) % len(t)] if t.shape else t for t in inputs]


def _save_pt2(
    folder: Path, model: nn.Module, inputs: Sequence[torch.Tensor], signature: Any
) -> None:
    # An export from one row fixes the batch size at one.
    flavors.save_pt2(folder, model, _rows(inputs, _EXAMPLE_ROWS), signature)
    loaded = flavors.load(folder, _CPU)
    assert loaded is not None
    for count in (1, 2, _EXAMPLE_ROWS + 3):
        batch = _rows(inputs, count)
        with torch.no_grad():
            with repeatable():
                expected = model(*batch)
            with repeatable():
                torch.testing.assert_close(
                    loaded(*batch), expected, equal_nan=True, rtol=1e-3, atol=1e-4
                )


def _from_template(
    recipe: Recipe, folder: Path, template: Checkpoint, result: Checkpoint
) -> Export:
    with blamed(f"Exporting {template.name} for every batch size (add model.factory instead)"):
        model, (inputs, _) = hosts.from_exported(artifacts.local_copy(template.sources[0]), _CPU)
        models.loaded(hosts.Host(lambda: model, template.name, _CPU), result, "the average")
        inputs = _example(recipe, model) if recipe.model.example else [t.cpu() for t in inputs]
        with torch.no_grad():
            signature = flavors.signature_of(inputs, model(*inputs))
        if template.wrapper:
            described = artifacts.local_copy(template.wrapper.file("MLmodel"))
            signature = flavors.stored_signature(described) or signature
        _save_pt2(folder, model, inputs, signature)
    return folder, flavors.PT2, []


def _from_factory(recipe: Recipe, folder: Path, model: nn.Module) -> Export:
    signature, obstacle, notices = None, "the recipe has no model.example", []
    if recipe.model.example:
        inputs = _example(recipe, model)
        with blamed(f"The model, given the batch from {recipe.model.example},"), torch.no_grad():
            output = (
                batchnorm.call(model, inputs, _CPU) if isinstance(inputs, dict) else model(*inputs)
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
                _save_pt2(folder, model, inputs, signature)
            except Exception as error:
                obstacle = (
                    f"{type(error).__name__}: {(str(error).strip() or '?').splitlines()[0][:160]}"
                )
                shutil.rmtree(folder, ignore_errors=True)
            else:
                return folder, flavors.PT2, notices

    bundle, packages = code.bundle(recipe, {type(module).__module__ for module in model.modules()})
    with blamed("Pickling the model"):
        flavors.save_pickle(folder, model, signature, sorted(bundle.iterdir()), packages)
    flavors.check_loads_elsewhere(folder, hidden=code.folder_of(recipe))
    notice = f"The model was not exported as pt2 ({obstacle}), so it is a pickle with its code."
    return folder, flavors.PICKLE, [notice, *notices]
