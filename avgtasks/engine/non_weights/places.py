"""A tensor seen among its siblings, which tell what it is."""

from collections.abc import Mapping
from dataclasses import dataclass

from avgtasks.engine.jobs import Job
from avgtasks.formats.tensors import StoredTensor


@dataclass(frozen=True)
class Place:
    """A name among all the jobs of a plan."""

    name: str
    jobs: Mapping[str, Job]

    @property
    def job(self) -> Job:
        return self.jobs[self.name]

    @property
    def tensor(self) -> StoredTensor:
        return self.job.tensors[-1]

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    def sibling(self, *leaves: str) -> Job | None:
        """The job of the first of these names that the same module has."""
        prefix = self.name.removesuffix(self.leaf)
        return next(
            (self.jobs[prefix + leaf] for leaf in leaves if prefix + leaf in self.jobs), None
        )

    @property
    def in_parametrisation(self) -> bool:
        """Whether the name is like `fc.parametrizations.weight.0.mask`."""
        parts = self.name.split(".")
        return len(parts) > 3 and parts[-4] == "parametrizations" and parts[-2].isdigit()

    @property
    def original(self) -> Job | None:
        """The job of the tensor that this parametrisation is applied to."""
        if not self.in_parametrisation:
            return None
        return self.jobs.get(f"{self.module.rpartition('.')[0]}.original")
