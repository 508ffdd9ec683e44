"""Tensors that are saved with the weights but that a mean would spoil, such as masks.

Planning finds suspects by their names and shapes. Their values confirm them just before the pass.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from avgtasks.engine import live
from avgtasks.engine.jobs import Job, PlanEntry
from avgtasks.engine.lora_keys import is_alpha
from avgtasks.engine.non_weights import masks, spectral
from avgtasks.engine.values import are_identical, only_value
from avgtasks.errors import listing

_NAMES_SHOWN = 24
_COUNTERS = set(
    "step steps global_step num_steps n_steps iter iters iteration iterations epoch num_updates "
    "n_updates updates n_averaged num_batches_tracked calls_since_last_redraw initted".split()
)
_RANDOM_FEATURES = (".fast_attention.projection_matrix", ".feature_map.omega")
_FROZEN_PROJECTIONS = {f"{name}_{side}" for name in ("vera", "pvera", "randlora") for side in "AB"}


def _newest(entry: PlanEntry, job: Job) -> Job:
    return job.copying(job.tensors[job.newest_used])


@dataclass(frozen=True)
class NonWeightKind:
    """One row of the table.

    `matches` sees only names and shapes. `confirms` and `settles` may read values.
    """

    title: str
    # How such a tensor is recognised, in the words of the docs.
    signs: str
    matches: Callable[[PlanEntry], bool]
    confirms: Callable[[PlanEntry], bool] = lambda entry: True
    # What becomes of it, in words, and the function that returns the job which does that.
    result: str = "taken from the newest"
    settles: Callable[[PlanEntry, Job], Job] = _newest


def _is_placeholder(entry: PlanEntry) -> bool:
    return entry.leaf in ("_float_tensor", "dummy_param") and entry.tensor.elements == 1


def _is_not_finite(entry: PlanEntry) -> bool:
    """Whether some input's value is not finite in the result's dtype."""
    dtype = live.to_torch(entry.job.dtype)
    return not all(live.load(t).to(dtype).double().isfinite().all() for t in entry.job.tensors)


def _finite_newest(entry: PlanEntry, job: Job) -> Job:
    value = live.load(job.tensors[job.newest_used]).to(live.to_torch(job.dtype))
    return job.copying(live.InMemory(job.name)(value.nan_to_num(0, 0, 0)))


def _orthogonal_base(entry: PlanEntry) -> Job | None:
    """Return the job of the `base` of the orthogonal parametrisation that a tensor belongs to."""
    if entry.leaf not in ("base", "original"):
        return None
    base = entry.job if entry.leaf == "base" else entry.sibling("0.base")
    if base is None or PlanEntry(base.name, entry.jobs).original is None:
        return None
    shape = base.tensors[-1].shape
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    return base if is_square else None


def _bases_differ(entry: PlanEntry) -> bool:
    base = _orthogonal_base(entry)
    return base is not None and not are_identical(base.tensors)


def _is_observer_state(entry: PlanEntry) -> bool:
    if entry.leaf in ("min_val", "max_val", "histogram"):
        return all(map(entry.sibling, ("min_val", "max_val", "eps")))
    # A fake quantiser that learns its scale has no `observer_enabled`.
    return entry.leaf in ("scale", "zero_point") and entry.sibling("observer_enabled") is not None


def _is_random_projection(entry: PlanEntry) -> bool:
    is_frozen = not _FROZEN_PROJECTIONS.isdisjoint(entry.name.split(".")[-2:])
    is_random_features = f".{entry.name}".endswith(_RANDOM_FEATURES)
    return len(entry.tensor.shape) > 1 and (is_frozen or is_random_features)


def _is_counter(entry: PlanEntry) -> bool:
    is_float = entry.tensor.dtype.is_floating_point
    return is_float and entry.leaf.lstrip("_") in _COUNTERS and entry.tensor.elements == 1


def _are_whole_numbers(entry: PlanEntry) -> bool:
    return all(only_value(tensor).is_integer() for tensor in entry.job.tensors)


MASKS = NonWeightKind(
    "Masks",
    "`mask` in its own name or at the end of its holder's, and only 0 and 1 in every input. "
    "Integers and bools also need the weight that they mask.",
    masks.is_mask,
    masks.is_confirmed,
)
PLACEHOLDERS = NonWeightKind(
    "Placeholders",
    "`_float_tensor` (fairseq) or `dummy_param`, with one element that is not finite in some input",
    _is_placeholder,
    _is_not_finite,
    result="taken from the newest, or 0 if not finite",
    settles=_finite_newest,
)
# docs/methods.md shows this table, row for row. The first row that matches a tensor applies.
TABLE = (
    NonWeightKind(
        "Spectral-norm vectors",
        "`weight_u` and `weight_v` beside `weight_orig` or `weight_bar`; a parametrisation's `_u` "
        "and `_v`",
        spectral.is_torch_vector,
        result="fitted to the averaged weight",
        settles=spectral.refitted,
    ),
    NonWeightKind(
        "Other spectral-norm tensors",
        "BigGAN's `u0` and `sv0`; a `u` or `v` of length 1 beside its partner, or beside a "
        "`weight` that it fits",
        spectral.is_other_vector,
        spectral.is_confirmed,
    ),
    MASKS,
    NonWeightKind(
        "Adapter alphas",
        "A scalar `alpha` beside LoRA, LoHa or LoKr factors that are stored without their base",
        lambda entry: entry.tensor.elements == 1 and is_alpha(entry.name, entry.jobs),
    ),
    PLACEHOLDERS,
    NonWeightKind(
        "Orthogonal weights with different bases",
        "A parametrisation's square `base` and its `original`, if the bases differ",
        lambda entry: _orthogonal_base(entry) is not None,
        _bases_differ,
    ),
    NonWeightKind(
        "Quantisation observers",
        "`min_val`, `max_val` and `histogram` beside `eps`; `scale` and `zero_point` beside "
        "`observer_enabled`",
        _is_observer_state,
    ),
    NonWeightKind(
        "Random projections",
        "`fast_attention.projection_matrix` (Performer), `feature_map.omega`, and the frozen "
        "matrices of VeRA and RandLoRA",
        _is_random_projection,
    ),
    NonWeightKind(
        "Feature queues",
        "`queue` or `*_queue` beside `queue_ptr` (MoCo)",
        lambda entry: entry.leaf.endswith("queue") and entry.sibling("queue_ptr") is not None,
    ),
    NonWeightKind(
        "Float counters",
        "One element with a name like `step`, `num_updates` or `n_averaged`, and a whole number in "
        "every input",
        _is_counter,
        _are_whole_numbers,
    ),
)


@dataclasses.dataclass(eq=False)
class NonWeight:
    """A tensor whose name, siblings and shape fit a row of the table."""

    kind: NonWeightKind
    entry: PlanEntry
    _confirmed: bool | None = None

    def is_confirmed(self) -> bool:
        """Whether its values fit the row too. The first call reads them."""
        if self._confirmed is None:
            self._confirmed = self.kind.confirms(self.entry)
        return self._confirmed

    def settle(self, job: Job) -> Job:
        """Return the job that the row prescribes if the values confirm it, or else `job`."""
        return self.kind.settles(self.entry, job) if self.is_confirmed() else job


def find(jobs: Mapping[str, Job], *, with_integers: bool) -> list[NonWeight]:
    """Return the tensors that fit a row of the table. No tensor data is read."""
    found = []
    for name, job in jobs.items():
        is_layer = name.endswith((".weight", ".bias")) and "mask" not in name
        is_skipped_integer = job.rule != "mean" and not with_integers
        if is_layer or is_skipped_integer:
            continue
        entry = PlanEntry(name, jobs)
        if kind := next((kind for kind in TABLE if kind.matches(entry)), None):
            found.append(NonWeight(kind, entry))
    return found


def corrected_jobs(found: Iterable[NonWeight]) -> dict[str, Job]:
    """Return new jobs for these tensors, and for the weights that they mask."""
    jobs = {}
    for item in found:
        entry = item.entry
        jobs[entry.name] = dataclasses.replace(entry.job, settle=item.settle)
        if item.kind is MASKS and (weight := masks.masked_by(entry)):
            jobs[weight.name] = masks.with_pruned_as_zero(weight, entry.job, item.is_confirmed)
    return jobs


def differing(found: Iterable[NonWeight]) -> dict[NonWeightKind, list[str]]:
    """Return the names of the tensors that differ between the inputs, by kind."""
    by_kind = defaultdict(list)
    for item in found:
        if not are_identical(item.entry.job.tensors) and item.is_confirmed():
            by_kind[item.kind].append(item.entry.name)
    return by_kind


def notices(found: Iterable[NonWeight]) -> list[str]:
    """Return a notice for each kind, which names the tensors that differ between the inputs."""
    return [
        f"{kind.title} are not averaged, but {kind.result}: {listing(names, _NAMES_SHOWN)}."
        for kind, names in differing(found).items()
    ]
