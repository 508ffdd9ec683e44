"""Loading an MLflow model folder as the model that a server would load from it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import torch
from mlflow.models import Model
from torch import nn

from avgtasks import storage
from avgtasks.engine.plan import Plan
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError
from avgtasks.formats.opening import MLMODEL, PACKAGED_WEIGHTS, open_checkpoint
from avgtasks.models.calls import Call
from avgtasks.models.isolated_imports import BundledModules
from avgtasks.models.load import ModelLoader
from avgtasks.models.placement import move_whole, place
from avgtasks.models.pt2_programs import as_evaluated, load_exported
from avgtasks.models.running import running
from avgtasks.models.stored_model import StoredModel
from avgtasks.models.user_code import UserCode
from avgtasks.tracking.flavors import pytorch, transformers
from avgtasks.tracking.flavors.common import (
    PACKAGE,
    PICKLE,
    PT2,
    TRANSFORMERS,
    WEIGHTS_ONLY,
    WRAPPER,
    quiet,
)

# How the names start of the loaders that pass a request straight to the stored network.
_PLAIN_LOADERS = (pytorch.MLFLOW_LOADER, pytorch.OUR_LOADER, *transformers.LOADERS)


def _flavors_in(folder: Path | None) -> dict[str, Any]:
    return dict(Model.load(folder).flavors) if folder and (folder / MLMODEL).is_file() else {}


def flavor_of(folder: Path | None) -> str:
    """Return the kind of model in a folder. Anything that holds none counts as weights only."""
    if folder is None:
        return WEIGHTS_ONLY
    if (folder / PACKAGED_WEIGHTS).is_dir():
        return PACKAGE
    flavors = _flavors_in(folder)
    loader = flavors.get(mlflow.pyfunc.FLAVOR_NAME, {}).get("loader_module")
    if loader and not loader.startswith(_PLAIN_LOADERS):
        return WRAPPER
    if TRANSFORMERS in flavors:
        return TRANSFORMERS
    if "pytorch" in flavors:
        return PT2 if (folder / pytorch.PROGRAM).is_file() else PICKLE
    return WEIGHTS_ONLY


def weights_in(folder: Path) -> Path:
    """Return where a folder of ours has the result, in the form in which it was exported."""
    if flavor_of(folder) == PACKAGE:
        return next((folder / PACKAGED_WEIGHTS).iterdir())
    names = "adapter", "model", "weights.safetensors", "weights.pt"
    return next((folder / name for name in names if (folder / name).exists()), folder)


def stored_model(
    folder: Path,
    name: str,
    code: UserCode,
    device: torch.device,
    loader: ModelLoader | None,
    strategy: str | None,
) -> StoredModel | None:
    """Return the network in a folder, not loaded yet. None for weights, a package or a wrapper.

    It is spread over devices as the `loader` spreads the recipe's model, or by the `strategy`.
    """
    flavor = flavor_of(folder)
    if flavor not in (PT2, PICKLE, TRANSFORMERS):
        return None

    def load() -> tuple[nn.Module, Sequence[Call]]:
        device_map = loader.device_map if loader else None
        with running(code, device, f"Loading {name}"), quiet():
            if flavor == PT2:
                model, example = load_exported(folder / pytorch.PROGRAM, device)
                return model, [Call(*example)] if example else []
            if flavor == TRANSFORMERS:
                # Where the factory has spread its model, this one may not fit one GPU either.
                spread_by = "auto" if device_map and not strategy else strategy
                model = transformers.load(folder, device, spread_by)
                return model, transformers.example_calls(model)
            with _own_modules(folder):
                model = pytorch.load_pickle(folder)
            model = place(model, device, device_map) if device_map else move_whole(model, device)
            return as_evaluated(model), []

    def weights() -> Plan:
        return plan_one(open_checkpoint(storage.open(str(folder))))

    return StoredModel(name, flavor, is_graph=flavor == PT2, load=load, weights=weights)


def load_served(folder: Path | None, name: str, code: UserCode, device: torch.device) -> Any:
    """Return the `mlflow.pyfunc` model that clients get from a folder. This trusts the folder."""
    if folder is None or mlflow.pyfunc.FLAVOR_NAME not in _flavors_in(folder):
        raise InputError(f"{name} has no pyfunc model for promote.served to call.")
    with running(code, device, f"Loading {name} with mlflow.pyfunc"), quiet(), _own_modules(folder):
        return mlflow.pyfunc.load_model(str(folder), suppress_warnings=True)


def input_example(folder: Path) -> Any:
    """Return the request that a model was saved with, or None."""
    return Model.load(folder).load_input_example(str(folder))


@contextmanager
def _own_modules(folder: Path) -> Iterator[None]:
    """Put the modules that a model was saved with in place of the recipe's of the same names."""
    names = {flavor.get("code") for flavor in _flavors_in(folder).values()}
    with ExitStack() as stack:
        for code in sorted(folder / name for name in names if name):
            if code.is_dir():
                stack.enter_context(BundledModules(code).in_place())
        yield
