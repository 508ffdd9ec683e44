"""Opening a file or a folder as a checkpoint, whatever its format."""

from avgtasks.errors import InputError, NoWeightsError, damaged, listing
from avgtasks.formats import dcp, filenames, hub
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.files import read_file
from avgtasks.formats.sections import per_rank
from avgtasks.storage.source import Folder, Source

MLMODEL = "MLmodel"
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
    """Whether a folder's files mark it as one checkpoint: distributed, MLflow or Hugging Face."""
    names = folder.entries
    is_dcp = dcp.METADATA in names or any(name.endswith(".distcp") for name in names)
    return is_dcp or MLMODEL in names or hub.is_hub(folder)


def weight_files(folder: Folder) -> list[str]:
    """The files in a folder whose names suggest weights."""
    return [name for name in folder.files if filenames.is_weight_file(name)]


def open_checkpoint(item: Source | Folder) -> Checkpoint:
    """Index a file or a folder, reading no tensor data. Raises if it holds no weights."""
    with parsing(item.name):
        checkpoint = read_file(item) if isinstance(item, Source) else _read_folder(item)
    if not checkpoint.sections:
        raise NoWeightsError(
            f"{item.name} holds no model weights, only optimizer state, settings or other data. "
            "Leave it out, or save the model's state dict."
        )
    return checkpoint


def _read_folder(folder: Folder, inside_mlflow_model: bool = False) -> Checkpoint:
    if MLMODEL in folder.entries and not inside_mlflow_model:
        return _read_mlflow_model(folder)
    if dcp.METADATA in folder.entries:
        return dcp.read(folder)
    if any(name.endswith(".distcp") for name in folder.files):
        raise damaged(folder.name, f"it has no {dcp.METADATA} file, which is written last")
    if hub.is_hub(folder):
        return hub.read(folder)
    if "model_index.json" in folder.entries:
        raise InputError(
            f"{folder.name} is a diffusers pipeline. Average the trained component's own "
            "folder, such as unet/."
        )
    files = weight_files(folder)
    if ranks := filenames.rank_siblings(files):
        raise per_rank(folder.name, listing(ranks, 2))
    return read_file(folder.file(files[0])) if len(files) == 1 else _read_parts(folder, files)


def _read_parts(folder: Folder, files: list[str]) -> Checkpoint:
    """Index a folder with a file for each part of the model, such as `encoder.pt`."""
    parts = {name: read_file(folder.file(name)) for name in files}
    whole = Checkpoint(folder.name, "folder of parts", {}, [], parts=parts)
    if len({filenames.stem(name) for name in files}) < len(files):
        raise InputError(f"{folder.name} holds a part twice: {listing(files)}. Give one file.")
    for name, part in parts.items():
        for path, weights in part.sections.items():
            # A part's own wrapper (`model`) is no part of the weights' names.
            inner_path = path if len(part.sections) > 1 else ()
            whole.sections[filenames.stem(name), *inner_path] = weights
        whole.sources += part.sources
        whole.counters |= part.counters
        whole.passed_over += part.passed_over
    whole.verified = all(part.verified for part in parts.values())
    whole.sidecars = hub.sidecars_in(folder, [])
    return whole


def _read_mlflow_model(folder: Folder) -> Checkpoint:
    """Index the weights inside an MLflow model, wherever its flavor keeps them."""
    # Hugging Face's Trainer logs each checkpoint as the one artifact of an empty model.
    artifacts = folder.folder("artifacts").entries if "artifacts" in folder.folders else ()
    for path in (*_IN_MLFLOW_MODEL, *(f"artifacts/{name}" for name in artifacts)):
        *above, name = path.split("/")
        if above and above[0] not in folder.folders:
            continue
        parent = folder.folder(above[0]) if above else folder
        if name in parent.folders:
            checkpoint = _read_folder(parent.folder(name), inside_mlflow_model=True)
        elif name in parent.files and filenames.is_weight_file(name):
            checkpoint = read_file(parent.file(name))
        else:
            continue
        if "components" in folder.folders:  # the transformers flavor's tokenizer and processors
            components = folder.folder("components")
            for component in components.folders:
                extra = hub.sidecars_in(components.folder(component), [])
                checkpoint.sidecars = extra | dict(checkpoint.sidecars)
        checkpoint.name, checkpoint.wrapper = folder.name, folder
        return checkpoint
    raise NoWeightsError(
        f"{folder.name} is an MLflow model without PyTorch weights. Leave it out, or log the "
        "model with mlflow.pytorch or mlflow.transformers."
    )
