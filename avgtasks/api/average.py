"""`avgtasks.average`: select, search and write, on paths, URIs or state dicts."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from avgtasks import storage
from avgtasks.api.stores import any_store
from avgtasks.core.select import run_on_selection, select
from avgtasks.core.workspace import Workspace, first_plan, plan_notices
from avgtasks.core.write import Target, check_target, left_out_of_output, output_notices, write
from avgtasks.discovery.listers import PathLister, StateDictLister
from avgtasks.engine.devices import gpu_for_arithmetic
from avgtasks.engine.outputs import is_named_as_file
from avgtasks.errors import InputError
from avgtasks.records import Averaged, AveragedInput, Selection, Skipped
from avgtasks.redaction import redact
from avgtasks.reports import plots
from avgtasks.reports.drawing import replaceable_picture
from avgtasks.reports.search_summary import SearchSummary
from avgtasks.settings.evaluation import USUAL_BUDGET, Mode, SearchMethod, required_mode
from avgtasks.settings.job import Rules, Settings, check_positive
from avgtasks.settings.merge import layers_of
from avgtasks.settings.options import Dtype, Integers, Keys, Options, lower_case
from avgtasks.settings.sources import SourceSettings
from avgtasks.storage.atomic import check_free
from avgtasks.storage.scratch import cache_root

StrPath = str | os.PathLike[str]
Input = StrPath | Mapping[str, Any]
_BASE_IN_MEMORY = "the base"


def average(
    inputs: Input | Iterable[Input],
    output: StrPath | None,
    *,
    last: int | None = None,
    steps: str | None = None,
    step_format: str | None = None,
    weights: str | Sequence[float] = "uniform",
    dtype: Dtype = "same",
    section: str | None = None,
    like: StrPath | None = None,
    weights_only: bool = False,
    integers: Integers | None = None,
    keys: Keys = "strict",
    device: str = "auto",
    force: bool = False,
    dry_run: bool = False,
    evaluate: str | Callable[[Path], Any] | None = None,
    search: SearchMethod = "none",
    best: int | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    budget: int | None = None,
    timeout: float | None = None,
    plot: StrPath | None = None,
    base: Input | None = None,
    method: str | None = None,
    scale: float | None = None,
    density: float | None = None,
    seed: int | None = None,
    layers: Sequence[Mapping[str, Any]] | None = None,
) -> Averaged:
    """Average checkpoints into `output`, as `avgtasks average` does.

    The inputs are streamed, so memory does not grow with the model, and none of their code is
    run. A folder or a glob stands for one series, which is ordered by the step in its names. Where
    the files can be read two ways, the error gives a `step_format` that works.
    Checkpoints with identical weights count once, unless `weights` lists numbers.

    Args:
        inputs: Files, checkpoint folders, folders of checkpoints, globs or URIs; one or several.
            Or state dicts, oldest first, which are not changed.
        output: Where the result goes. It appears whole or not at all. A name that ends in
            `.safetensors` gives a bare safetensors file. Otherwise the newest input decides: a
            torch file is rewritten with the averaged weights, a Hugging Face folder or a folder
            of parts gives a folder (unless the name has a suffix like `.pt`), and the rest give
            a bare state dict. With None, the result is returned as `state_dict`.
        last: Use only this many of the newest checkpoints.
        steps: Use only the steps in an inclusive range: "10:20", "10:" or ":20". This applies
            before `last`.
        step_format: Which files or folders are the series, and where their step is, as in
            "ckpt_{step}.pt" or "version_1/*/epoch={step}-*.ckpt".
        weights: How much each checkpoint counts: "uniform"; "linear" (1, 2, 3, ... from the
            oldest); "sqrt" (the i-th counts sqrt(i) - sqrt(i - 1)); "ema:DECAY" (each counts
            DECAY times as much as the next); or a number for each input, in the order given
            (within one folder, oldest first).
            For the method "mean", they are scaled to sum to 1.
        dtype: The dtype of the result's floating-point tensors: "float32", "float16",
            "bfloat16", or "same" for the widest among each tensor's inputs.
        section: Which set of weights to average where a file holds several, such as "model" or
            "model_ema". A prefix of keys also works. By default, all of them.
        like: A Hugging Face model's folder or URI. The result is a folder with its config,
            tokenizer and names of weights, whatever the inputs' format. Per-rank shards that carry
            their own config need none.
        weights_only: Write a bare state dict, without the newest torch file's optimizer state
            and settings.
        integers: What to do with integer tensors: "newest" copies the newest's, and "floor"
            rounds their mean down. By default, a counter (one element) comes from the newest,
            and any other must be equal in every input.
        keys: "strict" refuses inputs that differ in keys, shapes or kinds of dtype. "common"
            averages what matches, takes the rest from the newest, and lists it in the notices.
        device: Where the arithmetic runs: "cpu", "cuda" or "cuda:N". "auto" means the CPU, since
            an average waits on the disk.
        force: Replace an earlier result at `output`, and its picture. Inputs, and files that
            avgtasks did not write, are never replaced.
        dry_run: Choose and check the inputs from their headers, and write nothing.
        evaluate: What scores a candidate, for `search` and `best`: a command with `{path}` in it,
            whose last line of output is a number or a JSON object; or a function of that path.
            The candidate is in the newest input's own format.
        search: "window", "greedy" or "auto": try mixes of the checkpoints, and keep the best.
        best: Score each checkpoint, and use only this many of the best.
        metric: The score that counts, where the evaluator gives several.
        mode: "min" or "max". It may be left out if the metric's name leaves no doubt.
        budget: The most evaluations that a search makes. By default, 100.
        timeout: Seconds after which the command is stopped. By default, six hours.
        plot: A .png, .svg or .pdf file, to draw the checkpoints' and candidates' scores in.
        base: The model that the inputs were fine-tuned from, as a path, a URI or a state dict.
            With it, a LoRA adapter stands for the base plus its update, and "auto" also searches
            whichever of `method`, `scale` and `density` are left out.
        method: "mean" (the default), "task_arithmetic", "ties", "dare_linear", "dare_ties",
            "slerp" or "model_stock". All but "mean" need a base; docs/merging.md defines them.
        scale: How far to go from the base. By default 1, and for "slerp" 0.5.
        density: The share of each difference from the base that TIES and DARE keep. By default,
            0.2.
        seed: What DARE's random draws derive from. By default, 0.
        layers: Other `weights`, `scale` or `density` for the tensors whose names fit a glob, as
            in `[{"match": "classifier.*", "scale": 1}]`. The first that fits applies.

    Returns:
        A record with `output`, `inputs` (the `path`, `step` and `weight` of each, oldest first),
        `skipped` (the `uri` and `reason` of every other file), `evidence` for the order,
        `candidates` (the `name`, `checkpoints`, `score` and `chosen` of each that was scored),
        `merge` (the `base`, `method`, `scale`, `density` and `seed`, if there is a base) and
        `notices`. Read the notices: an ordinary job has none.

    Raises:
        InputError: A checkpoint or an option is at fault. The message gives the remedy.
        AvgtasksError: An input changed while it was read, or the output could not be written.

    Example:
        >>> avgtasks.average("runs/7/checkpoints", "average.pt", last=5, weights="ema:0.8")
        >>> avgtasks.average("tuned", "halfway", base="hf://ORG/REPO", scale=0.5)
    """
    settings = Settings.of(
        weights=weights,
        options=Options(
            dtype, section, integers, keys, device, None if like is None else os.fspath(like)
        ),
        base=_name_of_base(base),
        method=method,
        scale=scale,
        density=density,
        seed=seed,
        layers=layers_of(layers or ()),
        search=search,
        budget=USUAL_BUDGET if budget is None else budget,
    )
    rules = Rules(steps=steps, last=last, best=best, rescore=best is not None)
    settings = dataclasses.replace(settings, rules=rules, metric=metric, mode=lower_case(mode))
    _check_evaluator(settings, evaluate, budget, timeout)
    gpu_for_arithmetic(settings.options.device)  # raises now if there is no such GPU
    target = None
    if output is not None:
        is_folder = os.fspath(output).endswith("/")
        target = Target(_free_path(output, force), weights_only, force, is_folder)
    for_folders = target is not None and not (weights_only or is_named_as_file(target.path))
    picture = None if plot is None else _picture_path(plot, settings, force)
    lister = _lister(inputs, step_format, target, section)

    def search_and_write(workspace: Workspace, selection: Selection) -> Averaged:
        plan = first_plan(workspace, selection, settings)
        about_inputs = plan_notices(workspace, plan, settings)
        if target:
            check_target(target, plan, selection, lister.found)
        is_alone = len(selection.checkpoints) == 1 and base is None and not like

        summary = None
        if evaluate and not dry_run:
            if picture:
                _make_folder_for(picture)
            summary = _search(evaluate, workspace, selection, settings, timeout, target)
            selection = _only_winning_inputs(summary)
            plan = workspace.plan(selection, settings.options)
            about_inputs = plan_notices(workspace, plan, settings)
        elif evaluate:
            selection = selection.with_notices(
                "A dry run scores nothing. The evaluator chooses among these."
            )

        state_dict = None if dry_run else write(plan, target, _record(selection, settings))
        notices = [*selection.notices, *about_inputs, *output_notices(plan, target)]
        if is_alone and not summary:
            notices.append(
                "There is only one distinct checkpoint, so the output holds its weights."
            )
        if picture and summary:
            plots.draw(summary, picture)
        # The output's reason for leaving a file out is the more specific.
        skipped = {
            skip.uri: skip for skip in (*selection.skipped, *left_out_of_output(plan, target))
        }
        refs = selection.checkpoints
        return Averaged(
            output=str(target.path) if target else None,
            inputs=tuple(AveragedInput(ref.uri, ref.step, ref.weight) for ref in refs),
            notices=tuple(notices),
            skipped=tuple(skipped.values()),
            evidence=selection.evidence,
            candidates=tuple(summary.candidates()) if summary else (),
            merge=selection.merged,
            state_dict=state_dict,
        )

    with any_store() as open_uri, ExitStack() as cleanup:
        workspace = Workspace(open_uri, for_folders=for_folders)
        cleanup.callback(workspace.clear)
        if settings.base == _BASE_IN_MEMORY:
            workspace.add(base, _BASE_IN_MEMORY)
        choose = functools.partial(select, workspace, lister, settings)
        return run_on_selection(workspace, choose, functools.partial(search_and_write, workspace))


def _search(
    evaluate: str | Callable[[Path], Any],
    workspace: Workspace,
    selection: Selection,
    settings: Settings,
    timeout: float | None,
    target: Target | None,
) -> SearchSummary:
    # Imported late, so that a plain average starts sooner.
    from avgtasks.api.evaluator import metric_of, search_with

    # Candidates are written beside the output, whose disk has room for one.
    folder = _make_folder_for(target.path if target else cache_root() / "scratch" / "any")
    found = search_with(evaluate, workspace, selection, settings, timeout=timeout, folder=folder)
    name = metric_of(settings)
    return SearchSummary(
        found.selection, found.trials, found.winner, name, name, settings.direction
    )


def _record(selection: Selection, settings: Settings) -> dict[str, Any]:
    """Return what an output folder keeps of its inputs and settings."""
    options = dataclasses.asdict(settings.options) | {"device": None}  # it changes no result
    merge = selection.merge
    return {
        "inputs": [
            {"path": redact(ref.uri), "step": ref.step, "weight": ref.weight}
            for ref in selection.checkpoints
        ],
        "settings": {key: redact(value) for key, value in options.items() if value},
        "base": selection.base and redact(selection.base.uri),
        "merge": None if merge.is_plain else dataclasses.asdict(merge.canonical()),
    }


def _name_of_base(base: Input | None) -> str | None:
    """Return the base's path or URI, or the name under which a state dict is opened."""
    if not isinstance(base, str | os.PathLike):
        return None if base is None else _BASE_IN_MEMORY
    if not os.fspath(base):
        raise InputError("The base is empty text. Give a path or a URI, or leave it out.")
    return os.fspath(base)


def _check_evaluator(
    settings: Settings, evaluate: object, budget: int | None, timeout: float | None
) -> None:
    """Raise if an option has no effect, or the evaluator is missing or cannot start."""
    check_positive("timeout", timeout)
    if budget and not settings.searches:
        raise InputError("--budget is for a search. Add --search auto, or remove it.")
    if not settings.uses_evaluator:
        given = {"evaluate": evaluate, "metric": settings.metric, "mode": settings.mode}
        for name, value in (given | {"timeout": timeout}).items():
            if value is not None:
                raise InputError(f"--{name} needs --search or --best. Add one, or remove it.")
        return
    settings.check_evaluator(bool(evaluate))
    if isinstance(evaluate, str):
        from avgtasks.evaluators.command import check_command

        check_command(Path.cwd(), evaluate)
    elif timeout:
        raise InputError("timeout is for a command. Remove it.")
    required_mode(settings.metric, settings.mode)


def _lister(
    inputs: Input | Iterable[Input],
    step_format: str | None,
    target: Target | None,
    section: str | None,
) -> PathLister | StateDictLister:
    """Return the lister for `average`'s inputs: one of paths, unless there is a state dict."""
    is_one = isinstance(inputs, str | os.PathLike | Mapping) or hasattr(inputs, "state_dict")
    items: list[Any] = [inputs] if is_one else list(inputs)  # type: ignore[arg-type]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        if step_format:
            raise InputError(
                "State dicts have no names, and are taken as given. Remove step_format."
            )
        return StateDictLister(items)
    source = SourceSettings(paths=tuple(map(os.fspath, items)), step_format=step_format)
    if target is None or target.weights_only or section is not None:
        return PathLister(source)
    return PathLister(source, whole_folders=not is_named_as_file(target.path))


def _free_path(output: StrPath, force: bool) -> Path:
    """Return an output's path. Raise if it is taken, or is no place on this machine."""
    if storage.scheme_of(os.fspath(output)):
        raise InputError(f"The output {output} is a URI. Write to a path, and upload that.")
    path = storage.expand_home(output)
    if not force:
        check_free(path)
    return path


def _picture_path(plot: StrPath, settings: Settings, force: bool) -> Path:
    """Return the picture's path. A fault in it must show before the search, not after."""
    path = _free_path(plot, force)
    if not settings.uses_evaluator:
        raise InputError("--plot draws the scores of --search or --best. Add one, or remove it.")
    return replaceable_picture(path)


def _make_folder_for(path: Path) -> Path:
    """Create the folder that a path lies in, and return it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Choose another folder."
        ) from None
    return path.parent


def _only_winning_inputs(summary: SearchSummary) -> Selection:
    """Return the inputs that the evaluator has kept, with the others among the skipped."""
    selection = summary.selection.with_notices(*summary.remarks())
    if summary.winner is None:
        return selection
    used = selection.used
    unused = [ref.uri for ref in selection.checkpoints if ref not in used]
    skipped = (*(Skipped(uri, "it is not in the best mix") for uri in unused), *selection.skipped)
    return dataclasses.replace(selection.only_used(), skipped=skipped)
