"""`init`: a commented recipe for a run, checked by planning it."""

import json
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from avgtasks.cli import Printed
from avgtasks.cli.logs import quiet_libraries
from avgtasks.errors import InputError, listing
from avgtasks.recipe import Recipe, usual_mode

_MOST_CHECKPOINTS = 5
_MODEL = """\
# model:                           # {why}
#   factory: my_model:build        # () -> nn.Module, from my_model.py beside this file
#   example: my_model:example      # () -> an input batch
"""
_EVALUATION = """\
# evaluate:
#   function: my_model:validate    # (model) -> a number, or a dict with this metric
#   metric: loss
#   mode: min
# promote:                         # needs evaluate; only a winner gets the alias
#   alias: champion"""


def _text(value: str) -> str:
    plain = re.fullmatch(r"[A-Za-z0-9][\w./-]*", value, re.ASCII) and value.lower() != "null"
    return value if plain else json.dumps(value)


def _comment(text: object) -> str:
    return " ".join(str(text).split())


def init(arguments: Namespace) -> Printed:
    quiet_libraries()
    from avgtasks.engine.names import section_names
    from avgtasks.formats import pt2
    from avgtasks.stages import choosing
    from avgtasks.tracking import artifacts, connection, discovery

    run = discovery.get_run(arguments.run_id)
    with connection.explained("reading the experiment"):
        experiment = connection.client().get_experiment(run.info.experiment_id).name
    name = re.sub(r"[^\w-]+", "-", experiment.rpartition("/")[2]).strip("-").lower() or "model"
    source: dict[str, Any] = {"runs": [run.info.run_id]}
    if pattern := _main_series([saved.path for saved in discovery.find_series(run, None).saved]):
        source["pattern"] = pattern

    def selected(**select: Any) -> Any:
        recipe = {"source": source, "select": select, "register": {"name": name}}
        return choosing.discover(Recipe.model_validate(recipe))

    # Opening the newest few is enough, however many there are.
    try:
        refs = selected(last=_MOST_CHECKPOINTS).checkpoints or selected().checkpoints
    except InputError:
        refs = selected().checkpoints
    if not refs:
        raise InputError(f"Run {run.info.run_id} has too few checkpoints so far. Try again later.")
    # The early checkpoints of a short run would only drag the average down.
    count = min(len(refs), 3)
    ordered = all(ref.step is not None for ref in refs) or len(refs) == count
    lines = [
        f"  last: {count}" if ordered else "  # every checkpoint, as their names give no order"
    ]
    obstacle = None
    for candidate in _validation_metrics(list(run.data.metrics)):
        try:
            if selected(best=count, metric=candidate).checkpoints:
                obstacle = None
                lines = [
                    f"  best: {count}",
                    f"  metric: {_text(candidate)}",
                    f"  mode: {usual_mode(candidate)}",
                ]
                break
        except InputError as error:
            obstacle = obstacle or error
    lines += [f"  # Not ranked by a metric: {_comment(obstacle)}"] if obstacle else []

    newest = artifacts.open_ref(refs[-1])
    described = newest.config or newest.adapter_config or newest.format == pt2.FORMAT
    why = (
        "optional: the checkpoints describe their model"
        if described
        else "without it, the version is weights only"
    )
    average = ["average:"]
    if section := _section_to_use(newest):
        average.append(
            f"  section: {_text(section)}    # of: {_comment(listing(section_names(newest)))}"
        )
    average += [
        "  weights: uniform                 # or linear, sqrt, ema:0.9",
        "  # search: auto                   # needs evaluate; tries mixes and keeps the best",
    ]
    model = _MODEL.format(why=why)
    if newest.format == pt2.FORMAT and pt2.exported_in_train_mode(newest.sources[0]):
        model = _MODEL.format(why="required: these models were exported in train mode")
    return "\n".join(
        [
            f"# A recipe for the run {_comment(run.info.run_name)}. Check it with `avgtasks plan`.",
            "source:",
            f"  runs: [{json.dumps(run.info.run_id)}]",
            f"  # experiment: {_comment(_text(experiment))}    # instead of runs: its latest run",
            *([f"  pattern: {json.dumps(pattern)}"] if pattern else []),
            'select:                            # best: N, last: N or steps: "A:B"',
            *lines,
            *average,
            "register:",
            f"  name: {_text(name)}",
            model + _EVALUATION,
        ]
    ), None


def _validation_metrics(names: list[str]) -> Iterator[str]:
    held_out = [n for n in names if re.match(r"val|eval|dev", n.lower()) and usual_mode(n)]
    return iter(sorted(held_out, key=lambda name: ("loss" not in name.lower(), name))[:3])


def _main_series(paths: list[str]) -> str | None:
    """A pattern for the longest series, if the run has several."""
    families = Counter(re.sub(r"\d+(\.\d+)?(-v\d+)?", "*", path) for path in paths)
    numbered = [family for family, count in families.most_common() if count > 1]
    return numbered[0] if len(numbered) > 1 else None


def _section_to_use(checkpoint: Any) -> str | None:
    from avgtasks.engine.names import require_one_model
    from avgtasks.formats.sections import CONTAINERS

    try:
        require_one_model(checkpoint.sections, checkpoint.name)
    except InputError:
        # Lightning's EMA callback keeps the weights that it scored in `state_dict`.
        paths = [path for path in checkpoint.sections if path]
        return ".".join(min(paths, key=lambda path: path[-1] not in CONTAINERS))
    return None
