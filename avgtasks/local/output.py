"""Checking where a result may be written, and what to say about that kind of output."""

import os
from collections.abc import Sequence
from pathlib import Path

from avgtasks import storage
from avgtasks.discovery.finding import find_checkpoints
from avgtasks.discovery.walking import Node
from avgtasks.engine import outputs
from avgtasks.engine.lora.adapter import DIFFUSERS_CONFIG
from avgtasks.engine.plan import Plan
from avgtasks.errors import InputError
from avgtasks.formats import layout
from avgtasks.local.given import StrPath
from avgtasks.reports.drawing import picture_path
from avgtasks.storage.atomic import check_replaceable
from avgtasks.storage.disk import LocalFolder
from avgtasks.storage.scratch import cache_root


def check_target(output: StrPath, force: bool) -> Path:
    """The output's path, unless it is taken or is no place on this machine."""
    if storage.scheme_of(os.fspath(output)):
        raise InputError(f"The output {output} is a URI. Write to a path, and upload that.")
    check_replaceable(target := Path(output).expanduser(), force)
    return target


def check_plot(plot: StrPath, has_scores: bool, force: bool) -> Path:
    """The picture's path. A fault in it must show before the search, not after."""
    path = check_target(plot, force)
    if not has_scores:
        raise InputError("--plot draws the scores of --search or --best. Add one, or remove it.")
    _make_folder_for(picture_path(plot))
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


def check_output(output: Path, kind: outputs.Kind, inputs: Sequence[str]) -> None:
    """Raise if writing the output would destroy an input, or a folder that is no checkpoint."""
    target = output.resolve()
    for name in inputs:
        path = Path(name).resolve()
        if path.is_relative_to(target) or target.is_relative_to(path):
            raise InputError(
                f"Writing {output} would change the input {name}. Choose another output."
            )
    if output.is_dir() and not (kind == "folder" and _is_replaceable(output)):
        raise InputError(f"{output} is a folder that this result cannot replace. Name another.")


def _is_replaceable(path: Path) -> bool:
    """Whether a folder is empty, one checkpoint, or an earlier result."""
    folder = LocalFolder(path, str(path))
    root = Node.of(folder, str(path))
    if not folder.entries or find_checkpoints([root]).checkpoints == [root]:
        return True
    try:
        return layout.open_checkpoint(folder).is_average
    except InputError:
        return False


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
