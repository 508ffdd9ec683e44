"""The private and undocumented names of transformers that placing and serving models needs.

Most are read with a default, since other models than transformers' pass through here too. So a
renamed one would go unnoticed, were it not for tests/units/test_private_names.py.
"""

from importlib import import_module
from typing import Any

from torch import nn

# transformers' own tables of the classes for each task that takes sound or images.
_TASK_OF_TABLE = {
    "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES": "audio-classification",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES": "image-classification",
    "MODEL_FOR_CTC_MAPPING_NAMES": "automatic-speech-recognition",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES": "automatic-speech-recognition",
}


def no_split_classes(model: nn.Module) -> list[str]:
    """Return the names of the layer classes that must each stay whole on one device."""
    return list(getattr(model, "_no_split_modules", None) or ())


def inputs_not_to_move(model: nn.Module) -> Any:
    """Return the names of the inputs, such as a cache, that accelerate must not move, or None."""
    return getattr(model, "_skip_keys_device_placement", None)


def declared_ties(layer: nn.Module) -> dict[str, str]:
    """Return the name of each weight that a model lists as tied, and the weight it is tied to."""
    return vars(layer).get("all_tied_weights_keys") or {}


def audio_or_image_task(architecture: str) -> str | None:
    """Return the task of a model class that takes sound or images, or None for any other.

    The public tables hold the classes themselves, and reading them would import every model.
    """
    tables = import_module("transformers.models.auto.modeling_auto")
    for table, task in _TASK_OF_TABLE.items():
        for names in getattr(tables, table).values():
            if architecture in ([names] if isinstance(names, str) else names):
                return task
    return None


def pipeline_class_name(task: str) -> str:
    """Return the name of the pipeline class for a task, such as `FillMaskPipeline`."""
    _, about_task, _ = import_module("transformers.pipelines").check_task(task)
    pipeline = about_task["impl"]  # the class, or its import path
    return str(getattr(pipeline, "__name__", pipeline)).rpartition(".")[2]


def forget_loaded_names(model: nn.Module) -> None:
    """Have a model saved with its usual names on disk, whatever names it was loaded from."""
    vars(model)["_weight_conversions"] = None


def with_names_on_disk(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict as `save_pretrained` would rename and split it."""
    try:
        loading = import_module("transformers.core_model_loading")
    except ModuleNotFoundError:  # transformers 4 saves the names that it has in memory
        return state
    converted: dict[str, Any] = loading.revert_weight_conversion(model, state)
    return converted
