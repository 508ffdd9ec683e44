"""The configuration and the class names that are saved with some weights, as flat tables."""

import posixpath
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from avgtasks.engine.meaning.vocabularies import Rows, names_rows, rows_of
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.inert import Foreign
from avgtasks.formats.trees import as_mapping, is_tensor
from avgtasks.storage.source import read_json

_SETTINGS_ENTRIES = set(
    "hyper_parameters hyperparameters hyperparams hparams config cfg args model_args model_config "
    "model_cfg model_kwargs train_args opt arch architecture".split()
)
_CONFIG_NAMES = ("config", "params.", "args.")
_METADATA_SETTINGS = ("ss_base_model_version", "ss_sd_model_name", "modelspec.architecture")
# A key is bookkeeping if it ends in one of these: where, when and with what it was written.
_BOOKKEEPING = tuple(
    "version time date timestamp step epoch iter iteration port host hostname device devices gpu "
    "gpus workers seed resume checkpoint ckpt hash commit dtype local_rank global_rank node_rank "
    "distributed_rank world_size run_name run_id exp_name experiment_name job_id use_cache "
    "inference_mode init_method so_far".split()
)
_PLACES = tuple(
    "dir directory folder path file root url uri output out name project load save".split()
)
_PROGRESS = ("_consumed_", "_skipped_", "_best_", "_current_")
_KEPT = ("base_model_name_or_path", "model_name")
_UNORDERED = ("target_modules", "target_parameters", "modules_to_save", "exclude_modules")
# Of a pickled module, an OmegaConf node or an optimizer called `opt`. They hold no settings.
_INTERNALS = {"_modules", "_parameters", "_buffers", "_parent", "_metadata", "param_groups"}
_MOST_NODES, _DEEPEST = 50_000, 8


@dataclass
class Description:
    """Settings and tables of names, each by a dotted key."""

    settings: dict[str, Any] = field(default_factory=dict)
    names: dict[str, Rows] = field(default_factory=dict)
    # Of the libraries that wrote the settings. A newer one adds keys that mean no change.
    versions: dict[str, Any] = field(default_factory=dict)
    _nodes: int = 0

    def add(self, node: Any, path: tuple[str, ...], *, is_settings: bool) -> None:
        """Take in a tree. Outside of settings, only tables of names and settings are looked for."""
        self._nodes += 1
        if self._nodes > _MOST_NODES or len(path) > _DEEPEST or is_tensor(node):
            return
        node, key, label = _unwrapped(node), path[-1].lower() if path else "", ".".join(path)
        rows = rows_of(_plain(node)) if names_rows(key) else {}
        if rows and min(rows) <= len(rows):  # ids start low, unlike counts of tokens
            self.names[label] = rows
        elif key.rstrip("_").endswith("version"):
            self.versions[label] = _plain(node)
        elif (mapping := as_mapping(node)) is not None:
            for name, child in mapping.items():
                if isinstance(name, str) and not is_tensor(child) and name not in _INTERNALS:
                    inside = is_settings or name in _SETTINGS_ENTRIES
                    self.add(child, (*path, name), is_settings=inside)
        elif is_settings and not _is_bookkeeping(path, value := _plain(node)):
            is_set = key in _UNORDERED and isinstance(value, list)
            self.settings[label] = sorted(value, key=str) if is_set else value


def _unwrapped(node: Any) -> Any:
    """What an OmegaConf node stands for."""
    if isinstance(node, Foreign) and node.kind.startswith("omegaconf."):
        state = as_mapping(node) or {}
        return state.get("_content", state.get("_val"))
    return node


def _plain(node: Any, depth: int = 2) -> Any:
    """Data as JSON would hold it, with None for other objects and for what lies deeper."""
    node = _unwrapped(node)
    if isinstance(node, str | int | float):
        return node if node == node else "NaN"
    if depth and isinstance(node, list | tuple):
        return [_plain(item, depth - 1) for item in node]
    if depth and (mapping := as_mapping(node)):
        items = ((k, v) for k, v in mapping.items() if isinstance(k, str | int))
        return {str(key): _plain(value, depth - 1) for key, value in items}
    return None


def _is_bookkeeping(path: tuple[str, ...], value: Any) -> bool:
    key = f"_{path[-1].lower()}"
    if key[1:] in _KEPT:
        return False
    if key.startswith(_PROGRESS):
        return True
    is_place = not isinstance(value, int | float)  # `drop_path` is a number
    endings = _BOOKKEEPING + _PLACES if is_place else _BOOKKEEPING
    if key == "_name" and len(path) > 2:  # as in `cfg.model.name`; at the top, it is the run's
        endings = ()
    is_logging = any(part.startswith(("wandb", "logg", "mlflow")) for part in path)
    is_private = key.startswith("__") and key not in ("__target_", "__class_name")
    is_rank = key == "_rank" and path[0] == "args" and len(path) == 2
    return is_logging or is_private or is_rank or key.endswith(tuple(f"_{e}" for e in endings))


def describe(checkpoint: Checkpoint) -> dict[str, Description]:
    """What each of a checkpoint's parts and config files says, by its path."""
    found: dict[str, Description] = {}
    for path, part in (checkpoint.parts or {"": checkpoint}).items():
        own = found[path if len(checkpoint.parts) > 1 else ""] = Description()
        metadata = {key: part.metadata[key] for key in _METADATA_SETTINGS if key in part.metadata}
        for document in (part.config, part.adapter_config, metadata):
            own.add(document or {}, (), is_settings=True)
        if part.pickled:
            own.add(part.pickled.root, (), is_settings=False)
    read_already = {
        posixpath.join(path, "config.json" if part.config is not None else "adapter_config.json")
        for path, part in (checkpoint.parts or {"": checkpoint}).items()
        if part.shards
    }
    for path, open_file in checkpoint.sidecars.items():
        name = posixpath.basename(path)
        is_config = name.endswith(".json") and any(word in name for word in _CONFIG_NAMES)
        if is_config and path not in read_already and name != "tokenizer_config.json":
            with suppress(InputError):  # it is only copied, so it need not be an object
                document = read_json(open_file())
                found.setdefault(path, Description()).add(document, (), is_settings=True)
    return found
