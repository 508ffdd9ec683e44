"""What to tell the user about a plan's inputs, beyond their keys and shapes.

This reads small files and a few values, so it is done once for a job, not for each candidate.
"""

from avgtasks.engine import config_diff, lora_keys, non_weights, same_init
from avgtasks.engine.jobs import Job
from avgtasks.engine.plan import Plan
from avgtasks.errors import listing


def review(plan: Plan) -> list[str]:
    """Notices about different meanings, tensors that are not averaged, and unrelated inputs."""
    return [*differences(plan), *_unrelated(plan), *_unrelated_base(plan)]


def idle_base(plan: Plan) -> list[str]:
    """The notice, if needed, that the settings give the base no part in the result."""
    if not plan.base_is_idle:
        return []
    return [
        "At scale 1, the method mean gives the inputs' mean, and the base changes nothing. Set "
        "scale or method, or search with auto."
    ]


def differences(plan: Plan) -> list[str]:
    """Notices about what differs between the inputs, and is not averaged."""
    if len(plan.checkpoints) == 1:
        return []
    return [*config_diff.differences(plan.checkpoints), *non_weights.notices(plan.suspects)]


def learned_jobs(plan: Plan) -> list[Job]:
    """The jobs whose values tell where training started. Tied weights count once."""
    # LoRA's B starts from zero, so even one run's point anywhere at first.
    ups = {pair.up for pair in lora_keys.pairs_in(plan.entries)}
    jobs = {
        job.tensors[-1].identity(): job
        for name, job in plan.entries.items()
        if isinstance(job, Job) and job.dtype.is_floating_point and name not in ups
        if len(job.tensors) == len(plan.checkpoints) and job.settle is None
    }
    return list(jobs.values())


def _telling_jobs(plan: Plan) -> list[Job]:
    # Norm layers look alike after any start, and so may buffers, which have other names.
    matrices = [job for job in learned_jobs(plan) if sum(n > 1 for n in job.tensors[-1].shape) > 1]
    return [job for job in matrices if "weight" in job.name] or matrices


def _unrelated_base(plan: Plan) -> list[str]:
    if plan.base is None:
        return []
    jobs = [job for job in _telling_jobs(plan) if job.name in plan.in_base]
    found = same_init.strangers([(plan.in_base[job.name], job.tensors[-1]) for job in jobs])
    return [
        f"The base, {plan.base.name}, looks unrelated to the inputs (cosine {cosine:.2f} to the "
        "newest). Check that they were fine-tuned from it."
        for cosine in found.values()
    ]


def _unrelated(plan: Plan) -> list[str]:
    if len(plan.checkpoints) == 1:
        return []
    found = same_init.strangers([job.tensors for job in _telling_jobs(plan)])
    if not found:
        return []
    names = listing((plan.checkpoints[position].name for position in found), 4)
    return [same_init.warning(names, max(found.values()), plural=len(found) > 1)]
