"""What exporting and scoring share: the recipe's model, the registry, and a result's old inputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from avgtasks.engine.base_alignment import base_weights
from avgtasks.engine.devices import resolve_device
from avgtasks.engine.digests import Digests
from avgtasks.engine.lora.applied import is_adapter
from avgtasks.engine.names import weights_of
from avgtasks.errors import InputError, MismatchError
from avgtasks.formats.checkpoint import Checkpoint, Weight
from avgtasks.formats.opening import MLMODEL
from avgtasks.models.calls import Call
from avgtasks.models.dynamic_shapes import example_call
from avgtasks.models.load import ModelLoader
from avgtasks.models.stored_model import Comparison, StoredModel, compare_with_recipes_model
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import Average, Ref, Selection, Version
from avgtasks.settings.options import Options
from avgtasks.storage.copies import local_copy
from avgtasks.storage.failures import NoAccessError
from avgtasks.storage.source import Folder
from avgtasks.tracking.flavors.interface import Interface, read_interface
from avgtasks.tracking.flavors.loading import stored_model
from avgtasks.tracking.registry import Registry


class EvaluationContext:
    """The recipe's code, model and device, and the registered versions as local folders.

    `loader` makes the recipe's model, and is None if nothing describes one. `template` is one of
    the result's inputs, normally the newest: its config, tokenizer and file format are reused.
    """

    def __init__(
        self,
        session: Session,
        config: GateConfig,
        loader: ModelLoader | None,
        template: Checkpoint | None,
    ) -> None:
        self.session, self.config, self.loader, self.template = session, config, loader, template
        self.code, self.device = session.code(config.code), resolve_device(config.average.device)
        self.registry = Registry(session.connection, config.register.name)
        # The first call that the evaluator has made of a model, once it has made one.
        self.evaluator_calls: list[Call] = []
        # Likewise the first request that `promote.served` has made.
        self.served_requests: list[Any] = []
        # Whether the evaluator was seen to score a graph unlike the model that it came from.
        self.misreads_graphs = False
        self._folders: dict[str, Path | None] = {}

    def folder_of(self, version: Version) -> Path | None:
        """Return a local copy of a version's MLflow model folder, or None if it has none."""
        if version.uri not in self._folders:
            item = self.session.artifacts.open(version.uri)
            is_model = isinstance(item, Folder) and MLMODEL in item.files
            self._folders[version.uri] = (
                local_copy(item, self.session.scratch) if is_model else None
            )
        return self._folders[version.uri]

    def model_in(self, folder: Path | None, name: str) -> StoredModel | None:
        """Return the network that is stored in a folder, if it has one that can be run alone."""
        if folder is None:
            return None
        strategy = self.config.model.device_map
        return stored_model(folder, name, self.code, self.device, self.loader, strategy)

    def holder(self, alias: str | None) -> Version | None:
        """Return the version that has an alias."""
        number = self.registry.holder(alias) if alias else None
        return self.registry.version(number) if number else None

    def interface_of(self, version: Version) -> Interface:
        """Return a version's interface, which is empty if its files cannot be read."""
        try:
            return read_interface(self.folder_of(version))
        except NoAccessError:
            raise
        except InputError:  # scoring it will say so
            return Interface()

    def compare(self, stored: StoredModel) -> Comparison:
        """Return whether a stored model is the recipe's model with other weights."""
        if self.loader is None:
            return Comparison(
                "the recipe has no model.factory to compare it with", is_measured=False
            )
        calls, example = list(self.evaluator_calls), self.config.model.example
        if example and not stored.is_graph:  # a graph holds an example of its own
            with suppress(MismatchError):  # the comparison reports that
                model = self.loader.load(stored.weights(), stored.name)
                calls.append(example_call(self.code, example, model, self.device))
                del model
        return compare_with_recipes_model(stored, self.loader, calls)


def surviving_input(
    session: Session, average: Average, ref: Ref, options: Options
) -> Checkpoint | None:
    """Return one of a result's inputs as a whole model, or None if it has changed or is gone.

    An adapter that was merged with a base needs that base to be there too.
    """
    section, base, base_ref = options.section, None, average.selection.base
    checkpoint = _open_if_unchanged(session, ref, lambda found: weights_of(found, section))
    if checkpoint and base_ref and is_adapter(checkpoint, section):
        base = _open_if_unchanged(session, base_ref, lambda found: base_weights(found, section))
        if base is None:
            return None
    return checkpoint and session.workspace.whole_models.of([checkpoint], base, options).models[0]


def any_surviving_input(session: Session, average: Average, options: Options) -> Checkpoint | None:
    """Return the newest of a result's inputs that is still there, if any is."""
    for ref in reversed(average.selection.used):
        if checkpoint := surviving_input(session, average, ref, options):
            return checkpoint
    return None


def _open_if_unchanged(
    session: Session, ref: Ref, weights_in: Callable[[Checkpoint], dict[str, Weight]]
) -> Checkpoint | None:
    """Open a checkpoint, or return None unless it is still there with the same weights."""
    try:
        checkpoint = session.workspace.open(ref.uri)
        if ref.stamp and checkpoint.stamp == ref.stamp:
            return checkpoint
        return checkpoint if Digests().of(weights_in(checkpoint)) == ref.digest else None
    except NoAccessError:
        raise
    except InputError:
        return None


@contextmanager
def open_context(
    session: Session, config: GateConfig, selection: Selection
) -> Iterator[EvaluationContext]:
    """Yield the context for a result of these checkpoints, with the recipe's model ready."""
    config = config.for_selection(selection)
    template = session.workspace.template(selection, config.average.options)
    with session.loader(config.model_spec, config.code, template) as loader:
        yield EvaluationContext(session, config, loader, template)
