"""`avgtasks init`, second half: writing a commented recipe for the source that was found.

Each choice in it is first tried on the checkpoints, so the recipe runs as it is.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import yaml

from avgtasks.discovery.runs.series import HELD_OUT
from avgtasks.engine.model_folders import own_layout
from avgtasks.engine.names import require_one_model, section_names
from avgtasks.engine.vocabularies import chat_template
from avgtasks.errors import InputError, listing
from avgtasks.formats import pt2
from avgtasks.formats.checkpoint import ROOT, Checkpoint
from avgtasks.formats.sections import CONTAINERS
from avgtasks.records import Ref
from avgtasks.settings.evaluation import usual_mode
from avgtasks.settings.job import Rules, Settings
from avgtasks.settings.options import Options
from avgtasks.settings.sources import SourceSettings

# A new recipe takes half of a series, within these bounds. A search then has a choice, and early
# checkpoints do not drag a plain mean down.
_FEWEST_CHECKPOINTS, _USUAL_CHECKPOINTS, _MOST_CHECKPOINTS = 3, 4, 12
# Each metric that is tried costs a request for its history.
_METRICS_TRIED = 3
_TEMPLATE = """\
# A recipe for {title}. Check it with `avgtasks plan`.
source:
{source}\
select:                            # best: N, last: N or steps: "A:B"
{select}\
average:
{section}\
  weights: uniform                 # or linear, sqrt, ema:0.9
  # search: auto                   # needs evaluate; finds the best mix of those selected
register:
  name: {name}
{task}\
# model:                           # {model_note}
#   factory: my_model:build        # () -> nn.Module, from my_model.py beside this file
#   example: my_model:example      # () -> an input batch
# evaluate:
#   function: my_model:validate    # (model) -> a number, or a dict with this metric
#   metric: loss
#   mode: min
# promote:                         # needs evaluate; only a winner gets the alias
#   alias: champion"""
_CHAT_TASK = '  task: llm/v1/chat                # it answers {"messages": [...]}\n'


@dataclass(frozen=True)
class SourceSummary:
    """What was found in a run or at some paths, as far as a new recipe depends on it."""

    source: SourceSettings
    title: str
    # Its experiment's name, or its folder's.
    name: str
    metrics: list[str]
    # Its checkpoints' paths.
    paths: list[str]
    is_sweep: bool = False


# Returns the checkpoints that some settings select, or raises.
Discover = Callable[[SourceSettings, Settings], Sequence[Ref]]
# Returns the `select.step_offset` that had to be inferred for a source and a metric, if any.
FindOffset = Callable[[SourceSettings, str], int | None]


def draft(
    summary: SourceSummary,
    discover: Discover,
    open_ref: Callable[[Ref], Checkpoint],
    find_offset: FindOffset,
) -> str:
    """Return the text of a recipe that runs as it is."""
    source = replace(summary.source, pattern=_pattern_of_main_series(summary.paths))
    select, refs = _working_selection(discover, find_offset, source, summary)
    newest = open_ref(refs[-1])
    if section := _section_to_name(
        newest
    ):  # checkpoints that differ may be the same in this section
        select, _ = _working_selection(discover, find_offset, source, summary, section)
    choices = _one_line(listing(section_names(newest)))
    name = re.sub(r"[^\w-]+", "-", summary.name.rpartition("/")[2]).strip("-").lower()
    return _TEMPLATE.format(
        title=_one_line(summary.title),
        source="".join(f"  {line}\n" for line in _source_lines(source, summary.name)),
        select="".join(f"  {line}\n" for line in select),
        section=f"  section: {_scalar(section)}    # one of: {choices}\n" if section else "",
        name=_scalar(name or "model"),
        task=_CHAT_TASK if _has_chat_template(newest, section) else "",
        model_note=_model_note(newest),
    )


def _has_chat_template(newest: Checkpoint, section: str | None) -> bool:
    """Whether a checkpoint is a chat model. A reward model has a template too, but only scores."""
    layout = own_layout(newest, section)
    config, files = (layout.config, layout.files) if layout else (newest.config, newest.sidecars)
    is_causal = (newest.adapter_config or {}).get("task_type") == "CAUSAL_LM" or any(
        name.endswith(("CausalLM", "LMHeadModel"))
        for name in (config or {}).get("architectures") or ()
    )
    return is_causal and bool(chat_template(files))


def _source_lines(source: SourceSettings, experiment: str) -> list[str]:
    """Return the lines of the `source` section."""
    lines = []
    if source.runs:
        lines.append(f"runs: [{json.dumps(source.runs[0])}]")
        lines.append(
            f"# experiment: {_scalar(experiment)}    # instead of runs: always its latest run"
        )
    if source.paths:
        lines.append(f"paths: [{', '.join(map(_quoted, source.paths))}]")
    if source.relative_to:
        lines.append(f"relative_to: {_quoted(source.relative_to)}    # where the trainer ran")
    if source.pattern:
        lines.append(f"pattern: {_scalar(source.pattern)}")
    return lines


def _working_selection(
    discover: Discover,
    find_offset: FindOffset,
    source: SourceSettings,
    summary: SourceSummary,
    section: str | None = None,
) -> tuple[list[str], Sequence[Ref]]:
    """Return the `select` lines of the first selection that works, and what it selects.

    It tries the best by each validation metric, then the newest, and then all checkpoints.
    """
    held_out = [name for name in summary.metrics if HELD_OUT.match(name) and usual_mode(name)]
    held_out.sort(key=lambda name: ("loss" not in name.lower(), name))
    best, last = {"best": _FEWEST_CHECKPOINTS}, {"last": _FEWEST_CHECKPOINTS}
    if summary.is_sweep:
        best = last = {"per_run": 1}
    ranked: list[dict[str, Any]] = [
        {**best, "metric": name, "mode": usual_mode(name)} for name in held_out[:_METRICS_TRIED]
    ]
    failures: list[InputError] = []

    def selected(keys: dict[str, Any]) -> Sequence[Ref]:
        return discover(source, Settings(rules=Rules(**keys), options=Options(section=section)))

    for select in [*ranked, last, {}]:
        try:
            refs = selected(select)
        except InputError as error:
            failures.append(error)
            continue
        if refs:
            widened = _widened(select, summary, selected)
            lines = [f"{key}: {_scalar(str(value))}" for key, value in widened.items()]
            if select in ranked and (offset := find_offset(source, select["metric"])) is not None:
                lines.append(f"step_offset: {offset}    # a score's step, less its checkpoint's")
            if ranked and failures and select not in ranked:
                lines.append(f"# Not ranked by a metric: {_one_line(failures[0])}")
            return lines or ["# every checkpoint"], refs
    if failures:
        raise failures[-1]
    raise InputError("There are too few checkpoints so far. Try later.")


def _widened(
    select: dict[str, Any],
    summary: SourceSummary,
    discover: Callable[[dict[str, Any]], Sequence[Ref]],
) -> dict[str, Any]:
    """Return a working selection with as many checkpoints as suit the series and can be had."""
    longest = max(_families(summary.paths).values(), default=0)
    wanted = min(max(longest // 2, _USUAL_CHECKPOINTS), _MOST_CHECKPOINTS)
    for key in select.keys() & {"best", "last"}:
        for count in range(wanted, _FEWEST_CHECKPOINTS, -1):
            wider: dict[str, Any] = select | {key: count}
            with suppress(InputError):
                if discover(wider):
                    return wider
    return select


def _families(paths: list[str]) -> Counter[str]:
    """Count the paths of each kind, where only their numbers differ."""
    return Counter(re.sub(r"\d+(\.\d+)?(-v\d+)?", "*", path) for path in paths)


def _scalar(value: str) -> str:
    """Return text as a YAML value, in quotes only if it needs them."""
    plain = re.fullmatch(r"[A-Za-z0-9][\w./-]*", value, re.ASCII) and value.lower() != "null"
    return value if plain else _quoted(value)


def _quoted(value: str) -> str:
    """Return text in YAML's double quotes and in ASCII. JSON would split an emoji in two."""
    return yaml.safe_dump(value, default_style='"', width=math.inf).strip()


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


def _pattern_of_main_series(paths: list[str]) -> str | None:
    """Return a pattern for the longest series, or None unless there are several."""
    numbered = [family for family, count in _families(paths).most_common() if count > 1]
    return numbered[0] if len(numbered) > 1 else None


def _section_to_name(checkpoint: Checkpoint) -> str | None:
    """Return a value for `average.section`, if the checkpoint holds several models."""
    if ROOT in checkpoint.parts:  # the model is the one in the top folder
        return None
    try:
        require_one_model(checkpoint.sections, checkpoint.name)
    except InputError:
        # Lightning's EMA callback keeps the weights that it scored in `state_dict`.
        path = min(filter(None, checkpoint.sections), key=lambda path: path[-1] not in CONTAINERS)
        return ".".join(path)
    return None


def _model_note(checkpoint: Checkpoint) -> str:
    """Return the comment that says whether these checkpoints need a `model` section."""
    is_exported = checkpoint.format == pt2.FORMAT
    if is_exported and pt2.exported_in_train_mode(checkpoint.sources[0]):
        return "required: these models were exported in train mode"
    if is_exported or checkpoint.config or checkpoint.adapter_config:
        return "optional: the checkpoints describe their model"
    return "without it, the version is weights only"
