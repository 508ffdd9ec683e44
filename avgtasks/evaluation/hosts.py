"""A model that is built once, and then takes one set of weights after another."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export.passes import move_to_device_pass

from avgtasks.engine.names import clean_keys
from avgtasks.engine.states import State
from avgtasks.errors import InputError, MismatchError, listing
from avgtasks.evaluation.user_code import blamed, resolve

Config = Mapping[str, Any]


class Host:
    def __init__(self, build: Callable[[], nn.Module], origin: str, device: torch.device) -> None:
        self._build, self.origin, self.device = build, origin, device
        self._adopt(build())

    def _adopt(self, model: nn.Module) -> None:
        self.model, self._as_built = model, True
        self._dtypes = {name: tensor.dtype for name, tensor in self._tensors().items()}

    def load(self, state: State, name: str, adapter: Config | None = None) -> nn.Module:
        """The model with these weights, on its device and in eval mode."""
        if adapter is not None:
            from avgtasks.evaluation.huggingface import merged

            if not self._as_built:  # an adapter needs the base's own weights
                self._adopt(self._build())
            return merged(self.model, state, name, adapter).to(self.device).eval()
        for key, tensor in self._tensors().items():  # an evaluator may have called half()
            tensor.data = tensor.data.to(self._dtypes.get(key, tensor.dtype))
        own = self.model.to(self.device).state_dict()
        names, self._as_built = self.names_for(state, name), False
        with blamed(f"Loading {name} into {self.origin}"):
            own.update({key: state[theirs] for key, theirs in names.items()})
            self.model.load_state_dict(own)
        return self.model.eval()

    def names_for(self, state: State, name: str) -> dict[str, str]:
        """The name in `state` of each of the model's keys. Raises unless they fit exactly."""
        own = self.model.state_dict()
        prefix = _wrapper_prefix(state.keys(), clean_keys(own))
        names = {key: prefix + clean for key, clean in zip(own, clean_keys(own), strict=True)}
        problems = [f"{key!r} is not in the model" for key in state.keys() - names.values()]
        for group in _tied_groups(own):
            given = [names[key] for key in group if names[key] in state]
            if not given:
                problems.append(f"{names[group[0]]!r} is missing")
                continue
            names |= {key: given[0] for key in group if names[key] not in state}
            first, expected = state[given[0]], own[group[0]]
            if given[0].endswith("_extra_state"):
                continue
            if first.shape != expected.shape:
                problems.append(
                    f"{given[0]!r} is {tuple(first.shape)}, not {tuple(expected.shape)}"
                )
            elif not all(torch.equal(state[other], first) for other in given[1:]):
                problems.append(f"{listing(given)} differ, but the model ties them")
        if problems:
            raise MismatchError(
                f"{name} does not fit the model from {self.origin}: {listing(sorted(problems))}. "
                "Check model.factory, its args and average.section."
            )
        return names

    def _tensors(self) -> dict[str, torch.Tensor]:
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        return dict(named)


def _wrapper_prefix(theirs: Collection[str], ours: Collection[str]) -> str:
    """A LightningModule saves its network as `net.`; a factory may build the network alone."""
    shared = os.path.commonprefix([key.split(".")[:-1] for key in theirs])
    prefixes = ["".join(f"{part}." for part in shared[:end]) for end in range(len(shared) + 1)]
    return max(prefixes, key=lambda prefix: sum(prefix + key in theirs for key in ours))


def _tied_groups(state: State) -> list[list[str]]:
    groups: dict[object, list[str]] = {}
    for key, value in state.items():
        is_data = isinstance(value, torch.Tensor) and value.numel()
        identity = (value.data_ptr(), value.shape, value.stride()) if is_data else key
        groups.setdefault(identity, []).append(key)
    return list(groups.values())


def from_factory(factory: str, args: Mapping[str, Any]) -> nn.Module:
    with blamed(f"The factory {factory}"):
        model = resolve(factory)(**args)
    if not isinstance(model, nn.Module):
        raise InputError(f"{factory} returned a {type(model).__name__}. Return an nn.Module.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError(f"{factory} returned a model with lazy layers. Run it once on a batch.")
    return model


def from_exported(path: Path, device: torch.device) -> tuple[nn.Module, Any]:
    """A pt2 program as a module, and its example inputs. This trusts the file."""
    with path.open("rb") as file:
        program = torch.export.load(file)
    return as_evaluated(move_to_device_pass(program, device).module()), program.example_inputs


def as_evaluated(model: nn.Module) -> nn.Module:
    """An exported graph has its mode built in, and raises if an evaluator calls `eval()`."""
    if isinstance(model, torch.fx.GraphModule):
        for module in model.modules():
            module.training = False
        vars(model)["eval"] = lambda: model
    return model.eval()
