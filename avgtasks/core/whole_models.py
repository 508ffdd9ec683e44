"""Turning the inputs into whole models with one set of names, before they are planned.

An adapter is applied to the base, other weights take the layout of `like`, and the base takes the
inputs' names. Most of that happens as the weights are read. For the rest PEFT or transformers loads
one model at a time, and saves it to scratch space.
"""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from avgtasks import storage
from avgtasks.engine import base_alignment, loop, model_folders, outputs
from avgtasks.engine.added_tokens import with_one_vocabulary
from avgtasks.engine.base_alignment import ModelTensors
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.lora.applied import NotPlainError, applied, is_adapter, laid_out_like
from avgtasks.engine.model_folders import Layout
from avgtasks.engine.names import weights_of
from avgtasks.engine.states import load_state, plan_one
from avgtasks.engine.statistics import Statistics
from avgtasks.errors import InputError, MismatchError
from avgtasks.formats import dtypes, folders
from avgtasks.formats.checkpoint import Checkpoint, parsing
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
        section, known = options.section, self.statistics
        if base is None and options.like is None and not self._own_layout(checkpoints[-1], section):
            return Inputs(list(checkpoints), None, options, [])
        adapters = [each for each in checkpoints if is_adapter(each, section)]
        if base and is_adapter(base, section):
            raise InputError(f"The base, {base.name}, holds an adapter. {_MERGE_FIRST}")
        if adapters and not base:
            raise InputError(f"{adapters[0].name} is an adapter, so like needs its base too.")

        models = {each: each for each in checkpoints}
        like = (
            self.like(options.like) if options.like else self._own_layout(checkpoints[-1], section)
        )
        if like:
            if base and adapters:
                base = self._laid_out(base, like, section)
            for each in checkpoints:
                if each not in adapters:
                    models[each] = self._laid_out(each, like, section)
            options = dataclasses.replace(options, section=None)
        if base is None:
            return Inputs([models[each] for each in checkpoints], None, options, [])

        full = [model for each, model in models.items() if each not in adapters]
        for each in adapters:
            model = self._with_adapter(base, each, section, keeps_files=bool(options.like))
            models[each] = laid_out_like(full[-1], model, options.section, known) if full else model
        result = [models[each] for each in checkpoints]
        notices = _other_base_notices(adapters, base)
        base = self._with_names_of(result[-1], base, options.section)
        extend = functools.partial(with_one_vocabulary, result, base)
        result, base = known.remember(("vocabulary", *result, base), extend)
        return Inputs(result, base, options, notices)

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
            wanted = like.tensors or self._saved_tensors(like) or own
            tensors = model_folders.renamed(ModelTensors(checkpoint, own), wanted, like)
            if tensors is None:
                saved = self._resaved(checkpoint, section, like, names_on_disk=True)
                tensors = tensors_in(weights_of(saved, None))
                if _has_untied_head(tensors, like):
                    raise MismatchError(
                        f"{like.name} ties the head to the embedding, and {checkpoint.name} has "
                        "trained them apart. Give like a folder with the config of its training."
                    )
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
                f"{checkpoint.name} has other weights than {like.name}, and transformers is not "
                "installed or does not know that model, so it cannot convert them. Compare the "
                "two with `avgtasks inspect`."
            )
        from avgtasks.models.transformers_private import forget_loaded_names

        folder = self._new_folder()
        with _library(f"Converting {checkpoint.name}") as huggingface:
            state = load_state(checkpoint, section)
            model = huggingface.from_config(like.config, state, checkpoint.name, uses_all=True)
            forget_loaded_names(model)
            huggingface.save(model, folder, names_on_disk=names_on_disk)
        return _open(folder)

    def _with_names_of(
        self, model: Checkpoint, base: Checkpoint, section: str | None
    ) -> Checkpoint:
        """Return the base under a model's names, if they differ and transformers converts them."""

        def fits(other: Checkpoint) -> bool:
            ours, theirs = (
                ModelTensors(
                    each, base_alignment.floats_in(base_alignment.base_weights(each, section))
                )
                for each in (model, other)
            )
            pairs = base_alignment.counterparts(ours, theirs, {})
            new, dropped = base_alignment.unmatched(ours.tensors, theirs.tensors, pairs)
            return not base_alignment.both_have_more(new, dropped)

        def convert(config: dict[str, Any], names_on_disk: bool) -> Checkpoint:
            like = Layout(base.name, config, {}, {}, {})
            saved = self._resaved(base, section, like, names_on_disk=names_on_disk)
            return dataclasses.replace(saved, name=base.name, sidecars=base.sidecars)

        def find() -> Checkpoint:
            config = base.config or model.config
            if not config or fits(base) or not _is_known_to_transformers(config):
                return base
            for names_on_disk in (bool(model.shards), not model.shards):  # the likelier first
                key = "renamed", base, names_on_disk
                other = self.statistics.remember(
                    key, functools.partial(convert, config, names_on_disk)
                )
                if fits(other):
                    return other
            return base  # the merge names what differs

        return self.statistics.remember(("base for", model, base, section), find)

    def _with_adapter(
        self, base: Checkpoint, adapter: Checkpoint, section: str | None, *, keeps_files: bool
    ) -> Checkpoint:
        """Return the base with an adapter merged in. Unless it `keeps_files`, it gets the run's."""

        def merge() -> Checkpoint:
            try:
                model = applied(adapter, base, section, self.statistics)
            except NotPlainError as why:
                model = self._merged_by_peft(base, adapter, str(why))
            if not keeps_files:
                model = model_folders.with_files_of(model, adapter)
            sources = [*base.sources, *adapter.sources]
            verified = base.verified and adapter.verified
            return dataclasses.replace(model, name=adapter.name, sources=sources, verified=verified)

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

        names = {os.path.dirname(source.name) for source in base.sources}
        is_as_saved = base.config and any(s.name.endswith("config.json") for s in base.sources)
        if is_as_saved and names == {base.name.rstrip("/")} and os.path.isdir(base.name):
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


def _has_untied_head(saved: Mapping[str, StoredTensor], like: Layout) -> bool:
    """Whether transformers has saved a head that the config ties, as it does if the two differ."""
    has_head = any(name.endswith("lm_head.weight") for name in saved)
    return has_head and like.config.get("tie_word_embeddings") is True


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
