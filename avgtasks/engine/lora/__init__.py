"""Averaging LoRA adapters.

The product of the mean factors, mean(B) @ mean(A), is not the mean update, mean(B @ A). The two are
close within one run. Across runs, the factors are joined into a higher rank, which is exact.
"""

from collections.abc import Callable, Sequence

from avgtasks.engine import lora_keys
from avgtasks.engine.lora import join
from avgtasks.engine.lora.adapter import Adapter, counterparts, share_a_start
from avgtasks.engine.plan import Plan, validate
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.settings.options import Options


def plan_average(
    checkpoints: Sequence[Checkpoint],
    weights: Sequence[float],
    options: Options,
    one_run: bool,
    adapt: Callable[[Plan], None] | None = None,
) -> Plan:
    """Validate the inputs, oldest first, and plan their weighted mean.

    LoRA adapters have their factors joined, unless they come from one run and are scaled alike.
    `one_run` says that they are different steps of one training. Their values must show it too.
    `adapt` gives some layers other weights, as in `validate`.
    """
    if len(checkpoints) == 1:
        return validate(checkpoints, options, weights, adapt=adapt)
    inputs, notices = list(checkpoints), []
    with parsing(checkpoints[-1].name):
        for adapters in counterparts(checkpoints, options.section):
            if _needs_joining(adapters, one_run):
                if adapt:
                    raise InputError(
                        "LoRA adapters from different runs are joined with one set of weights. To "
                        "use layers, give their base with --base (in a recipe, average.base)."
                    )
                parts, rank = join.joined(adapters, weights)
                inputs = [
                    join.with_part(whole, adapter.part, part)
                    for whole, adapter, part in zip(inputs, adapters, parts, strict=True)
                ]
                notices.append(
                    "The LoRA adapters are not from one run, or not scaled alike, so their factors "
                    f"were joined into rank {rank}, which gives exactly the mean update."
                )
    plan = validate(inputs, options, weights, imply_ties=True, adapt=adapt)
    if others := lora_keys.other_factors(plan.jobs):
        jobs = [plan.jobs[key] for key in others if plan.jobs[key].rule == "mean"]
        by_input = list(zip(*(job.tensors for job in jobs), strict=False))
        if not (one_run and share_a_start(by_input)):
            raise _cannot_join(plan.newest.name, f"is not plain LoRA ({others[0]!r})")
    plan.notices += dict.fromkeys(notices)
    return plan


def _needs_joining(adapters: Sequence[Adapter], one_run: bool) -> bool:
    """Whether to join the factors, rather than average them. Raises if neither would be right."""
    keys = [pair.down for pair in adapters[-1].pairs]
    downs = [[each.tensors[key] for key in keys if key in each.tensors] for each in adapters]
    if one_run and _scaled_alike(adapters) and share_a_start(downs):
        return False
    for adapter in adapters:
        if obstacle := adapter.obstacle():
            raise _cannot_join(adapter.part.name, obstacle)
    return True


def _cannot_join(name: str, obstacle: str) -> InputError:
    return InputError(
        f"{name} {obstacle}, so it cannot be joined with adapters of other runs, and the mean of "
        "their factors is not the mean update. Merge each into its base, and average the merged "
        "models. Adapters count as one run only if their factors started alike and they are saves "
        "in one folder, with names like checkpoint-100 and checkpoint-200."
    )


def _scaled_alike(adapters: Sequence[Adapter]) -> bool:
    """Whether the inputs that state their ranks and alphas agree on them."""
    if all(adapter.is_peft_lora for adapter in adapters):
        first, *others = (adapter.configured_scaling() for adapter in adapters)
        return all(other == first for other in others)
    stated = [adapter.scalings() for adapter in adapters if not adapter.lacks_its_config]
    return all(
        scalings[down][:2] == stated[0][down][:2]
        for scalings in stated[1:]
        for down in scalings.keys() & stated[0].keys()
    )
