"""Checking where a result may be written, and what to say about that kind of output."""

import os
from collections.abc import Sequence
from pathlib import Path

from avgtasks import storage
from avgtasks.discovery.series import Listed
from avgtasks.engine import outputs
from avgtasks.engine.lora.adapter import DIFFUSERS_CONFIG
from avgtasks.engine.plan import Plan
from avgtasks.errors import InputError
from avgtasks.local.given import StrPath
from avgtasks.local.overwriting import (
    check_replaceable,
    check_spares_inputs,
    is_empty_file,
    not_ours,
)
from avgtasks.reports.drawing import is_our_picture, picture_path
from avgtasks.storage.atomic import check_free
from avgtasks.storage.scratch import cache_root


def check_target(output: StrPath, force: bool) -> Path:
    """The output's path, unless it is taken or is no place on this machine."""
    if storage.scheme_of(os.fspath(output)):
        raise InputError(f"The output {output} is a URI. Write to a path, and upload that.")
    target = storage.expand_home(output)
    if not force:
        check_free(target)
    return target


def check_plot(plot: StrPath, has_scores: bool, force: bool) -> Path:
    """The picture's path. A fault in it must show before the search, not after."""
    path = check_target(plot, force)
    if not has_scores:
        raise InputError("--plot draws the scores of --search or --best. Add one, or remove it.")
    _make_folder_for(picture_path(plot))
    if os.path.lexists(path) and not (is_empty_file(path) or is_our_picture(path)):
        raise not_ours(path)
    return path


def candidates_folder(target: Path | None) -> Path:
    """Where candidates are written: beside the output, whose disk has room for one."""
    return _make_folder_for(target or cache_root() / "scratch" / "candidate")


def _make_folder_for(path: Path) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Choose another folder."
        ) from None
    return path.parent


def check_output(
    output: Path, kind: outputs.Kind, given: Sequence[Listed], chosen: Sequence[Listed]
) -> None:
    """Raise if writing the output would change an input, chosen or not, or a user's own file."""
    inputs = list(given)
    if output.exists() and not all(listed.is_average() for listed in chosen):
        # Beside trained checkpoints, discovery leaves out an earlier average. Among averages it
        # is an input like the others.
        inputs = [each for each in given if each.named or not _is_result_at(output, each)]
    check_spares_inputs(output, [listed.uri for listed in inputs])
    check_replaceable(output, kind)


def _is_result_at(output: Path, listed: Listed) -> bool:
    is_there = Path(os.path.realpath(listed.uri)).is_relative_to(os.path.realpath(output))
    return is_there and not os.path.islink(listed.uri) and listed.is_average()


def output_notices(plan: Plan, kind: outputs.Kind | None) -> list[str]:
    """What the user should know about this kind of output."""
    if kind is None:
        return []
    notices = []
    if kind == "torch" and len(plan.entries) < sum(map(len, plan.newest.sections.values())):
        notices.append(f"Only {plan.options.section} is averaged; the rest is the newest's.")
    if plan.newest.adapter_config and kind != "folder":
        notices.append("The adapter's config is not in this file. PEFT needs a folder as output.")
    if DIFFUSERS_CONFIG in plan.newest.metadata and kind == "bare torch":
        notices.append("The adapter's scale is not in this file. diffusers needs a .safetensors.")
    return notices + outputs.notices(plan, kind)
