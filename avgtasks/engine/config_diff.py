"""Comparing the configs, class names and vocabularies that are saved with the inputs' weights.

Weights with equal shapes can always be averaged, but the result is useless if their rows stand for
different tokens or classes, or if the models were configured differently.
"""

import posixpath
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from avgtasks.engine.vocabularies import (
    RowDifference,
    Rows,
    Vocabularies,
    chat_template,
    is_name_table,
    row_difference,
    rows_of,
)
from avgtasks.errors import InputError, MismatchError, listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.pickles import PickledCall
from avgtasks.formats.sections import as_mapping, is_tensor
from avgtasks.storage.source import read_json

# The entries of a torch file that hold settings.
_SETTINGS_ENTRIES = set(
    "hyper_parameters hyperparameters hyperparams hparams config cfg args model_args model_config "
    "model_cfg model_kwargs train_args opt arch architecture".split()
)
_CONFIG_FILE_WORDS = ("config", "params.", "args.")
# The keys of safetensors metadata in which kohya names an adapter's base.
_METADATA_SETTINGS = ("ss_base_model_version", "ss_sd_model_name", "modelspec.architecture")
# A key is bookkeeping if it ends in one of these: where, when and with what it was written.
_BOOKKEEPING = tuple(
    "version time date timestamp step epoch iter iteration port host hostname device devices gpu "
    "gpus workers seed resume checkpoint ckpt hash commit dtype local_rank global_rank node_rank "
    "distributed_rank world_size run_name run_id exp_name experiment_name job_id use_cache "
    "inference_mode init_method so_far".split()
)
# So is a key that ends in one of these, unless its value is a number, as that of `drop_path` is.
_LOCATIONS = tuple(
    "dir directory folder path file root url uri output out name project load save".split()
)
_PROGRESS_PREFIXES = ("_consumed_", "_skipped_", "_best_", "_current_")
_NEVER_BOOKKEEPING = ("base_model_name_or_path", "model_name")
# PEFT writes these sets as lists, in any order.
_UNORDERED = ("target_modules", "target_parameters", "modules_to_save", "exclude_modules")
# These belong to a pickled module, an OmegaConf node or an optimizer, and hold no settings.
_INTERNALS = {"_modules", "_parameters", "_buffers", "_parent", "_metadata", "param_groups"}
# A pickle may hold any amount of data, or a cycle. Real configs stay far below these bounds.
_MOST_NODES = 50_000
_DEEPEST = 8
_SETTINGS_SHOWN = 12


@dataclass
class FlatConfig:
    """The settings and the tables of names in one file, each under a dotted key."""

    settings: dict[str, Any] = field(default_factory=dict)
    names: dict[str, Rows] = field(default_factory=dict)
    # The versions of the libraries that wrote the settings.
    versions: dict[str, Any] = field(default_factory=dict)
    _nodes: int = 0

    def add(self, node: Any, path: tuple[str, ...], *, is_settings: bool) -> None:
        """Record what a tree holds. Its plain values count only if they lie within settings."""
        self._nodes += 1
        if self._nodes > _MOST_NODES or len(path) > _DEEPEST or is_tensor(node):
            return
        node = _unwrapped(node)
        key = path[-1].lower() if path else ""
        label = ".".join(path)
        rows = rows_of(_plain(node)) if is_name_table(key) else {}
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
    """Return the value of an OmegaConf node, or any other node as it is."""
    if isinstance(node, PickledCall) and node.kind.startswith("omegaconf."):
        state = as_mapping(node) or {}
        return state.get("_content", state.get("_val"))
    return node


def _plain(node: Any, depth: int = 2) -> Any:
    """Return data as JSON would hold it, with None for other objects and for what lies deeper."""
    node = _unwrapped(node)
    if isinstance(node, str | int | float):
        is_nan = node != node  # as a number, it would differ from itself in every comparison
        return "NaN" if is_nan else node
    if depth and isinstance(node, list | tuple):
        return [_plain(item, depth - 1) for item in node]
    if depth and (mapping := as_mapping(node)):
        items = ((k, v) for k, v in mapping.items() if isinstance(k, str | int))
        return {str(key): _plain(value, depth - 1) for key, value in items}
    return None


def _is_bookkeeping(path: tuple[str, ...], value: Any) -> bool:
    """Whether a setting only records where, when or with what a checkpoint was written."""
    key = path[-1].lower()
    if key in _NEVER_BOOKKEEPING:
        return False
    is_progress = f"_{key}".startswith(_PROGRESS_PREFIXES)
    is_logging = any(part.startswith(("wandb", "logg", "mlflow")) for part in path)
    # Hydra and diffusers name the model's class with these two.
    is_private = key.startswith("_") and key not in ("_target_", "_class_name")
    is_process_rank = key == "rank" and path[:-1] == ("args",)
    if is_progress or is_logging or is_private or is_process_rank:
        return True
    if key == "name" and len(path) > 2:  # as in `cfg.model.name`; nearer the top, it is the run's
        return False
    endings = _BOOKKEEPING if isinstance(value, int | float) else _BOOKKEEPING + _LOCATIONS
    return any(f"_{key}".endswith(f"_{ending}") for ending in endings)


def _configs_of(checkpoint: Checkpoint) -> dict[str, FlatConfig]:
    """Return what each of a checkpoint's parts and config files holds, by its path."""
    found: dict[str, FlatConfig] = {}
    read_already = set()
    for path, part in (checkpoint.parts or {"": checkpoint}).items():
        config = FlatConfig()
        found[path if len(checkpoint.parts) > 1 else ""] = config
        metadata = {key: part.metadata[key] for key in _METADATA_SETTINGS if key in part.metadata}
        for document in (part.config, part.adapter_config, metadata):
            config.add(document or {}, (), is_settings=True)
        if part.pickled:
            config.add(part.pickled.root, (), is_settings=False)
        if part.shards:  # a Hugging Face folder
            name = "config.json" if part.config is not None else "adapter_config.json"
            read_already.add(posixpath.join(path, name))

    for path, open_file in checkpoint.sidecars.items():
        name = posixpath.basename(path)
        is_config = name.endswith(".json") and any(word in name for word in _CONFIG_FILE_WORDS)
        if is_config and path not in read_already and name != "tokenizer_config.json":
            with suppress(InputError):  # the file is only copied, so it may hold anything
                document = read_json(open_file())
                found.setdefault(path, FlatConfig()).add(document, (), is_settings=True)
    return found


def differences(checkpoints: Sequence[Checkpoint], *, some_are_unmatched: bool) -> list[str]:
    """Return notices about tokens, class names and settings that differ from the newest input's.

    Raise if a token or a class has another id. If `some_are_unmatched`, as with `keys: common`,
    tables of different sizes do not count: their layers are not averaged.
    """
    *older, newest = checkpoints
    ours, vocabularies = _configs_of(newest), Vocabularies(newest.sidecars)
    # For each table of names, how each input's differs from the newest's.
    rows: dict[str, dict[str, RowDifference]] = defaultdict(dict)
    # For each setting, its values in the first input that differs and in the newest.
    settings: dict[str, str] = {}
    for other in older:
        theirs = _configs_of(other)
        for path, difference in vocabularies.differences(other.sidecars):
            rows[f"tokens or labels ({path})"][other.name] = difference
        for path in [path for path in ours if path in theirs]:
            place = f"{path}: " if path else ""
            for key, difference in _name_differences(theirs[path], ours[path]):
                rows[f"class or token names ({place}{key})"][other.name] = difference
            for key, their_value, our_value in _setting_differences(theirs[path], ours[path]):
                both = f"{their_value} in {other.name}, {our_value} in the newest"
                settings.setdefault(place + key, both)
    for subject, by_input in rows.items():
        for name, difference in by_input.items():
            if difference.is_moved and not (some_are_unmatched and difference.sizes_differ):
                raise moved_rows_error(f"The {subject} of {name}", newest.name, difference)
    notices = [_rows_notice(subject, by_input) for subject, by_input in rows.items()]
    template = chat_template(newest.sidecars)
    if others := [other.name for other in older if chat_template(other.sidecars) != template]:
        notices.append(
            f"The chat template of {listing(others, 3)} is not the newest's, which is kept."
        )
    if settings:
        shown = (f"{key} ({both})" for key, both in sorted(settings.items()))
        notices.append(
            f"The configs differ in {listing(shown, _SETTINGS_SHOWN)}; the newest's is kept."
        )
    return notices


def moved_rows_error(subject: str, other: str, difference: RowDifference) -> MismatchError:
    """Return the error for tokens or classes that have other ids than in the input `other`."""
    return MismatchError(
        f"{subject} have other ids than in {other}: {difference.text}. A mean would mix rows that "
        "mean different things. Leave that input out, or first put its rows in the other's order."
    )


def _rows_notice(subject: str, by_input: Mapping[str, RowDifference]) -> str:
    name, difference = next(iter(by_input.items()))
    first = f"In {name}, " if len(by_input) > 1 else "There, "
    return (
        f"The {subject} of {listing(by_input, 3)} are not the newest's, which are kept. "
        f"{first}{difference.text}. That is right only if they were renamed."
    )


def _name_differences(theirs: FlatConfig, ours: FlatConfig) -> Iterator[tuple[str, RowDifference]]:
    """Yield the key of each table of names that differs, and how it does."""
    said = set()  # `id2label` and `label2id` say the same
    for key in [key for key in ours.names if key in theirs.names]:
        difference = row_difference(theirs.names[key], ours.names[key])
        if difference and difference not in said:
            said.add(difference)
            yield key, difference


def _setting_differences(theirs: FlatConfig, ours: FlatConfig) -> Iterator[tuple[str, str, str]]:
    """Yield each key whose values differ, with both as text. A missing key counts as None."""
    keys = theirs.settings.keys() & ours.settings.keys()
    # A newer library adds keys that mean no change, so a missing key counts only within a version.
    if keys and theirs.versions == ours.versions:
        keys = theirs.settings.keys() | ours.settings.keys()
    for key in keys:
        if (own := theirs.settings.get(key)) != (newest := ours.settings.get(key)):
            yield key, reprlib.repr(own), reprlib.repr(newest)
