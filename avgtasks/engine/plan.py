"""Checking that the inputs can be averaged, and planning one job for each weight."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from avgtasks.engine import names, non_weights, tied_weights
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.jobs import ALONE, Job, Rule
from avgtasks.engine.methods import mean
from avgtasks.engine.non_weights import PLACEHOLDERS
from avgtasks.errors import MismatchError, listing
from avgtasks.formats import dtypes
from avgtasks.formats.checkpoint import Checkpoint, ExtraState, Weight
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.folders import require_same_parts
from avgtasks.formats.sections import is_extra_state, per_rank_error, quantised_error
from avgtasks.formats.tensors import StoredTensor
from avgtasks.settings.options import Options

__all__ = ["Job", "Plan", "validate"]

# Parts of the keys that bitsandbytes, GPTQ, AWQ, compressed-tensors and torch.ao write.
_QUANTISED_PARTS = set(
    "absmax quant_map quant_state SCB qweight qzeros weight_packed _packed_params".split()
)
_PROBLEMS_SHOWN = 40


@dataclass(eq=False)
class Plan:
    """A result that is not computed yet: its inputs, and a job for each of its weights.

    `sections` and `named` have an item for each checkpoint: its chosen sections, and their weights
    by flat name.
    """

    checkpoints: list[Checkpoint]
    options: Options
    sections: list[names.Sections]
    named: list[dict[str, Weight]]
    # In the order of the newest input's keys.
    entries: dict[str, Job | ExtraState] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    # The position of the input whose other contents, such as its optimizer, a torch output keeps.
    template: int = -1
    # The entries that may turn out not to be weights, once their values are read.
    suspects: list[non_weights.NonWeight] = field(default_factory=list)
    # A merge's base, and its tensor for each entry that it has.
    base: Checkpoint | None = None
    in_base: dict[str, StoredTensor] = field(default_factory=dict)
    # Whether the result would be the same without its base.
    base_is_idle: bool = False

    @property
    def newest(self) -> Checkpoint:
        return self.checkpoints[-1]

    @property
    def jobs(self) -> dict[str, Job]:
        """The entries that are tensors, by name."""
        return {name: entry for name, entry in self.entries.items() if isinstance(entry, Job)}

    def only(self, wanted: Collection[str]) -> "Plan":
        """Return the same plan with only these entries, in this order."""
        return replace(self, entries={name: self.entries[name] for name in wanted})

    def with_results(self, results: Mapping[str, StoredTensor]) -> "Plan":
        """Return the same plan, with some weights copied from elsewhere instead of computed."""
        copies = {
            name: Job(name, "newest", (tensor,), ALONE, tensor.dtype)
            for name, tensor in results.items()
        }
        return replace(self, entries=self.entries | copies)

    def require_one_model(self) -> None:
        """Raise if the entries hold two copies of one model, such as a model and its EMA."""
        names.require_one_model(self.sections[-1], self.newest.name)


def validate(
    checkpoints: Sequence[Checkpoint],
    options: Options,
    weights: Sequence[float] | None = None,
    *,
    imply_ties: bool = False,
    plain_mean: bool = False,
    adapt: Callable[[Plan], None] | None = None,
) -> Plan:
    """Check that the inputs, oldest first, can be averaged, and plan it.

    `weights` has a number for each input, not all of them zero. None means equal weights.
    With `imply_ties`, an input need not store a weight that the others show to be tied.
    With `plain_mean`, tensors that are not weights are averaged too, where they have a mean.
    `adapt` may change the jobs, before those of tensors that are not weights are corrected.
    No tensor data is read, except to tell whether such a weight is a copy.
    """
    if weights is None:
        weights = [1.0] * len(checkpoints)
    if len(weights) != len(checkpoints) or not any(weights):
        raise ValueError(f"{len(checkpoints)} checkpoints cannot have the weights {weights}")
    coefficients = mean.coefficients(weights)

    section = options.section
    if section is None and options.keys == "strict":
        require_same_parts(checkpoints)
    some_has_it = section is not None and any(names.matching(c, section) for c in checkpoints)
    sections = [names.chosen_sections(c, section, bare_ok=some_has_it) for c in checkpoints]
    named = [names.named_weights(s, c.name) for s, c in zip(sections, checkpoints, strict=True)]
    for checkpoint, by_name in zip(checkpoints, named, strict=True):
        refuse_encoded(checkpoint.name, by_name)
    plan = Plan(list(checkpoints), options, sections, named)

    implied = tied_weights.implied_ties(checkpoints, named) if imply_ties else {}
    named = [_with_newest_names(by_name, named[-1], implied) for by_name in named]
    problems, unmatched = _mismatches(checkpoints, named)
    if problems and options.keys == "strict":
        raise _mismatch_error(plan, problems)
    if unmatched.issuperset(named[-1]):
        raise MismatchError(
            f"{listing(c.name for c in checkpoints)} have no weight in common. "
            "Check that they are checkpoints of one model."
        )
    for name, weight in named[-1].items():
        if isinstance(weight, ExtraState):
            plan.entries[name] = weight
        elif name in unmatched or is_extra_state(name):
            plan.entries[name] = _plan_job(name, [weight], ALONE, options)
        else:
            inputs = [by_name[name] for by_name in named]
            plan.entries[name] = _plan_job(name, inputs, coefficients, options)
    followed = _keep_ties(plan, unmatched)
    if adapt:
        adapt(plan)
    plan.suspects = non_weights.find(plan.jobs, with_integers=options.integers is None)
    plan.entries |= non_weights.corrected_jobs(
        item for item in plan.suspects if not plain_mean or item.kind is PLACEHOLDERS
    )
    plan.notices += _notices(plan, unmatched - followed.keys(), implied | followed)
    return plan


def _with_newest_names(
    weights: dict[str, Weight], newest: Mapping[str, Weight], implied: Mapping[str, str]
) -> dict[str, Weight]:
    """Return an input's weights, with each tied one under the names that the newest has for it."""
    if not implied:
        return weights
    weights = {name: weights[twin] for name, twin in implied.items()} | weights
    return {name: w for name, w in weights.items() if name in newest or name not in implied}


def _keep_ties(plan: Plan, unmatched: set[str]) -> dict[str, str]:
    """Give each unmatched weight the job of a matched one that the newest ties it to.

    Otherwise, loading it into a tied model would overwrite that average. Returns the pairs.
    """
    if not unmatched:
        return {}
    finder = tied_weights.TieFinder(plan.newest, plan.named[-1], plan.entries.keys() - unmatched)
    followed = {}
    for name in sorted(unmatched):
        twins = finder.tied_to(name)
        job = plan.entries[twins[0]] if twins else None
        if isinstance(job, Job):
            plan.entries[name] = replace(job, name=name)
            followed[name] = job.name
    return followed


def refuse_encoded(name: str, weights: Mapping[str, Weight]) -> None:
    """Raise if the weights are quantised or flattened into shards."""
    has_scales = any("scale" in key for key in weights)
    # One search of all the keys is much quicker than splitting each of them.
    every_key = "\n".join(weights)
    may_be_quantised = any(part in every_key for part in _QUANTISED_PARTS)
    for key, weight in weights.items():
        if "_flat_param" in key:
            raise per_rank_error(name, repr(key))
        if may_be_quantised and not _QUANTISED_PARTS.isdisjoint(key.split(".")):
            raise quantised_error(name, key)
        if not isinstance(weight, StoredTensor) or weight.dtype.itemsize != 1:
            continue
        if _is_quantised(key, weight.dtype, has_scales):
            raise quantised_error(name, key)


def _is_quantised(key: str, dtype: Dtype, has_scales: bool) -> bool:
    """Whether a tensor of one-byte elements holds codes, which mean nothing without their scale."""
    if dtype.name.startswith(("float4", "float8_e8")):  # these exist only for block scaling
        return True
    is_float8 = dtype.name.startswith("float")
    is_integer_weight = dtype.name != "bool" and key.endswith("weight")
    return has_scales and (is_float8 or is_integer_weight) and not is_extra_state(key)


def _difference(weight: Weight, newest: Weight) -> str | None:
    """Return why a weight cannot be averaged with the newest's, or None if it can."""
    if isinstance(weight, ExtraState) or isinstance(newest, ExtraState):
        return None
    if weight.shape != newest.shape:
        return f"has shape {weight.shape}, not {newest.shape}"
    a, b = weight.dtype, newest.dtype
    if a != b and not (a.is_floating_point and b.is_floating_point):
        return f"is {a.name}, not {b.name}"
    return None


def _layout(weights: Mapping[str, Weight]) -> tuple[object, ...]:
    """Return the tensors' names, shapes and dtypes, in a form that is quick to compare."""
    tensors = tensors_in(weights)
    return list(tensors), [t.shape for t in tensors.values()], [t.dtype for t in tensors.values()]


def _mismatches(
    checkpoints: Sequence[Checkpoint], named: Sequence[Mapping[str, Weight]]
) -> tuple[dict[str, list[str]], set[str]]:
    """Return the inputs that have each problem, and the keys that are involved."""
    problems, unmatched, newest = defaultdict(list), set(), named[-1]
    expected_layout = _layout(newest)
    for checkpoint, weights in zip(checkpoints[:-1], named, strict=False):
        if weights.keys() == newest.keys() and _layout(weights) == expected_layout:
            continue
        for key, expected in newest.items():
            problem: str | None = None
            if key not in weights:
                problem = "is missing"
            elif not is_extra_state(key):
                problem = _difference(weights[key], expected)
            if problem:
                problems[f"{key!r} {problem}"].append(checkpoint.name)
                unmatched.add(key)
        for key in sorted(weights.keys() - newest.keys()):
            problems[f"{key!r} is missing from the newest, but is"].append(checkpoint.name)
            unmatched.add(key)
    return problems, unmatched


def _mismatch_error(plan: Plan, problems: Mapping[str, list[str]]) -> MismatchError:
    """Return the error that lists each problem with the inputs that have it."""
    lines = [f"  {problem} in {listing(files, 4)}" for problem, files in problems.items()]
    if len(lines) > _PROBLEMS_SHOWN:
        lines[_PROBLEMS_SHOWN:] = [f"  and {len(lines) - _PROBLEMS_SHOWN} more differences"]
    remedy = "Leave out the inputs that differ, or average what matches with --keys common."
    if len({len(sections) for sections in plan.sections}) > 1:
        richest = max(plan.checkpoints, key=lambda checkpoint: len(checkpoint.sections))
        in_all = [
            section
            for section in names.section_names(richest)
            if all(names.matching(c, section) or list(c.sections) == [()] for c in plan.checkpoints)
        ]
        if in_all:
            remedy = (
                "They hold different sets of weights; choose one for a .pt or .safetensors file "
                f"with --section ({listing(in_all)})."
            )
    heading = f"The inputs do not match the newest, {plan.newest.name}:"
    return MismatchError("\n".join([heading, *lines, remedy]))


def _widest(a: Dtype, b: Dtype) -> Dtype:
    """Return the wider of two float dtypes, or fp32 for two kinds of one width."""
    if a == b or a.itemsize != b.itemsize:
        return max(a, b, key=lambda dtype: dtype.itemsize)
    return dtypes.FLOAT32


def _plan_job(
    name: str, inputs: Sequence[Weight], coefficients: tuple[float, ...], options: Options
) -> Job:
    """Choose a weight's rule and the dtype of its result."""
    tensors = tuple([weight for weight in inputs if isinstance(weight, StoredTensor)])
    newest = tensors[-1]
    if is_extra_state(name):
        return Job(name, "newest", tensors, coefficients, newest.dtype)
    if not (newest.dtype.is_floating_point or newest.dtype.is_complex):
        default: Rule = "newest" if newest.elements == 1 else "equal"  # one element is a counter
        return Job(name, options.integers or default, tensors, coefficients, newest.dtype)
    dtype = functools.reduce(_widest, {tensor.saved_dtype: None for tensor in tensors})
    if options.dtype != "same" and not dtype.is_complex:
        dtype = dtypes.named(options.dtype)
    elif options.accumulate and dtype.itemsize < 4:
        dtype = dtypes.FLOAT32
    return Job(name, "mean", tensors, coefficients, dtype)


def _notices(plan: Plan, unmatched: set[str], tied: Mapping[str, str]) -> list[str]:
    """Return notices about the weights that are not averaged as they are stored."""
    notices, newest = [], plan.named[-1]
    if kept := [key for key in newest if key in unmatched]:
        notices.append(f"Taken from the newest, not averaged: {listing(kept, len(kept))}.")
    if dropped := sorted(unmatched - newest.keys()):
        notices.append(f"Left out, as the newest lacks them: {listing(dropped, len(dropped))}.")
    if plan.newest.passed_over:
        notices.append(
            f"Not taken for weights, so not averaged: {listing(plan.newest.passed_over)}."
        )
    if tied:
        pairs = listing(f"{name} = {twin}" for name, twin in tied.items())
        notices.append(f"Kept tied, though not every input stores both: {pairs}.")
    return notices
