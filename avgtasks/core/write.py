"""Write: computing a selection into the file or folder that a user named, or into memory."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from avgtasks.core.overwriting import check_replaceable, check_spares_inputs, write_output
from avgtasks.discovery.series import Listed
from avgtasks.engine import loop, outputs, parts, weight_copies
from avgtasks.engine.lora.adapter import DIFFUSERS_CONFIG
from avgtasks.engine.plan import Plan
from avgtasks.errors import InputError
from avgtasks.records import Selection, Skipped
from avgtasks.utils.progress import progress_line


@dataclass(frozen=True)
class Target:
    """Where a result goes."""

    path: Path
    # Write a bare state dict, without the newest input's optimizer state and settings.
    weights_only: bool = False
    # Replace an earlier result.
    force: bool = False
    # Whether the name ended in a slash.
    is_folder: bool = False

    def kind_for(self, plan: Plan) -> outputs.Kind:
        kind = outputs.kind_of(self.path, plan.newest, self.weights_only)
        if self.is_folder and kind != "folder":
            raise InputError(
                f"{self.path}/ names a folder, but these inputs give one file. Name a .pt or "
                ".safetensors file, or for a Hugging Face folder add --like FOLDER."
            )
        return kind


def write(plan: Plan, target: Target | None, record: Mapping[str, Any]) -> dict[str, Any] | None:
    """Compute a plan into its target. Without one, return the result as a state dict.

    `record` is JSON data on how it was made, which a folder keeps.
    """
    with progress_line("Averaging") as progress:
        how = loop.Pass(progress=progress)
        if target is None:
            return outputs.in_memory(parts.one_model(plan), how)
        kind = target.kind_for(plan)
        write_output(_plan_for(kind, plan), target.path, kind, how, record, force=target.force)
    return None


def _plan_for(kind: outputs.Kind, plan: Plan) -> Plan:
    """Return the plan with the copies of the weights, if this kind of output keeps them."""
    return weight_copies.with_copies(plan) if kind in ("torch", "folder") else plan


def check_target(target: Target, plan: Plan, selection: Selection, found: Sequence[Listed]) -> None:
    """Raise if writing would change a user's own file, or a checkpoint that was found."""
    kind = target.kind_for(plan)
    # Beside trained checkpoints, discovery leaves out an earlier result, which may be replaced.
    # Among averages it is an input like the others.
    has_trained_inputs = not all(each.is_average for each in plan.checkpoints)
    replaceable = set()
    if has_trained_inputs and target.path.exists():
        replaceable = {listed.uri for listed in found if _is_result_at(target.path, listed)}
    protected = [listed.uri for listed in found if listed.uri not in replaceable]
    protected += filter(None, [plan.options.like])
    check_spares_inputs(target.path, [*protected, *(ref.uri for ref in selection.with_base)])
    check_replaceable(target.path, kind)
    _plan_for(kind, plan)  # raises now, and not after a search


def _is_result_at(output: Path, listed: Listed) -> bool:
    """Whether a checkpoint is the earlier result itself, found in a folder or by a glob."""
    is_there = Path(os.path.realpath(listed.uri)).is_relative_to(os.path.realpath(output))
    is_only_found = not (listed.named or os.path.islink(listed.uri))
    return is_there and is_only_found and listed.is_average()


def left_out_of_output(plan: Plan, target: Target | None) -> list[Skipped]:
    """Return the optimizer's files that a folder does not get, as they would undo the average."""
    if target is None or target.kind_for(plan) != "folder" or plan.newest.shards:
        return []
    tree, reason = plan.newest, "it holds the optimizer's own copy of the weights"
    paths = tree.training_state.keys() - weight_copies.training_state_to_copy(tree).keys()
    return [Skipped(f"{tree.name.rstrip('/')}/{path}", reason) for path in sorted(paths)]


def output_notices(plan: Plan, target: Target | None) -> list[str]:
    """Return what the user should know about this kind of output."""
    if target is None:
        return weight_copies.left_out_notices(plan)
    kind, notices = target.kind_for(plan), []
    weights_in_newest = sum(map(len, plan.newest.sections.values()))
    if kind == "torch" and len(plan.entries) < weights_in_newest:
        notices.append(f"Only {plan.options.section} is averaged; the rest is the newest's.")
    if plan.newest.adapter_config and kind != "folder":
        notices.append("The adapter's config is not in this file. PEFT needs a folder as output.")
    if DIFFUSERS_CONFIG in plan.newest.metadata and kind == "bare torch":
        notices.append("The adapter's scale is not in this file. diffusers needs a .safetensors.")
    return notices + outputs.notices(plan, kind)
