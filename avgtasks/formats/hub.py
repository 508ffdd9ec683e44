"""Hugging Face folders: models, sharded or not, and PEFT adapters."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from avgtasks.errors import damaged, listing
from avgtasks.formats import filenames, safetensors_file
from avgtasks.formats.checkpoint import Checkpoint, ExtraState, Weight
from avgtasks.formats.files import read_file
from avgtasks.formats.placeholders import Placeholder
from avgtasks.formats.sections import quantised
from avgtasks.formats.tensors import StoredTensor
from avgtasks.storage.atomic import Staging
from avgtasks.storage.source import Folder, Source, read_json

FORMAT = "Hugging Face folder"
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHTS = re.compile(
    r"(?P<base>adapter_model|diffusion_pytorch_model|pytorch_model|model)(?P<variant>\.\w+)?"
    r"(?P<shard>-\d+-of-\d+)?\.(?P<suffix>safetensors|bin)(?P<index>\.index(\.\w+)?\.json)?"
)
# Weights in another framework would be the newest checkpoint's, not the average.
_NOT_CARRIED = re.compile(
    r"\.(h5|msgpack|ot|onnx|onnx_data|tflite|gguf|pkl|distcp|mlmodel)$|\.index.*\.json$"
    r"|^trainer_state\.json$|^events\.out|^\."
)


def _weight_names(folder: Folder) -> list[re.Match[str]]:
    """The parsed names of a folder's weight files and shard indexes."""
    return [match for match in map(_WEIGHTS.fullmatch, folder.files) if match]


def _precedence(name: re.Match[str]) -> tuple[bool, bool, bool, str]:
    """Sorts files in the order in which from_pretrained looks for them."""
    return bool(name["shard"]), bool(name["variant"]), name["suffix"] == "bin", name["index"] or ""


def is_hub(folder: Folder) -> bool:
    """Whether a folder has Hugging Face's weight files, with a config or in shards."""
    described = CONFIG in folder.entries or ADAPTER_CONFIG in folder.entries
    return any(described or match["index"] or match["shard"] for match in _weight_names(folder))


def read(folder: Folder) -> Checkpoint:
    """Index the weights that from_pretrained would load, and read their config."""
    main = min(_weight_names(folder), key=_precedence)
    if main["shard"]:
        raise damaged(folder.name, "it has shards but not their index file")
    sources, weight_map = [], None
    if main["index"]:
        sources.append(folder.file(main.string))
        weight_map = read_json(sources[0])["weight_map"]
    names = sorted(set(weight_map.values())) if weight_map is not None else [main.string]

    base = main["base"].removeprefix("pytorch_")
    weights: dict[str, Weight] = {}
    shards, verified = {}, True
    for number, name in enumerate(names, 1):
        shard = read_file(folder.file(name))
        sources += shard.sources
        verified &= shard.verified
        numbered = f"-{number:05}-of-{len(names):05}" if len(names) > 1 else ""
        for key, weight in shard.sections.get((), {}).items():
            if key in weights:
                raise damaged(folder.name, f"{key!r} is in more than one shard")
            weights[key] = weight
            if isinstance(weight, StoredTensor):
                shards[weight] = f"{base}{numbered}.safetensors"
    if missing := sorted(set(weight_map or ()) - set(weights)):
        raise damaged(folder.name, f"its shards lack {listing(missing)}")

    found = Checkpoint(folder.name, FORMAT, {(): weights} if weights else {}, sources, verified)
    found.shards, found.sidecars = shards, sidecars_in(folder, found.passed_over)
    description = ADAPTER_CONFIG if base == "adapter_model" else CONFIG
    if description in folder.entries:
        sources.append(folder.file(description))
        config = read_json(sources[-1])
        if config.get("quantization_config"):
            raise quantised(folder.name, "quantization_config")
        if description == CONFIG:
            found.config = config
        else:
            found.adapter_config = config
    return found


def sidecars_in(
    folder: Folder, passed_over: list[str], prefix: str = ""
) -> dict[str, Callable[[], Source]]:
    """The files that an output folder inherits, such as tokenizers, down to one subfolder.

    Other weight files are added to `passed_over` instead.
    """
    found: dict[str, Callable[[], Source]] = {}
    for name in folder.files:
        if filenames.is_weight_file(name) and (prefix or not _WEIGHTS.fullmatch(name)):
            passed_over.append(prefix + name)
        elif not filenames.has_weight_suffix(name) and not _NOT_CARRIED.search(name):
            found[prefix + name] = functools.partial(folder.file, name)
    if prefix:
        return found
    for name in folder.folders:
        if not name.startswith((".", "checkpoint-", "global_step")):
            found |= sidecars_in(folder.folder(name), passed_over, f"{name}/")
    return found


def write(
    staging: Staging,
    newest: Checkpoint,
    placeholders: Mapping[StoredTensor, Placeholder],
    weights: Mapping[str, Placeholder | ExtraState],
) -> set[str]:
    """Lay out the weights as the newest input shards them; return the configs written."""
    shard_of = {placeholders[tensor]: name for tensor, name in newest.shards.items()}
    shards: dict[str, dict[str, Placeholder | ExtraState]] = defaultdict(dict)
    for key, weight in weights.items():
        shard = shard_of[weight] if isinstance(weight, Placeholder) else min(shard_of.values())
        shards[shard][key] = weight
    for name, members in shards.items():
        safetensors_file.write(staging.create(name), members, {})

    documents: dict[str, Any] = {}
    if len(shards) > 1:
        documents[f"{min(shards).partition('-')[0]}.safetensors.index.json"] = {
            "metadata": {"total_size": sum(placeholder.region.nbytes for placeholder in shard_of)},
            "weight_map": {key: name for name, members in shards.items() for key in members},
        }
    if newest.adapter_config is not None:
        documents[ADAPTER_CONFIG] = newest.adapter_config
    if newest.config is not None:
        documents[CONFIG] = dict(newest.config)
        # from_pretrained casts to the dtype in the config, which would undo a change of dtype.
        largest = max(newest.shards, key=lambda t: (t.dtype.is_floating_point, t.elements))
        dtype = placeholders[largest].region.dtype
        if dtype != largest.dtype:
            keys = newest.config.keys() & {"dtype", "torch_dtype"}
            documents[CONFIG] |= dict.fromkeys(keys, dtype.name)
    for name, document in documents.items():
        staging.create(name).write(0, memoryview(json.dumps(document, indent=2).encode() + b"\n"))
    return set(documents)
