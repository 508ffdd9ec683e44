"""Averaging files and folders on this machine."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from avgtasks.discovery.choosing import Request
from avgtasks.discovery.finding import find_checkpoints
from avgtasks.discovery.inputs import series_at
from avgtasks.discovery.selection import PlainRules
from avgtasks.discovery.series import Listed
from avgtasks.discovery.walking import Node
from avgtasks.engine import loop, outputs
from avgtasks.engine.lane import resolve_device
from avgtasks.engine.lora import plan_average
from avgtasks.engine.lora.adapter import DIFFUSERS_CONFIG
from avgtasks.engine.plan import Plan
from avgtasks.engine.review import review
from avgtasks.errors import InputError
from avgtasks.formats import layout
from avgtasks.local.choice import choose_inputs
from avgtasks.local.stores import any_store
from avgtasks.options import (
    Dtype,
    Integers,
    Keys,
    Options,
    Weighting,
    normalised,
    parse_weights,
    shares,
)
from avgtasks.progress import progress_line
from avgtasks.records import Averaged, AveragedInput
from avgtasks.storage.atomic import check_replaceable
from avgtasks.storage.disk import LocalFolder

StrPath = str | os.PathLike[str]
_SAVED_DURING_A_RUN = re.compile(r"(checkpoint|ckpt|step|epoch|iter)\D?\d+", re.I)


def average(
    inputs: StrPath | Sequence[StrPath],
    output: StrPath | None,
    *,
    last: int | None = None,
    steps: str | None = None,
    step_format: str | None = None,
    weights: str | Sequence[float] = "uniform",
    dtype: Dtype = "same",
    section: str | None = None,
    weights_only: bool = False,
    integers: Integers | None = None,
    keys: Keys = "strict",
    device: str = "auto",
    force: bool = False,
    dry_run: bool = False,
) -> Averaged:
    """Average checkpoints into `output`, as `avgtasks average` does.

    The inputs are streamed, so memory does not grow with the model, and none of their code is
    run. They are ordered by the step in their names. Where the names can be read two ways, or
    the headers contradict them, and the order matters, the error gives a `step_format`.
    Checkpoints with identical weights count once, unless `weights` lists numbers.

    Args:
        inputs: Files, checkpoint folders, folders of checkpoints or globs; one or several.
        output: Where the result goes. It appears whole or not at all. A name that ends in
            `.safetensors` gives a bare safetensors file. Otherwise the newest input decides: a
            torch file is rewritten with the averaged weights, a Hugging Face folder or a folder
            of parts gives a folder (unless the name has a suffix like `.pt`), and the rest give
            a bare state dict. It may be None for a dry run.
        last: Use only this many of the newest checkpoints.
        steps: Use only the steps in an inclusive range: "10:20", "10:" or ":20". This applies
            before `last`.
        step_format: Which files or folders are the series, and where their step is, as in
            "ckpt_{step}.pt" or "version_1/*/epoch={step}-*.ckpt".
        weights: How much each checkpoint counts: "uniform"; "linear" (1, 2, 3, ... from the
            oldest); "sqrt" (the i-th counts sqrt(i) - sqrt(i - 1)); "ema:DECAY" (each counts
            DECAY times as much as the next); or a number for each input, in the order given.
            They are scaled to sum to 1.
        dtype: The dtype of the result's floating-point tensors: "float32", "float16",
            "bfloat16", or "same" for the widest among each tensor's inputs.
        section: Which set of weights to average where a file holds several, such as "model" or
            "model_ema". A prefix of keys also works. By default, all of them.
        weights_only: Write a bare state dict, without the newest torch file's optimizer state
            and settings.
        integers: What to do with integer tensors: "newest" copies the newest's, and "floor"
            rounds their mean down. By default, a counter (one element) comes from the newest,
            and any other must be equal in every input.
        keys: "strict" refuses inputs that differ in keys, shapes or kinds of dtype. "common"
            averages what matches, takes the rest from the newest, and lists it in the notices.
        device: Where the arithmetic runs: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there
            is one.
        force: Replace an existing output. An input is never replaced.
        dry_run: Choose and check the inputs from their headers, and write nothing.

    Returns:
        A record with `output`, `inputs` (the `path`, `step` and `weight` of each, oldest first),
        `skipped` (the `uri` and `reason` of every other file), `evidence` for the order, and
        `notices`. Read the notices: they list whatever was unexpectedly left out or not averaged.

    Raises:
        InputError: A checkpoint or an option is at fault. The message gives the remedy.
        AvgtasksError: An input changed while it was read, or the output could not be written.

    Example:
        >>> avgtasks.average("runs/7/checkpoints", "average.pt", last=5, weights="ema:0.8")
    """
    options = Options(dtype, section, integers, keys, device)
    weighting = parse_weights(weights)
    if output is None and not dry_run:
        raise InputError("There is no output. Give one, or ask for a dry run.")
    target = None if output is None else Path(output).expanduser()
    resolve_device(device)
    if target:
        check_replaceable(target, force)
    arguments = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    request = Request(PlainRules(steps=steps, last=last), weighting, section)
    names_a_folder = bool(target and not any(s[1:].isalpha() for s in target.suffixes))
    with any_store() as open_uri:
        series, given = series_at(
            [os.fspath(argument) for argument in arguments],
            step_format,
            output=target,
            open_uri=open_uri,
            whole_folders=names_a_folder and not weights_only and section is None,
        )
        chosen, choice = choose_inputs(series, request)
        amounts = _weights_of(chosen, given, weighting)
        if isinstance(weighting, tuple) and _names_are_out_of_order(chosen, given):
            choice.notices.append("The weights follow the names' order, which is not oldest first.")

        checkpoints = [listed.open() for listed in chosen]
        plan = plan_average(checkpoints, amounts, options, from_one_run(chosen))
        output_notices = []
        if target:
            kind = outputs.kind_of(target, plan.newest, weights_only)
            _check_output(target, kind, [listed.uri for listed in given])
            if not dry_run:
                with progress_line("Averaging") as progress:
                    outputs.write(plan, target, kind, loop.Pass(progress=progress), force=force)
            output_notices = _output_notices(plan, kind)
        reviewed = review(plan)
    return Averaged(
        str(target) if target else None,
        tuple(
            AveragedInput(listed.uri, listed.step, weight)
            for listed, weight in zip(chosen, normalised(amounts), strict=True)
        ),
        (*choice.notices, *plan.notices, *reviewed, *output_notices),
        tuple(choice.skipped),
        tuple(choice.evidence),
    )


def _weights_of(
    chosen: Sequence[Listed], given: Sequence[Listed], weighting: Weighting
) -> list[float]:
    """The weight of each chosen input.

    A scheme follows the steps. Numbers follow the order as typed, and there may be one for each
    input that was found, or for each that was chosen.
    """
    if isinstance(weighting, str):
        weighted = chosen
    elif len(weighting) == len(given):
        weighted = given
    else:
        weighted = [listed for listed in given if listed in chosen]
    share_of = dict(zip(weighted, shares(weighting, len(weighted)), strict=True))
    amounts = [share_of[listed] for listed in chosen]
    if not any(amounts):
        raise InputError("Every chosen checkpoint has weight 0. Give one of them a weight.")
    return amounts


def _names_are_out_of_order(chosen: Sequence[Listed], given: Sequence[Listed]) -> bool:
    """Whether the files that a folder or a glob gave sort one way by name, and another by age."""
    found = dict.fromkeys(listed for listed in chosen if not listed.named)
    return list(found) != [listed for listed in given if listed in found]


def from_one_run(chosen: Sequence[Listed]) -> bool:
    """Whether the inputs look like one run's: in one folder, with a step in each name."""
    paths = [Path(listed.uri) for listed in chosen]
    in_one_folder = len({path.resolve().parent for path in paths}) == 1
    return in_one_folder and all(_SAVED_DURING_A_RUN.search(path.name) for path in paths)


def _check_output(output: Path, kind: outputs.Kind, inputs: Sequence[str]) -> None:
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


def _output_notices(plan: Plan, kind: outputs.Kind) -> list[str]:
    """What the user should know about this kind of output."""
    notices = []
    if len(plan.checkpoints) == 1:
        notices.append("There is only one distinct checkpoint, so the output holds its weights.")
    if kind == "torch" and len(plan.entries) < sum(map(len, plan.newest.sections.values())):
        notices.append(f"Only {plan.options.section} is averaged; the rest is the newest's.")
    if plan.newest.adapter_config and kind != "folder":
        notices.append("The adapter's config is not in this file. PEFT needs a folder as output.")
    if DIFFUSERS_CONFIG in plan.newest.metadata and kind == "bare torch":
        notices.append("The adapter's scale is not in this file. diffusers needs a .safetensors.")
    return notices + outputs.notices(plan, kind)
