"""Tensors that are saved with the weights, but that a mean would spoil."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping

from avgtasks.engine.jobs import Job
from avgtasks.engine.non_weights import masks
from avgtasks.engine.non_weights.places import Place
from avgtasks.engine.non_weights.table import MASKS, TABLE, Kind
from avgtasks.engine.values import are_identical
from avgtasks.errors import listing

_NAMES_SHOWN = 24


@dataclasses.dataclass(eq=False)
class NonWeight:
    """A tensor whose name, siblings and shape fit a row of the table."""

    kind: Kind
    place: Place
    _confirmed: bool | None = None

    def is_confirmed(self) -> bool:
        """Whether its values fit the row too. The first call reads them."""
        if self._confirmed is None:
            self._confirmed = self.kind.confirms(self.place)
        return self._confirmed

    def settle(self, job: Job) -> Job:
        return self.kind.settles(self.place, job) if self.is_confirmed() else job


def find(jobs: Mapping[str, Job], *, with_integers: bool) -> list[NonWeight]:
    """The tensors that fit a row. Reads no tensor data."""
    found = []
    for name, job in jobs.items():
        is_layer = name.endswith((".weight", ".bias")) and "mask" not in name
        if is_layer or not (job.rule == "mean" or with_integers):
            continue
        place = Place(name, jobs)
        if kind := next((kind for kind in TABLE if kind.matches(place)), None):
            found.append(NonWeight(kind, place))
    return found


def corrected_jobs(found: Iterable[NonWeight]) -> dict[str, Job]:
    """The jobs that replace the plain ones: of these tensors, and of the weights that they mask."""
    jobs = {}
    for item in found:
        place = item.place
        jobs[place.name] = dataclasses.replace(place.job, settle=item.settle)
        if item.kind is MASKS and (weight := masks.masked_by(place)):
            jobs[weight.name] = masks.with_pruned_as_zero(weight, place.job, item.is_confirmed)
    return jobs


def differing(found: Iterable[NonWeight]) -> dict[Kind, list[str]]:
    """The names of the tensors that differ between the inputs, by kind."""
    by_kind = defaultdict(list)
    for item in found:
        if not are_identical(item.place.job.tensors) and item.is_confirmed():
            by_kind[item.kind].append(item.place.name)
    return by_kind


def notices(found: Iterable[NonWeight]) -> list[str]:
    """For each kind, a notice that names the tensors which differ between the inputs."""
    return [
        f"{kind.title} are not averaged, but {kind.result}: {listing(names, _NAMES_SHOWN)}."
        for kind, names in differing(found).items()
    ]
