"""Giving a base model the sizes that it had when an adapter was trained on it.

An adapter's config records neither the vocabulary nor the number of labels, but its tensors do.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from avgtasks.engine.states import State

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
