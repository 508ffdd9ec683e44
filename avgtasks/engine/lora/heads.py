"""The config of a base whose adapter has brought a head for another task."""

import re
from collections.abc import Mapping
from typing import Any

from avgtasks.engine.lineup import roles
from avgtasks.formats.tensors import StoredTensor

# PEFT's `task_type`, and how transformers ends the name of the class for it.
_CLASS_ENDINGS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_USUAL_LABELS = 2


def config_for_task(
    config: Mapping[str, Any] | None, task: str | None, saved: Mapping[str, StoredTensor]
) -> dict[str, Any] | None:
    """The base's config with the task's class and number of labels; None if either is unknown."""
    if not (config and config.get("architectures") and task in _CLASS_ENDINGS):
        return None
    family = re.fullmatch(r"(.+?)(For[A-Z]\w*|LMHeadModel|Model)", config["architectures"][0])
    counts = {
        tensor.shape[0]
        for name, tensor in saved.items()
        if len(tensor.shape) == 2 and roles.is_head(name) and not roles.has_token_rows(name)
        if not re.search(r"dense|pre_classifier", name)  # a head's hidden layer
    }
    if not family or len(counts) != 1:
        return None
    changed: dict[str, Any] = {"architectures": [family[1] + _CLASS_ENDINGS[task]]}
    if (count := counts.pop()) != len(config.get("id2label") or range(_USUAL_LABELS)):
        labels = [f"LABEL_{number}" for number in range(count)]
        changed["id2label"] = {str(number): label for number, label in enumerate(labels)}
        changed["label2id"] = {label: number for number, label in enumerate(labels)}
    return {**config, **changed}
