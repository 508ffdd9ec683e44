"""Opening a file or a folder as a checkpoint, whatever its format."""

from collections.abc import Collection

from avgtasks.errors import NoWeightsError
from avgtasks.formats import dcp, filenames, folders, huggingface, pt2, ranks
from avgtasks.formats.checkpoint import Checkpoint, Opener, parsing
from avgtasks.formats.file_types import read_file
from avgtasks.formats.tensors import StoredTensor, expanded_bytes
from avgtasks.storage.source import Folder, Source
from avgtasks.utils import limits

MLMODEL = "MLmodel"
# The folder in which avgtasks keeps the weights of a version that the team's function packaged.
PACKAGED_WEIGHTS = "avgtasks_weights"
# Where each MLflow flavor keeps its weights.
_IN_MLFLOW_MODEL = (
    "data/model.pt2",
    "data/model.pth",
    "weights.safetensors",
    "weights.pt",
    "peft",
    "model",
    "adapter",
)


def describes_itself(folder: Folder) -> bool:
    """Whether a folder's files mark it as one checkpoint: sharded, MLflow or Hugging Face."""
    has_manifest = MLMODEL in folder.entries or "model_index.json" in folder.entries
    is_sharded = bool(dcp.own_files(folder) or ranks.own_files(folder))
    # Under ZeRO-3, a Hugging Face Trainer may leave the weights in DeepSpeed's folder alone.
    has_deepspeeds_folder = any(name.startswith("global_step") for name in folder.folders)
    is_trainers = huggingface.CONFIG in folder.entries and has_deepspeeds_folder
    return has_manifest or is_sharded or is_trainers or huggingface.is_model_folder(folder)


def weight_files(folder: Folder) -> list[str]:
    """Return the files in a folder whose names suggest weights."""
    return [name for name in folder.files if filenames.is_weight_file(name)]


def open_checkpoint(item: Source | Folder, without: Collection[str] = ()) -> Checkpoint:
    """Return the checkpoint in a file or a folder, reading no tensor data.

    `without` has paths in a folder to leave out. Raise NoWeightsError if it holds no weights.
    """
    with parsing(item.name):
        checkpoint = read_file(item) if isinstance(item, Source) else _read_folder(item, without)
    if not checkpoint.sections:
        raise NoWeightsError(
            f"{item.name} holds no model weights, only optimizer state, settings or other data. "
            "Leave it out, or save the model's state dict."
        )
    weights = (weight for section in checkpoint.sections.values() for weight in section.values())
    tensors = [weight for weight in weights if isinstance(weight, StoredTensor)]
    # Broadcasting lets a small file describe huge tensors. Twice its size is normal, since a file
    # may hold a flat buffer and also views of its pieces.
    plausible_bytes = 2 * sum(source.size for source in checkpoint.sources)
    # This sum counts tied tensors more than once, but is much cheaper than finding them.
    if sum(tensor.nbytes for tensor in tensors) > plausible_bytes:
        growth = expanded_bytes(tensors) - plausible_bytes
        limits.check(item.name, "the size of its broadcast tensors", growth, limits.EXPANDED_BYTES)
    return checkpoint


def _read_folder(folder: Folder, without: Collection[str]) -> Checkpoint:
    if MLMODEL in folder.entries:
        return _read_mlflow_model(folder)
    tree = folders.read(folder, without)
    if len(tree.parts) != 1:
        return tree
    # If the only part is an MLflow model or an exported program, the folder around it is dropped,
    # since an output cannot have the same layout anyway.
    ((path, part),) = tree.parts.items()
    for name in path.split("/")[:-1]:
        folder = folder.folder(name)
        if MLMODEL in folder.entries:
            return _read_mlflow_model(folder)
    return part if part.format == pt2.FORMAT else tree


def _read_mlflow_model(folder: Folder) -> Checkpoint:
    """Return the checkpoint inside an MLflow model, wherever its flavor keeps it."""
    # Hugging Face's Trainer logs each checkpoint as the one artifact of an empty model.
    paths = *_below(folder, PACKAGED_WEIGHTS), *_IN_MLFLOW_MODEL, *_below(folder, "artifacts")
    for path in paths:
        *above, name = path.split("/")
        if above and above[0] not in folder.folders:
            continue
        parent = folder.folder(above[0]) if above else folder
        if name in parent.folders:
            checkpoint = folders.read(parent.folder(name))
        elif name in parent.files and filenames.is_weight_file(name):
            checkpoint = read_file(parent.file(name))
        else:
            continue
        checkpoint.sidecars = _components(folder) | dict(checkpoint.sidecars)
        checkpoint.name, checkpoint.wrapper = folder.name, folder
        return checkpoint
    raise NoWeightsError(
        f"{folder.name} is an MLflow model without PyTorch weights. Leave it out, or log the "
        "model with mlflow.pytorch or mlflow.transformers."
    )


def _below(folder: Folder, name: str) -> list[str]:
    """Return the paths of the entries in a subfolder, if there is one of that name."""
    entries = folder.folder(name).entries if name in folder.folders else ()
    return [f"{name}/{entry}" for entry in entries]


def _components(model: Folder) -> dict[str, Opener]:
    """Return the tokenizer's and processors' files, which the transformers flavor keeps apart."""
    if "components" not in model.folders:
        return {}
    components = model.folder("components")
    found: dict[str, Opener] = {}
    for component in map(components.folder, components.folders):
        found = dict(folders.read(component).sidecars) | found
    return found
