"""What a model's clients rely on, and how that differs between two MLflow model folders."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlflow.models import Model
from mlflow.types import ColSpec, ParamSpec, TensorSpec

from avgtasks.errors import listing
from avgtasks.formats.opening import MLMODEL
from avgtasks.tracking.flavors.common import TRANSFORMERS
from avgtasks.tracking.flavors.pytorch import MLFLOW_LOADER, OUR_LOADER

Spec = ColSpec | TensorSpec
# MLflow converts a column of the first type to the second.
_UPCASTS = {("integer", "long"), ("integer", "double"), ("float", "double")}
# transformers leaves these out of a config.json.
_DEFAULT_LABELS = {"0": "LABEL_0", "1": "LABEL_1"}
_ITEMS_SHOWN = 12


@dataclass(frozen=True)
class Interface:
    """The requests that a model takes, and the form of its answers."""

    # The module that serves it. None if `mlflow.pyfunc` cannot load it.
    loader: str | None = None
    # The parts of its signature. Each is empty if the signature does not have it.
    inputs: list[Spec] = field(default_factory=list)
    outputs: list[Spec] = field(default_factory=list)
    params: list[ParamSpec] = field(default_factory=list)
    # The rest are a transformers pipeline's, except that any model may have a `model_config`.
    task: str | None = None
    prompt_template: str | None = None
    model_config: dict[str, Any] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)


def read_interface(folder: Path | None) -> Interface:
    """Return the interface of a model folder, from its small files alone."""
    if folder is None or not (folder / MLMODEL).is_file():
        return Interface()
    model = Model.load(folder)
    pyfunc, pipeline = model.flavors.get("python_function", {}), model.flavors.get(TRANSFORMERS, {})
    inputs, outputs, params = (
        list(getattr(model.signature, part, None) or ()) for part in ("inputs", "outputs", "params")
    )
    model_config = dict(pyfunc.get("config") or {})
    model_config.pop("device", None)  # where a model runs is the server's affair
    return Interface(
        pyfunc.get("loader_module"),
        inputs,
        outputs,
        params,
        pipeline.get("inference_task") or pipeline.get("task"),
        (model.metadata or {}).get("prompt_template"),
        model_config,
        _labels_in(folder, pipeline),
    )


def _labels_in(folder: Path, pipeline: dict[str, Any]) -> list[str]:
    """Return a classifier's label names, in the order of their ids."""
    file = folder / pipeline.get("model_binary", "model") / "config.json"
    if not (pipeline.get("task", "").endswith("classification") and file.is_file()):
        return []
    names = json.loads(file.read_bytes()).get("id2label") or _DEFAULT_LABELS
    return [str(names[number]) for number in sorted(names, key=int)]


@dataclass(frozen=True)
class Change:
    """One way in which a new model's interface differs from an old one's."""

    what: str
    old: str
    new: str
    # Whether a client of the old model may fail, or get an answer of another form.
    breaks: bool

    def describe(self) -> str:
        return f"{self.what}: from {self.old} to {self.new}"


def changes_between(old: Interface, new: Interface) -> list[Change]:
    """Return how an interface has changed. A wider one breaks no client."""
    if bool(old.loader) != bool(new.loader):
        was, now = ("served" if each.loader else "not served" for each in (old, new))
        return [Change("mlflow.pyfunc", was, now, breaks=bool(old.loader))]
    changes = []

    def compare(name: str, describe: Callable[[Any], str], is_kept: bool) -> None:
        before, after = getattr(old, name), getattr(new, name)
        if before != after:
            was, now = (describe(value) if value else "none" for value in (before, after))
            changes.append(Change(name, was, now, breaks=not is_kept))

    compare("task", str, is_kept=old.task is None)
    compare("inputs", _describe_specs, _takes_every_request(old, new))
    compare("outputs", _describe_specs, _answers_alike(old.outputs, new.outputs))
    compare("params", _describe_params, all(param in new.params for param in old.params))
    compare("model_config", repr, old.model_config.items() <= new.model_config.items())
    compare("prompt_template", repr, is_kept=False)
    compare("labels", lambda names: listing(names, _ITEMS_SHOWN), is_kept=not old.labels)
    return changes


def _takes_every_request(old: Interface, new: Interface) -> bool:
    if not (old.inputs and new.inputs):
        # A signature converts and refuses requests, so neither adding nor dropping one is safe.
        # But MLflow could not serve a model at all if that needs our loader.
        return (old.loader, new.loader) == (MLFLOW_LOADER, OUR_LOADER) and not old.inputs
    sent, wanted = _by_name(old.inputs), _by_name(new.inputs)
    if new.inputs[0].name is None and len(sent) != len(wanted):
        return False
    # MLflow ignores a named input that the signature lacks.
    return all(
        _accepts(spec, sent[name]) if name in sent else not spec.required
        for name, spec in wanted.items()
    )


def _accepts(wanted: Spec, sent: Spec) -> bool:
    """Whether an input takes every value that another takes."""
    if isinstance(wanted, TensorSpec) and isinstance(sent, TensorSpec):
        sizes = zip(wanted.shape, sent.shape, strict=False)
        is_alike = (wanted.type, len(wanted.shape)) == (sent.type, len(sent.shape))
        return is_alike and all(ours in (-1, theirs) for ours, theirs in sizes)
    if isinstance(wanted, ColSpec) and isinstance(sent, ColSpec):
        is_converted = (_type_name(sent), _type_name(wanted)) in _UPCASTS
        return (wanted.type == sent.type or is_converted) and (sent.required or not wanted.required)
    return False


def _answers_alike(old: list[Spec], new: list[Spec]) -> bool:
    """Whether each of the old outputs is still there, in the same form."""
    given = _by_name(new)
    return all(
        name in given and _is_alike(spec, given[name]) for name, spec in _by_name(old).items()
    )


def _is_alike(old: Spec, new: Spec) -> bool:
    if type(old) is not type(new) or old.type != new.type:
        return False
    if isinstance(old, TensorSpec) and isinstance(new, TensorSpec):
        # A signature that was inferred from one example fixes sizes that follow the input's.
        sizes = zip(old.shape, new.shape, strict=False)
        return len(old.shape) == len(new.shape) and all(a == b or -1 in (a, b) for a, b in sizes)
    return True


def _by_name(specs: list[Spec]) -> dict[str | int, Spec]:
    """Return the specs by their names, or by their positions if they have none."""
    return {
        position if spec.name is None else spec.name: spec for position, spec in enumerate(specs)
    }


def _type_name(spec: Spec | ParamSpec) -> str:
    kind = spec.dtype if isinstance(spec, ParamSpec) else spec.type
    return str(getattr(kind, "name", kind))


def _describe_specs(specs: list[Spec]) -> str:
    described = []
    for spec in specs:
        name = "" if spec.name is None else f"{spec.name} "
        shape = f" {list(spec.shape)}" if isinstance(spec, TensorSpec) else ""
        described.append(f"{name}({'' if spec.required else 'optional '}{_type_name(spec)}{shape})")
    kind = "tensor" if isinstance(specs[0], TensorSpec) else "column"
    return f"the {kind}{'s' if len(specs) > 1 else ''} {listing(described, _ITEMS_SHOWN)}"


def _describe_params(params: list[ParamSpec]) -> str:
    described = (f"{param.name}={param.default!r} ({_type_name(param)})" for param in params)
    return listing(described, _ITEMS_SHOWN)
