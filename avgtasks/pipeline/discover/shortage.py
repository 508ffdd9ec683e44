"""Why too few checkpoints can be used, and what would help."""

from collections.abc import Sequence

from avgtasks.discovery import globs
from avgtasks.discovery.choosing import Choice
from avgtasks.errors import InputError, listing
from avgtasks.pipeline.discover.paths import missing_path
from avgtasks.pipeline.discover.pool import Pool
from avgtasks.records import Skipped
from avgtasks.tracking import runs
from avgtasks.tracking.folders import logged_folders

_REASONS = 10
_UPLOAD = (
    "To upload them instead: MLFlowLogger(log_model='all') in Lightning, or "
    "HF_MLFLOW_LOG_ARTIFACTS=1 for the Hugging Face Trainer."
)
_UPLOAD_MORE = (
    "To keep more checkpoints: ModelCheckpoint(save_top_k=-1) with MLFlowLogger(log_model='all') "
    "in Lightning; checkpoint_save_best_only=False in autolog; HF_MLFLOW_LOG_ARTIFACTS=1 for the "
    "Hugging Face Trainer; a new artifact path each time in a loop of your own."
)
_SAVE_MORE = (
    "To keep more checkpoints: ModelCheckpoint(save_top_k=-1) in Lightning; a higher "
    "save_total_limit and a lower save_steps for the Hugging Face Trainer; a new name each time "
    "in a loop of your own."
)


def shortage(pool: Pool, choice: Choice, skipped: Sequence[Skipped], needed: int) -> str | None:
    """Why there is nothing to average yet. Raises if waiting cannot help."""
    chosen, source = choice.refs, pool.source
    unscored = pool.select.metric and all(ref.metric is None for ref in chosen)
    if pool.unmatched and (len(chosen) < needed or unscored) and len(pool.refs) > 1:
        raise pool.unmatched[-1]
    named = {listed.uri for listed in pool.refs if listed.named}
    if awaited := [uri for uri in choice.unfinished if uri in named]:
        return f"Nothing yet: {listing(awaited, 3)} is still being written."
    if len(chosen) >= needed:
        return None
    count = f"{needed} checkpoints are needed, and {len(chosen)} can be used"
    missing = [problem for series in pool.of_runs for problem in series.missing]
    if pool.running:
        so_far = f" So far, {missing[-1]}." if missing else ""
        return f"Nothing yet: {count} while training goes on.{so_far}"
    if unfinished := [*pool.unfinished, *choice.unfinished]:
        return f"Nothing yet: {count} while {listing(unfinished, 3)} is still being written."
    lines = [f"{count}.", *(f"{skip.uri}: {skip.reason}" for skip in skipped[:_REASONS])]
    if source.experiment and pool.refs:
        lines.append(f"Took {listing((runs.title(series.run) for series in pool.of_runs), 3)}.")
    if source.pattern:
        lines.append(f"Check source.pattern ({source.pattern}).")
    if source.step_format:
        lines.append(f"Check source.step_format ({source.step_format}).")
    raise InputError("\n  ".join(lines) + f"\n{_remedy(pool, needed)}")


def _remedy(pool: Pool, needed: int) -> str:
    found = len(pool.refs)
    if pool.select.metric and found >= needed:
        return "Ask for fewer in select, or rank them all with select.rescore: true."
    if found > 1:
        return "Ask for fewer in select."
    if found == 1:
        return _SAVE_MORE if pool.source.paths else _UPLOAD_MORE
    if pool.source.models:
        return "Give more versions."
    if not pool.of_runs:
        places = listing(map(globs.plain, pool.source.places({})), 3)
        return f"There are no checkpoints to take in {places}. Check source.paths."
    return f"{_holds_none(pool)} {_where_else(pool)}"


def _holds_none(pool: Pool) -> str:
    """The sentence that says which runs were looked at."""
    titles = listing((runs.title(series.run) for series in pool.of_runs[::-1]), 3)
    if pool.source.experiment:
        return f"No run of experiment {pool.source.experiment!r} holds checkpoints: {titles}."
    if pool.finder.parents:
        return f"The run is a sweep's parent, and none of its children holds checkpoints: {titles}."
    return f"There are no checkpoints to take in {titles}."


def _where_else(pool: Pool) -> str:
    newest = pool.of_runs[-1]
    if newest.missing:
        return str(missing_path(f"For {runs.title(newest.run)}, {newest.missing[0]}", pool.source))
    if pool.source.paths:
        return "Check source.paths, and that it leads to this run's own folder."
    if newest.skipped:
        return "Check the reasons above."
    remedy = "If they are on a disk or in a bucket, name their folder in source.paths"
    if folders := logged_folders(newest.run):
        remedy += f', such as "{{{next(iter(folders))}}}"'
    return f"{remedy}; `avgtasks init RUN_ID` looks for it. {_UPLOAD}"
