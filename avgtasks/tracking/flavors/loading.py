"""Loading an MLflow model folder as the model that a server would load from it."""

from collections.abc import Sequence
from pathlib import Path

import torch
from mlflow.models import Model
from torch import nn

from avgtasks import storage
from avgtasks.engine.plan import Plan
from avgtasks.engine.states import plan_one
from avgtasks.formats.opening import MLMODEL, open_checkpoint
from avgtasks.models.calls import Call
from avgtasks.models.load import ModelLoader
from avgtasks.models.placement import place
from avgtasks.models.pt2_programs import as_evaluated, load_exported
from avgtasks.models.running import running
from avgtasks.models.stored_scoring import StoredModel
from avgtasks.models.user_code import UserCode
from avgtasks.tracking.flavors import pytorch, transformers
from avgtasks.tracking.flavors.common import PICKLE, PT2, TRANSFORMERS, WEIGHTS_ONLY, quiet


def flavor_of(folder: Path) -> str:
    """Return the kind of model in a folder. Anything that holds none counts as weights only."""
    flavors = Model.load(folder).flavors if (folder / MLMODEL).is_file() else {}
    if TRANSFORMERS in flavors:
        return TRANSFORMERS
    if "pytorch" in flavors:
        return PT2 if (folder / pytorch.PROGRAM).is_file() else PICKLE
    return WEIGHTS_ONLY


def serving_of(folder: Path) -> tuple[str | None, object]:
    """Return a folder's loader and signature, which decide the requests that a server takes."""
    model = Model.load(folder)
    return model.flavors.get("python_function", {}).get("loader_module"), model.signature


def stored_model(
    folder: Path,
    name: str,
    code: UserCode,
    device: torch.device,
    loader: ModelLoader | None,
    strategy: str | None,
) -> StoredModel | None:
    """Return the model in a folder, not loaded yet, or None if the folder has only weights.

    It is spread over devices as the `loader` spreads the recipe's model, or by the `strategy`.
    """
    flavor = flavor_of(folder)
    if flavor == WEIGHTS_ONLY:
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
                return transformers.load(folder, device, spread_by), []
            return as_evaluated(place(pytorch.load_pickle(folder), device, device_map)), []

    def weights() -> Plan:
        return plan_one(open_checkpoint(storage.open(str(folder))))

    return StoredModel(name, flavor, is_graph=flavor == PT2, load=load, weights=weights)
