"""Turning a result into the kind of MLflow model folder that suits it."""

import dataclasses
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mlflow.models import Model

from avgtasks import storage
from avgtasks.engine.model_folders import has_vocabulary, with_files_of
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError, listing
from avgtasks.formats import pt2
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.opening import MLMODEL, PACKAGED_WEIGHTS, open_checkpoint
from avgtasks.formats.torch_write import add_mark
from avgtasks.models import huggingface
from avgtasks.models.build import ModelSpec, no_model
from avgtasks.models.calls import Call
from avgtasks.models.dynamic_shapes import ShapeProbe, example_call, probe_larger_sizes, probe_model
from avgtasks.models.import_closure import bundle, is_from_an_index, modules_of
from avgtasks.models.load import ModelLoader
from avgtasks.models.output_diff import EXPORT_TOLERANCE, diff_outputs, run_calls, short_error
from avgtasks.models.pt2_programs import load_exported, needs_only_torch, save_program, size_check
from avgtasks.models.running import CPU, running
from avgtasks.models.stored_model import load_temporarily
from avgtasks.models.user_code import UserCode
from avgtasks.storage.copies import link, local_copy
from avgtasks.storage.scratch import Scratch
from avgtasks.tracking.flavors import pytorch, transformers
from avgtasks.tracking.flavors.common import (
    PACKAGE,
    PICKLE,
    PT2,
    TRANSFORMERS,
    WEIGHTS_ONLY,
    failure_elsewhere,
    quiet,
)
from avgtasks.tracking.flavors.interface import Interface, read_interface
from avgtasks.tracking.flavors.loading import stored_model
from avgtasks.tracking.flavors.pytorch import ServingInterface, UnservableError, interface_of

# What errors call the result.
AVERAGE_NAME = "the average"
_LOAD_PYFUNC = "import os, mlflow.pyfunc; mlflow.pyfunc.load_model(os.getcwd())"


class UnsuitableError(InputError):
    """A flavor cannot hold all that the model does. The message is a clause."""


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
    config may describe the model. `holder` is the interface of the version that has the alias.
    """

    def __init__(
        self,
        path: Path,
        template: Checkpoint,
        spec: ModelSpec,
        loader: ModelLoader | None,
        code: UserCode,
        scratch: Scratch,
        holder: Interface | None = None,
    ) -> None:
        self._path, self._template, self._spec = path, template, spec
        self._loader, self._code, self._scratch = loader, code, scratch
        # MLflow answers a table with a table only if there is no signature. So a model that its
        # own loader serves has one if the holder does, and none if the holder has none.
        is_served_by_mlflow = holder and holder.loader == pytorch.MLFLOW_LOADER
        self._is_signed = bool(holder.inputs) if holder and is_served_by_mlflow else None
        # The evaluator's first call. It may have more inputs than the example, or stand in for it.
        self.evaluator_call: Call | None = None
        # An export that is only compared with a version need not be loaded in another process.
        self.is_for_upload = True

    @property
    def weights(self) -> Checkpoint:
        """The result, opened anew: linking a file into an export changes its version."""
        return open_checkpoint(storage.open(str(self._path)))

    def ways(self) -> list[Callable[[], Export]]:
        """Return the ways to export this result, the best first.

        One that turns out not to suit the model raises UnsuitableError.
        """
        spec = self._spec
        if spec.package:
            return [self.package]
        is_adapter = self._loader and self.weights.adapter_config
        if spec.task:
            return [self._merged_adapter if is_adapter else self._pretrained]
        pickles = [self.pickle] if spec.factory else []
        if spec.factory and spec.example:
            return [self.program, *pickles]
        if huggingface.architecture(self.weights.config):
            return [self._pretrained, *pickles]
        if is_adapter:
            return [self._merged_adapter, *pickles]
        if not spec.factory and self._template.format == pt2.FORMAT:
            return [self.program]
        return pickles or [self._weights_only]

    @property
    def stores_code(self) -> bool:
        """Whether the factory's model is to be stored, as a graph or as a pickle."""
        return bool(self._spec.factory) and self.ways()[0] in (self.program, self.pickle)

    def package(self) -> Export:
        """Have the team's function write the folder, and add the bare weights to it."""
        if self._loader is None:
            raise no_model(self._template.name)
        folder, function, model = self._new_folder(), str(self._spec.package), self._model()
        with running(self._code, CPU, f"The packaging function {function}"), quiet():
            huggingface.restore_generation_config(model, self._path)
            self._code.resolve(function)(model, str(folder))
        del model
        self._loader.release()
        if read_interface(folder).loader is None:
            raise InputError(
                f"{function} wrote no model for mlflow.pyfunc at the path that it was given. Have "
                "it call mlflow.pyfunc.save_model(path, ...), or another flavor's save_model."
            )
        if cause := self._failure_elsewhere(folder, _LOAD_PYFUNC, has_gpu=True):
            raise InputError(
                f"The model from {function} does not load in another process ({cause}). Give "
                "save_model the modules that it needs as code_paths, and its files as artifacts."
            )
        # Only the team's code knows where its own copy is, and in which format.
        link(self._path, folder / PACKAGED_WEIGHTS / self._path.name)
        return Export(folder, PACKAGE, [])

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
            raise UnsuitableError("the adapter's base is not a transformers model")
        adapter = self.weights
        with running(self._code, CPU, "Saving the merged model"):
            huggingface.save(model, folder / "model")
            if not has_vocabulary(adapter):
                huggingface.save_base_tokenizer(adapter.adapter_config or {}, folder / "model")
        architecture = type(model).__name__
        del model
        _add_files_of(adapter, folder / "model")
        link(self._path, folder / "adapter")
        export = self._as_transformers(folder, architecture)
        export.notices.append("The adapter is merged into its base; adapter/ has it too.")
        return export

    def _as_transformers(self, folder: Path, architecture: str) -> Export:
        if self._loader:
            self._loader.release()
        with running(self._code, CPU, f"Loading {AVERAGE_NAME} with mlflow.transformers"):
            notices = transformers.describe(folder, architecture, self._spec.task)
        return Export(folder, TRANSFORMERS, notices)

    def program(self) -> Export:
        """Export as pt2, and check the program on each call that the model was tried on."""
        folder = self._new_folder()
        probe, interface, notices = self._probe_interface(self._example)
        assert self._loader
        if probe.needs_gpu:
            raise UnsuitableError("the model does not run on the CPU")
        if self._loader.device_map:
            raise UnsuitableError("the factory spreads the model over devices")
        if not probe.takes_any_batch:
            raise UnsuitableError("the model takes only its example's batch size")
        model = self._model()
        with running(self._code, CPU, f"Exporting {AVERAGE_NAME}"), quiet():
            try:
                program = save_program(model, probe, folder / pytorch.PROGRAM)
            except (MemoryError, OSError):
                raise
            except Exception as error:
                raise UnsuitableError(short_error(error)) from None
            probe_larger_sizes(self._code, model, probe, size_check(program))
        is_self_contained = needs_only_torch(program)
        del model, program
        add_mark(folder / pytorch.PROGRAM)
        pytorch.describe_program(folder)
        if interface:
            notices += self._add_interface(folder, self._with_templates_signature(interface))
        limit = self._check_program(folder, probe)
        if not is_self_contained and self._failure_elsewhere(folder, pytorch.LOAD_PROGRAM):
            raise UnsuitableError("its program does not load without your code")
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
            raise UnsuitableError("its outputs are not those of the model")
        if diff.failures:
            return f"it rejects a size that the model takes: {diff.failures[0].error}"
        return None

    def pickle(self) -> Export:
        """Pickle the model, with the modules that its classes come from."""
        export, call = Export(self._new_folder(), PICKLE, []), self.evaluator_call
        probe = interface = None
        if self._spec.example:
            probe, interface, export.notices = self._probe_interface(self._example)
            export.notices += self._missing_input_notices(probe.example)
        elif call:
            probe, interface, export.notices = self._probe_interface(
                lambda _, on: call.copied_to(on)
            )
        export.probes = probe.calls if probe else []
        export.notices += self._save_pickle(export.folder, bool(probe and probe.needs_gpu))
        # Without an example, the evaluator's data is stored only where a server needs it.
        if interface and (self._spec.example or interface.layout or self._is_signed):
            export.notices += self._add_interface(export.folder, interface)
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

    def _save_pickle(self, folder: Path, needs_gpu: bool) -> list[str]:
        """Write the pickle, and check that it loads elsewhere. Return notices."""
        assert self._loader
        # A package outside the recipe's folder may not work as a copy, without its data files.
        for bundles_all in (True, False):
            shutil.rmtree(folder, ignore_errors=True)
            model, code = self._model(), self._scratch.new_folder() / "code"
            with running(self._code, CPU, "Pickling the model"):
                modules = modules_of(model) - {"__main__"}
                packages = bundle(self._code.folder, modules, code, elsewhere=bundles_all)
                pytorch.save_pickle(folder, model, code, packages)
            del model
            self._loader.release()
            if (cause := self._failure_elsewhere(folder, pytorch.LOAD_PICKLE, needs_gpu)) is None:
                break
        else:
            raise InputError(
                f"The exported model does not load in another process ({cause}). Define it in a "
                "module beside the recipe, import that by an import statement, and have the module "
                "read no data file when it is imported."
            )
        if unlisted := sorted(name for name in packages if not is_from_an_index(name)):
            return [f"A server needs {listing(unlisted)} installed by hand: no index has that."]
        return []

    def _failure_elsewhere(self, folder: Path, program: str, has_gpu: bool = False) -> str | None:
        if not self.is_for_upload:
            return None
        return failure_elsewhere(folder, program, self._code.folder, has_gpu=has_gpu)

    def _add_interface(self, folder: Path, interface: ServingInterface) -> list[str]:
        """Give a model its signature, unless the alias's clients rely on none. Return notices."""
        if self._is_signed is False and not interface.layout:
            return ["This version has no signature, since the holder of the alias has none."]
        pytorch.add_interface(folder, interface)
        return []

    def _probe_interface(
        self, example_for: Callable[[Any, torch.device], Call]
    ) -> tuple[ShapeProbe, ServingInterface | None, list[str]]:
        """Try the model on an example. Return the probe, its interface if any, and notices."""
        assert self._loader
        probe = probe_model(self._loader, plan_one(self.weights), AVERAGE_NAME, example_for)
        try:
            return probe, interface_of(probe), []
        except UnservableError as error:
            notice = f"MLflow cannot serve this version, as {error}."
            return probe, None, [f"{notice} Load it with mlflow.pytorch.load_model."]

    def _example(self, model: Any, device: torch.device) -> Call:
        """Return the recipe's example, or else the one that the newest input was exported with."""
        if self._spec.example:
            return example_call(self._code, self._spec.example, model, device, self.evaluator_call)
        with running(self._code, CPU, f"Loading the exported program in {self._template.name}"):
            _, example = load_exported(local_copy(self._template.sources[0], self._scratch), CPU)
        if not example:
            raise InputError(f"{self._template.name} has no example inputs. Add model.example.")
        return Call(*example).copied_to(device)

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


def _add_files_of(adapter: Checkpoint, folder: Path) -> None:
    """Give a merged model's folder the run's tokenizer, as a merge with a base does."""
    saved = open_checkpoint(storage.open(str(folder)))
    model = with_files_of(saved, adapter)
    for name, open_file in model.sidecars.items():
        if open_file is not saved.sidecars.get(name):
            file = open_file()
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(file.read(0, file.size))
    if model.config != saved.config:
        (folder / "config.json").write_text(json.dumps(model.config, indent=2))
