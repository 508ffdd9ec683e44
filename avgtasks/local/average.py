"""Averaging files, folders and state dicts on this machine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from avgtasks.discovery.choosing import Choice, Request
from avgtasks.discovery.selection import PlainRules
from avgtasks.engine import loop, outputs, parts
from avgtasks.engine.devices import gpu_for_arithmetic
from avgtasks.engine.review import idle_base, review
from avgtasks.local.choice import choose_inputs
from avgtasks.local.evaluation import Evaluation
from avgtasks.local.given import Input, StrPath, series_of
from avgtasks.local.mixing import Mixer, base_of
from avgtasks.local.output import (
    candidates_folder,
    check_output,
    check_plot,
    check_target,
    output_notices,
)
from avgtasks.local.overwriting import check_spares_inputs, write_output
from avgtasks.local.stores import any_store
from avgtasks.records import Averaged, AveragedInput, Selection, Skipped
from avgtasks.reports import plots
from avgtasks.reports.search_summary import SearchSummary
from avgtasks.settings.evaluation import Mode, SearchMethod
from avgtasks.settings.merge import Merge, layers_of, numbers_after_ranking
from avgtasks.settings.options import Dtype, Integers, Keys, Options, lower_case, parse_weights
from avgtasks.utils.progress import progress_line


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
    run. They are ordered by the step in their names. Where the names can be read two ways, or
    the headers contradict them, and the order matters, the error gives a `step_format`.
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
            DECAY times as much as the next); or a number for each input, in the order given.
            For the method "mean", they are scaled to sum to 1.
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
        device: Where the arithmetic runs: "cpu", "cuda" or "cuda:N". "auto" means the CPU, since
            an average waits on the disk.
        force: Replace an earlier result at `output`, and its picture. Inputs, and files that
            avgtasks did not write, are never replaced. Scores that were kept from an earlier
            search are then used only if the first of them comes out again.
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
        `notices`. Read the notices: they list whatever was unexpectedly left out or not averaged.

    Raises:
        InputError: A checkpoint or an option is at fault. The message gives the remedy.
        AvgtasksError: An input changed while it was read, or the output could not be written.

    Example:
        >>> avgtasks.average("runs/7/checkpoints", "average.pt", last=5, weights="ema:0.8")
        >>> avgtasks.average("tuned", "halfway", base="hf://ORG/REPO", scale=0.5)
    """
    options = Options(
        lower_case(dtype), section, lower_case(integers), lower_case(keys), lower_case(device)
    )
    weighting, search = parse_weights(weights), lower_case(search)
    method, mode = lower_case(method), lower_case(mode)
    merge = Merge.of(method, scale, density, seed, layers_of(layers or ()), search=search)
    merge.check(has_base=base is not None, weights=weighting, searches=search != "none")
    evaluation = Evaluation(evaluate, search, best, metric, mode, budget, timeout)
    evaluation.check(weighting, last)
    gpu_for_arithmetic(options.device)  # raises now if there is no such GPU
    target = None if output is None else check_target(output, force)
    picture = None if plot is None else check_plot(plot, evaluation.is_wanted, force)
    names_a_folder = bool(target and not any(s[1:].isalpha() for s in target.suffixes))
    whole_folders = names_a_folder and not weights_only and section is None

    with any_store() as open_uri:
        start = base_of(base, open_uri)
        request = Request(
            PlainRules(steps=steps, last=last),
            "uniform" if best else weighting,
            section,
            windows=search == "window",
            merge=merge,
            base=start,
        )
        series, given = series_of(
            inputs,
            step_format,
            open_uri,
            whole_folders=whole_folders,
            final_models=start is not None,
        )
        chosen, choice = choose_inputs(series, request)
        evaluation.check_count(len(chosen))
        mixer = Mixer(chosen, given, start, options)
        has_numbers = isinstance(weighting, tuple) or request.has_numbers
        if has_numbers and mixer.names_are_out_of_order():
            choice.notices.append("The weights follow the names' order, which is not oldest first.")
        if best and has_numbers and not mixer.is_typed_oldest_first():
            raise numbers_after_ranking("--best")
        selection = mixer.selection(request.weighting, merge)
        if evaluation.is_wanted:
            from avgtasks.local.searching import (
                LocalSearch,  # a plain average starts sooner without
            )
            from avgtasks.search.choice import plan_before_choosing

            plan = plan_before_choosing(selection, mixer.plan, best if search == "none" else None)
        else:
            plan = mixer.plan(selection := mixer.with_layers_as_typed(selection))
        kind = outputs.kind_of(target, plan.newest, weights_only) if target else None
        if target and kind:
            check_spares_inputs(target, [start.name] if start else [])
            check_output(target, kind, given, chosen)

        findings = None
        if evaluation.is_wanted and dry_run:
            choice.notices.append("A dry run scores nothing. The evaluator chooses among these.")
        elif evaluation.is_wanted:
            searcher = LocalSearch(evaluation, mixer, candidates_folder(target))
            findings = searcher.run(selection, weighting, names_method=bool(method), force=force)
            plan = mixer.plan(selection := _narrowed(findings, choice))

        state = None
        if not dry_run:
            with progress_line("Averaging") as progress:
                if target and kind:
                    write_output(plan, target, kind, loop.Pass(progress=progress), force=force)
                else:
                    state = outputs.in_memory(parts.one_model(plan), loop.Pass(progress=progress))
        notices = [*choice.notices, *plan.notices, *review(plan), *output_notices(plan, kind)]
    if not evaluation.is_wanted:
        notices += idle_base(plan)
    if len(chosen) == 1 and not findings and start is None:
        notices.append("There is only one distinct checkpoint, so the output holds its weights.")
    if picture and findings:
        plots.draw(findings, picture)
    return Averaged(
        str(target) if target else None,
        _inputs_of(selection),
        tuple(notices),
        tuple(choice.skipped),
        tuple(choice.evidence),
        tuple(findings.candidates()) if findings else (),
        selection.merged,
        state,
    )


def _narrowed(findings: SearchSummary, choice: Choice) -> Selection:
    """The inputs that an evaluator has kept. The others go into the account."""
    selection, used = findings.selection, findings.selection.used
    unused = [ref for ref in selection.checkpoints if ref not in used]
    choice.skipped[:0] = [Skipped(ref.uri, "it is not in the best mix") for ref in unused]
    choice.skipped[:0] = selection.skipped
    choice.notices += [*selection.notices, *findings.remarks()]
    return selection.with_checkpoints(used) if findings.winner else selection


def _inputs_of(selection: Selection) -> tuple[AveragedInput, ...]:
    refs = selection.checkpoints
    amounts = selection.merge.amounts(tuple(ref.weight for ref in refs), len(refs))
    return tuple(
        AveragedInput(ref.uri, ref.step, amount) for ref, amount in zip(refs, amounts, strict=True)
    )
