"""A candidate: an average that is not computed yet, and can become a model or a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from avgtasks.engine import loop, outputs
from avgtasks.engine.digests import Digests
from avgtasks.engine.parts import root_model
from avgtasks.engine.plan import Plan
from avgtasks.engine.states import skeleton, with_tensors
from avgtasks.errors import InputError
from avgtasks.models.keys import match_keys
from avgtasks.search.input_format import write_like_input
from avgtasks.storage.scratch import owned_folder
from avgtasks.utils.lazy import torch
from avgtasks.utils.progress import progress_line

if TYPE_CHECKING:
    from avgtasks.models.load import ModelLoader


@dataclasses.dataclass(frozen=True)
class Candidate:
    """The plan of an average, and what is needed to run it as a model."""

    plan: Plan
    # What errors call it.
    name: str
    # Needed for `model`, and for a refresh.
    loader: ModelLoader | None = None
    # The function whose batches refresh BatchNorm, if that is to be done.
    batches: str | None = None

    def model(self) -> torch.nn.Module:
        """Return the model with these weights. It is valid until the loader is used again."""
        return self._load()[0]

    @contextmanager
    def path(self, folder: Path) -> Iterator[Path]:
        """Write the average in the newest input's format, and delete it on leaving.

        The file or folder that is yielded lies inside `folder`.
        """
        with owned_folder(folder, ".avgtasks-candidate-") as own:
            yield write_like_input(self._complete_plan(), own)

    def save(self, folder: Path, digests: Digests | None = None) -> Path:
        """Write the weights alone into a folder. `digests` hashes the inputs on the way."""
        plan = self._complete_plan()
        kind: outputs.Kind
        if plan.newest.shards and plan.options.section is None:
            kind, name = "model folder", "adapter" if plan.newest.adapter_config else "model"
        else:
            kind = outputs.bare_kind(plan)
            name = "weights.safetensors" if kind == "safetensors" else "weights.pt"
        with progress_line("Averaging") as progress:
            outputs.write(plan, folder / name, kind, loop.Pass(progress=progress, digests=digests))
        return folder / name

    def _complete_plan(self) -> Plan:
        """Return the plan, with the refreshed BatchNorm statistics in it if there are any."""
        return with_tensors(self.plan, self._statistics()) if self.batches else self.plan

    def _load(self) -> tuple[torch.nn.Module, set[str]]:
        """Return the model, and the keys that a refresh has changed."""
        from avgtasks.models.batchnorm import refresh

        assert self.loader
        if self.batches and self.plan.newest.adapter_config:
            raise InputError("An adapter has no BatchNorm. Remove average.refresh_batchnorm.")
        model = self.loader.load(self.plan, self.name)
        if not self.batches:
            return model, set()
        return model, refresh(model, self.loader.code, self.batches, self.loader.device)

    def _statistics(self) -> dict[str, torch.Tensor]:
        """Return the refreshed statistics, under the names that the average has for them."""
        model, changed = self._load()
        assert self.loader
        state, planned = model.state_dict(), skeleton(root_model(self.plan))
        names = match_keys(state, planned, self.name, self.loader.origin)
        return {
            names[key]: state[key].to("cpu", planned[names[key]].dtype, copy=True)
            for key in changed
        }
