"""Loading one set of weights after another into a model, with one model in memory at a time."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from avgtasks.engine.outputs import in_memory
from avgtasks.engine.parts import root_model
from avgtasks.engine.plan import Plan
from avgtasks.engine.states import State, fill_into, skeleton
from avgtasks.engine.tied_weights import group_by_memory
from avgtasks.errors import listing
from avgtasks.formats.sections import is_extra_state
from avgtasks.models import huggingface
from avgtasks.models.accelerate_private import is_offloaded, onloaded
from avgtasks.models.keys import match_keys, misfit
from avgtasks.models.placement import (
    DeviceMap,
    cpu_copy,
    device_map_of,
    gather,
    map_for,
    move_tensors,
    place,
    require_values,
)
from avgtasks.models.running import CPU, free_memory, is_bulky, running
from avgtasks.models.snapshot import snapshot
from avgtasks.models.user_code import UserCode


class ModelLoader(ABC):
    """Makes models of one kind, and fills them with the weights that a plan computes.

    `origin` says in errors where the model comes from. `strategy` is a `device_map` such as "auto",
    which spreads a model over the GPUs unless its factory has done so.
    """

    def __init__(
        self, origin: str, code: UserCode, device: torch.device, strategy: str | None = None
    ) -> None:
        self.origin, self.code, self.device = origin, code, device
        # Where the last model's layers were put, if not simply on `device`.
        self.device_map: DeviceMap | None = None
        self._strategy = strategy
        self._factory_map: DeviceMap | None = None
        # A weak reference to the last model that was made for one call of `load` alone.
        self._single_use: Callable[[], nn.Module | None] = lambda: None

    def load(self, plan: Plan, name: str, *, on_cpu: bool = False) -> nn.Module:
        """Return a model as it was built, in eval mode, with the weights that the plan computes.

        It is valid until the next call. `name` is what errors call the weights. `on_cpu` gives a
        model that is fit to be exported, with no tensor on any other device.
        """
        with running(self.code, self.device, f"Loading {name} into {self.origin}"):
            self._empty_single_use()
            return self._load(root_model(plan), name, on_cpu)

    @abstractmethod
    def _load(self, plan: Plan, name: str, on_cpu: bool) -> nn.Module: ...

    def release(self) -> None:
        """Let go of any model that is kept for the next call."""
        if self._is_single_use_bulky():
            free_memory()

    def make_room(self) -> None:
        """Let go of a kept model if it is too large to stay in memory beside another."""
        self.release()

    def _is_single_use_bulky(self) -> bool:
        model = self._single_use()
        return model is not None and is_bulky(model)

    def _empty_single_use(self) -> None:
        """Free the last model's weights, though its user or a reference cycle may still hold it."""
        if (model := self._single_use()) is not None and is_bulky(model):
            move_tensors(model, lambda _: torch.device("meta"))

    def _placed(self, model: nn.Module, on_cpu: bool) -> nn.Module:
        """Return the model on the CPU, on the loader's device, or spread over devices."""
        if on_cpu:
            return gather(model)
        chosen = device_map_of(model) or self._factory_map
        self.device_map = chosen or map_for(model, self.device, self._strategy)
        return place(model, self.device, self.device_map)

    def _placed_for_single_use(self, model: nn.Module, on_cpu: bool) -> nn.Module:
        self._single_use = weakref.ref(model)
        return self._placed(model, on_cpu).eval()


class BuiltModelLoader(ModelLoader):
    """A loader for the model that `build` returns, which is reused unless its user has changed it.

    `builds_anew` promises that nothing else refers to what `build` returns, which saves a copy when
    an adapter is merged into it.
    """

    def __init__(
        self,
        build: Callable[[], nn.Module],
        origin: str,
        code: UserCode,
        device: torch.device,
        strategy: str | None = None,
        *,
        builds_anew: bool = False,
    ) -> None:
        super().__init__(origin, code, device, strategy)
        self._build, self._builds_anew = build, builds_anew
        self._model: nn.Module | None = None
        # The kept model as it was handed out. None if it is not to be used again.
        self._snapshot: object = None

    def release(self) -> None:
        super().release()
        if self._model is not None:
            was_bulky = is_bulky(self._model)
            self._model = self._snapshot = None
            if was_bulky:
                free_memory()

    def make_room(self) -> None:
        if self._model is None or is_bulky(self._model):
            self.release()

    def _load(self, plan: Plan, name: str, on_cpu: bool) -> nn.Module:
        if (adapter := plan.newest.adapter_config) is None:
            return self._filled(plan, name, on_cpu)
        self.release()
        # Merged on the CPU, so that the model that is scored has the weights that are exported.
        base = self._build()
        self._remember_device_map(huggingface.unwrapped(base))
        if not self._builds_anew:
            base = gather(huggingface.without_adapter(cpu_copy(base)))
        model = huggingface.merged(base, in_memory(plan), name, adapter)
        return self._placed_for_single_use(model, on_cpu)

    def _built(self) -> nn.Module:
        model = self._build()
        self._remember_device_map(model)
        return model

    def _remember_device_map(self, model: nn.Module) -> None:
        # A factory that hands out one model each time may return it as we have gathered it.
        self.device_map = self._factory_map = device_map_of(model) or self._factory_map

    def _filled(self, plan: Plan, name: str, on_cpu: bool) -> nn.Module:
        """Return the kept model, or a new one, with the plan's weights in it."""
        if not self._can_reuse():
            self.release()
            self._model = self._built()
        assert self._model is not None
        self._snapshot = None
        model = self._placed(self._model, on_cpu)
        with onloaded(model):
            require_values(model)
            # This copies nothing, unless the model's hooks keep its state in another form.
            model.load_state_dict(_fill(model, plan, name, self.origin))
        model.eval()
        # Two kinds of model are built again next time: one that was moved to the CPU, since only
        # the factory knows where each part goes, and an offloaded one, which each call changes.
        was_moved = on_cpu and (self.device_map or self.device != CPU)
        if not (was_moved or is_offloaded(model)):
            self._snapshot = snapshot(model)
        return model

    def _can_reuse(self) -> bool:
        if self._model is None or self._snapshot is None:
            return False
        return snapshot(self._model) == self._snapshot


class TransformersLoader(ModelLoader):
    """A loader that uses `from_pretrained`, which renames keys, in the weights' own dtype."""

    def __init__(
        self,
        config: Mapping[str, Any],
        code: UserCode,
        device: torch.device,
        strategy: str | None = None,
    ) -> None:
        super().__init__("the checkpoint's config.json", code, device, strategy)
        self._config = config

    def _load(self, plan: Plan, name: str, on_cpu: bool) -> nn.Module:
        model = huggingface.from_config(self._config, in_memory(plan), name)
        return self._placed_for_single_use(model, on_cpu)


def _fill(model: nn.Module, plan: Plan, name: str, origin: str) -> State:
    """Compute the weights straight into the model's tensors, and return its whole new state."""
    state, planned = model.state_dict(), skeleton(plan)
    names = match_keys(state, planned, name, origin)
    extra = {key: planned[names[key]] for key in state if is_extra_state(key)}
    targets = []
    for first, *others in group_by_memory({key: state[key] for key in state if key not in extra}):
        targets.append((names[first], state[first]))
        untied = {names[key] for key in others if planned[names[key]] is not planned[names[first]]}
        if untied and not _are_equal(plan, [names[first], *untied]):
            problem = f"{listing([names[first], *sorted(untied)])} differ, but the model ties them"
            raise misfit(name, origin, [problem])
    fill_into(plan, targets)
    state.update(extra)
    return state


def _are_equal(plan: Plan, names: list[str]) -> bool:
    """Whether the plan computes the same tensor for each of these names."""
    first, *others = in_memory(plan.only(names)).values()
    return all(torch.equal(first, other) for other in others)
