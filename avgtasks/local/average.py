"""Averaging files and folders on this machine."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from avgtasks.discovery import inputs as finding
from avgtasks.discovery.finding import (
    holds_parts,
    holds_trainer_checkpoints,
)
from avgtasks.engine import loop, outputs
from avgtasks.engine.lane import resolve_device
from avgtasks.engine.lora import plan_average
from avgtasks.engine.plan import Plan
from avgtasks.errors import InputError
from avgtasks.formats import layout
from avgtasks.options import Dtype, Integers, Keys, Options, normalised, parse_weights, shares
from avgtasks.progress import progress_line
from avgtasks.records import Averaged, AveragedInput
from avgtasks.storage.atomic import check_replaceable
from avgtasks.storage.disk import LocalFolder

StrPath = str | os.PathLike[str]
_SAVED_DURING_A_RUN = re.compile(r"(checkpoint|ckpt|step|epoch|iter)\D?\d+", re.I)


def average(
    inputs: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    last: int | None = None,
    steps: str | None = None,
    weights: str | Sequence[float] = "uniform",
    dtype: Dtype = "same",
    section: str | None = None,
    weights_only: bool = False,
    integers: Integers | None = None,
    keys: Keys = "strict",
    device: str = "auto",
    force: bool = False,
) -> Averaged:
    """Average checkpoints into `output`, as `avgtasks average` does.

    `inputs` are files, checkpoint folders, folders of checkpoints or globs. Read the result's
    `notices`: they list whatever was left out or not averaged.
    """
    options = Options(dtype, section, integers, keys, device)
    weighting, target = parse_weights(weights), Path(output).expanduser()
    resolve_device(device)
    check_replaceable(target, force)
    arguments = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    found = finding.expand([os.fspath(argument) for argument in arguments], target)

    notices: list[str] = []
    explicit = isinstance(weighting, tuple)
    chosen = finding.choose(
        found, last=last, steps=steps, section=section, keep_duplicates=explicit, notices=notices
    )
    # Explicit weights follow the order as typed; a scheme follows the steps.
    typed = [own for own in found if own in chosen or len(weighting) == len(found)]
    owners = typed if explicit else chosen
    share_of = dict(zip(owners, shares(weighting, len(owners)), strict=True))
    amounts = [share_of[own] for own in chosen]
    if not any(amounts):
        raise InputError("Every chosen checkpoint has weight 0. Give one of them a weight.")

    plan = plan_average([own.checkpoint for own in chosen], amounts, options, from_one_run(chosen))
    kind = outputs.kind_of(target, plan.newest, weights_only)
    _check_output(target, kind, found)
    with progress_line("Averaging") as progress:
        outputs.write(plan, target, kind, loop.Pass(progress=progress), force=force)
    return Averaged(
        str(target),
        tuple(
            AveragedInput(own.item.name, own.step, weight)
            for own, weight in zip(chosen, normalised(amounts), strict=True)
        ),
        (*notices, *plan.notices, *_output_notices(plan, kind)),
    )


def from_one_run(chosen: Sequence[finding.Input]) -> bool:
    in_one_folder = len({own.path.resolve().parent for own in chosen}) == 1
    return in_one_folder and all(_SAVED_DURING_A_RUN.search(own.path.name) for own in chosen)


def _check_output(output: Path, kind: outputs.Kind, found: Sequence[finding.Input]) -> None:
    target = output.resolve()
    for own in found:
        path = own.path.resolve()
        if path.is_relative_to(target) or target.is_relative_to(path):
            raise InputError(
                f"Writing {output} would change the input {own.item.name}. Choose another output."
            )
    if output.is_dir():
        folder = LocalFolder(output, str(output))
        is_checkpoint = layout.describes_itself(folder) or holds_parts(folder)
        holds_more = bool(folder.entries) and not is_checkpoint
        if kind != "folder" or holds_more or holds_trainer_checkpoints(folder):
            raise InputError(f"{output} is a folder that this result cannot replace. Name another.")


def _output_notices(plan: Plan, kind: outputs.Kind) -> list[str]:
    notices = []
    if len(plan.checkpoints) == 1:
        notices.append("There is only one distinct checkpoint, so the output holds its weights.")
    if kind == "torch" and len(plan.entries) < sum(map(len, plan.newest.sections.values())):
        notices.append(f"Only {plan.options.section} is averaged; the rest is the newest's.")
    if plan.newest.adapter_config and kind != "folder":
        notices.append("The adapter's config is not in this file. PEFT needs a folder as output.")
    return notices
