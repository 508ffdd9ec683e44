"""The table of tensors that a mean would spoil. docs/methods.md shows it, row for row."""

from collections.abc import Callable
from dataclasses import dataclass

from avgtasks.engine import live
from avgtasks.engine.factors import is_alpha
from avgtasks.engine.jobs import Job
from avgtasks.engine.non_weights import masks, spectral
from avgtasks.engine.non_weights.places import Place
from avgtasks.engine.values import are_identical, only_value

_COUNTERS = set(
    "step steps global_step num_steps n_steps iter iters iteration iterations epoch num_updates "
    "n_updates updates n_averaged num_batches_tracked calls_since_last_redraw initted".split()
)
_RANDOM_FEATURES = (".fast_attention.projection_matrix", ".feature_map.omega")
_FROZEN_PROJECTIONS = {f"{name}_{side}" for name in ("vera", "pvera", "randlora") for side in "AB"}


def _newest(place: Place, job: Job) -> Job:
    return job.copying(job.tensors[job.newest_used])


@dataclass(frozen=True)
class Kind:
    """One row. `matches` sees only names and shapes; `confirms` and `settles` may read values."""

    title: str
    signs: str
    matches: Callable[[Place], bool]
    confirms: Callable[[Place], bool] = lambda place: True
    result: str = "taken from the newest"
    settles: Callable[[Place, Job], Job] = _newest


def _is_placeholder(place: Place) -> bool:
    return place.leaf in ("_float_tensor", "dummy_param") and place.tensor.elements == 1


def _has_no_mean(place: Place) -> bool:
    """Whether some input's value is not finite in the result's dtype."""
    dtype = live.to_torch(place.job.dtype)
    return not all(live.load(t).to(dtype).double().isfinite().all() for t in place.job.tensors)


def _finite_newest(place: Place, job: Job) -> Job:
    value = live.load(job.tensors[job.newest_used]).to(live.to_torch(job.dtype))
    return job.copying(live.InMemory(job.name)(value.nan_to_num(0, 0, 0)))


def _orthogonal_base(place: Place) -> Job | None:
    """The job of the `base` that this tensor is, or that it is measured from."""
    if place.leaf not in ("base", "original"):
        return None
    base = place.job if place.leaf == "base" else place.sibling("0.base")
    if base is None or Place(base.name, place.jobs).original is None:
        return None
    shape = base.tensors[-1].shape
    return base if len(shape) > 1 and shape[-1] == shape[-2] else None


def _bases_differ(place: Place) -> bool:
    base = _orthogonal_base(place)
    return base is not None and not are_identical(base.tensors)


def _is_observed(place: Place) -> bool:
    if place.leaf in ("min_val", "max_val", "histogram"):
        return all(map(place.sibling, ("min_val", "max_val", "eps")))
    # A fake quantiser that learns its scale has no `observer_enabled`.
    return place.leaf in ("scale", "zero_point") and place.sibling("observer_enabled") is not None


def _is_random_projection(place: Place) -> bool:
    is_frozen = not _FROZEN_PROJECTIONS.isdisjoint(place.name.split(".")[-2:])
    return len(place.tensor.shape) > 1 and (
        is_frozen or f".{place.name}".endswith(_RANDOM_FEATURES)
    )


def _is_counter(place: Place) -> bool:
    is_float = place.tensor.dtype.is_floating_point
    return is_float and place.leaf.lstrip("_") in _COUNTERS and place.tensor.elements == 1


def _are_whole_numbers(place: Place) -> bool:
    return all(only_value(tensor).is_integer() for tensor in place.job.tensors)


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
        lambda place: place.tensor.elements == 1 and is_alpha(place.name, place.jobs),
    ),
    PLACEHOLDERS,
    Kind(
        "Orthogonal weights with different bases",
        "A parametrisation's square `base` and its `original`, if the bases differ",
        lambda place: _orthogonal_base(place) is not None,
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
        lambda place: place.leaf.endswith("queue") and place.sibling("queue_ptr") is not None,
    ),
    Kind(
        "Float counters",
        "One element with a name like `step`, `num_updates` or `n_averaged`, and a whole number in "
        "every input",
        _is_counter,
        _are_whole_numbers,
    ),
)
