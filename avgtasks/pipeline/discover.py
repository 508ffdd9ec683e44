"""The discover and validate stages: choosing checkpoints, and checking their metadata."""

import dataclasses
import json
import os
from collections.abc import Sequence

from avgtasks import storage
from avgtasks.core.select import select
from avgtasks.core.workspace import first_plan, plan_notices
from avgtasks.discovery.listers import Lister, PathLister
from avgtasks.discovery.open_checkpoints import hash_of_small_files, signature_of
from avgtasks.discovery.runs.lister import RunLister, VersionLister
from avgtasks.discovery.runs.tracker import Run
from avgtasks.engine import weight_copies
from avgtasks.engine.model_folders import has_vocabulary
from avgtasks.engine.parts import one_model
from avgtasks.engine.vocabularies import chat_template
from avgtasks.errors import InputError, listing, suggestion
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models.build import check_buildable
from avgtasks.pipeline.session import Session
from avgtasks.recipe import Model, placeholders
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import Ref, Selection
from avgtasks.settings.job import Settings
from avgtasks.settings.sources import SourceSettings
from avgtasks.tracking.tracker import MlflowTracker
from avgtasks.utils.progress import status

# These scale an adapter's update, and no digest covers them.
_SCALING_KEYS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


def discover(session: Session, source: SourceSettings, settings: Settings) -> Selection:
    """Select the checkpoints, and return records that mean the same on every worker."""
    if settings.base and not storage.scheme_of(settings.base):
        base = os.path.abspath(storage.expand_home(settings.base))
        settings = dataclasses.replace(settings, base=base)
    with status("Finding checkpoints"), session.downloading():
        lister = lister_for(session, source, may_be_absent=source.kept is not None)
        selection = select(session.workspace, lister, settings)
        return _for_any_worker(session, selection, source, settings)


def _for_any_worker(
    session: Session, selection: Selection, source: SourceSettings, settings: Settings
) -> Selection:
    """Return the selection with what identifies its files on another machine."""
    base_is_a_path = not storage.scheme_of(settings.base or "")

    def complete(ref: Ref) -> Ref:
        is_at_a_path = base_is_a_path if ref is selection.base else bool(source.paths)
        checkpoint = session.workspace.chosen(ref)
        config = checkpoint.adapter_config or {}
        scaling = {key: config[key] for key in _SCALING_KEYS if config.get(key)}
        return dataclasses.replace(
            ref,
            signature=signature_of(checkpoint) if is_at_a_path else None,
            scaling=json.dumps(scaling, sort_keys=True) if scaling else None,
        )

    # A result takes these files from its newest input, from its base and from `like`.
    sources = filter(None, (*selection.checkpoints[-1:], selection.base))
    files = [session.workspace.chosen(ref).sidecars for ref in sources]
    if like := settings.options.like:
        files.append(session.workspace.whole_models.like(like).files)
    return dataclasses.replace(selection.map_refs(complete), small_files=hash_of_small_files(files))


def with_run_values(
    session: Session, model: Model, selection: Selection, own_run: str | None = None
) -> Selection:
    """Return a selection with a value for each placeholder in `model.args`.

    They come from the runs of its checkpoints, or from `own_run` if it has none.
    """
    values = dict(selection.run_values)
    if not (missing := [n for n in placeholders.names_in(model.args) if n not in values]):
        return selection
    run_ids = [ref.run_id for ref in selection.checkpoints] or [own_run]
    runs = [MlflowTracker(session.artifacts).run(each) for each in dict.fromkeys(run_ids) if each]
    for name in missing:
        values[name] = _value_of(name, runs)
    return dataclasses.replace(selection, run_values=tuple(values.items()))


def _value_of(name: str, runs: Sequence[Run]) -> str:
    """Return a placeholder's value. Raise unless every run has logged the same one."""
    where, titles = f"{{{name}}} in model.args", {}
    for run in runs:
        logged = run.placeholder_values()
        if name not in logged:
            remedy = suggestion(name, logged) or " Log it, or write the value in the recipe."
            raise InputError(f"{where} is empty or was not logged in {run.title}.{remedy}")
        titles[logged[name]] = run.title
    if len(titles) != 1:
        found = listing(f"{value!r} in {title}" for value, title in titles.items())
        raise InputError(
            f"{where} needs one value, and the checkpoints' runs have: {found}. Select the runs "
            "of one kind of model, or write the value in the recipe."
        )
    return next(iter(titles))


def lister_for(session: Session, source: SourceSettings, may_be_absent: bool) -> Lister:
    """Return a source's lister. With `may_be_absent`, a path that leads nowhere is no error."""
    if source.models:
        return VersionLister(source, MlflowTracker(session.artifacts))
    if source.has_runs:
        return RunLister(source, MlflowTracker(session.artifacts), may_be_absent)
    return PathLister(source, of_recipe=True, may_be_absent=may_be_absent)


def validate(session: Session, config: AverageConfig, selection: Selection) -> Selection:
    """Check keys, shapes and dtypes, and that there will be a model if one is needed."""
    if not selection.checkpoints:
        raise InputError(f"There are no checkpoints to average. {selection.waiting or ''}".strip())
    settings = config.settings
    with session.downloading():
        plan = first_plan(session.workspace, selection, settings)
        one_model(plan)  # raises for shards, and for two copies of a model
        notices = plan_notices(session.workspace, plan, settings) + weight_copies.left_out_notices(
            plan
        )
        if config.register.task:
            _check_task(config.register.task, plan.newest)
        if not config.model.factory:
            check_buildable(
                session.workspace.template(selection, settings.options),
                runs=config.code.runs_models,
                refreshes=bool(settings.refresh_batchnorm),
            )
    if unverified := sum(not ref.verified for ref in selection.with_base):
        remark = f"{unverified} inputs have no checksums, so their bytes are unverified."
        selection = selection.with_evidence(remark)
    return selection.with_notices(*notices)


def _check_task(task: str, newest: Checkpoint) -> None:
    """Raise before any work if the result cannot be served with `register.task`."""
    if not (newest.adapter_config or (newest.config or {}).get("architectures")):
        raise InputError(
            f"register.task needs a Hugging Face model, and {newest.name} has no config.json that "
            "names one. Add average.like, with the folder of the model that it was trained from."
        )
    if task.endswith("chat") and has_vocabulary(newest) and not chat_template(newest.sidecars):
        raise InputError(
            f"register.task is {task}, but the tokenizer of {newest.name} has no chat template. "
            "Save one with the checkpoints, or remove register.task."
        )
