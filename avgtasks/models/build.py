"""Choosing the model that weights go into: the factory's, or the one a checkpoint describes."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from avgtasks.engine.devices import resolve_device
from avgtasks.errors import InputError
from avgtasks.formats import pt2
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.models.user_code import UserCode, blamed
from avgtasks.storage.copies import local_copy
from avgtasks.storage.scratch import Scratch
from avgtasks.utils.lazy import torch

if TYPE_CHECKING:
    from avgtasks.models.load import ModelLoader

_ADD_FACTORY = "Add model.factory: module:function, which returns the nn.Module."


@dataclass(frozen=True)
class ModelSpec:
    """A recipe's `model` section, the device that the model runs on, and its packaging."""

    factory: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    example: str | None = None
    device: str = "auto"
    # How a Hugging Face model is spread over the GPUs, such as "auto".
    device_map: str | None = None
    # The team's function that writes the MLflow model, from `register.package`.
    package: str | None = None
    # MLflow's task for a language model, from `register.task`.
    task: str | None = None


def check_buildable(described_by: Checkpoint, *, runs: bool, refreshes: bool) -> None:
    """Raise, from metadata alone, if a recipe without a factory will need one.

    `runs` says whether the model will be scored, and `refreshes` whether its BatchNorm is
    refreshed.
    """
    if described_by.format == pt2.FORMAT:
        with parsing(described_by.name):
            is_in_train_mode = pt2.exported_in_train_mode(described_by.sources[0])
        if is_in_train_mode:
            raise InputError(
                f"{described_by.name} was exported in train mode, so its graph has dropout or "
                f"batch statistics switched on. {_ADD_FACTORY}"
            )
        if refreshes:
            raise InputError(f"BatchNorm cannot be refreshed in an exported graph. {_ADD_FACTORY}")
        return
    names_a_model = _base_name(described_by) or (described_by.config or {}).get("architectures")
    if (runs or refreshes) and not names_a_model:
        raise no_model(described_by.name)


def no_model(name: str) -> InputError:
    """Return the error for a checkpoint that has to be run, but describes no model."""
    return InputError(f"{name} does not describe a model to run. {_ADD_FACTORY}")


def loader_for(
    spec: ModelSpec, code: UserCode, described_by: Checkpoint | None, scratch: Scratch
) -> ModelLoader | None:
    """Return a loader of the factory's model, or else of the one that a checkpoint describes.

    Returns None if there is neither. Nothing is built yet.
    """
    from avgtasks.models import huggingface
    from avgtasks.models.load import BuiltModelLoader, TransformersLoader
    from avgtasks.models.pt2_programs import load_exported

    device = resolve_device(spec.device)
    if factory := spec.factory:
        build = partial(_call_factory, code, factory, spec.args)
        return BuiltModelLoader(build, factory, code, device, spec.device_map)
    if described_by is None:
        return None
    if described_by.format == pt2.FORMAT:
        check_buildable(described_by, runs=True, refreshes=False)
        if spec.device_map:
            raise InputError(
                f"{described_by.name} is an exported graph, which cannot be spread over devices. "
                "Remove device_map, or add model.factory."
            )
        file = local_copy(described_by.sources[0], scratch)

        def load_graph() -> torch.nn.Module:
            with blamed(f"Loading the exported program in {described_by.name}"):
                return load_exported(file, device)[0]

        return BuiltModelLoader(load_graph, described_by.name, code, device)
    if base := _base_name(described_by):
        build = partial(huggingface.base_model, described_by.adapter_config or {})
        return BuiltModelLoader(build, base, code, device, spec.device_map, builds_anew=True)
    if described_by.config and huggingface.architecture(described_by.config):
        return TransformersLoader(described_by.config, code, device, spec.device_map)
    return None


def _base_name(checkpoint: Checkpoint) -> str | None:
    """Return the name of an adapter's base model, or None if this is no adapter."""
    return (checkpoint.adapter_config or {}).get("base_model_name_or_path")


def _call_factory(code: UserCode, factory: str, args: dict[str, Any]) -> torch.nn.Module:
    with blamed(f"The factory {factory}"):
        model = code.call(factory, args)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"{factory} returned a {type(model).__name__}. Return an nn.Module.")
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise InputError(f"{factory} returned a model with lazy layers. Run it once on a batch.")
    return model
