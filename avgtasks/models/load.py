"""Giving a model one set of weights after another."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from avgtasks.engine.outputs import in_memory
from avgtasks.engine.plan import Plan
from avgtasks.engine.states import fill_into, skeleton
from avgtasks.errors import listing
from avgtasks.formats.sections import is_extra_state
from avgtasks.models import huggingface
from avgtasks.models.keys import match_keys, misfit, tied_groups
from avgtasks.models.running import running
from avgtasks.models.snapshot import snapshot
from avgtasks.models.user_code import UserCode


class ModelLoader(ABC):
    """Makes models of one kind. `origin` says in errors where that kind comes from."""

    def __init__(self, origin: str, code: UserCode, device: torch.device) -> None:
        self.origin, self.code, self.device = origin, code, device

    def load(self, plan: Plan, name: str, device: torch.device | None = None) -> nn.Module:
        """A model as it was built, in eval mode, with the weights that the plan computes.

        It is valid until the next call. `name` is what errors call the weights.
        """
        with running(self.code, self.device, f"Loading {name} into {self.origin}"):
            return self._load(plan, name, device or self.device)

    @abstractmethod
    def _load(self, plan: Plan, name: str, device: torch.device) -> nn.Module: ...

    def release(self) -> None:
        """Let go of any model that is kept for the next call."""
        return


class BuiltModelLoader(ModelLoader):
    """Fills the model that `build` returns. It is built again only if its user has changed it."""

    def __init__(
        self, build: Callable[[], nn.Module], origin: str, code: UserCode, device: torch.device
    ) -> None:
        super().__init__(origin, code, device)
        self._build = build
        self._model: nn.Module | None = None
        self._as_handed_out: object = None

    def release(self) -> None:
        self._model = self._as_handed_out = None

    def _load(self, plan: Plan, name: str, device: torch.device) -> nn.Module:
        if (adapter := plan.newest.adapter_config) is not None:
            self.release()
            # A copy, since a factory may hand out the same base each time.
            base = copy.deepcopy(self._build())
            return huggingface.merged(base, in_memory(plan), name, adapter).to(device).eval()
        if self._model is None or snapshot(self._model) != self._as_handed_out:
            self.release()
            self._model = self._build()
        model = self._model.to(device)
        _fill(model, plan, name, self.origin)
        self._as_handed_out = snapshot(model.eval())
        return model


class TransformersLoader(ModelLoader):
    """Loads as `from_pretrained` does, in the weights' own dtype and with its renaming of keys."""

    def __init__(self, config: Mapping[str, Any], code: UserCode, device: torch.device) -> None:
        super().__init__("the checkpoint's config.json", code, device)
        self._config = config

    def _load(self, plan: Plan, name: str, device: torch.device) -> nn.Module:
        return huggingface.from_config(self._config, in_memory(plan), name).to(device).eval()


def _fill(model: nn.Module, plan: Plan, name: str, origin: str) -> None:
    """Compute the weights straight into the model's tensors, so that they are never held twice."""
    state, planned = model.state_dict(), skeleton(plan)
    names = match_keys(state, planned, name, origin)
    extra = {key: planned[names[key]] for key in state if is_extra_state(key)}
    targets = []
    for first, *others in tied_groups({key: state[key] for key in state if key not in extra}):
        targets.append((names[first], state[first]))
        untied = {names[key] for key in others if planned[names[key]] is not planned[names[first]]}
        if untied and not _are_equal(plan, [names[first], *untied]):
            problem = f"{listing([names[first], *sorted(untied)])} differ, but the model ties them"
            raise misfit(name, origin, [problem])
    fill_into(plan, targets)
    state.update(extra)
    # This copies nothing, unless the model's hooks keep its state in another form.
    model.load_state_dict(state)


def _are_equal(plan: Plan, names: list[str]) -> bool:
    first, *others = in_memory(plan.only(names)).values()
    return all(torch.equal(first, other) for other in others)
