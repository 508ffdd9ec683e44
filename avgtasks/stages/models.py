"""Which model a set of weights goes into: the recipe's, or the one its checkpoint describes."""

from torch import nn

from avgtasks.engine.lane import resolve_device
from avgtasks.engine.states import load_state
from avgtasks.errors import InputError
from avgtasks.evaluation import hosts, huggingface
from avgtasks.evaluation.hosts import Host
from avgtasks.evaluation.user_code import blamed
from avgtasks.formats import pt2
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.recipe import Recipe
from avgtasks.records import Average
from avgtasks.stages import code
from avgtasks.storage.scratch import workspace
from avgtasks.tracking import artifacts

_FACTORY = "Add model.factory: module:function, which returns the nn.Module."


def check_buildable(recipe: Recipe, described_by: Checkpoint) -> None:
    """Say from metadata alone that a model will be missing."""
    if recipe.model.factory:
        return
    if described_by.format == pt2.FORMAT:
        with parsing(described_by.name):
            trains = pt2.exported_in_train_mode(described_by.sources[0])
        if trains:
            raise InputError(
                f"{described_by.name} was exported in train mode, so its graph has dropout or "
                f"batch statistics switched on. {_FACTORY}"
            )
        if recipe.average.refresh_batchnorm:
            raise InputError(f"BatchNorm cannot be refreshed in an exported graph. {_FACTORY}")
    elif recipe.evaluate or recipe.average.refresh_batchnorm or recipe.model.example:
        base = (described_by.adapter_config or {}).get("base_model_name_or_path")
        if not (base or (described_by.config or {}).get("architectures")):
            raise _no_model(described_by)


def _no_model(checkpoint: Checkpoint) -> InputError:
    return InputError(f"{checkpoint.name} does not describe a model to run. {_FACTORY}")


def host_for(recipe: Recipe, described_by: Checkpoint | None) -> Host | None:
    """Built once in a process, however many stages and candidates use it."""
    code.activate(recipe)
    origin = recipe.model.factory or (described_by and described_by.name)
    key = f"host {origin} {recipe.model.args} {recipe.code} {recipe.average.device}"
    return workspace.kept(key, lambda: _build(recipe, described_by))


def required_host(recipe: Recipe, described_by: Checkpoint) -> Host:
    if (host := host_for(recipe, described_by)) is None:
        raise _no_model(described_by)
    return host


def _build(recipe: Recipe, checkpoint: Checkpoint | None) -> Host | None:
    device = resolve_device(recipe.average.device)
    if factory := recipe.model.factory:
        return Host(lambda: hosts.from_factory(factory, recipe.model.args), factory, device)
    if checkpoint is None:
        return None
    check_buildable(recipe, checkpoint)
    if checkpoint.format == pt2.FORMAT:
        with blamed(f"Loading the exported program in {checkpoint.name}"):
            model, _ = hosts.from_exported(artifacts.local_copy(checkpoint.sources[0]), device)
        return Host(lambda: model, checkpoint.name, device)
    if (adapter := checkpoint.adapter_config) and adapter.get("base_model_name_or_path"):
        return Host(
            lambda: huggingface.base_model(adapter), adapter["base_model_name_or_path"], device
        )
    if checkpoint.config and huggingface.architecture(checkpoint.config):
        return huggingface.TransformersHost(checkpoint, device)
    return None


def loaded(host: Host, checkpoint: Checkpoint, name: str, section: str | None = None) -> nn.Module:
    return host.load(load_state(checkpoint, section), name, checkpoint.adapter_config)


def template_of(average: Average) -> Checkpoint:
    """The newest input, whose config or graph describes the result's model."""
    return artifacts.open_ref(average.selection.checkpoints[-1])
