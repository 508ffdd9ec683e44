"""Notices about a plan's inputs that go beyond their keys and shapes.

They need small files and a few values to be read. So they are made once for an average, and not for
each candidate of a search.
"""

from avgtasks.engine import config_diff, lora_keys, non_weights, same_init
from avgtasks.engine.jobs import Job
from avgtasks.engine.plan import Plan
from avgtasks.engine.tied_weights import group_by_storage
from avgtasks.errors import listing


def review(plan: Plan) -> list[str]:
    """Return notices about differing configs, tensors that are not averaged, and unrelated runs."""
    return [*differences(plan), *_unrelated_inputs(plan), *_unrelated_base(plan)]


def idle_base(plan: Plan) -> list[str]:
    """Return a notice if the settings give the base no part in the result."""
    if not plan.base_is_idle:
        return []
    return [
        "At scale 1, the method mean gives the inputs' mean, and the base changes nothing. Set "
        "scale or method, or search with auto."
    ]


def differences(plan: Plan) -> list[str]:
    """Return notices about what differs between the inputs and is not averaged."""
    if len(plan.checkpoints) == 1:
        return []
    configs = config_diff.differences(plan.checkpoints, some_are_unmatched=has_unmatched(plan))
    return [*configs, *non_weights.notices(plan.suspects)]


def has_unmatched(plan: Plan) -> bool:
    """Whether `keys: common` takes some weights from the newest input alone."""
    from_newest = (len(job.tensors) < len(plan.checkpoints) for job in plan.jobs.values())
    return plan.options.keys == "common" and any(from_newest)


def learned_jobs(plan: Plan) -> list[Job]:
    """Return the jobs whose values show where training started. Tied weights count once."""
    # LoRA's B starts from zero, so even within one run it may point anywhere at first.
    up_factors = {pair.up for pair in lora_keys.pairs_in(plan.entries)}

    def is_learned(name: str, job: Job) -> bool:
        is_in_every_input = len(job.tensors) == len(plan.checkpoints)
        is_weight = job.dtype.is_floating_point and job.settle is None
        return is_in_every_input and is_weight and name not in up_factors

    jobs = {name: job for name, job in plan.jobs.items() if is_learned(name, job)}
    groups = group_by_storage({name: job.tensors[-1] for name, job in jobs.items()})
    return [jobs[group[-1]] for group in groups]


def _weight_matrices(plan: Plan) -> list[Job]:
    """Return the jobs that tell initialisations apart. Norm layers and buffers do not."""

    def is_matrix(job: Job) -> bool:
        return sum(size > 1 for size in job.tensors[-1].shape) >= 2

    matrices = list(filter(is_matrix, learned_jobs(plan)))
    return [job for job in matrices if "weight" in job.name] or matrices


def _unrelated_base(plan: Plan) -> list[str]:
    if plan.base is None:
        return []
    jobs = [job for job in _weight_matrices(plan) if job.name in plan.in_base]
    found = same_init.unrelated_inputs([(plan.in_base[job.name], job.tensors[-1]) for job in jobs])
    return [
        f"The base, {plan.base.name}, looks unrelated to the inputs (cosine {cosine:.2f} to the "
        "newest). Check that they were fine-tuned from it."
        for cosine in found.values()
    ]


def _unrelated_inputs(plan: Plan) -> list[str]:
    if len(plan.checkpoints) == 1:
        return []
    found = same_init.unrelated_inputs([job.tensors for job in _weight_matrices(plan)])
    if not found:
        return []
    names = listing((plan.checkpoints[position].name for position in found), 4)
    return [same_init.warning(names, max(found.values()), plural=len(found) > 1)]
