"""Presenting weights as a Hugging Face folder, with the right config, tokenizer and end of text."""

import copy
import dataclasses
import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from avgtasks.engine import base_alignment, config_diff, names, tied_weights, vocabularies
from avgtasks.engine.base_alignment import ModelTensors
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.values import are_identical
from avgtasks.errors import MismatchError
from avgtasks.formats import huggingface, ranks
from avgtasks.formats.checkpoint import ROOT, Checkpoint, Opener, Weight
from avgtasks.formats.sections import quantised_error
from avgtasks.formats.tensors import StoredTensor
from avgtasks.storage.source import MemorySource, read_json

GENERATION_CONFIG = "generation_config.json"
# What Hugging Face's tools would cut a model into.
_SHARD_BYTES = 5 * 10**9
_VOCABULARY = re.compile(r"tokenizer\.json|vocab\.\w+|.+\.(model|spm|tiktoken)")
_TOKENIZER_FILE = re.compile(
    rf"{_VOCABULARY.pattern}|tokenizer_config\.json|special_tokens_map\.json|added_tokens\.json"
    r"|merges\.txt|chat_template\.\w+|additional_chat_templates/.+"
)
_PROCESSOR_FILE = re.compile(r"\w*processor_config\.json|generation_config\.json")
_GENERATES = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
# These describe a model's weights as they are stored. For the other keys, a run's config counts.
_STORAGE_KEYS = (
    *("architectures", "dtype", "torch_dtype", "quantization_config"),
    *("tie_word_embeddings", "vocab_size", "text_config"),
)
_TIE_KEYS = ("tie_word_embeddings", "text_config")
# Without a generation config, transformers reads these from the model's.
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")

Tensors = Mapping[str, StoredTensor]


class Layout(NamedTuple):
    """What a Hugging Face folder has besides the values of its weights."""

    name: str
    config: dict[str, Any]
    files: Mapping[str, Opener]
    # The weights by their names on disk, and the file of each. Empty if it has none.
    tensors: Tensors
    shards: Mapping[StoredTensor, str]
    # Whether the inputs themselves carry it.
    is_own: bool = False


def layout_of(folder: Checkpoint) -> Layout | None:
    """Return the layout of a folder that has a config.json, with or without weights."""
    if huggingface.CONFIG not in folder.sidecars or len(folder.parts) > 1:
        return None
    config = read_json(folder.sidecars[huggingface.CONFIG]())
    if config.get("quantization_config"):
        raise quantised_error(folder.name, "quantization_config")
    if folder.adapter_config or not folder.shards:
        files = {name: file for name, file in folder.sidecars.items() if _travels(name)}
        return Layout(folder.name, config, files, {}, {})
    tensors = tensors_in(names.weights_of(folder, None))
    return Layout(folder.name, config, folder.sidecars, tensors, folder.shards)


def own_layout(checkpoint: Checkpoint, section: str | None) -> Layout | None:
    """Return the layout that per-rank shards carry: in `huggingface/`, or in the folder above."""
    chosen = set(names.weights_of(checkpoint, section).values())
    for path, part in (checkpoint.parts or {ROOT: checkpoint}).items():
        if part.format not in ranks.FORMATS or chosen - set(part.sections[()].values()):
            continue
        for folder in (posixpath.join(path, ranks.CONFIG_FOLDER), posixpath.dirname(path)):
            prefix = f"{folder}/" if folder else ""
            below = {
                p.removeprefix(prefix): f
                for p, f in checkpoint.sidecars.items()
                if p.startswith(prefix)
            }
            if huggingface.CONFIG in below:
                files = {name: file for name, file in below.items() if _travels(name)}
                config = read_json(below[huggingface.CONFIG]())
                return Layout(
                    f"{checkpoint.name}/{folder}".rstrip("/"), config, files, {}, {}, is_own=True
                )
    return None


def _travels(name: str) -> bool:
    """Whether a file in a trainer's folder belongs to the model."""
    is_code = name.startswith(("modeling_", "configuration_", "tokenization_"))
    return is_code or bool(_TOKENIZER_FILE.fullmatch(name) or _PROCESSOR_FILE.fullmatch(name))


def renamed(model: ModelTensors, wanted: Tensors, layout: Layout) -> Tensors | None:
    """Return a model's tensors under the wanted names, or None if that takes more than renaming."""
    like = Checkpoint(layout.name, huggingface.FORMAT, {}, [], config=layout.config)
    pairs = base_alignment.counterparts(ModelTensors(like, wanted), model, {})
    tensors = {name: model.tensors[own] for name, own in pairs.items()}
    shapes_fit = all(
        name in tensors and tensors[name].shape == t.shape for name, t in wanted.items()
    )
    # A tied head is stored only as the embedding.
    embeddings = [tensor for name, tensor in tensors.items() if names.is_embedding(name)]
    spare = [model.tensors[name] for name in model.tensors.keys() - pairs.values()]
    all_are_used = all(any(_are_same(t, other) for other in embeddings) for t in spare)
    return tensors if shapes_fit and all_are_used else None


def _are_same(one: StoredTensor, other: StoredTensor) -> bool:
    return one.shape == other.shape and are_identical([one, other])


def differences(models: Sequence[Checkpoint], layout: Layout) -> list[str]:
    """Return notices about the models' configs. Raise if their tokens or classes do not fit."""
    for model in models:
        own = own_layout(model, None)
        described = dataclasses.replace(model, sidecars=own.files) if own else model
        if found := vocabularies.token_difference(described, layout.files):
            raise MismatchError(
                f"{model.name} has another tokenizer than {layout.name}: in {found[0]}, "
                f"{found[1].text}. Give like a folder with the tokenizer that it was trained with."
            )
    like = Checkpoint(layout.name, huggingface.FORMAT, {}, [], config=layout.config)
    config_diff.differences([*models, like], some_are_unmatched=False)
    return config_diff.differences(models, some_are_unmatched=False)


def as_model_folder(checkpoint: Checkpoint, tensors: Tensors, layout: Layout) -> Checkpoint:
    """Return a checkpoint with these tensors, and all else from a layout."""
    if tensors.keys() == layout.tensors.keys():
        shards = {tensors[name]: layout.shards[own] for name, own in layout.tensors.items()}
    else:
        shards = _new_shards(tensors)
    largest = max(tensors.values(), key=lambda t: (t.dtype.is_floating_point, t.elements))
    keys = layout.config.keys() & {"dtype", "torch_dtype"} or {"dtype"}
    weights: dict[str, Weight] = dict(tensors)
    model = Checkpoint(
        checkpoint.name,
        huggingface.FORMAT,
        {(): weights},
        checkpoint.sources,
        verified=checkpoint.verified,
        counters=checkpoint.counters,
        shards=shards,
        sidecars=layout.files,
        config=layout.config | dict.fromkeys(keys, largest.saved_dtype.name),
    )
    for name in (name for name in tensors if name.endswith("lm_head.weight")):
        is_tied = tied_weights.declared_in_config(model) or (
            layout.tensors and name not in layout.tensors
        )
        embeddings = (tensor for own, tensor in tensors.items() if names.is_embedding(own))
        if is_tied and not any(_are_same(tensors[name], tensor) for tensor in embeddings):
            raise MismatchError(
                f"{layout.name} ties the head to the embedding, and {checkpoint.name} has trained "
                "them apart. Give like a folder with the config of its training."
            )
    return stopping_at_eos(model)


def _new_shards(tensors: Tensors) -> dict[StoredTensor, str]:
    numbers, number, size = {}, 1, 0
    for tensor in dict.fromkeys(tensors.values()):
        if size and size + tensor.nbytes > _SHARD_BYTES:
            number, size = number + 1, 0
        numbers[tensor], size = number, size + tensor.nbytes
    if number == 1:
        return dict.fromkeys(numbers, "model.safetensors")
    return {t: f"model-{own:05}-of-{number:05}.safetensors" for t, own in numbers.items()}


def untied_like(model: Checkpoint, untied: Checkpoint) -> Checkpoint:
    """Return a folder's model with a head of its own, if it ties the one that another has apart."""
    if not (model.shards and model.config and list(model.sections) == [()]):
        return model
    own, theirs = (tensors_in(names.weights_of(each, None)) for each in (model, untied))
    heads = [name for name in theirs if name.endswith("lm_head.weight") and name not in own]
    embeddings = [tensor for name, tensor in own.items() if names.is_embedding(name)]
    if len(heads) != 1 or len(embeddings) != 1 or tied_weights.declared_in_config(model) is False:
        return model
    head = copy.copy(embeddings[0])
    settings = {key: value for key, value in (untied.config or {}).items() if key in _TIE_KEYS}
    return dataclasses.replace(
        model,
        sections={(): model.sections[()] | {heads[0]: head}},
        shards=model.shards | {head: model.shards[embeddings[0]]},
        config=model.config | settings,
    )


def has_vocabulary(checkpoint: Checkpoint) -> bool:
    return any(map(_VOCABULARY.fullmatch, checkpoint.sidecars))


def with_files_of(model: Checkpoint, run: Checkpoint) -> Checkpoint:
    """Return a model with a run's tokenizer, chat template, processors and config."""
    files = dict(model.sidecars)
    if has_vocabulary(run):  # the files of two tokenizers would not fit each other
        files = {name: file for name, file in files.items() if not _TOKENIZER_FILE.fullmatch(name)}
    files |= {name: file for name, file in run.sidecars.items() if _travels(name)}
    config = model.config
    if config and run.config is None and huggingface.CONFIG in run.sidecars:
        own = read_json(run.sidecars[huggingface.CONFIG]())
        config = config | {key: value for key, value in own.items() if key not in _STORAGE_KEYS}
    # A decoder that classifies finds each text's end by its padding.
    is_classifier = any(
        "Classification" in name for name in (config or {}).get("architectures") or ()
    )
    if config and is_classifier and config.get("pad_token_id") is None:
        config = config | {"pad_token_id": vocabularies.special_id(files, "pad_token")}
    return stopping_at_eos(dataclasses.replace(model, sidecars=files, config=config))


def stopping_at_eos(model: Checkpoint) -> Checkpoint:
    """Return a model whose generation config stops at its tokenizer's end of text too."""
    config, files = model.config or {}, model.sidecars
    generates = any(name.endswith(_GENERATES) for name in config.get("architectures") or ())
    if not generates or (eos := vocabularies.special_id(files, "eos_token")) is None:
        return model
    if GENERATION_CONFIG in files:
        settings = read_json(files[GENERATION_CONFIG]())
    else:
        own = config | (config.get("text_config") or {})
        settings = {key: own[key] for key in _TOKEN_IDS if own.get(key) is not None}
    stops = settings.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if eos in stops:
        return model
    # With this mark, transformers would make the settings anew from the model's config.
    settings.pop("_from_model_config", None)
    text = json.dumps(settings | {"eos_token_id": [eos, *stops]}, indent=2) + "\n"
    source = MemorySource(memoryview(text.encode()), GENERATION_CONFIG)
    return dataclasses.replace(model, sidecars={**files, GENERATION_CONFIG: lambda: source})
