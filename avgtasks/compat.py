"""Drop-in replacements for the averaging scripts of fairseq, Catalyst and OpenTransformer.

They keep those scripts' arithmetic: an in-order fp32 sum divided once, fp32 results for 16-bit
inputs, floored integers, and duplicates counted. docs/migrating.md lists the differences.
"""

import argparse
import dataclasses
import glob
import os
import re
import sys
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from avgtasks.cli import exit_status, print_masked_traceback
from avgtasks.core.overwriting import check_replaceable, check_spares_inputs, write_output
from avgtasks.discovery.names import natural_order
from avgtasks.engine import loop, non_weights, outputs
from avgtasks.engine.live import Reviver
from avgtasks.engine.non_weights import PLACEHOLDERS
from avgtasks.engine.plan import Plan, validate
from avgtasks.engine.states import as_checkpoint
from avgtasks.errors import InputError, MismatchError, listing
from avgtasks.formats import filenames
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.opening import open_checkpoint
from avgtasks.formats.sections import as_mapping
from avgtasks.settings.options import Options
from avgtasks.storage.disk import open_local

__all__ = [
    "average_checkpoints",
    "average_chkpt",
    "average_weights",
    "get_averaged_weights_by_path_mask",
]

StrPath = str | os.PathLike[str]


class _KeyMismatchError(MismatchError, KeyError):
    """A mismatch that is also the KeyError which those scripts raise."""

    __str__ = Exception.__str__  # a KeyError would print the message in quotes


def _open(paths: Sequence[StrPath]) -> list[Checkpoint]:
    return [open_checkpoint(open_local(Path(path))) for path in paths]


def _plan(checkpoints: Sequence[Checkpoint], containers: Sequence[str] = ()) -> Plan:
    """Return a plan with the scripts' arithmetic.

    It averages the first of the keys in `containers` that the first checkpoint has, if any.
    """
    if not checkpoints:
        raise InputError("There is nothing to average. Give at least one checkpoint.")
    section = next((name for name in containers if (name,) in checkpoints[0].sections), None)
    options = Options(section=section, integers="floor", device="cpu", accumulate="float32")
    try:
        plan = validate(checkpoints, options, plain_mean=True)
    except MismatchError as error:
        raise _KeyMismatchError(str(error)) from None
    for kind, names in non_weights.differing(plan.suspects).items():
        if kind is not PLACEHOLDERS:
            warnings.warn(
                f"{kind.title} are averaged, as the original script does, though that may spoil "
                f"the model: {listing(names)}. With avgtasks.average they are {kind.result}.",
                stacklevel=3,
            )
    return plan


def _averaged_state(plan: Plan) -> OrderedDict[str, Any]:
    """Return the average in memory, with the first input's own keys in their order."""
    plan.require_one_model()
    state = outputs.in_memory(plan)
    names = list(plan.named[0])
    first_section, *other_sections = plan.sections[0].values()
    keys = names if other_sections else list(first_section)
    return OrderedDict((key, state[name]) for key, name in zip(keys, names, strict=True))


def average_weights(state_dicts: Sequence[Mapping[str, Any]]) -> OrderedDict[str, Any]:
    """Average some state dicts, as Catalyst's function of this name does.

    Args:
        state_dicts: Tensors by name, with the same names in each. They are not changed.

    Returns:
        The mean, with the first one's keys in their order.

    Raises:
        KeyError: The names differ. It is an InputError too.
    """
    named = [as_checkpoint(state, f"state dict {i}") for i, state in enumerate(state_dicts)]
    return _averaged_state(_plan(named))


def get_averaged_weights_by_path_mask(
    path_mask: str, logdir: StrPath | None = None
) -> OrderedDict[str, Any]:
    """Average the files that match a glob, as Catalyst's function of this name does.

    Args:
        path_mask: The glob, such as "train.*.pth".
        logdir: If given, the glob is matched in its folder `checkpoints`.

    Returns:
        The mean of the files' `model_state_dict`, or of their bare state dicts.

    Raises:
        InputError: Nothing matches, or the files cannot be averaged.
    """
    folder = "" if logdir is None else glob.escape(os.path.join(logdir, "checkpoints"))
    pattern = os.path.join(folder, path_mask)
    paths = sorted(glob.glob(pattern), key=natural_order)
    if not paths:
        raise InputError(f"Nothing matches {pattern}. Check the mask and logdir.")
    return _averaged_state(_plan(_open(paths), ["model_state_dict"]))


def average_checkpoints(inputs: Sequence[StrPath]) -> dict[str, Any]:
    """Average checkpoint files, as fairseq's function of this name does.

    Args:
        inputs: The files' paths.

    Returns:
        The first file's dict, with `model` (or `model_state`) replaced by the mean.

    Raises:
        KeyError: The files' weights have different names. It is an InputError too.
    """
    plan = _fairseq_plan(inputs)
    first, section = plan.checkpoints[0], plan.options.section
    assert first.pickled
    weights = (as_mapping(first.pickled.root) or {})[section]
    revive = Reviver(first.name, {id(weights): _averaged_state(plan)})
    with parsing(first.name):
        whole: dict[str, Any] = revive(first.pickled.root)
    revive.checksums.verify()
    return whole


def _fairseq_plan(inputs: Sequence[StrPath]) -> Plan:
    """Return the plan for fairseq's files. Raise if the first one has no model under its keys."""
    plan = _plan(_open(inputs), ["model", "model_state"])
    if plan.options.section is None or not plan.checkpoints[0].pickled:
        raise _KeyMismatchError(
            f"{plan.checkpoints[0].name} has no 'model' or 'model_state'. Use avgtasks.average."
        )
    return plan


def average_chkpt(datadir: StrPath, start: int | str, end: int | str) -> str:
    """Average a range of epochs into a file, as OpenTransformer's function of this name does.

    Args:
        datadir: The folder with the files `model.epoch.N.pt`.
        start: The first epoch.
        end: The last epoch, which is included.

    Returns:
        The path of `model.average.from{start}to{end}.pt` there. It replaces an earlier one of ours.

    Raises:
        InputError: A file is missing, or the files cannot be averaged.
    """
    epochs = range(int(start), int(end) + 1)
    plan = _plan(_open([Path(datadir, f"model.epoch.{epoch}.pt") for epoch in epochs]))
    output = Path(datadir, f"model.average.from{start}to{end}.pt")
    has_several_parts = len(plan.newest.parts) > 1
    kind = "folder" if has_several_parts else outputs.kind_of(output, plan.newest, False)
    _write(plan, output, kind)
    return str(output)


def _write(plan: Plan, output: Path, kind: outputs.Kind) -> None:
    """Write the average. The scripts have no --force, so an earlier one is always replaced."""
    check_spares_inputs(output, [checkpoint.name for checkpoint in plan.checkpoints])
    check_replaceable(output, kind)
    write_output(plan, output, kind, loop.Pass(), {}, force=True)


def _highest_numbers(folder: str, pattern: str, count: int, bound: int | None) -> list[str]:
    """Return the `count` files with the highest numbers up to `bound`, highest first."""
    if not os.path.isdir(folder):
        raise InputError(f"{folder} is not a folder. Give the one that holds the checkpoints.")
    found = []
    for name in os.listdir(folder):
        match = re.fullmatch(pattern, name)
        if match and (bound is None or int(match[1]) <= bound):
            found.append((int(match[1]), name))
    found.sort(reverse=True)
    return _take([os.path.join(folder, name) for _, name in found], count)


def _lowest_scores(inputs: Sequence[str], count: int) -> list[str]:
    """Return the `count` files with the lowest score in their names, lowest first."""
    if len(inputs) == 1 and os.path.isdir(inputs[0]):
        inputs = glob.glob(os.path.join(glob.escape(inputs[0]), "checkpoint.best_*"))
    scores = {}
    for path in inputs:
        try:
            scores[path] = float(filenames.stem(path).rpartition("_")[2])
        except ValueError:
            raise InputError(
                f"{path} has no score after its last underscore. Leave it out."
            ) from None
    return _take(sorted(scores, key=scores.__getitem__), count)


def _take(paths: list[str], count: int) -> list[str]:
    """Return the first `count` paths, or raise if there are not that many."""
    if not 0 < count <= len(paths):
        raise InputError(
            f"{count} checkpoints were asked for, and there are {len(paths)}: {listing(paths)}. "
            "Ask for fewer."
        )
    return paths[:count]


def _fairseq_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m avgtasks.compat", description="fairseq's flags.")
    parser.add_argument("--inputs", required=True, nargs="+", help="files, or one folder")
    parser.add_argument("--output", required=True, metavar="FILE")
    count = parser.add_mutually_exclusive_group().add_argument
    count("--num-epoch-checkpoints", type=int, help="the last N of checkpoint<N>.pt")
    count("--num-update-checkpoints", type=int, help="the last N of checkpoint_<E>_<N>.pt")
    count("--num-best-checkpoints", type=int, help="the N with the lowest score after the last _")
    parser.add_argument("--checkpoint-upper-bound", type=int, help="the highest number to use")
    return parser


def _main(argv: Sequence[str] | None = None) -> None:
    """Run fairseq's command line."""
    parser = _fairseq_parser()
    arguments = parser.parse_args(argv)
    inputs, bound = arguments.inputs, arguments.checkpoint_upper_bound
    if arguments.num_update_checkpoints is not None:
        pattern, count = r"checkpoint_\d+_(\d+)\.pt", arguments.num_update_checkpoints
    else:
        pattern, count = r"checkpoint(\d+)\.pt", arguments.num_epoch_checkpoints
    bound_lacks_count = bound is not None and count is None
    count_lacks_folder = count is not None and len(inputs) != 1
    if bound_lacks_count or count_lacks_folder:
        parser.error(
            "--checkpoint-upper-bound needs a count of epochs or updates, and those one folder"
        )
    if count is not None:
        inputs = _highest_numbers(inputs[0], pattern, count, bound)
    elif arguments.num_best_checkpoints is not None:
        inputs = _lowest_scores(inputs, arguments.num_best_checkpoints)
    output = Path(arguments.output)
    # fairseq copies everything but the weights from the first file.
    plan = dataclasses.replace(_fairseq_plan(inputs), template=0)
    _write(plan, output, "torch")
    print(f"Wrote {output} from {listing(inputs, len(inputs))}.")


if __name__ == "__main__":
    sys.excepthook = print_masked_traceback
    sys.exit(exit_status(_main))
