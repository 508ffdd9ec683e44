"""Turning the inputs into whole models with one set of names, before they are planned.

An adapter is applied to the base, other weights take the layout of `like`, and the base takes the
inputs' names. Most of that happens as the weights are read. For the rest PEFT or transformers loads
one model at a time, and saves it to scratch space.
"""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from avgtasks import storage
from avgtasks.engine import base_alignment, loop, model_folders, outputs
from avgtasks.engine.added_tokens import with_one_vocabulary
from avgtasks.engine.base_alignment import ModelTensors, model_tensors
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.lora.applied import NotPlainError, applied, is_adapter, with_keys_of
from avgtasks.engine.model_folders import Layout
from avgtasks.engine.names import matching, weights_of
from avgtasks.engine.states import load_state, plan_one
from avgtasks.engine.statistics import Statistics
from avgtasks.engine.tied_weights import declared_in_config
from avgtasks.errors import InputError, MismatchError
from avgtasks.formats import dtypes, folders
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.huggingface import CONFIG
from avgtasks.formats.opening import MLMODEL, open_checkpoint
from avgtasks.formats.tensors import StoredTensor
from avgtasks.settings.options import Options
from avgtasks.storage.scratch import Scratch
from avgtasks.storage.source import Folder
from avgtasks.utils.progress import status

_MERGE_FIRST = "Merge it into its base with the tool that trained it, and give that model instead."


class Inputs(NamedTuple):
    """Models that can be planned, with the options that still apply to them."""

    models: list[Checkpoint]
    base: Checkpoint | None
    options: Options
    notices: list[str]


class WholeModels:
    """A maker of whole models, which keeps what it has made until `close`.

    With `for_folders`, per-rank shards that carry a config take its layout, as if it were `like`.
    """

    def __init__(self, open_uri: storage.OpenUri, *, for_folders: bool = True) -> None:
        self._open_uri, self._for_folders = open_uri, for_folders
        self._scratch: Scratch | None = None
        # Statistics of whole tensors, such as TIES' thresholds, are reused by later candidates.
        self.statistics = Statistics()

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()
        self._scratch, self.statistics = None, Statistics()

    def of(
        self, checkpoints: Sequence[Checkpoint], base: Checkpoint | None, options: Options
    ) -> Inputs:
        """Return the inputs, oldest first, as whole models that fit each other and the base."""
        section, models, notices = options.section, list(checkpoints), []
        like = self.like(options.like) if options.like else self._own_layout(models[-1], section)
        if base is None and like is None:
            return Inputs(models, None, options, [])

        adapters = [each for each in checkpoints if is_adapter(each, section)]
        full = [each for each in checkpoints if each not in adapters]
        if base is not None:
            if is_adapter(base, section):
                raise InputError(f"The base, {base.name}, holds an adapter. {_MERGE_FIRST}")
            models = [self._with_adapter(base, m, section) if m in adapters else m for m in models]
            notices += _other_base_notices(adapters, base)
            *models, base = self._untied_alike([*models, base])
        elif adapters:
            raise InputError(
                f"{adapters[0].name} holds an adapter, which is no whole model. Give the adapter's "
                "own folder and its base, or write a .safetensors file without like."
            )

        if like is not None:
            # Afterwards all have one config, which would hide how theirs differ.
            compare = functools.partial(model_folders.differences, models, like)
            notices += self.statistics.remember(("differences", *models, like.name), compare)
            models = [self._laid_out(model, like, section) for model in models]
            options = dataclasses.replace(options, section=None)
            if base and section and matching(base, section):
                base = self._laid_out(base, like, section)
        elif full and adapters:
            example = models[checkpoints.index(full[-1])]
            models = [
                with_keys_of(example, model, section, self.statistics) if own in adapters else model
                for own, model in zip(checkpoints, models, strict=True)
            ]
        if base is not None:
            find = functools.partial(self._base_for, models[-1], base, section)
            base = self.statistics.remember(("base for", models[-1], base, section), find)
            extend = functools.partial(with_one_vocabulary, models, base)
            models, base = self.statistics.remember(("vocabulary", *models, base), extend)
        return Inputs(models, base, options, notices)

    def _untied_alike(self, models: list[Checkpoint]) -> list[Checkpoint]:
        """Return the models with their heads untied, if one of them has trained its head apart."""
        untied = next((each for each in models if declared_in_config(each) is False), None)
        if untied is None:
            return models
        return [
            self.statistics.remember(
                ("untied", each), functools.partial(model_folders.untied_like, each, untied)
            )
            for each in models
        ]

    def like(self, uri: str) -> Layout:
        """Return the layout of the folder that `like` names."""

        def read() -> Layout:
            folder = self._open_uri(uri)
            with parsing(uri):
                found = isinstance(folder, Folder) and model_folders.layout_of(_model_in(folder))
            if not found:
                raise InputError(
                    f"like must be one model's folder, with a config.json; {uri} is not."
                )
            return found

        return self.statistics.remember(("like", uri), read)

    def _own_layout(self, checkpoint: Checkpoint, section: str | None) -> Layout | None:
        if not self._for_folders:
            return None
        key = "own layout", checkpoint, section
        return self.statistics.remember(key, lambda: model_folders.own_layout(checkpoint, section))

    def _laid_out(self, checkpoint: Checkpoint, like: Layout, section: str | None) -> Checkpoint:
        """Return a checkpoint's model as a folder like another."""

        def convert() -> Checkpoint:
            plan = plan_one(checkpoint, section)
            own = tensors_in({name: plan.named[-1][name] for name in plan.entries})
            wanted = like.tensors or self._saved_tensors(like)
            if not wanted and like.is_own:  # its trainer saved both, so they fit
                wanted = own
            tensors = model_folders.renamed(ModelTensors(checkpoint, own), wanted, like)
            if not tensors:
                saved = self._resaved(checkpoint, section, like, names_on_disk=True)
                tensors = tensors_in(weights_of(saved, None))
            return model_folders.as_model_folder(checkpoint, tensors, like)

        return self.statistics.remember(("laid out", checkpoint, like.name, section), convert)

    def _saved_tensors(self, like: Layout) -> dict[str, StoredTensor]:
        """Return a stand-in for each weight on disk of a model that transformers knows."""

        def ask() -> dict[str, StoredTensor]:
            if not _is_known_to_transformers(like.config):
                return {}
            with _library("Reading config.json") as huggingface:
                shapes = huggingface.saved_shapes(like.config)
            return {name: StoredTensor(dtypes.FLOAT32, shape, ()) for name, shape in shapes.items()}

        return self.statistics.remember(("saved", like.name), ask)

    def _resaved(
        self, checkpoint: Checkpoint, section: str | None, like: Layout, *, names_on_disk: bool
    ) -> Checkpoint:
        """Have transformers load a checkpoint's weights, and save them under its own names."""
        if not _is_known_to_transformers(like.config):
            raise MismatchError(
                f"{like.name} does not have the weights of {checkpoint.name}. They cannot be "
                "converted, as transformers is not installed or does not know the `architectures` "
                "in its config. Give like a folder with this model's weights in it."
            )
        from avgtasks.models.transformers_private import forget_loaded_names

        folder = self._new_folder()
        with _library(f"Converting {checkpoint.name}") as huggingface:
            state = load_state(checkpoint, section)
            model = huggingface.from_config(like.config, state, checkpoint.name, uses_all=True)
            forget_loaded_names(model)
            huggingface.save(model, folder, names_on_disk=names_on_disk)
        return _open(folder)

    def _base_for(self, model: Checkpoint, base: Checkpoint, section: str | None) -> Checkpoint:
        """Return the base under a model's names, if they differ and transformers converts them."""

        def fits(other: Checkpoint) -> bool:
            ours, theirs = model_tensors(model, section), model_tensors(other, section)
            pairs = base_alignment.counterparts(ours, theirs, {})
            new, dropped = base_alignment.unmatched(ours.tensors, theirs.tensors, pairs)
            return not base_alignment.both_have_more(new, dropped)

        config = base.config or model.config
        if not config or fits(base) or not _is_known_to_transformers(config):
            return base
        like = Layout(base.name, config, {}, {}, {})
        for on_disk in (bool(model.shards), not model.shards):  # the likelier first
            convert = functools.partial(self._resaved, base, section, like, names_on_disk=on_disk)
            try:
                saved = self.statistics.remember(("renamed", base.name, on_disk), convert)
            except MismatchError:  # the base is not the config's model
                break
            if fits(saved):
                return dataclasses.replace(saved, name=base.name, sidecars=base.sidecars)
        return base  # the merge names what differs

    def _with_adapter(
        self, base: Checkpoint, adapter: Checkpoint, section: str | None
    ) -> Checkpoint:
        """Return the base with an adapter merged in, and with the run's tokenizer."""

        def merge() -> Checkpoint:
            try:
                model = applied(adapter, base, section, self.statistics)
            except NotPlainError as why:
                model = self._merged_by_peft(base, adapter, str(why))
            return dataclasses.replace(
                model_folders.with_files_of(model, adapter),
                name=adapter.name,
                sources=[*base.sources, *adapter.sources],
                verified=base.verified and adapter.verified,
            )

        return self.statistics.remember(("applied", adapter, base, section), merge)

    def _merged_by_peft(self, base: Checkpoint, adapter: Checkpoint, why: str) -> Checkpoint:
        is_whole_folder = adapter.adapter_config and len(adapter.parts) < 2
        if not (is_whole_folder and base.shards and (base.config or {}).get("model_type")):
            raise InputError(
                f"{adapter.name} {why}. PEFT could merge it only if it were one adapter's folder, "
                f"and the base, {base.name}, a transformers model's. {_MERGE_FIRST}"
            )
        assert adapter.adapter_config
        settings = {"base_model_name_or_path": self._on_disk(base), "revision": None}
        config, folder = adapter.adapter_config | settings, self._new_folder()
        with _library(f"Merging {adapter.name}") as huggingface:
            model = huggingface.base_model(config)
            model = huggingface.merged(model, load_state(adapter), adapter.name, config)
            huggingface.save(model, folder)
        return dataclasses.replace(_open(folder), sidecars=base.sidecars)

    def _on_disk(self, base: Checkpoint) -> str:
        """Return a local folder that transformers can load the base from."""

        def write() -> str:
            folder = self._new_folder() / "base"
            outputs.write(plan_one(base), folder, "model folder", loop.Pass())
            return str(folder)

        if os.path.isfile(os.path.join(base.name, CONFIG)):
            return os.path.abspath(base.name)
        return self.statistics.remember(("on disk", base), write)

    def _new_folder(self) -> Path:
        self._scratch = self._scratch or Scratch()
        return self._scratch.new_folder()


def _model_in(folder: Folder) -> Checkpoint:
    """Return what a folder holds. An MLflow model stands for the model inside it."""
    return open_checkpoint(folder) if MLMODEL in folder.entries else folders.read(folder)


def _open(folder: Path) -> Checkpoint:
    return open_checkpoint(storage.open(storage.literal(str(folder))))


def _is_known_to_transformers(config: dict[str, Any]) -> bool:
    if not (config.get("architectures") and find_spec("transformers")):
        return False
    from avgtasks.models import huggingface  # late, as it imports torch

    return huggingface.architecture(config) is not None


@contextmanager
def _library(what: str) -> Iterator[Any]:
    """Yield `models/huggingface.py`, to work with one model while no recipe's code runs."""
    from avgtasks.models import huggingface
    from avgtasks.models.running import CPU, free_memory, running
    from avgtasks.models.user_code import UserCode

    with status(what), running(UserCode(Path.cwd()), CPU, what):
        yield huggingface
    free_memory()


def _other_base_notices(adapters: Sequence[Checkpoint], base: Checkpoint) -> list[str]:
    """Return a notice if the adapters' configs name another base."""
    named = {(each.adapter_config or {}).get("base_model_name_or_path") for each in adapters}
    return [
        f"The adapters were trained on {name}. Check that {base.name} is that model."
        for name in sorted(map(str, filter(None, named)))
        if Path(name).name.lower() not in base.name.lower()
    ]
