"""Building the model that a Hugging Face config describes, and merging a PEFT adapter into one.

An adapter's config records neither the size of the vocabulary nor the number of labels that it was
trained with. Its tensors do, so the base model is resized by them. New weights are filled with NaN,
which shows afterwards whether the adapter has supplied them.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from avgtasks.engine.states import State
from avgtasks.errors import InputError, MismatchError, listing
from avgtasks.models.transformers_private import declared_ties, with_names_on_disk
from avgtasks.models.user_code import blamed

Config = Mapping[str, Any]

# The class of transformers that PEFT loads the base model with, for each `task_type`.
AUTO_CLASS_OF_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
# What PEFT puts before the base model's own name for a weight.
_ADAPTER_PREFIX = "base_model.model."
# The values of `init_lora_weights` that leave the base as it is, or that PEFT applies to it again.
_REPRODUCIBLE_STARTS = ("True", "False", "gaussian", "eva", "orthogonal", "pissa", "olora")
# The tensors that an adapter may have for an embedding or output layer, and their token axis.
_TOKEN_AXES = {
    "weight": 0,
    "base_layer.weight": 0,
    "token_adapter.base_layer.weight": 0,
    "lora_embedding_A": 1,
    "lora_B.weight": 0,
}


def library(name: str) -> Any:
    """Import one of Hugging Face's libraries, or raise an error that says how to install it."""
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
    """Return the transformers class that a config names, or None. No remote code is fetched."""
    if not (config and config.get("architectures") and config.get("model_type")):
        return None
    transformers = library("transformers")
    found = getattr(transformers, str(config["architectures"][0]), None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _main_dtype(state: State) -> torch.dtype:
    """Return the dtype of the largest floating-point tensor."""
    floats = (t for t in state.values() if isinstance(t, torch.Tensor) and t.is_floating_point())
    return max(floats, key=torch.Tensor.numel).dtype


def from_config(config: Config, state: State, name: str, *, uses_all: bool = False) -> nn.Module:
    """Return the model that a config describes. It takes over the tensors of `state`.

    With `uses_all`, a tensor that the model has no place for is an error.
    """
    kind = architecture(config)
    with blamed(f"Loading {name} with transformers"), without_progress_bars():
        model, info = kind.from_pretrained(
            None,
            config=kind.config_class.from_dict(copy.deepcopy(dict(config))),
            state_dict=state,
            dtype=_main_dtype(state),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the error below can name them
        )
    if wrong := [*info["missing_keys"], *info["mismatched_keys"]]:
        raise MismatchError(
            f"{name} does not fit {kind.__name__}: {listing(sorted(map(str, wrong)))} would be "
            "left random. Check that config.json, with its `architectures`, is this model's."
        )
    if uses_all and (unused := sorted(info["unexpected_keys"])):
        raise MismatchError(
            f"{name} does not fit {kind.__name__}, which has no place for {listing(unused)}. "
            "Choose the model's own weights with a section, or write a file without like."
        )
    loaded: nn.Module = model
    return loaded


def saved_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Return the name and shape of each weight that transformers would save for a config."""
    kind = architecture(config)
    with blamed("Building the model in config.json"), torch.device("meta"):
        model = kind(kind.config_class.from_dict(copy.deepcopy(dict(config))))
        tied = declared_ties(model)
        state = {key: tensor for key, tensor in model.state_dict().items() if key not in tied}
        return {key: tuple(t.shape) for key, t in with_names_on_disk(model, state).items()}


def save(model: Any, folder: Path, *, names_on_disk: bool = True) -> None:
    """Save a model with the names that the Hub has for its weights, or with those in memory."""
    with without_progress_bars():
        model.save_pretrained(folder, save_original_format=names_on_disk)


def restore_generation_config(model: Any, folder: Path) -> None:
    """Give a model that generates text the settings for that in a folder, if it has any."""
    if hasattr(model, "generation_config") and (folder / "generation_config.json").is_file():
        model.generation_config = library("transformers").GenerationConfig.from_pretrained(folder)


def base_model(adapter: Config) -> nn.Module:
    """Load the model that an adapter was trained on, from its folder or from the Hub.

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
            _fill_with_nan(parameter)
    loaded: nn.Module = model
    return loaded


def save_base_tokenizer(adapter: Config, folder: Path) -> None:
    """Save the tokenizer and the processors of an adapter's base, if it has any."""
    name, processor = adapter.get("base_model_name_or_path"), library("transformers").AutoProcessor
    with suppress(OSError, ValueError):  # the export then says that it has no pipeline to serve
        if name and (found := processor.from_pretrained(name, revision=adapter.get("revision"))):
            # Without its files, a tokenizer is built with nothing but special tokens.
            tokenizer = getattr(found, "tokenizer", found)
            if not hasattr(tokenizer, "vocab_size") or len(tokenizer) > len(
                tokenizer.all_special_ids
            ):
                found.save_pretrained(folder)


def _base_class(adapter: Config) -> Any:
    """Return the class for the adapter's task, or else the one that a config names."""
    transformers = library("transformers")
    library("peft")  # say that it is missing before the base is downloaded
    name = adapter["base_model_name_or_path"]
    if auto_class := AUTO_CLASS_OF_TASK.get(adapter.get("task_type", "")):
        return getattr(transformers, auto_class)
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
    """Return the model inside a PeftModel, or else the model itself."""
    inner: nn.Module = (
        base.get_base_model() if isinstance(base, library("peft").PeftModel) else base
    )
    return inner


def without_adapter(base: nn.Module) -> nn.Module:
    """Return the model without the adapter that a factory may have added for training."""
    bare: nn.Module = base if unwrapped(base) is base else cast(Any, base).unload()
    return bare


def merged(base: nn.Module, state: State, name: str, adapter: Config) -> nn.Module:
    """Return the base model with an adapter's update added into it. This changes `base`."""
    peft = library("peft")
    with blamed(f"Merging the adapter {name} into its base model"):
        base = without_adapter(base)
        config = peft.get_peft_config(copy.deepcopy(dict(adapter, inference_mode=True)))
        if config.is_prompt_learning:
            raise InputError(
                f"{name} is a learned prompt, which cannot be merged into a model. "
                "Average it with `avgtasks average`, and load the result with PEFT."
            )
        if not str(adapter.get("init_lora_weights", True)).startswith(_REPRODUCIBLE_STARTS):
            raise InputError(
                f"{name} began by changing its base ({adapter['init_lora_weights']}), which cannot "
                "be repeated here. Merge it in the training's own process, and give that model."
            )
        _resize_for_adapter(base, state, adapter)
        _untie_if_adapted(base, state, adapter)
        model = peft.get_peft_model(base, config)
        expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        wrong = expected.keys() - state.keys()
        if not wrong:
            unused = peft.set_peft_model_state_dict(model, dict(state)).unexpected_keys
            wrong = {key for key in unused if not _is_repeat(key, state, expected)}
        if wrong:
            raise MismatchError(
                f"{name} does not fit its base: {listing(sorted(wrong))}. Give the model that it "
                "was trained on."
            )
        plain: nn.Module = model.merge_and_unload()
    if unknown := _weights_with_nan(plain):
        raise MismatchError(
            f"Neither {name} nor its base has all the values of {listing(unknown)}, so they would "
            "be left random. Save them with the adapter (modules_to_save, or "
            "save_embedding_layers=True), or give a model.factory that returns the base as it "
            "was in training."
        )
    _record_untied_embeddings(plain)
    return plain


def _is_repeat(key: str, state: State, used: State) -> bool:
    """Whether PEFT has saved a tensor a second time, as it does along with resized embeddings."""
    if key not in state or {"modules_to_save", "token_adapter"}.isdisjoint(key.split(".")):
        return False
    return any(torch.equal(state[key], state[other]) for other in used)


def _resize_for_adapter(base: Any, state: State, adapter: Mapping[str, Any]) -> None:
    """Resize a transformers model's vocabulary and head to the adapter's. New rows are NaN."""
    if hasattr(base, "resize_token_embeddings"):
        _resize_vocabulary(base, state, adapter)
        _resize_head(base, state)


def _untie_if_adapted(base: Any, state: State, adapter: Config) -> None:
    """Give a tied head its own weight if LoRA updates it or the embedding, but not both alike."""
    if adapter.get("ensure_weight_tying") or not hasattr(base, "resize_token_embeddings"):
        return
    layers = _token_layers(base)
    factors = tuple(f"{_ADAPTER_PREFIX}{name}.lora_" for name in layers)
    if len(layers) == 2 and any(key.startswith(factors) for key in state):
        head = base.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone())


def _fill_with_nan(weights: torch.Tensor) -> None:
    """Fill weights with NaN, so that it shows if the adapter does not replace them."""
    weights.detach().fill_(torch.nan)


def _weights_with_nan(model: nn.Module) -> list[str]:
    """Return the names of the parameters that hold a NaN."""
    floats = ((n, p) for n, p in model.named_parameters() if p.is_floating_point() and p.numel())
    return [name for name, parameter in floats if parameter.detach().max().isnan()]


def _record_untied_embeddings(model: Any) -> None:
    """Note in the config that an adapter has untied the embeddings, or loading would tie them."""
    if hasattr(model, "resize_token_embeddings") and len(layers := _token_layers(model)) == 2:
        first, last = layers.values()
        if first.weight.data_ptr() != last.weight.data_ptr():
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False


def _token_layers(model: Any) -> dict[str, Any]:
    """Return the input embedding and the output layer by name. A model of images has neither."""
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
        if (key := f"{_ADAPTER_PREFIX}{name}.{suffix}") in state and len(layer.weight) == old
    ]
    # Without such a tensor, only the ids of the trained tokens can show that tokens were added.
    new = max(sizes or [old, *(token + 1 for token in _trained_tokens(adapter))])
    if new != old:
        base.resize_token_embeddings(new, mean_resizing=False)
        for layer in _token_layers(base).values():
            _fill_with_nan(layer.weight[old:])


def _trained_tokens(adapter: Mapping[str, Any]) -> list[int]:
    """Return the ids of the tokens whose embeddings an adapter has trained."""
    tokens = adapter.get("trainable_token_indices") or adapter.get("token_indices") or []
    if isinstance(tokens, dict):  # a list for each layer
        return [token for of_layer in tokens.values() for token in of_layer]
    return tokens


def _resize_head(base: Any, state: State) -> None:
    """Replace a classifier's head if the adapter has one for another number of labels."""
    old = new = base.config.num_labels
    for name, layer in list(base.named_modules()):
        saved = state.get(f"{_ADAPTER_PREFIX}{name}.weight")
        is_head = isinstance(layer, nn.Linear) and layer.out_features == old
        if is_head and saved is not None and len(saved) != old:
            new, has_bias = len(saved), layer.bias is not None
            head = nn.Linear(layer.in_features, new, has_bias, dtype=layer.weight.dtype)
            for parameter in head.parameters():
                _fill_with_nan(parameter)
            base.set_submodule(name, head)
    if new != old:
        # The base's label names and kind of problem were those of another task.
        base.config.num_labels, base.config.problem_type = new, None
        for layer in base.modules():
            if vars(layer).get("num_labels") == old:
                layer.num_labels = new
