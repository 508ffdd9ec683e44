"""Telling whether a registered version is the same model as a new export of the same result."""

import ast
import copy
import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from avgtasks.errors import InputError
from avgtasks.formats.opening import PACKAGED_WEIGHTS
from avgtasks.models.calls import Call
from avgtasks.models.output_diff import (
    EXPORT_TOLERANCE,
    SAME_FLAVOR_TOLERANCE,
    CallResult,
    diff_outputs,
    outputs_match,
    run_calls,
    sample_output,
)
from avgtasks.models.running import running
from avgtasks.models.stored_model import ScoreResult, load_temporarily
from avgtasks.pipeline import gate, identity
from avgtasks.pipeline.evaluate.context import EvaluationContext
from avgtasks.pipeline.evaluate.scorers import GateScorer, score_served
from avgtasks.records import Version
from avgtasks.settings.evaluation import SAME_SCORE_TOLERANCE
from avgtasks.storage.atomic import files_below
from avgtasks.storage.failures import NoAccessError
from avgtasks.tracking.flavors import transformers
from avgtasks.tracking.flavors.common import PACKAGE, PICKLE, PT2, TRANSFORMERS
from avgtasks.tracking.flavors.export import AVERAGE_NAME, Export
from avgtasks.tracking.flavors.interface import read_interface
from avgtasks.tracking.flavors.loading import flavor_of, input_example, load_served
from avgtasks.utils.hashing import hash_of

# Where a model folder may have a Hugging Face folder, with its config and its tokenizer.
_FOLDERS_WITH_SETTINGS = "model", "adapter", f"{PACKAGED_WEIGHTS}/model"


def is_same_model(
    context: EvaluationContext, export: Export, version: Version, forced: bool = False
) -> bool:
    """Whether a version has an export's interface, small files and outputs. Nothing is scored.

    With `forced`, a difference also counts if it shows in no output.
    """
    folder = context.folder_of(version)
    # The first release's exports took fewer kinds of input. That alone makes no new version.
    is_strict = forced or not context.registry.read(version.version).is_from_first_release
    if folder is None:
        return False
    flavors = {export.flavor, flavor_of(folder)}
    try:
        if is_strict and not _serves_alike(context, export, folder):
            return False
        if flavors <= {PT2, PICKLE}:
            return _runs_alike(context, export, folder, is_strict, forced)
        if flavors == {PACKAGE} and (forced or not _answers_alike(context, export.folder, folder)):
            return False
        has_same_files = _has_same_settings(context, export.folder, folder, is_strict)
        return has_same_files and _has_same_weights(context, export.folder, folder)
    except NoAccessError:
        raise
    except InputError:  # it does not load any more
        return False


def scores_if_same(
    context: EvaluationContext,
    scorer: GateScorer,
    version: Version,
    export: Export,
    result: ScoreResult,
) -> ScoreResult | None:
    """Return a version's scores, unless they show that it is another model than the export."""
    metrics = context.config.deciding_metrics
    if export.flavor == PACKAGE:  # the bare networks of both are today's
        return result if _is_served_alike(context, version, export) else None

    def score() -> ScoreResult:
        return scorer.score_version(version, is_holder=False)

    is_same_flavor = context.registry.read(version.version).flavor == export.flavor
    tolerance = SAME_SCORE_TOLERANCE if is_same_flavor else gate.OTHER_FLAVOR_TOLERANCE
    try:
        theirs = score()
        differs = gate.differ_beyond_noise(
            result.scores.metrics,
            theirs.scores.metrics,
            lambda: score().scores.metrics,
            metrics,
            tolerance,
        )
    except NoAccessError:
        raise
    except InputError:  # it fails where the export does not
        return None
    return None if differs else theirs


def _is_served_alike(context: EvaluationContext, version: Version, export: Export) -> bool:
    """Whether `promote.served` gets the export's scores and answers from a packaged version."""

    def score(folder: Path | None, name: str) -> dict[str, float]:
        try:
            return score_served(context, folder, name).scores.metrics
        except InputError:  # the gate reports it, if it is the export that fails
            return {}

    if not context.config.served:
        return True
    score_theirs = partial(score, context.folder_of(version), version.uri)
    ours, theirs = score(export.folder, AVERAGE_NAME), score_theirs()
    if not (ours and theirs):
        return ours == theirs
    if gate.differ_beyond_noise(ours, theirs, score_theirs, context.config.deciding_metrics):
        return False
    folder = context.folder_of(version)
    return folder is not None and _answers_alike(context, export.folder, folder)


def _serves_alike(context: EvaluationContext, export: Export, folder: Path) -> bool:
    """Whether a server takes the same requests for a folder as for the export."""
    interface = read_interface(folder)
    if interface != read_interface(export.folder):
        return False
    has_pipeline = bool(interface.loader) and export.flavor == TRANSFORMERS
    with context.code.active():
        return not has_pipeline or transformers.is_servable(folder)


def _runs_alike(
    context: EvaluationContext, export: Export, folder: Path, is_strict: bool, forced: bool
) -> bool:
    """Whether a graph or a pickle gives the export's outputs on the example and the evaluator's."""
    calls = [*export.probes, *context.evaluator_calls]
    compares_source = (forced or not calls) and export.flavor == flavor_of(folder) == PICKLE
    if compares_source and not _has_same_code(export.folder, folder):
        return False

    def run(folder: Path, name: str) -> tuple[object, list[CallResult]]:
        stored = context.model_in(folder, name)
        assert stored
        with (
            load_temporarily(stored, context.loader) as loaded,
            running(context.code, context.device, f"Comparing {name}"),
        ):
            return _settings_of(loaded.model), run_calls(loaded.model, calls, context.device)

    (our_layers, ours), (their_layers, theirs) = run(export.folder, AVERAGE_NAME), run(folder, "it")
    if (compares_source or not calls) and our_layers != their_layers:
        return False
    if not calls:
        return _has_same_weights(context, export.folder, folder)
    is_same_flavor = export.flavor == flavor_of(folder)
    diff = diff_outputs(ours, theirs, SAME_FLAVOR_TOLERANCE if is_same_flavor else EXPORT_TOLERANCE)
    return diff.matched > 0 and not diff.differed and not (is_strict and diff.failures)


def _settings_of(model: nn.Module) -> object:
    """Return the class of each layer, with its buffers and the attributes that are plain values."""
    settings = []
    for name, layer in model.named_modules():
        attributes = vars(layer) | dict(layer.named_buffers(recurse=False))
        plain = {
            key: repr(value)
            for key, value in attributes.items()
            if not key.startswith("_") and Call((value,), {}).is_plain()
        }
        settings.append((name, type(layer).__name__, plain))
    return settings


def _has_same_code(one: Path, other: Path) -> bool:
    """Whether the modules that two pickles both have are the same, but for comments and layout."""
    shared = set(files_below(one / "code")) & set(files_below(other / "code"))
    return all(
        _syntax_of(one / "code" / name) == _syntax_of(other / "code" / name)
        for name in shared
        if name.suffix == ".py"
    )


def _syntax_of(file: Path) -> str:
    return ast.dump(ast.parse(file.read_bytes()))


def _answers_alike(context: EvaluationContext, ours: Path, theirs: Path) -> bool:
    """Whether two packages give the same answers to our input example, and to `served`."""
    requests = [
        each for each in (input_example(ours), *context.served_requests) if each is not None
    ]
    if not requests:
        return True
    if context.loader:
        context.loader.make_room()

    def answer(folder: Path) -> dict[str, Any]:
        served = load_served(folder, AVERAGE_NAME, context.code, context.device)
        with running(context.code, context.device, "Comparing two packages"):
            return sample_output([served.predict(copy.deepcopy(each)) for each in requests])

    expected = answer(ours)
    if outputs_match(expected, answer(theirs), EXPORT_TOLERANCE):
        return True
    # An answer that has the time in it, say, proves nothing.
    return not outputs_match(expected, answer(ours), EXPORT_TOLERANCE)


def _has_same_settings(context: EvaluationContext, one: Path, other: Path, is_strict: bool) -> bool:
    """Whether two folders have the same configs, tokenizers and other small files."""
    ours, theirs = small_files(context, one), small_files(context, other)
    names = ours.keys() | theirs.keys() if is_strict else ours.keys() & theirs.keys()
    return all(ours.get(name) == theirs.get(name) for name in names)


def small_files(context: EvaluationContext, folder: Path) -> dict[str, str]:
    """Return a hash of each small file that travels with the weights in a model folder."""
    hashes = {}
    for name in _FOLDERS_WITH_SETTINGS:
        if (folder / name).is_dir():
            for path in context.session.workspace.open(str(folder / name)).sidecars:
                hashes[f"{name}/{path}"] = hash_of(_content_of(folder / name / path))
    return hashes


def _content_of(file: Path) -> object:
    """Return a file's bytes or, of JSON, its values without the release that wrote them."""
    content = file.read_bytes()
    with suppress(ValueError):
        if isinstance(document := json.loads(content), dict):
            document.pop("transformers_version", None)
            return json.dumps(document, sort_keys=True)
    return content


def _has_same_weights(context: EvaluationContext, one: Path, other: Path) -> bool:
    ours, theirs = (context.session.workspace.open(str(folder)) for folder in (one, other))
    return identity.of_tensors(ours) == identity.of_tensors(theirs)
