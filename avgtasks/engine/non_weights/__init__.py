"""The table of tensors that a mean would spoil. docs/methods.md shows it, row for row."""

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

_COUNTERS = set(
    "step steps global_step num_steps n_steps iter iters iteration iterations epoch num_updates "
    "n_updates updates n_averaged num_batches_tracked calls_since_last_redraw initted".split()
)
_RANDOM_FEATURES = (".fast_attention.projection_matrix", ".feature_map.omega")
_FROZEN_PROJECTIONS = {f"{name}_{side}" for name in ("vera", "pvera", "randlora") for side in "AB"}


def _newest(entry: PlanEntry, job: Job) -> Job:
    return job.copying(job.tensors[job.newest_used])


@dataclass(frozen=True)
class Kind:
    """One row. `matches` sees only names and shapes; `confirms` and `settles` may read values."""

    title: str
    signs: str
    matches: Callable[[PlanEntry], bool]
    confirms: Callable[[PlanEntry], bool] = lambda entry: True
    result: str = "taken from the newest"
    settles: Callable[[PlanEntry, Job], Job] = _newest


def _is_placeholder(entry: PlanEntry) -> bool:
    return entry.leaf in ("_float_tensor", "dummy_param") and entry.tensor.elements == 1


def _has_no_mean(entry: PlanEntry) -> bool:
    """Whether some input's value is not finite in the result's dtype."""
    dtype = live.to_torch(entry.job.dtype)
    return not all(live.load(t).to(dtype).double().isfinite().all() for t in entry.job.tensors)


def _finite_newest(entry: PlanEntry, job: Job) -> Job:
    value = live.load(job.tensors[job.newest_used]).to(live.to_torch(job.dtype))
    return job.copying(live.InMemory(job.name)(value.nan_to_num(0, 0, 0)))


def _orthogonal_base(entry: PlanEntry) -> Job | None:
    """The job of the `base` that this tensor is, or that it is measured from."""
    if entry.leaf not in ("base", "original"):
        return None
    base = entry.job if entry.leaf == "base" else entry.sibling("0.base")
    if base is None or PlanEntry(base.name, entry.jobs).original is None:
        return None
    shape = base.tensors[-1].shape
    return base if len(shape) > 1 and shape[-1] == shape[-2] else None


def _bases_differ(entry: PlanEntry) -> bool:
    base = _orthogonal_base(entry)
    return base is not None and not are_identical(base.tensors)


def _is_observed(entry: PlanEntry) -> bool:
    if entry.leaf in ("min_val", "max_val", "histogram"):
        return all(map(entry.sibling, ("min_val", "max_val", "eps")))
    # A fake quantiser that learns its scale has no `observer_enabled`.
    return entry.leaf in ("scale", "zero_point") and entry.sibling("observer_enabled") is not None


def _is_random_projection(entry: PlanEntry) -> bool:
    is_frozen = not _FROZEN_PROJECTIONS.isdisjoint(entry.name.split(".")[-2:])
    return len(entry.tensor.shape) > 1 and (
        is_frozen or f".{entry.name}".endswith(_RANDOM_FEATURES)
    )


def _is_counter(entry: PlanEntry) -> bool:
    is_float = entry.tensor.dtype.is_floating_point
    return is_float and entry.leaf.lstrip("_") in _COUNTERS and entry.tensor.elements == 1


def _are_whole_numbers(entry: PlanEntry) -> bool:
    return all(only_value(tensor).is_integer() for tensor in entry.job.tensors)


MASKS = Kind(
    "Masks",
    "`mask` in its own name or at the end of its holder's, and only 0 and 1 in every input. "
    "Integers and bools also need the weight that they mask.",
    masks.is_mask,
    masks.is_confirmed,
)
PLACEHOLDERS = Kind(
    "Placeholders",
    "`_float_tensor` (fairseq) or `dummy_param`, with one element that is not finite in some input",
    _is_placeholder,
    _has_no_mean,
    result="taken from the newest, or 0 if not finite",
    settles=_finite_newest,
)
TABLE = (
    Kind(
        "Spectral-norm vectors",
        "`weight_u` and `weight_v` beside `weight_orig` or `weight_bar`; a parametrisation's `_u` "
        "and `_v`",
        spectral.is_torch_vector,
        result="fitted to the averaged weight",
        settles=spectral.refitted,
    ),
    Kind(
        "Other spectral-norm tensors",
        "BigGAN's `u0` and `sv0`; a `u` or `v` of length 1 beside its partner, or beside a "
        "`weight` that it fits",
        spectral.is_other_vector,
        spectral.is_confirmed,
    ),
    MASKS,
    Kind(
        "Adapter alphas",
        "A scalar `alpha` beside LoRA, LoHa or LoKr factors that are stored without their base",
        lambda entry: entry.tensor.elements == 1 and is_alpha(entry.name, entry.jobs),
    ),
    PLACEHOLDERS,
    Kind(
        "Orthogonal weights with different bases",
        "A parametrisation's square `base` and its `original`, if the bases differ",
        lambda entry: _orthogonal_base(entry) is not None,
        _bases_differ,
    ),
    Kind(
        "Quantisation observers",
        "`min_val`, `max_val` and `histogram` beside `eps`; `scale` and `zero_point` beside "
        "`observer_enabled`",
        _is_observed,
    ),
    Kind(
        "Random projections",
        "`fast_attention.projection_matrix` (Performer), `feature_map.omega`, and the frozen "
        "matrices of VeRA and RandLoRA",
        _is_random_projection,
    ),
    Kind(
        "Feature queues",
        "`queue` or `*_queue` beside `queue_ptr` (MoCo)",
        lambda entry: entry.leaf.endswith("queue") and entry.sibling("queue_ptr") is not None,
    ),
    Kind(
        "Float counters",
        "One element with a name like `step`, `num_updates` or `n_averaged`, and a whole number in "
        "every input",
        _is_counter,
        _are_whole_numbers,
    ),
)


_NAMES_SHOWN = 24


@dataclasses.dataclass(eq=False)
class NonWeight:
    """A tensor whose name, siblings and shape fit a row of the table."""

    kind: Kind
    entry: PlanEntry
    _confirmed: bool | None = None

    def is_confirmed(self) -> bool:
        """Whether its values fit the row too. The first call reads them."""
        if self._confirmed is None:
            self._confirmed = self.kind.confirms(self.entry)
        return self._confirmed

    def settle(self, job: Job) -> Job:
        return self.kind.settles(self.entry, job) if self.is_confirmed() else job


def find(jobs: Mapping[str, Job], *, with_integers: bool) -> list[NonWeight]:
    """The tensors that fit a row. Reads no tensor data."""
    found = []
    for name, job in jobs.items():
        is_layer = name.endswith((".weight", ".bias")) and "mask" not in name
        if is_layer or not (job.rule == "mean" or with_integers):
            continue
        entry = PlanEntry(name, jobs)
        if kind := next((kind for kind in TABLE if kind.matches(entry)), None):
            found.append(NonWeight(kind, entry))
    return found


def corrected_jobs(found: Iterable[NonWeight]) -> dict[str, Job]:
    """The jobs that replace the plain ones: of these tensors, and of the weights that they mask."""
    jobs = {}
    for item in found:
        entry = item.entry
        jobs[entry.name] = dataclasses.replace(entry.job, settle=item.settle)
        if item.kind is MASKS and (weight := masks.masked_by(entry)):
            jobs[weight.name] = masks.with_pruned_as_zero(weight, entry.job, item.is_confirmed)
    return jobs


def differing(found: Iterable[NonWeight]) -> dict[Kind, list[str]]:
    """The names of the tensors that differ between the inputs, by kind."""
    by_kind = defaultdict(list)
    for item in found:
        if not are_identical(item.entry.job.tensors) and item.is_confirmed():
            by_kind[item.kind].append(item.entry.name)
    return by_kind


def notices(found: Iterable[NonWeight]) -> list[str]:
    """For each kind, a notice that names the tensors which differ between the inputs."""
    return [
        f"{kind.title} are not averaged, but {kind.result}: {listing(names, _NAMES_SHOWN)}."
        for kind, names in differing(found).items()
    ]
