"""The transformers flavor: writing its folder around a Hugging Face model, and loading one."""

import hashlib
import shutil
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import torch
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec
from torch import nn

from avgtasks.errors import InputError
from avgtasks.models import huggingface
from avgtasks.models.calls import Call
from avgtasks.models.placement import map_for, place
from avgtasks.models.running import CPU
from avgtasks.models.transformers_private import pipeline_class_name
from avgtasks.models.user_code import blamed
from avgtasks.tracking.flavors import transformers_pipelines
from avgtasks.tracking.flavors.common import (
    ENVIRONMENT_FILES,
    TRANSFORMERS,
    quiet,
    write_environment,
)
from avgtasks.tracking.flavors.transformers_pipelines import (
    error_summary,
    loading_on_cpu,
    serving_problem,
)
from avgtasks.tracking.mlflow_private import default_pipeline_signature, set_llm_task

# A served model ignores the parameters that its signature does not name.
_TOP_K = ParamSchema([ParamSpec("top_k", "long", None)])
_PARAMS = {
    "text-generation": ParamSchema(
        [
            ParamSpec("max_new_tokens", "long", 64),
            ParamSpec("do_sample", "boolean", False),
            ParamSpec("temperature", "double", 1.0),
        ]
    ),
    "text-classification": _TOP_K,
    "image-classification": _TOP_K,
    "audio-classification": _TOP_K,
}
# How the names start of the modules that serve this flavor: MLflow's own, and ours.
LOADERS = "mlflow.transformers", "served_pipeline_"
# The other tasks go through served_pipeline.py.
_SERVED_BY_MLFLOW_ALONE = ("text-generation", "fill-mask")
_TASKS_THAT_TRUNCATE = ("text-classification", "token-classification")


def describe(folder: Path, architecture: str, llm_task: str | None) -> list[str]:
    """Complete a folder that has `model/`, and return notices.

    The folder gets the pyfunc flavor only if its pipeline loads and answers a request. With an
    `llm_task` such as `llm/v1/chat`, it is an error if it does not.
    """
    huggingface.library("transformers")
    task = transformers_pipelines.task_of(architecture)
    components, unloadable = _load_components(folder / "model", task)
    with blamed("Loading the average's config.json"):
        if task in _TASKS_THAT_TRUNCATE and (tokenizer := components.get("tokenizer")) is not None:
            longest = transformers_pipelines.longest_input(folder / "model", architecture)
            tokenizer.model_max_length = min(tokenizer.model_max_length, longest or float("inf"))
    for name, component in components.items():
        component.save_pretrained(folder / "components" / name)
    flavor = _flavor_entry(task, architecture, components)
    write_environment(folder, _packages(components))

    cause = _why_no_pipeline(task, architecture, components, unloadable)
    if llm_task and task != "text-generation":
        cause = f"{architecture} does not generate text"
    if task is not None and cause is None:
        served = _with_pyfunc(Model().add_flavor(TRANSFORMERS, **flavor), folder, task)
        if llm_task:
            set_llm_task(served, llm_task)
        served.save(folder / "MLmodel")
        if (problem := serving_problem(folder, llm_task or task)) is None:
            return [f"This version lacks its {name}: {why}." for name, why in unloadable.items()]
        shutil.rmtree(folder / "code", ignore_errors=True)
        cause = f"its {task} pipeline failed in mlflow.pyfunc ({problem})"
    if llm_task:
        raise InputError(f"The result cannot serve {llm_task}, as {cause}. Check register.task.")

    Model().add_flavor(TRANSFORMERS, **flavor).save(folder / "MLmodel")
    with blamed("Loading the average with mlflow.transformers"):
        load(folder, CPU)
    return [
        f"This version has no pipeline to serve, as {cause}. Load it with "
        "mlflow.transformers.load_model(uri, return_type='components')."
    ]


def is_servable(folder: Path) -> bool:
    """Whether `mlflow.pyfunc` loads a folder of this flavor. This trusts the folder."""
    has_flavor = mlflow.pyfunc.FLAVOR_NAME in Model.load(folder / "MLmodel").flavors
    return has_flavor and serving_problem(folder, task=None) is None


def load(folder: Path, device: torch.device, device_map: str | None = None) -> nn.Module:
    """Load the model in a folder of this flavor, in eval mode. This trusts the folder.

    `device_map` names a strategy that spreads it over the GPUs, unless `device` is the CPU.
    """
    from mlflow.transformers import load_model

    with loading_on_cpu():
        model: nn.Module = load_model(str(folder), return_type="components")["model"]
    return place(model, device, map_for(model, device, device_map)).eval()


def example_calls(model: Any) -> list[Call]:
    """Return the call that transformers itself has for trying a model of text."""
    return [Call((), dict(model.dummy_inputs))] if model.main_input_name == "input_ids" else []


def _load_components(source: Path, task: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the tokenizer and processors that load, and the error of each that does not."""
    components, unloadable = {}, {}
    with blamed("Reading the checkpoint's processor config"):
        names = transformers_pipelines.saved_in(source, task)
    for name in names:
        try:
            components[name] = transformers_pipelines.load_component(name, source)
        except Exception as error:
            unloadable[name] = error_summary(error)
    return components, unloadable


def _why_no_pipeline(
    task: str | None, architecture: str, components: dict[str, Any], unloadable: dict[str, str]
) -> str | None:
    """Return a clause that says why there is no pipeline to try, or None if there is one."""
    for name, why in unloadable.items():
        if task is None or name in transformers_pipelines.needed_by(task):
            return f"the checkpoint's {name} does not load ({why})"
    if task is None:
        return f"MLflow has no task for {architecture}"
    if missing := [
        name for name in transformers_pipelines.needed_by(task) if name not in components
    ]:
        lacking = " and no ".join(name.replace("_", " ") for name in missing)
        return f"the checkpoint has no {lacking} (give the Trainer a processing_class)"
    return None


def _packages(components: dict[str, Any]) -> list[str]:
    """Return the packages that a server needs for a model with these components."""
    if "image_processor" not in components:
        return ["transformers"]
    # An image processor computes with torchvision where that is installed.
    optional = {"pillow": "PIL", "torchvision": "torchvision"}
    return ["transformers", *(name for name, module in optional.items() if find_spec(module))]


def _flavor_entry(
    task: str | None, architecture: str, components: dict[str, Any]
) -> dict[str, Any]:
    """Return the flavor's entry in MLmodel.

    MLflow's own writer needs a tokenizer, asks the Hub for a model card and copies the weights.
    """
    transformers, task = huggingface.library("transformers"), task or "feature-extraction"

    return {
        "task": task,
        "instance_type": pipeline_class_name(task),
        "pipeline_model_type": architecture,
        "source_model_name": "",
        "model_binary": "model",
        "components": list(components),
        "transformers_version": transformers.__version__,
        **{f"{name}_type": type(component).__name__ for name, component in components.items()},
    }


def _with_pyfunc(model: Model, folder: Path, task: str) -> Model:
    """Add the pyfunc flavor, with the task's signature, to a model and return it."""

    with quiet():
        usual = default_pipeline_signature(task)
    model.signature = usual
    if task in _PARAMS:
        model.signature = ModelSignature(usual.inputs, usual.outputs, _PARAMS[task])
    if task in _SERVED_BY_MLFLOW_ALONE:
        mlflow.pyfunc.add_to_model(model, "mlflow.transformers", **ENVIRONMENT_FILES)
    else:
        mlflow.pyfunc.add_to_model(model, _copy_loader(folder), code="code", **ENVIRONMENT_FILES)
    return model


def _copy_loader(folder: Path) -> str:
    """Put the module that serves the pipeline into `code/`, and return its name."""
    content = (resources.files(__package__) / "served_pipeline.py").read_bytes()
    # Named by its content, since one process may load versions from several releases.
    name = f"served_pipeline_{hashlib.sha256(content).hexdigest()[:12]}"
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code" / f"{name}.py").write_bytes(content)
    return name
