"""Planning a merge: the plan of a plain mean, with a base and a method for each weight."""

import dataclasses
import fnmatch
import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence

from avgtasks.engine import base_alignment, names, tied_weights, vocabularies
from avgtasks.engine.base_alignment import ModelTensors
from avgtasks.engine.jobs import Formula, Job, Merging
from avgtasks.engine.lora import plan_average
from avgtasks.engine.methods import mean
from avgtasks.engine.outputs import in_memory
from avgtasks.engine.plan import Plan, refuse_encoded, validate
from avgtasks.engine.statistics import Statistics
from avgtasks.errors import InputError, MismatchError, listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.settings.merge import METHODS, Layer, Merge
from avgtasks.settings.options import Options, parse_weights

__all__ = ["Statistics", "plan_merge"]

_NAMES_SHOWN = 24


def plan_merge(
    checkpoints: Sequence[Checkpoint],
    weights: Sequence[float],
    options: Options,
    one_run: bool,
    merge: Merge,
    base: Checkpoint | None,
    statistics: Statistics | None = None,
) -> Plan:
    """Validate the inputs, oldest first, and the base, and plan their merge.

    `weights` are not normalised, as `Merge.shares` gives them. Plans that share `statistics` and
    opened checkpoints reuse what earlier passes found. With a base, the inputs are whole models, as
    `core/whole_models.py` gives them. No tensor data is read, except to tell whether a weight is a
    copy of another.
    """
    count = len(checkpoints)
    if count != len(weights):
        raise ValueError(f"{count} checkpoints cannot have the weights {weights}")
    numbers = parse_weights(weights)
    is_uniform = len(set(weights)) == 1 and weights[0] > 0
    merge.check(has_base=base is not None, weights="uniform" if is_uniform else numbers)
    merge.check_count(count)
    planner = _MergePlanner(merge, tuple(weights), base, statistics or Statistics())
    if base is None:
        return plan_average(
            checkpoints, weights, options, one_run, planner if merge.layers else None
        )

    refuse_encoded(base.name, base_alignment.base_weights(base, options.section))
    for checkpoint in checkpoints:
        planner.require_same_tokens(base, checkpoint, options.section)
    planner.base_section = section = options.section
    if section and names.matching(base, section):
        inputs_have_it = any(names.matching(model, section) for model in checkpoints)
        inputs_need_one = any(len(model.sections) != 1 for model in checkpoints)
        if not (inputs_have_it or inputs_need_one):  # the section is meant for the base alone
            options = dataclasses.replace(options, section=None)
    plain = planner.plain_coefficients(planner.weights)
    plan = validate(checkpoints, options, plain, imply_ties=True, adapt=planner)
    plan.base_is_idle = merge.is_plain
    return plan


@dataclasses.dataclass
class _MergePlanner:
    """The `adapt` step of `validate`, which gives each job its layer's settings and its base."""

    merge: Merge
    weights: tuple[float, ...]
    base: Checkpoint | None
    statistics: Statistics
    base_section: str | None = None

    def __call__(self, plan: Plan) -> None:
        jobs = plan.jobs
        groups = tied_weights.group_across_inputs(
            {n: job.tensors for n, job in jobs.items()}, plan.newest, self.statistics
        )
        layer_of, notices = _assign_layers(self.merge.layers, groups, plan.newest.name)
        plan.notices += notices
        # A weight that `keys="common"` takes from the newest has one tensor, and is not merged.
        shared = {name: job for name, job in jobs.items() if len(job.tensors) == len(self.weights)}
        if self.base:
            self._align_with_base(plan, self.base, shared, groups)
        evaluate = functools.partial(_evaluate, dataclasses.replace(plan, entries={}))
        for name, job in shared.items():
            layer, weights = layer_of.get(name), self.weights
            if layer and layer.weights:
                weights = self.merge.shares(layer.weights, len(weights))
            job.coefficients = self.plain_coefficients(weights)
            if name in plan.in_base and not self._is_plain_mean(job, layer, plan):
                job.merging = Merging(
                    method=self._method_formula(),
                    needs_statistics=METHODS[self.merge.method].needs_statistics,
                    base=plan.in_base[name],
                    weights=weights,
                    scale=self._value("scale", layer),
                    density=self._value("density", layer),
                    streams=self._random_streams(groups[name][0]),
                    statistics=self.statistics,
                    evaluate=evaluate,
                )

    def _method_formula(self) -> Callable[[Job, Merging], Formula]:
        module = importlib.import_module(f"avgtasks.engine.methods.{self.merge.method}")
        formula: Callable[[Job, Merging], Formula] = module.formula
        return formula

    def _random_streams(self, name: str) -> tuple[str, ...]:
        """Return the text that seeds each input's draws for a weight, if the method has a seed."""
        seed = self.merge.value("seed")
        if seed is None:
            return ()
        return tuple(f"{seed} {position} {name}" for position in range(len(self.weights)))

    def plain_coefficients(self, weights: Sequence[float]) -> tuple[float, ...]:
        """Return the coefficients of a tensor that is averaged, and not merged.

        The weights of methods that need a base scale differences, so those methods take an equal
        mean here.
        """
        if METHODS[self.merge.method].needs_base:
            return tuple(float(weight != 0) for weight in weights)
        return mean.coefficients(weights)

    def _value(self, parameter: str, layer: Layer | None) -> float:
        value = self.merge.value(parameter, layer)
        return 1.0 if value is None else value

    def _is_plain_mean(self, job: Job, layer: Layer | None, plan: Plan) -> bool:
        """Whether the inputs' mean is the result, and the base would only add rounding."""
        ends_at_the_mean = self.merge.method in ("mean", "slerp")
        base = plan.in_base[job.name].identity()
        return (
            names.is_running_statistic(job.name)  # differences could make a variance negative
            or (ends_at_the_mean and self._value("scale", layer) == 1)
            or all(tensor.identity() == base for tensor in job.tensors)
        )

    def _align_with_base(
        self,
        plan: Plan,
        base: Checkpoint,
        jobs: Mapping[str, Job],
        groups: Mapping[str, Sequence[str]],
    ) -> None:
        """Record each weight's counterpart in the base, and name what only one side has."""
        ours = base_alignment.floats_in({name: job.tensors[-1] for name, job in jobs.items()})
        theirs = base_alignment.floats_in(base_alignment.base_weights(base, self.base_section))
        strict = plan.options.keys == "strict"
        pairs = base_alignment.align(
            ModelTensors(plan.newest, ours), ModelTensors(base, theirs), groups, strict=strict
        )
        plan.base, plan.in_base = base, {name: theirs[other] for name, other in pairs.items()}
        new, dropped = base_alignment.unmatched(ours, theirs, pairs)
        dropped = [name for name in dropped if name not in plan.entries]
        if strict and base_alignment.both_have_more(new, dropped):
            raise MismatchError(
                f"{plan.newest.name} has {listing(new, 3)}, and the base, {base.name}, has "
                f"{listing(dropped, 3)} instead. These may be the same weights under other names, "
                "and would stay unmerged. For a transformers model, give its folder as the base or "
                "as like. If they really are other layers, add --keys common."
            )
        if new:
            plan.notices.append(
                "The base lacks these, or has them in another shape, so they are the inputs' "
                f"plain mean: {listing(new, _NAMES_SHOWN)}."
            )
        if dropped:
            plan.notices.append(f"Left out, as only the base has them: {listing(dropped)}.")

    def require_same_tokens(self, base: Checkpoint, model: Checkpoint, section: str | None) -> None:
        """Raise if the tokenizer that is saved with a model is not the base's."""
        find = functools.partial(vocabularies.token_difference, model, base.sidecars)
        if found := self.statistics.remember(("tokens", model, base), find):
            file, difference = found
            tables = filter(names.is_embedding, base_alignment.base_weights(base, section))
            raise MismatchError(
                f"The vocabularies differ: in {file} of {model.name}, {difference.text} as in the "
                f"base, {base.name}. The rows of {next(map(repr, tables), 'the embeddings')} would "
                "be mixed with other tokens'. Give both one tokenizer and one order of rows first."
            )


def _evaluate(plan: Plan, job: Job) -> object:
    """Compute one job's result as a live tensor."""
    return in_memory(dataclasses.replace(plan, entries={job.name: job}))[job.name]


def _assign_layers(
    layers: Sequence[Layer], tied: Mapping[str, Sequence[str]], model: str
) -> tuple[dict[str, Layer], list[str]]:
    """Return the first layer that matches any name of each weight, and a notice for each layer.

    `tied` has, for each name, all the names of that weight. Raises if a pattern matches none.
    """
    chosen: dict[str, Layer] = {}
    notices = []
    for layer in layers:
        pattern = re.compile(fnmatch.translate(layer.match))
        matched = [name for name, twins in tied.items() if any(map(pattern.match, twins))]
        if not matched:
            wider = f"*{layer.match.strip('*')}*"
            hint = f" Did you mean {wider!r}?" if fnmatch.filter(tied, wider) else ""
            raise InputError(
                f"The layer {layer.match!r} matches no weight of {model}. A pattern must fit a "
                f"whole name, such as {listing(tied, 3)}; * stands for any text.{hint}"
            )
        if all(name in chosen for name in matched):
            notices.append(
                f"The layer {layer.match!r} has no effect: earlier ones match all that it does."
            )
        else:
            own = [name for name in matched if name not in chosen]
            notices.append(
                f"The layer {layer.match!r} sets {layer.describe()} for {listing(own, 3)}."
            )
        chosen = dict.fromkeys(matched, layer) | chosen
    return chosen, notices
