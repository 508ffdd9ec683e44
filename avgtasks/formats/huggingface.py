"""Reading and writing Hugging Face folders: models, sharded or not, and PEFT adapters."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from avgtasks.errors import damaged, listing
from avgtasks.formats import filenames, safetensors_file
from avgtasks.formats.checkpoint import Checkpoint, ExtraState, Weight
from avgtasks.formats.file_types import read_file
from avgtasks.formats.sections import quantised_error
from avgtasks.formats.tensors import Placeholder, StoredTensor
from avgtasks.storage.atomic import Staging
from avgtasks.storage.source import Folder, read_json

FORMAT = "Hugging Face folder"
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHTS = re.compile(
    r"(?P<base>adapter_model|diffusion_pytorch_model|pytorch_model|model)(?P<variant>\.\w+)?"
    r"(?P<shard>-\d+-of-\d+)?\.(?P<suffix>safetensors|bin)(?P<index>\.index(\.\w+)?\.json)?"
)
# What trainers and publishers keep beside a model: other checkpoints, or a copy in another layout.
_TRAINERS_COPY = re.compile(
    r"checkpoint-.*|global_step.*|pytorch_model_fsdp.*|sharded|original|consolidated([.-].*)?"
)


def _weight_names(folder: Folder) -> list[re.Match[str]]:
    """Return the parsed names of a folder's weight files and shard indexes."""
    return [match for match in map(_WEIGHTS.fullmatch, folder.files) if match]


def _precedence(name: re.Match[str]) -> tuple[bool, bool, bool, str]:
    """Return a key that sorts files in the order in which `from_pretrained` looks for them."""
    return bool(name["shard"]), bool(name["variant"]), name["suffix"] == "bin", name["index"] or ""


def is_model_folder(folder: Folder) -> bool:
    """Whether a folder has Hugging Face's weight files, with a config or in shards."""
    described = CONFIG in folder.entries or ADAPTER_CONFIG in folder.entries
    return any(described or match["index"] or match["shard"] for match in _weight_names(folder))


def is_trainers_copy(name: str) -> bool:
    """Whether an entry beside a model is another checkpoint, or the same in another layout."""
    return bool(_TRAINERS_COPY.fullmatch(name))


def is_copy(name: str) -> bool:
    """Whether a file, unless it is the model's own, is a copy of the model or an index of one."""
    is_weights = filenames.has_weight_suffix(name.removesuffix(".index.json"))
    return (is_weights and is_trainers_copy(name)) or bool(_WEIGHTS.fullmatch(name))


def own_files(model: Checkpoint) -> list[str]:
    """Return the names of the weight files and the index that a model was read from."""
    names = (source.name.rpartition("/")[2] for source in model.sources)
    return [name for name in names if name not in (CONFIG, ADAPTER_CONFIG)]


def _whole_set(folder: Folder, shard: re.Match[str]) -> list[str]:
    """Return the names in a shard's set, `1-of-N` to `N-of-N`. Raise if one is missing."""
    matches = filter(None, map(filenames.SHARD.fullmatch, folder.files))
    names = [match.string for match in matches if _set_of(match) == _set_of(shard)]
    if len(names) < int(shard["count"]):
        raise damaged(folder.name, f"it has only {len(names)} of the shards like {shard.string!r}")
    return sorted(names)


def _set_of(shard: re.Match[str]) -> tuple[str, ...]:
    """Return what the names of all shards in one set have in common."""
    return shard.group("before", "count", "after")


def require_whole_sets(folder: Folder) -> None:
    """Raise if a folder has only some of a numbered set of weight files."""
    weight_files = filter(filenames.is_weight_file, folder.files)
    shards = filter(None, map(filenames.SHARD.fullmatch, weight_files))
    one_of_each_set = {_set_of(shard): shard for shard in shards}
    for shard in one_of_each_set.values():
        _whole_set(folder, shard)


def read(folder: Folder) -> Checkpoint:
    """Return the weights that `from_pretrained` would load from a folder, with their config."""
    main = min(_weight_names(folder), key=_precedence)
    sources, weight_map, names = [], {}, [main.string]
    if main["index"]:
        sources.append(folder.file(main.string))
        weight_map = read_json(sources[0])["weight_map"]
        names = sorted(set(weight_map.values()))
    elif first := filenames.SHARD.fullmatch(main.string):
        names = _whole_set(folder, first)

    base = main["base"].removeprefix("pytorch_")
    weights: dict[str, Weight] = {}
    shards, files = {}, [read_file(folder.file(name)) for name in names]
    for number, shard in enumerate(files, 1):
        sources += shard.sources
        numbered = f"-{number:05}-of-{len(names):05}" if len(names) > 1 else ""
        for key, weight in shard.sections.get((), {}).items():
            if key in weights:
                raise damaged(folder.name, f"{key!r} is in more than one shard")
            weights[key] = weight
            if isinstance(weight, StoredTensor):
                shards[weight] = f"{base}{numbered}.safetensors"
    if missing := sorted(set(weight_map) - set(weights)):
        raise damaged(folder.name, f"its shards lack {listing(missing)}")

    found = Checkpoint(
        folder.name, FORMAT, {(): weights} if weights else {}, sources, shards=shards
    )
    found.verified = all(file.verified for file in files)
    found.is_average = all(file.is_average for file in files)
    for file in files:
        # from_pretrained reads only the top level of a file.
        nested_sections = [".".join(path) for path in file.sections if path]
        found.passed_over += file.passed_over + nested_sections
    config_name = ADAPTER_CONFIG if base == "adapter_model" else CONFIG
    if config_name in folder.entries:
        sources.append(folder.file(config_name))
        config = read_json(sources[-1])
        if config.get("quantization_config"):
            raise quantised_error(folder.name, "quantization_config")
        if config_name == CONFIG:
            found.config = config
        else:
            found.adapter_config = config
    return found


def write(
    staging: Staging,
    prefix: str,
    newest: Checkpoint,
    placeholders: Mapping[StoredTensor, Placeholder],
    weights: Mapping[str, Placeholder | ExtraState],
) -> set[str]:
    """Lay out the weights in the newest input's shards, and write the config and the index.

    Return the paths of those JSON files.
    """
    shard_of = {placeholders[tensor]: name for tensor, name in newest.shards.items()}
    shards: dict[str, dict[str, Placeholder | ExtraState]] = defaultdict(dict)
    for key, weight in weights.items():
        shard = shard_of[weight] if isinstance(weight, Placeholder) else min(shard_of.values())
        shards[shard][key] = weight
    for name, members in shards.items():
        safetensors_file.write(staging.create(prefix + name), members, {})

    documents: dict[str, Any] = {}
    if len(shards) > 1:
        base = min(shards).partition("-")[0]
        documents[f"{base}.safetensors.index.json"] = {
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
        text = json.dumps(document, indent=2).encode() + b"\n"
        staging.create(prefix + name).write(0, memoryview(text))
    return {prefix + name for name in documents}
