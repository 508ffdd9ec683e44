"""The configuration and the class names that are saved with some weights, as flat tables."""

import posixpath
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from avgtasks.engine import vocabularies
from avgtasks.engine.vocabularies import Rows, names_rows, rows_of
from avgtasks.errors import InputError, listing
from avgtasks.formats.checkpoint import Checkpoint, Opener
from avgtasks.formats.pickles import PickledCall
from avgtasks.formats.sections import as_mapping, is_tensor
from avgtasks.storage.source import read_json
from avgtasks.utils import limits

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
    if isinstance(node, PickledCall) and node.kind.startswith("omegaconf."):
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


_ROWS_SHOWN = 3
_UNPARSED = (AttributeError, LookupError, RecursionError, RuntimeError, TypeError, ValueError)


def differences(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """Notices about tokens, class names and settings that are not those of the newest input."""
    *older, newest = checkpoints
    ours, tokenizers = describe(newest), _Tokenizers(newest.sidecars)
    # By subject: the inputs that differ from the newest, each with what it has instead.
    rows: dict[str, dict[str, str]] = {}
    values: dict[str, str] = {}
    for other in older:
        theirs = describe(other)
        found = {
            f"tokens or labels ({path})": difference
            for path, difference in tokenizers.differences(other.sidecars)
        }
        for path in [path for path in ours if path in theirs]:
            place = f"{path}: " if path else ""
            for key, difference in _name_differences(theirs[path], ours[path]):
                found[f"class or token names ({place}{key})"] = difference
            for key, own, newest_value in _setting_differences(theirs[path], ours[path]):
                values.setdefault(
                    place + key, f"{own} in {other.name}, {newest_value} in the newest"
                )
        for subject, difference in found.items():
            rows.setdefault(subject, {})[other.name] = difference
    notices = [_rows_notice(subject, by_input) for subject, by_input in rows.items()]
    if values:
        shown = listing((f"{key} ({both})" for key, both in sorted(values.items())), 12)
        notices.append(f"The configs differ in {shown}; the newest's is kept.")
    return notices


def token_difference(model: Checkpoint, base: Checkpoint) -> tuple[str, str] | None:
    """A tokenizer's file in which a model differs from its base, and how. Labels may differ."""

    def tokenizer_files(checkpoint: Checkpoint) -> dict[str, Opener]:
        files = checkpoint.sidecars.items()
        return {path: file for path, file in files if not vocabularies.names_labels(path)}

    return next(_Tokenizers(tokenizer_files(base)).differences(tokenizer_files(model)), None)


def _rows_notice(subject: str, by_input: Mapping[str, str]) -> str:
    name, difference = next(iter(by_input.items()))
    first = f"In {name}, " if len(by_input) > 1 else "There, "
    return (
        f"The {subject} of {listing(by_input, 3)} are not the newest's. {first}{difference}. Rows "
        "with different meanings are mixed, which spoils them. Unless they were only renamed, "
        "leave out what differs, or put its rows in the newest's order first."
    )


def _row_difference(theirs: Rows, ours: Rows, *, shared_only: bool = False) -> str | None:
    """The first few rows that have other names, or None if there are none."""
    rows = theirs.keys() & ours.keys() if shared_only else theirs.keys() | ours.keys()
    differing = sorted(row for row in rows if theirs.get(row) != ours.get(row))

    def name(table: Rows, row: int) -> str:
        return reprlib.repr(table[row]) if row in table else "unused"

    shown = (f"id {row} is {name(theirs, row)} instead of {name(ours, row)}" for row in differing)
    return listing(shown, _ROWS_SHOWN) if differing else None


def _name_differences(theirs: Description, ours: Description) -> Iterator[tuple[str, str]]:
    said = set()  # `id2label` and `label2id` say the same
    for key in [key for key in ours.names if key in theirs.names]:
        difference = _row_difference(theirs.names[key], ours.names[key])
        if difference and difference not in said:
            said.add(difference)
            yield key, difference


def _setting_differences(theirs: Description, ours: Description) -> Iterator[tuple[str, str, str]]:
    """Each key whose values differ, with both as text. A missing key counts as None."""
    keys = theirs.settings.keys() & ours.settings.keys()
    if keys and theirs.versions == ours.versions:
        keys = theirs.settings.keys() | ours.settings.keys()
    for key in keys:
        if (own := theirs.settings.get(key)) != (newest := ours.settings.get(key)):
            yield key, reprlib.repr(own), reprlib.repr(newest)


class _Tokenizers:
    """The newest input's vocabularies. A file is parsed only if another input's bytes differ."""

    def __init__(self, newest: Mapping[str, Opener]) -> None:
        self._folders = vocabularies.files_by_folder(newest)
        self._bytes: dict[Opener, bytes] = {}

    def differences(self, other: Mapping[str, Opener]) -> Iterator[tuple[str, str]]:
        """For each folder whose vocabulary is not the newest's, a file and the difference."""
        for folder, files in vocabularies.files_by_folder(other).items():
            if folder in self._folders and (found := self._compare(files, self._folders[folder])):
                name, difference = found
                yield posixpath.join(folder, name), difference

    def _compare(
        self, theirs: Mapping[str, Opener], ours: Mapping[str, Opener]
    ) -> tuple[str, str] | None:
        """The first file that shows a difference, and that difference."""
        own = {name: _read(opener) for name, opener in theirs.items()}
        for opener in set(ours.values()) - self._bytes.keys():
            self._bytes[opener] = _read(opener)
        newest = {name: self._bytes[opener] for name, opener in ours.items()}
        if own == newest:
            return None
        tables = [{name: _parse(name, data) for name, data in f.items()} for f in (own, newest)]
        a, b = ({name: rows for name, rows in found.items() if rows} for found in tables)
        for name in [name for name in b if name in a]:
            # Versions of transformers differ in which tokens of the vocabulary they also list here.
            is_partial = name in ("tokenizer_config.json", "added_tokens.json")
            if difference := _row_difference(a[name], b[name], shared_only=is_partial):
                return name, difference
        # One tokenizer may be saved in different files.
        difference = _row_difference(_merged(a), _merged(b), shared_only=True)
        return (listing(b), difference) if difference else None


def _read(opener: Opener) -> bytes:
    source = opener()
    return source.read(0, source.size) if source.size <= limits.METADATA_BYTES else b""


def _parse(name: str, data: bytes) -> Rows:
    """A file's rows; none if it only has the name of such a file."""
    reader = vocabularies.reader_for(name)
    try:
        return reader(data) if reader else {}
    except (StopIteration, *_UNPARSED):
        return {}


def _merged(tables: Mapping[str, Rows]) -> Rows:
    """One tokenizer's rows. Some tokenizers shift sentencepiece's ids, so those do not count."""
    merged: Rows = {}
    for name in sorted(tables, key=lambda name: (name == "tokenizer.json", "added" in name)):
        if not name.endswith((".model", ".spm", ".tiktoken")) and not name.startswith("dict"):
            merged |= tables[name]
    return merged
