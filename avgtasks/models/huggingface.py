"""Models that a Hugging Face config or a PEFT adapter's config describes."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from avgtasks.engine.states import State
from avgtasks.errors import InputError, MismatchError, listing
from avgtasks.models.user_code import blamed

Config = Mapping[str, Any]


def library(name: str) -> Any:
    if find_spec(name) is None:
        raise InputError(
            f"These checkpoints need {name}. Install avgtasks with its `huggingface` extra."
        )
    return import_module(name)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    logging = library("transformers").utils.logging
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def architecture(config: Config | None) -> Any:
    """The transformers class that a config names, or None. No remote code is fetched."""
    if not (config and config.get("architectures") and config.get("model_type")):
        return None
    transformers = library("transformers")
    found = getattr(transformers, str(config["architectures"][0]), None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _main_dtype(state: State) -> torch.dtype:
    floats = (t for t in state.values() if isinstance(t, torch.Tensor) and t.is_floating_point())
    return max(floats, key=torch.Tensor.numel).dtype


def from_config(config: Config, state: State, name: str) -> nn.Module:
    """The model that a config describes. It takes over the tensors of `state`."""
    kind = architecture(config)
    with blamed(f"Loading {name} with transformers"), without_progress_bars():
        model, info = kind.from_pretrained(
            None,
            config=kind.config_class.from_dict(copy.deepcopy(dict(config))),
            state_dict=state,
            dtype=_main_dtype(state),
            output_loading_info=True,
        )
    if wrong := [*info["missing_keys"], *info["mismatched_keys"]]:
        raise MismatchError(
            f"{name} does not fit {kind.__name__}: {listing(sorted(map(str, wrong)))} would be "
            "left random. Check its config.json, or give model.factory."
        )
    loaded: nn.Module = model
    return loaded


def base_model(adapter: Config) -> nn.Module:
    """The model that an adapter was trained on, from its folder or from the hub."""
    name = adapter["base_model_name_or_path"]
    transformers, peft = library("transformers"), library("peft")
    with blamed(f"Loading the adapter's base model {name!r} (or give model.factory)"):
        task = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(adapter.get("task_type"))
        wanted = task and getattr(peft, f"Auto{task.__name__}")._target_class
        kind = wanted or architecture(transformers.AutoConfig.from_pretrained(name).to_dict())
        with without_progress_bars():
            model: nn.Module = kind.from_pretrained(name, revision=adapter.get("revision"))
    return model


def merged(base: nn.Module, state: State, name: str, adapter: Config) -> nn.Module:
    """The base model, with an adapter's update added into it."""
    peft = library("peft")
    with blamed(f"Merging the adapter {name} into its base model"):
        base = base.unload() if isinstance(base, peft.PeftModel) else base
        config = peft.get_peft_config(dict(adapter, inference_mode=True))
        model = peft.get_peft_model(base, config)
        expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        unused = peft.set_peft_model_state_dict(model, dict(state)).unexpected_keys
        if wrong := [*(expected.keys() - state.keys()), *unused]:
            raise MismatchError(
                f"{name} does not fit its base: {listing(sorted(wrong))}. Check model.factory."
            )
        plain: nn.Module = model.merge_and_unload()
    return plain
