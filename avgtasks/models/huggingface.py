"""Models that a Hugging Face config or a PEFT adapter's config describes."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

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
    """The model that an adapter was trained on, from its folder or from the hub.

    Weights that the folder lacks, such as a new head, are NaN until an adapter supplies them.
    """
    name = adapter["base_model_name_or_path"]
    with blamed(f"Loading the adapter's base model {name!r} (or give model.factory)"):
        kind = _base_class(adapter)
        with without_progress_bars():
            model, info = kind.from_pretrained(
                name, revision=adapter.get("revision"), output_loading_info=True
            )
    for key, parameter in model.named_parameters():
        # A bare encoder has a pooler whether or not anything reads it.
        if key in info["missing_keys"] and not key.startswith("pooler."):
            mark_unknown(parameter)
    loaded: nn.Module = model
    return loaded


def _base_class(adapter: Config) -> Any:
    """The class that PEFT's auto classes choose, or else the one that the base's config names."""
    transformers, peft = library("transformers"), library("peft")
    name = adapter["base_model_name_or_path"]
    if task := peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(adapter.get("task_type")):
        return getattr(peft, f"Auto{task.__name__}")._target_class
    if mapping := adapter.get("auto_mapping"):
        # A checkpoint does not get to choose which other package is imported.
        is_known = mapping["parent_library"].partition(".")[0] == "transformers"
        kind = getattr(transformers, mapping["base_model_class"], None) if is_known else None
    else:
        config = transformers.AutoConfig.from_pretrained(name, revision=adapter.get("revision"))
        kind = architecture(config.to_dict())
    if kind is None:
        raise InputError(
            f"The adapter's base model {name!r} is not of a class that transformers has. "
            "Add model.factory: module:function, which returns the base model."
        )
    return kind


def unwrapped(base: nn.Module) -> nn.Module:
    """The model inside a PeftModel, or else the model itself."""
    inner: nn.Module = (
        base.get_base_model() if isinstance(base, library("peft").PeftModel) else base
    )
    return inner


def without_adapter(base: nn.Module) -> nn.Module:
    """Take away the adapter that a factory may have added for training."""
    bare: nn.Module = base if unwrapped(base) is base else cast(Any, base).unload()
    return bare


def merged(base: nn.Module, state: State, name: str, adapter: Config) -> nn.Module:
    """The base model, with an adapter's update added into it. This changes `base`."""
    peft = library("peft")
    with blamed(f"Merging the adapter {name} into its base model"):
        base = without_adapter(base)
        config = peft.get_peft_config(copy.deepcopy(dict(adapter, inference_mode=True)))
        if config.is_prompt_learning:
            raise InputError(
                f"{name} is a learned prompt, which cannot be merged into a model. "
                "Average it with `avgtasks average`, and load the result with PEFT."
            )
        resize_for(base, state, adapter)
        model = peft.get_peft_model(base, config)
        expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        if not (wrong := expected.keys() - state.keys()):
            unused = peft.set_peft_model_state_dict(model, dict(state)).unexpected_keys
            wrong = {key for key in unused if not _is_repeat(key, state, expected)}
        if wrong:
            raise MismatchError(
                f"{name} does not fit its base: {listing(sorted(wrong))}. Check model.factory."
            )
        plain: nn.Module = model.merge_and_unload()
    if unknown := unknown_weights(plain):
        raise MismatchError(
            f"Neither {name} nor its base has all the values of {listing(unknown)}, so they would "
            "be left random. Save them with the adapter (modules_to_save, or "
            "save_embedding_layers=True), or give a model.factory that returns the base as it "
            "was in training."
        )
    correct_ties(plain)
    return plain


def _is_repeat(key: str, state: State, used: State) -> bool:
    """Whether PEFT has saved a tensor a second time, as it does along with resized embeddings."""
    if key not in state or {"modules_to_save", "token_adapter"}.isdisjoint(key.split(".")):
        return False
    return any(torch.equal(state[key], state[other]) for other in used)


_PREFIX = "base_model.model."
# The tensors that an adapter may have for an embedding or output layer, and their token axis.
_TOKEN_AXES = {
    "weight": 0,
    "base_layer.weight": 0,
    "token_adapter.base_layer.weight": 0,
    "lora_embedding_A": 1,
    "lora_B.weight": 0,
}


def resize_for(base: Any, state: State, adapter: Mapping[str, Any]) -> None:
    """Resize a transformers model's vocabulary and head to the adapter's. New rows are NaN."""
    if hasattr(base, "resize_token_embeddings"):
        _resize_vocabulary(base, state, adapter)
        _resize_head(base, state)


def mark_unknown(weights: torch.Tensor) -> None:
    """Fill weights with NaN, so that it shows if the adapter does not replace them."""
    weights.detach().fill_(torch.nan)


def unknown_weights(model: nn.Module) -> list[str]:
    """The weights that still have a NaN."""
    floats = ((n, p) for n, p in model.named_parameters() if p.is_floating_point() and p.numel())
    return [name for name, parameter in floats if parameter.detach().max().isnan()]


def correct_ties(model: Any) -> None:
    """Note in the config that an adapter has untied the embeddings, or loading would tie them."""
    if hasattr(model, "resize_token_embeddings") and len(layers := _token_layers(model)) == 2:
        first, last = layers.values()
        if first.weight.data_ptr() != last.weight.data_ptr():
            model.config.tie_word_embeddings = False


def _token_layers(model: Any) -> dict[str, Any]:
    """The input embedding and the output layer, by name. Models of images or sound have none."""
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return {}
    if not isinstance(embedding, nn.Embedding):
        return {}
    wanted = (embedding, model.get_output_embeddings())
    return {name: layer for name, layer in model.named_modules() if layer in wanted}


def _resize_vocabulary(base: Any, state: State, adapter: Mapping[str, Any]) -> None:
    if not (layers := _token_layers(base)):
        return
    old = base.get_input_embeddings().num_embeddings
    sizes = [
        state[key].shape[axis]
        for name, layer in layers.items()
        for suffix, axis in _TOKEN_AXES.items()
        if (key := f"{_PREFIX}{name}.{suffix}") in state and len(layer.weight) == old
    ]
    new = max(sizes) if sizes else max([old, *(token + 1 for token in _trained_tokens(adapter))])
    if new != old:
        base.resize_token_embeddings(new, mean_resizing=False)
        for layer in _token_layers(base).values():
            mark_unknown(layer.weight[old:])


def _trained_tokens(adapter: Mapping[str, Any]) -> list[int]:
    tokens = adapter.get("trainable_token_indices") or adapter.get("token_indices") or []
    return [t for some in tokens.values() for t in some] if isinstance(tokens, dict) else tokens


def _resize_head(base: Any, state: State) -> None:
    old = new = base.config.num_labels
    for name, layer in list(base.named_modules()):
        saved = state.get(f"{_PREFIX}{name}.weight")
        is_head = isinstance(layer, nn.Linear) and layer.out_features == old
        if is_head and saved is not None and len(saved) != old:
            new, has_bias = len(saved), layer.bias is not None
            head = nn.Linear(layer.in_features, new, has_bias, dtype=layer.weight.dtype)
            for parameter in head.parameters():
                mark_unknown(parameter)
            base.set_submodule(name, head)
    if new != old:
        # The base's label names and kind of problem were those of another task.
        base.config.num_labels, base.config.problem_type = new, None
        for layer in base.modules():
            if vars(layer).get("num_labels") == old:
                layer.num_labels = new
