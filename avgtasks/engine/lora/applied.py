"""An adapter and its base as one full model, which is read like any other checkpoint."""

import dataclasses
import functools
from collections.abc import Sequence

from avgtasks.engine import factors, lineup, names
from avgtasks.engine.lineup import Side, tied
from avgtasks.engine.lora.adapter import Adapter, counterparts
from avgtasks.engine.lora.application import MERGE_FIRST, Application
from avgtasks.engine.lora.substitution import substituted
from avgtasks.engine.statistics import Statistics
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint, parsing

# Settings with which an adapter is more than an update to its modules' weights.
_NOT_AN_UPDATE = (
    *("alora_invocation_tokens", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "use_qalora", "megatron_config"),
)


def is_adapter(checkpoint: Checkpoint, section: str | None = None) -> bool:
    """Whether a checkpoint holds an adapter, and so is not a model by itself."""
    keys = lineup.base_weights(checkpoint, section)
    has_factors = bool(factors.pairs_in(keys) or factors.other_factors(keys))
    return has_factors or checkpoint.adapter_config is not None


def full_models(
    checkpoints: Sequence[Checkpoint],
    base: Checkpoint,
    section: str | None = None,
    statistics: Statistics | None = None,
) -> tuple[list[Checkpoint], list[str]]:
    """The inputs, with each adapter applied to the base, and notices about that.

    Such a model is laid out like the base, with its config and tokenizer; or like a full
    fine-tune among the inputs, if that has other keys. No weight is read or computed yet.
    """
    known = statistics or Statistics()
    if is_adapter(base, section):
        raise InputError(f"The base, {base.name}, holds an adapter. {MERGE_FIRST}")
    full = [checkpoint for checkpoint in checkpoints if not is_adapter(checkpoint, section)]
    models, notices = [], []
    for model in checkpoints:
        if model not in full:
            apply = functools.partial(_applied, model, base, section, known)
            model, found = known.remember(("applied", model, base, section), apply)
            notices += found
            if full:
                model = _laid_out_like(full[-1], model, section, known)
        models.append(model)
    return models, list(dict.fromkeys(notices))


def _side(checkpoint: Checkpoint, section: str | None) -> Side:
    return Side(checkpoint, lineup.floats_in(lineup.base_weights(checkpoint, section)))


def _groups(side: Side, statistics: Statistics) -> dict[str, list[str]]:
    return tied.groups({n: [t] for n, t in side.tensors.items()}, side.checkpoint, statistics)


def _laid_out_like(
    full: Checkpoint, model: Checkpoint, section: str | None, statistics: Statistics
) -> Checkpoint:
    """The model under a full fine-tune's keys, if it has all of that one's weights."""
    ours, theirs = _side(full, section), _side(model, section)
    if ours.tensors.keys() == theirs.tensors.keys():
        return model
    pairs = lineup.counterparts(ours, theirs, _groups(ours, statistics))
    new = {ours.tensors[name]: theirs.tensors[other] for name, other in pairs.items()}
    if len(pairs) < len(ours.tensors):
        return model  # validation will name the differences
    sources = [*full.sources, *model.sources]
    return dataclasses.replace(substituted(full, new), name=model.name, sources=sources)


def _plain_lora(checkpoint: Checkpoint, section: str | None) -> Adapter:
    """The one LoRA adapter that a checkpoint is. Raises if it is anything else."""
    if section and not names.matching(checkpoint, section):
        section = None
    found = [adapter for (adapter,) in counterparts([checkpoint], section)]
    obstacle: str | None
    if len(checkpoint.parts) > 1:
        obstacle = "holds an adapter among other files of weights"
    elif not found or factors.other_factors(found[0].tensors):
        obstacle = "is not plain LoRA"
    else:
        configs = found[0].configs().values()
        used = [key for key in _NOT_AN_UPDATE if any(config.get(key) for config in configs)]
        obstacle = f"uses {used[0]}" if used else found[0].obstacle()
    if obstacle:
        raise InputError(
            f"{checkpoint.name} {obstacle}, so its update to the base is not known. {MERGE_FIRST}"
        )
    return found[0]


def _applied(
    checkpoint: Checkpoint, base: Checkpoint, section: str | None, statistics: Statistics
) -> tuple[Checkpoint, list[str]]:
    with parsing(checkpoint.name):
        adapter = _plain_lora(checkpoint, section)
        side = _side(base, section)
        application = Application(adapter, side, _groups(side, statistics))
        model = application.model()
    sources = [*base.sources, *checkpoint.sources]
    verified = base.verified and checkpoint.verified
    model = dataclasses.replace(model, name=checkpoint.name, sources=sources, verified=verified)
    return model, application.notices
