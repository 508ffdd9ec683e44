"""Turning a result into the kind of MLflow model folder that suits it."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlflow.models import Model

from avgtasks import storage
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError
from avgtasks.formats import pt2
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.opening import MLMODEL, open_checkpoint
from avgtasks.formats.torch_write import add_mark
from avgtasks.models import huggingface
from avgtasks.models.build import ModelSpec
from avgtasks.models.calls import Call
from avgtasks.models.dynamic_shapes import (
    ShapeProbe,
    example_call,
    probe_larger_sizes,
    probe_shapes,
)
from avgtasks.models.import_closure import bundle, modules_of
from avgtasks.models.load import ModelLoader
from avgtasks.models.output_diff import EXPORT_TOLERANCE, diff_outputs, run_calls, short_error
from avgtasks.models.pt2_programs import load_exported, needs_only_torch, save_program, size_check
from avgtasks.models.running import CPU, running
from avgtasks.models.shadow_run import NotEquivalentError
from avgtasks.models.stored_scoring import load_temporarily
from avgtasks.models.user_code import UserCode
from avgtasks.storage.copies import link, local_copy
from avgtasks.storage.scratch import Scratch
from avgtasks.tracking.flavors import pytorch, transformers
from avgtasks.tracking.flavors.common import PICKLE, PT2, TRANSFORMERS, WEIGHTS_ONLY, quiet
from avgtasks.tracking.flavors.loading import stored_model
from avgtasks.tracking.flavors.pytorch import ServingInterface, UnservableError, interface_of

# What errors call the result.
AVERAGE_NAME = "the average"


@dataclasses.dataclass
class Export:
    """An MLflow model folder that was written for a result."""

    folder: Path
    flavor: str
    # What its user should know.
    notices: list[str]
    # The calls that the model was tried on: its example, at several sizes.
    probes: list[Call] = dataclasses.field(default_factory=list)
    # A clause that says what the model does and this export does not.
    limit: str | None = None


class Exporter:
    """Writes the weights at `path` as an MLflow model, in one of several flavors.

    Each export starts from a model as it was built. `template` is the newest input, whose graph or
    config may describe the model.
    """

    def __init__(
        self,
        path: Path,
        template: Checkpoint,
        spec: ModelSpec,
        loader: ModelLoader | None,
        code: UserCode,
        scratch: Scratch,
    ) -> None:
        self._path, self._template, self._spec = path, template, spec
        self._loader, self._code, self._scratch = loader, code, scratch
        # A call that the evaluator made, which may have more inputs than the example does.
        self.evaluator_call: Call | None = None

    @property
    def weights(self) -> Checkpoint:
        """The result, opened anew: linking a file into an export changes its version."""
        return open_checkpoint(storage.open(str(self._path)))

    def ways(self) -> list[Callable[[], Export]]:
        """Return the ways to export this result, the best first.

        One that turns out not to suit the model raises NotEquivalentError.
        """
        spec = self._spec
        pickles = [self.pickle] if spec.factory else []
        if spec.factory and spec.example:
            return [self.program, *pickles]
        if huggingface.architecture(self.weights.config):
            return [self._pretrained, *pickles]
        if self._loader and self.weights.adapter_config:
            return [self._merged_adapter, *pickles]
        if not spec.factory and self._template.format == pt2.FORMAT:
            return [self.program]
        return pickles or [self._weights_only]

    def _weights_only(self) -> Export:
        folder = self._new_folder()
        link(self._path, folder / self._path.name)
        note = "Weights only, with no model around them. Read them with avgtasks.load_weights."
        Model().add_flavor("avgtasks", weights=self._path.name, note=note).save(folder / MLMODEL)
        notice = "This version is weights only: read it with avgtasks.load_weights."
        return Export(folder, WEIGHTS_ONLY, [f"{notice} Add model.factory to register a model."])

    def _pretrained(self) -> Export:
        """Export a Hugging Face folder as it is."""
        folder = self._new_folder()
        link(self._path, folder / "model")
        return self._as_transformers(folder, huggingface.architecture(self.weights.config).__name__)

    def _merged_adapter(self) -> Export:
        """Export an adapter merged into its base, with the adapter itself beside that."""
        folder, model = self._new_folder(), self._model()
        if not hasattr(model, "save_pretrained"):
            raise NotEquivalentError("the adapter's base is not a transformers model")
        with (
            running(self._code, CPU, "Saving the merged model"),
            huggingface.without_progress_bars(),
        ):
            model.save_pretrained(folder / "model")
        architecture = type(model).__name__
        del model
        link(self._path, folder / "adapter")
        export = self._as_transformers(folder, architecture)
        export.notices.append("The adapter is merged into its base; adapter/ has it too.")
        return export

    def _as_transformers(self, folder: Path, architecture: str) -> Export:
        if self._loader:
            self._loader.release()
        with running(self._code, CPU, f"Loading {AVERAGE_NAME} with mlflow.transformers"):
            notices = transformers.describe(folder, architecture, self._path)
        return Export(folder, TRANSFORMERS, notices)

    def program(self) -> Export:
        """Export as pt2, and check the program on each call that the model was tried on."""
        folder = self._new_folder()
        probe, interface, notices = self._probe_interface(self._example)
        assert self._loader
        if self._loader.device_map:
            raise NotEquivalentError("the factory spreads the model over devices")
        if not probe.takes_any_batch:
            raise NotEquivalentError("the model takes only its example's batch size")
        model = self._model()
        with running(self._code, CPU, f"Exporting {AVERAGE_NAME}"), quiet():
            try:
                program = save_program(model, probe, folder / pytorch.PROGRAM)
            except (MemoryError, OSError):
                raise
            except Exception as error:
                raise NotEquivalentError(short_error(error)) from None
            probe_larger_sizes(self._code, model, probe, size_check(program))
        is_self_contained = needs_only_torch(program)
        del model, program
        add_mark(folder / pytorch.PROGRAM)
        pytorch.describe_program(folder)
        if interface:
            pytorch.add_interface(folder, self._with_templates_signature(interface))
        limit = self._check_program(folder, probe)
        if not is_self_contained:
            try:
                pytorch.check_loads_elsewhere(folder, self._code.folder)
            except InputError:
                raise NotEquivalentError("its program does not load without your code") from None
        return Export(folder, PT2, notices, probe.calls, limit)

    def _check_program(self, folder: Path, probe: ShapeProbe) -> str | None:
        """Raise if the program's outputs differ. Return a clause if it takes fewer sizes."""
        stored = stored_model(folder, AVERAGE_NAME, self._code, CPU, None, None)
        assert stored
        with (
            load_temporarily(stored, self._loader) as loaded,
            running(self._code, CPU, "Checking the export"),
        ):
            outputs = run_calls(loaded.model, probe.calls, CPU)
        diff = diff_outputs(probe.outputs, outputs, EXPORT_TOLERANCE)
        if diff.differed or not diff.matched:
            raise NotEquivalentError("its outputs are not those of the model")
        if diff.failures:
            return f"it rejects a size that the model takes: {diff.failures[0].error}"
        return None

    def pickle(self) -> Export:
        """Pickle the model, with the local modules that its classes come from."""
        export = Export(self._new_folder(), PICKLE, [])
        interface = None
        if self._spec.example:
            probe, interface, export.notices = self._probe_interface(self._example)
            export.probes = probe.calls
            export.notices += self._missing_input_notices(probe.example)
        try:
            self._save_pickle(export.folder, bundle_all=True)
        except InputError:  # a package outside the recipe's folder may need its data files
            shutil.rmtree(export.folder, ignore_errors=True)
            self._save_pickle(export.folder, bundle_all=False)
        if interface:
            pytorch.add_interface(export.folder, interface)
        return export

    def _missing_input_notices(self, example: Call) -> list[str]:
        if not (
            self.evaluator_call and len(self.evaluator_call.tensors()) > len(example.tensors())
        ):
            return []
        return [
            "The evaluator gives the model more inputs than model.example has. A server takes "
            "only the example's, so add those that it needs."
        ]

    def _save_pickle(self, folder: Path, bundle_all: bool) -> None:
        assert self._loader
        model, code = self._model(), self._scratch.new_folder() / "code"
        with running(self._code, CPU, "Pickling the model"):
            modules = modules_of(model) - {"__main__"}
            packages = bundle(self._code.folder, modules, code, elsewhere=bundle_all)
            pytorch.save_pickle(folder, model, sorted(code.iterdir()), packages)
        del model
        self._loader.release()
        pytorch.check_loads_elsewhere(folder, self._code.folder)

    def serve_as_called(self, export: Export, call: Call) -> None:
        """Use the evaluator's call for a missing example, if the pickle needs our own loader."""
        _, interface, notices = self._probe_interface(lambda model: call)
        export.notices += notices
        if interface and interface.layout:
            pytorch.add_interface(export.folder, interface)

    def _probe_interface(
        self, example_for: Callable[[Any], Call]
    ) -> tuple[ShapeProbe, ServingInterface | None, list[str]]:
        """Try the model on an example. Return the probe, its interface if any, and notices."""
        model = self._model()
        probe = probe_shapes(self._code, model, example_for(model))
        try:
            return probe, interface_of(model, probe), []
        except UnservableError as error:
            notice = f"MLflow cannot serve this version, as {error}."
            return probe, None, [f"{notice} Load it with mlflow.pytorch.load_model."]

    def _example(self, model: Any) -> Call:
        """Return the recipe's example, or else the one that the newest input was exported with."""
        if self._spec.example:
            return example_call(self._code, self._spec.example, model, self.evaluator_call)
        with running(self._code, CPU, f"Loading the exported program in {self._template.name}"):
            _, example = load_exported(local_copy(self._template.sources[0], self._scratch), CPU)
        if not example:
            raise InputError(f"{self._template.name} has no example inputs. Add model.example.")
        return Call(*example).copied_to(CPU)

    def _with_templates_signature(self, interface: ServingInterface) -> ServingInterface:
        """Return the interface with a logged model's own signature, which its clients know."""
        wrapper = self._template.wrapper
        if self._spec.factory or interface.layout or not wrapper:
            return interface
        signature = Model.load(local_copy(wrapper.file(MLMODEL), self._scratch)).signature
        return dataclasses.replace(interface, signature=signature or interface.signature)

    def _model(self) -> Any:
        assert self._loader
        return self._loader.load(plan_one(self.weights), AVERAGE_NAME, on_cpu=True)

    def _new_folder(self) -> Path:
        """Return a new path beside the result, where a later task can still upload it from."""
        return Path(tempfile.mkdtemp(dir=self._path.parent)) / "model"
