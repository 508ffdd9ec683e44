"""Matching each of a run's checkpoints to its own logged score.

In this order, the rule comes from `select.step_offset`, from MLflow's links between metrics and
models, from the habits of a known trainer, or from the evidence that `discovery/scores/` weighs.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from avgtasks.discovery.names import epoch_in, step_in
from avgtasks.discovery.runs.series import RunSeries, evidence_of
from avgtasks.discovery.scores.evidence import Evidence
from avgtasks.discovery.scores.lookup import finite, read_scores, unexplained_restart
from avgtasks.discovery.scores.matching import choose_rule
from avgtasks.discovery.series import Listed
from avgtasks.errors import InputError, listing, suggestion

# The counter in Lightning's checkpoints that its loggers use as their step.
_LOGGER_STEP = "_batches_that_stepped"
_HEADER_THREADS = 4
_REMEDY = (
    "Set select.step_offset (a checkpoint's score is then the one at its step plus that offset), "
    "or set select.rescore: true to rank with the evaluator."
)


class UnmatchedError(InputError):
    """No exact rule ties this run's checkpoints to the metric."""


@dataclass(frozen=True)
class MatchedScores:
    """The score of each checkpoint, and the sentence that says by which rule it was found."""

    rule: str
    # A number, or the reason why there is none.
    scores: Mapping[Listed, float | str]
    # The `select.step_offset` that says the same, where the rule had to be found from evidence.
    offset: int | None = None
    # The step at which each one's score is, or would be, logged.
    logged_at: Mapping[Listed, int] = field(default_factory=dict)


# Returns the step at which a checkpoint's score would be logged, or why there is no such step.
FindScoreStep = Callable[[Listed], int | str]


def match_scores(series: RunSeries, metric: str, offset: int | None) -> MatchedScores:
    """Give each checkpoint its score or the reason why it has none, or raise `UnmatchedError`."""
    run_id, known = series.run.id, series.metrics
    if offset is None and (linked := _linked_to_models(series, metric)):
        return linked
    if metric not in known:
        raise UnmatchedError(
            f"Run {run_id} has no metric {metric!r}. It has: {listing(sorted(known), 30)}."
            + (suggestion(metric, known) or " Choose one of them, or set select.rescore: true.")
        )
    evidence = evidence_of(series, metric)
    history, count = evidence.history.values, evidence.history.count
    if len(history) == 1 and count > 1 and offset is None:
        raise UnmatchedError(
            f"Run {run_id} logged all {count} values of {metric!r} at step {min(history)}, so none "
            "can be tied to a checkpoint. Log with step=, or set select.rescore: true."
        )
    steps: Sequence[int | str]
    found_offset = None
    if known_rule := _known_rule(series, metric, history, offset):
        rule, locate = known_rule
        with ThreadPoolExecutor(_HEADER_THREADS) as pool:
            steps = list(pool.map(locate, series.listed))
    elif chosen := choose_rule(evidence):
        rule = chosen.rule.text + (", as the save times show" if chosen.by_times else "")
        steps = ["it has no step" if step is None else step for step in chosen.rule.steps]
        found_offset = chosen.rule.offset
    else:
        _check_restart(series, metric, [saved.step for saved in series.listed], evidence)
        raise _unmatched_error(series, metric, history)
    _check_restart(series, metric, steps, evidence)
    if not any(step in history for step in steps):
        raise _unmatched_error(series, metric, history)
    scores = dict(zip(series.listed, read_scores(steps, evidence, metric), strict=True))
    repeated = "; where a step was logged again, the latest value" if count > len(history) else ""
    if repeated and any(not rewind.is_single_step for rewind in evidence.history.rewinds):
        repeated += ", unless the run went back: then the one logged when the file was saved"
    logged_at = {
        saved: step for saved, step in zip(scores, steps, strict=True) if isinstance(step, int)
    }
    rule = f"A checkpoint's {metric} is {rule}{repeated}."
    return MatchedScores(rule, scores, found_offset, logged_at)


def _check_restart(
    series: RunSeries, metric: str, steps: Sequence[int | str | None], evidence: Evidence
) -> None:
    """Raise if a metric's steps start again, and the checkpoints' steps do not."""
    numbers = [step if isinstance(step, int) else None for step in steps]
    if restart := unexplained_restart(numbers, evidence):
        raise UnmatchedError(
            f"In run {series.run.id}, the steps of {metric!r} start again at "
            f"{restart.step}, and nothing shows that the checkpoints did too, so a step does not "
            "say whose score it is. Set select.rescore: true to rank with the evaluator, and let "
            "a resumed run log on from the step that it resumes at."
        )


def _linked_to_models(series: RunSeries, metric: str) -> MatchedScores | None:
    """Return the scores that MLflow links to logged models, or None if none can be trusted."""
    latest_linked = {}
    for saved in series.listed:
        linked = series.models[saved].metrics if series.models else None
        if points := [point for point in linked or () if point.key == metric]:
            latest_linked[saved] = max(points, key=lambda point: (point.step, point.timestamp))
    # log_model links whatever the run logged at its step, which is 0 unless one is given.
    lack_steps = not any(point.step for point in latest_linked.values())
    if latest_linked and lack_steps and len(series.listed) > 1:
        # Without steps MLflow links by chance, unless each score came with its model's id.
        times = [point.timestamp for point in latest_linked.values()]
        latest = series.metrics.get(metric)
        in_turn = series.listed[0] in latest_linked and times == sorted(set(times))
        if not in_turn or list(latest_linked.values())[-1].value != latest:
            return None
    owners = Counter((point.step, point.timestamp) for point in latest_linked.values())
    scores: dict[Listed, float | str] = dict.fromkeys(
        series.listed, f"it has no {metric} of its own"
    )
    # A value that is linked to several models is the score of none.
    sole = {
        saved: point
        for saved, point in latest_linked.items()
        if owners[point.step, point.timestamp] == 1
    }
    scores |= {saved: finite(metric, point.value) for saved, point in sole.items()}
    rule = f"A logged model's {metric} is the value linked to it, at the highest step."
    return MatchedScores(rule, scores) if sole else None


def _known_rule(
    series: RunSeries, metric: str, history: dict[int, float], offset: int | None
) -> tuple[str, FindScoreStep] | None:
    """Return the rule that the recipe or a known trainer fixes, and its description.

    Return None for a training loop of the user's own.
    """
    if offset is not None:
        return f"the value at its step {offset:+d} (select.step_offset)", _at_offset(offset)
    saved, run = series.listed, series.run
    is_hugging_face = "save_strategy" in run.params
    if is_hugging_face and all(re.search(r"(^|/)checkpoint-\d+$", each.path) for each in saved):
        return "the value at the step in its name", _at_offset(0)
    if series.models:
        if any(series.run.model_steps().values()):
            return "the value at the step that it was logged with", _at_offset(0)
    elif lightning := _saved_by_lightning(saved):
        if "mlflow.latest_checkpoint_artifact" in run.tags and "epoch" not in run.metrics:
            return "the value that autolog logged for its epoch", _autolog_rule(
                series, metric, history
            )
        rule = "the value that Lightning logged at the step where it was saved"
        return rule, _lightning_logger_rule(series, lightning, history)
    if len(saved) == len(history) == 1 and saved[0].step is None and not series.running:
        return "the run's only value", lambda _: min(history)
    return None


def _saved_by_lightning(checkpoints: list[Listed]) -> Listed | None:
    """Return one of the two newest if Lightning wrote it. The newest may still be uploading."""
    newest_first = reversed(checkpoints[-2:])
    return next((saved for saved in newest_first if _LOGGER_STEP in saved.counters()), None)


def _at_offset(offset: int) -> FindScoreStep:
    return lambda saved: "it has no step" if saved.step is None else saved.step + offset


def _autolog_rule(series: RunSeries, metric: str, history: dict[int, float]) -> FindScoreStep:
    """Return the rule for MLflow's autolog of Lightning, which logs by epoch."""
    family = re.split(r"[\W_]", metric)[0]
    siblings = [name for name in series.metrics if name.startswith(family)]
    histories = [series.history(name).values for name in siblings]

    def locate(saved: Listed) -> int | str:
        if (epoch := epoch_in(saved.path)) is None:
            if not saved.counters().get("is_last_batch"):
                return "it was saved within an epoch, and autolog scores only whole ones"
            epoch = saved.counters()["epoch"]
        # In an epoch without validation, autolog logs the last values again.
        is_repeated = all(values.get(epoch) == values.get(epoch - 1) for values in histories)
        if epoch in history and is_repeated:
            return f"its epoch repeats every {family} metric of the one before"
        return epoch

    return locate


def _lightning_logger_rule(
    series: RunSeries, sample: Listed, history: dict[int, float]
) -> FindScoreStep:
    """Return the rule for Lightning's MLFlowLogger, which logs by its own count of batches.

    `sample` is one opened checkpoint. If its name has its step, no other header is read.
    """
    epochs = series.history("epoch").values
    counters = sample.counters()
    # Several optimizers advance global_step faster than the logger's step.
    one_optimizer = counters.get("global_step", -1) - counters[_LOGGER_STEP] in (0, 1)
    names_have_steps = one_optimizer and step_in(sample.path) == counters["global_step"]

    def locate(saved: Listed) -> int | str:
        step, epoch = step_in(saved.path), epoch_in(saved.path)
        if names_have_steps and step is not None:
            steps = [step - 1]
        elif _LOGGER_STEP not in (header := saved.counters()):
            return "its header cannot be read"
        else:
            epoch, stepped = header.get("epoch"), header[_LOGGER_STEP]
            # The counter moves on after validation, and a save may come before or after that.
            steps = [header["global_step"] - 1] if one_optimizer else [stepped - 1, stepped]
        if epoch is not None:
            steps = [step for step in steps if epochs.get(step, epoch) == epoch]
        logged = [step for step in steps if step in history] or steps[:1]
        return logged[0] if len(logged) == 1 else "no single score is tied to its step"

    return locate


def _unmatched_error(series: RunSeries, metric: str, history: dict[int, float]) -> UnmatchedError:
    steps = [saved.step for saved in series.listed if saved.step is not None]
    shifts = [shift for shift in (0, -1, 1) if all(step + shift in history for step in steps)]
    hint = f" Offsets that fit: {listing(shifts)}." if steps and shifts else ""
    return UnmatchedError(
        f"The checkpoints of run {series.run.id} (steps: {listing(steps, 6)}) cannot be "
        f"tied with certainty to {metric!r} (steps: {listing(sorted(history), 6)}). {_REMEDY}{hint}"
    )
