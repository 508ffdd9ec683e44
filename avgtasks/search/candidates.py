"""An average that is not computed yet: it can become a model, or a file."""

import dataclasses
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from avgtasks.engine import loop, outputs
from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.lora import plan_average
from avgtasks.engine.names import weights_of
from avgtasks.engine.plan import Plan
from avgtasks.engine.states import as_checkpoint, load_state, skeleton, with_tensors
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models.keys import match_keys
from avgtasks.models.load import ModelLoader
from avgtasks.models.refresh import refresh
from avgtasks.options import Options
from avgtasks.progress import progress_line
from avgtasks.records import Mix


@dataclasses.dataclass(frozen=True)
class Candidate:
    plan: Plan
    # What errors call it.
    name: str
    # Needed for `model`, and for a refresh.
    loader: ModelLoader | None = None
    # The function whose batches refresh BatchNorm, if that is to be done.
    batches: str | None = None

    def model(self) -> torch.nn.Module:
        """The model with these weights. It is valid until the loader is used again."""
        return self._load()[0]

    def path(self, folder: Path, digests: Digests | None = None) -> Path:
        """Write the weights into a folder. `digests` hashes the inputs on the way."""
        plan = with_tensors(self.plan, self._statistics()) if self.batches else self.plan
        kind: outputs.Kind
        if plan.newest.shards and plan.options.section is None:
            kind, name = "folder", "adapter" if plan.newest.adapter_config else "model"
        else:
            kind = outputs.bare_kind(plan)
            name = "weights.safetensors" if kind == "safetensors" else "weights.pt"
        with progress_line("Averaging") as progress:
            outputs.write(plan, folder / name, kind, loop.Pass(progress=progress, digests=digests))
        return folder / name

    def _load(self) -> tuple[torch.nn.Module, set[str]]:
        """The model, and the keys that a refresh has changed."""
        assert self.loader
        if self.batches and self.plan.newest.adapter_config:
            raise InputError("An adapter has no BatchNorm. Remove average.refresh_batchnorm.")
        model = self.loader.load(self.plan, self.name)
        if not self.batches:
            return model, set()
        return model, refresh(model, self.loader.code, self.batches, self.loader.device)

    def _statistics(self) -> dict[str, torch.Tensor]:
        """The entries of the average that a refresh replaces."""
        model, changed = self._load()
        assert self.loader
        state, planned = model.state_dict(), skeleton(self.plan)
        names = match_keys(state, planned, self.name, self.loader.origin)
        return {
            names[key]: state[key].to("cpu", planned[names[key]].dtype, copy=True)
            for key in changed
        }


def spare_memory() -> int:
    """The bytes that a search may fill: half of the machine's, or of its container's."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // 2


class Pool:
    """The checkpoints that mixes are made of. With `hold`, they stay in memory if they all fit."""

    def __init__(
        self,
        checkpoints: Sequence[Checkpoint],
        run_ids: Sequence[str | None],
        options: Options,
        hold: bool,
    ) -> None:
        self._stored, self._run_ids, self._options = checkpoints, run_ids, options
        tensors = tensors_in(weights_of(checkpoints[-1], options.section))
        size = sum(tensor.nbytes for tensor in tensors.values())
        # The model and its evaluation take room as well.
        self._fits = hold and size * (len(checkpoints) + 3) < spare_memory()
        self._held: dict[int, Checkpoint] = {}

    def plan(self, mix: Mix) -> Plan:
        members = mix.members
        runs = {self._run_ids[position] for position in members}
        return plan_average(
            [self._member(position) for position in members],
            [mix.weights[position] for position in members],
            # What is held is the section alone.
            dataclasses.replace(self._options, section=None) if self._fits else self._options,
            len(runs) == 1 and None not in runs,
        )

    def _member(self, position: int) -> Checkpoint:
        stored = self._stored[position]
        if self._fits and position not in self._held:
            held = as_checkpoint(load_state(stored, self._options.section), stored.name)
            self._held[position] = dataclasses.replace(held, adapter_config=stored.adapter_config)
        return self._held.get(position, stored)
