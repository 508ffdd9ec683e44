"""The commands that write, check and run a recipe: init, plan and run."""

import dataclasses
import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence

from avgtasks.cli import Printed
from avgtasks.cli.checkpoints import explain_selection
from avgtasks.cli.libraries import configure_mlflow, configure_mlflow_and_prefect, importing
from avgtasks.errors import InputError
from avgtasks.recipe import Recipe
from avgtasks.records import ConsideredRun, Outcome, Selection
from avgtasks.utils.progress import status
from avgtasks.utils.tables import table

# What `plan --json` gives for each checkpoint.
_CHECKPOINT_FIELDS = ("uri", "run_id", "step", "metric", "weight")


def init(arguments: Namespace) -> Printed:
    """Print a working recipe for an MLflow run, or for some paths."""
    run_ids = [text for text in arguments.targets if _is_run_id(text)]
    paths = [text for text in arguments.targets if text not in run_ids] + (arguments.paths or [])
    if len(run_ids) > 1:
        raise InputError(
            f"{run_ids[0]} and {run_ids[1]} are no paths here, and init takes one run. Check the "
            "paths, or give one run and add the others to source.runs."
        )
    configure_mlflow()
    from avgtasks.pipeline.init_source import draft_for_paths, draft_for_run
    from avgtasks.pipeline.session import Session

    with Session() as session:
        if not run_ids:
            return draft_for_paths(session, paths), None
        return draft_for_run(session, run_ids[0], paths), None


def _is_run_id(text: str) -> bool:
    """Whether an argument is a run's id, and not a path."""
    if re.fullmatch(r"[\da-f]{32}", text):  # even if there is a folder named after the run
        return True
    is_one_word = re.fullmatch(r"[\w-]+", text) is not None
    return is_one_word and not os.path.lexists(text)


def plan(arguments: Namespace) -> Printed:
    """Show what a recipe would average. This writes nothing to MLflow, and starts no flow."""
    recipe = Recipe.from_yaml(arguments.recipe)
    configure_mlflow()
    from avgtasks.pipeline import driver
    from avgtasks.pipeline.session import Session

    with Session() as session:
        selection = driver.plan(session, recipe)
    document = {
        "checkpoints": [
            {key: getattr(ref, key) for key in _CHECKPOINT_FIELDS} for ref in selection.checkpoints
        ],
        "skipped": [dataclasses.asdict(skip) for skip in selection.skipped],
        "evidence": selection.evidence,
        "merge": selection.merged and dataclasses.asdict(selection.merged),
        "runs": [dataclasses.asdict(considered) for considered in selection.runs],
    }
    text = _describe_plan(recipe, selection)
    if arguments.json:  # the document has no place for these
        print(*filter(None, (selection.waiting, *selection.notices)), sep="\n", file=sys.stderr)
    return text, document


def _describe_plan(recipe: Recipe, selection: Selection) -> str:
    refs, search = selection.checkpoints, recipe.average.search
    searches = search != "none"
    verb = f"search ({search}) for the best mix of" if searches else "average"
    lines = [selection.waiting or f"Would {verb} {len(refs)} checkpoints, oldest first:"]
    if refs:
        header = "checkpoint", "step", recipe.select.metric or "score", "weight", "uri"
        rows = [
            (ref.label, ref.step, ref.metric, None if searches else ref.weight, ref.uri)
            for ref in refs
        ]
        lines.append(table(header, *rows))
    if selection.merged:
        lines.append(selection.merged.describe(before_search=search == "auto"))
    lines += _describe_runs(selection.runs)
    run_ids = {ref.run_id for ref in refs}
    shared_prefix = f"runs:/{run_ids.pop()}/" if len(run_ids) == 1 else ""
    lines += explain_selection(selection.evidence, selection.skipped, shared_prefix)
    lines += [f"Note: {notice}" for notice in selection.notices]
    return "\n".join(lines)


def _describe_runs(runs: Sequence[ConsideredRun]) -> list[str]:
    """Return a line for each run that was taken, and then for each that was ignored."""
    taken, ignored = [], []
    for considered in runs:
        title = f"run {considered.run_id} ({considered.name})"
        if considered.ignored:
            ignored.append(f"Ignored {title}: {considered.ignored}.")
        else:
            taken.append(f"Took {title}.")
    return taken + ignored


def run(arguments: Namespace) -> Printed:
    """Run a recipe as a Prefect flow, or with --dry-run say what that would do."""
    recipe = Recipe.from_yaml(arguments.recipe)
    if arguments.dry_run:
        return _dry_run(recipe, arguments)
    return format_outcome(run_flow(recipe, arguments.dask, arguments.verbose, arguments.force))


def format_outcome(outcome: Outcome) -> Printed:
    """Return what `run` and `promote` print. The summary is only in the text."""
    document = dataclasses.asdict(outcome)
    del document["summary"]
    return "\n".join(filter(None, (outcome.summary, outcome.reason))), document


def _dry_run(recipe: Recipe, arguments: Namespace) -> Printed:
    if arguments.dask:
        raise InputError(
            "Dask's workers exchange files through MLflow. Leave out --dask or --dry-run."
        )
    configure_mlflow()
    with status("Importing MLflow and torch"), importing():
        from avgtasks.pipeline import driver
        from avgtasks.pipeline.dry_run import DryRunStages
        from avgtasks.pipeline.session import Session
        from avgtasks.recipe.stage_config import Code
        from avgtasks.tracking.runs import check_source

    with Session() as session:
        with status("Checking the recipe"):
            check_source(session.connection, recipe.source)
            session.check_code(Code.of(recipe))
        stages = DryRunStages(session, recipe, force=arguments.force)
        text, document = format_outcome(driver.run(stages))
    would_promote = document["outcome"] in ("promoted", "waiting")
    would = {"would_register": stages.would_register, "would_promote": would_promote}
    return f"{text}\nThis was a dry run, so nothing was written to MLflow.", document | would


def run_flow(
    recipe: Recipe, dask: str | None = None, verbose: bool = False, force: bool = False
) -> Outcome:
    """Run the flow, unless nothing is new. That is found out without importing Prefect."""
    configure_mlflow_and_prefect(verbose)
    with status("Importing MLflow"), importing():
        from avgtasks.pipeline.driver import outcome_if_idle
        from avgtasks.pipeline.session import Session
        from avgtasks.recipe.stage_config import Code
        from avgtasks.tracking.connection import check_can_register
        from avgtasks.tracking.runs import check_source

    with Session() as session:
        check_source(session.connection, recipe.source)
        # A server that the user has named gets a record of every run, even an idle one.
        needs_flow = force or os.environ.get("PREFECT_API_URL")
        if not needs_flow and (outcome := outcome_if_idle(session, recipe)):
            return outcome
        check_can_register(session.connection, recipe.registry.name)
        with status("Importing Prefect"), importing():
            from avgtasks.orchestration.server import embedded_server, prefect_for_flows, server_url

            if not server_url():
                embedded_server()  # it starts while the rest is imported and checked
            from avgtasks.flows import BlockedError, average_checkpoints
            from avgtasks.orchestration.sessions import used_by_tasks

        with status("Checking the recipe"):
            session.check_code(Code.of(recipe))
        with prefect_for_flows(), used_by_tasks(session):
            try:
                return average_checkpoints(recipe, dask=dask, force=force)
            except BlockedError as error:
                return error.outcome
