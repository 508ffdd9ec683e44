"""Matching each checkpoint to its own logged score, by a rule that the evidence supports."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from avgtasks.discovery.runs.series import RunSeries, evidence_of
from avgtasks.discovery.scores.evidence import Evidence
from avgtasks.discovery.scores.lookup import finite, read_scores, unexplained_restart
from avgtasks.discovery.scores.matching import settle
from avgtasks.discovery.series import Listed
from avgtasks.discovery.steps import epoch_in, step_in
from avgtasks.errors import InputError, listing, suggestion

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
    rule: str
    # A number, or the reason why there is none.
    scores: Mapping[Listed, float | str]
    # The `select.step_offset` that says the same, where the rule had to be found from evidence.
    offset: int | None = None
    # The step at which each one's score is, or would be, logged.
    logged_at: Mapping[Listed, int] = field(default_factory=dict)


# The step at which a checkpoint's score would be logged, or why there is no such step.
Locate = Callable[[Listed], int | str]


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
    elif settled := settle(evidence):
        rule = settled.rule.text + (", as the save times show" if settled.by_times else "")
        steps = ["it has no step" if step is None else step for step in settled.rule.steps]
        found_offset = settled.rule.offset
    else:
        _check_restart(series, metric, [saved.step for saved in series.listed], evidence)
        raise _unmatched(series, metric, history)
    _check_restart(series, metric, steps, evidence)
    if not any(step in history for step in steps):
        raise _unmatched(series, metric, history)
    scores = dict(zip(series.listed, read_scores(steps, evidence, metric), strict=True))
    repeated = "; where a step was logged again, the latest value" if count > len(history) else ""
    if repeated and any(not rewind.lone for rewind in evidence.history.rewinds):
        repeated += ", unless the file is from before the run went back"
    logged_at = {s: step for s, step in zip(scores, steps, strict=True) if isinstance(step, int)}
    rule = f"A checkpoint's {metric} is {rule}{repeated}."
    return MatchedScores(rule, scores, found_offset, logged_at)


def _check_restart(
    series: RunSeries, metric: str, steps: Sequence[int | str | None], evidence: Evidence
) -> None:
    numbers = [step if isinstance(step, int) else None for step in steps]
    if restart := unexplained_restart(numbers, evidence):
        raise UnmatchedError(
            f"In run {series.run.id}, the steps of {metric!r} start again at "
            f"{restart.step}, and nothing shows that the checkpoints did too, so a step does not "
            "say whose score it is. Set select.rescore: true to rank with the evaluator, and let "
            "a resumed run log on from the step that it resumes at."
        )


def _linked_to_models(series: RunSeries, metric: str) -> MatchedScores | None:
    claims = {}
    for saved in series.listed:
        linked = series.models[saved].metrics if series.models else None
        if points := [point for point in linked or () if point.key == metric]:
            claims[saved] = max(points, key=lambda point: (point.step, point.timestamp))
    # log_model links whatever the run logged at its step, which is 0 unless one is given.
    if claims and not any(point.step for point in claims.values()) and len(series.listed) > 1:
        # Without steps MLflow links by chance, unless each score came with its model's id.
        times = [point.timestamp for point in claims.values()]
        latest = series.metrics.get(metric)
        in_turn = series.listed[0] in claims and times == sorted(set(times))
        if not in_turn or list(claims.values())[-1].value != latest:
            return None
    owners = Counter((point.step, point.timestamp) for point in claims.values())
    scores: dict[Listed, float | str] = dict.fromkeys(
        series.listed, f"it has no {metric} of its own"
    )
    sole = {s: point for s, point in claims.items() if owners[point.step, point.timestamp] == 1}
    scores |= {saved: finite(metric, point.value) for saved, point in sole.items()}
    rule = f"A logged model's {metric} is the value linked to it, at the highest step."
    return MatchedScores(rule, scores) if sole else None


def _known_rule(
    series: RunSeries, metric: str, history: dict[int, float], offset: int | None
) -> tuple[str, Locate] | None:
    """The rule that the recipe or the trainer fixes; None for a loop of one's own."""
    if offset is not None:
        return f"the value at its step {offset:+d} (select.step_offset)", _shifted(offset)
    saved, run = series.listed, series.run
    is_hugging_face = "save_strategy" in run.params
    if is_hugging_face and all(re.search(r"(^|/)checkpoint-\d+$", each.path) for each in saved):
        return "the value at the step in its name", _shifted(0)
    if series.models:
        if any(series.run.model_steps().values()):
            return "the value at the step that it was logged with", _shifted(0)
    elif lightning := _saved_by_lightning(saved):
        if "mlflow.latest_checkpoint_artifact" in run.tags and "epoch" not in run.metrics:
            return "the value that autolog logged for its epoch", _autolog(series, metric, history)
        rule = "the value that Lightning logged at the step where it was saved"
        return rule, _logger(series, lightning, history)
    if len(saved) == len(history) == 1 and saved[0].step is None and not series.running:
        return "the run's only value", lambda _: min(history)
    return None


def _saved_by_lightning(checkpoints: list[Listed]) -> Listed | None:
    """One of the two newest, if Lightning wrote it. The newest may still be uploading."""
    newest_first = reversed(checkpoints[-2:])
    return next((saved for saved in newest_first if _LOGGER_STEP in saved.counters()), None)


def _shifted(offset: int) -> Locate:
    return lambda saved: "it has no step" if saved.step is None else saved.step + offset


def _autolog(series: RunSeries, metric: str, history: dict[int, float]) -> Locate:
    family = re.split(r"[\W_]", metric)[0]
    siblings = [name for name in series.metrics if name.startswith(family)]
    histories = [series.history(name).values for name in siblings]

    def locate(saved: Listed) -> int | str:
        if (epoch := epoch_in(saved.path)) is None:
            if not saved.counters().get("is_last_batch"):
                return "it was saved within an epoch, and autolog scores only whole ones"
            epoch = saved.counters()["epoch"]
        # In an epoch without validation, autolog logs the last values again.
        if epoch in history and all(h.get(epoch) == h.get(epoch - 1) for h in histories):
            return f"its epoch repeats every {family} metric of the one before"
        return epoch

    return locate


def _logger(series: RunSeries, sample: Listed, history: dict[int, float]) -> Locate:
    epochs = series.history("epoch").values
    counters = sample.counters()
    # Several optimizers advance global_step faster than the logger's step.
    one_optimizer = counters.get("global_step", -1) - counters[_LOGGER_STEP] in (0, 1)
    names_tell = one_optimizer and step_in(sample.path) == counters["global_step"]

    def locate(saved: Listed) -> int | str:
        step, epoch = step_in(saved.path), epoch_in(saved.path)
        if names_tell and step is not None:
            steps = [step - 1]
        elif _LOGGER_STEP not in (header := saved.counters()):
            return "its header cannot be read"
        else:
            epoch, stepped = header.get("epoch"), header[_LOGGER_STEP]
            # The counter moves on after validation, and a save may come before or after that.
            steps = [header["global_step"] - 1] if one_optimizer else [stepped - 1, stepped]
        steps = [s for s in steps if epoch is None or epochs.get(s, epoch) == epoch]
        logged = [step for step in steps if step in history] or steps[:1]
        return logged[0] if len(logged) == 1 else "no single score is tied to its step"

    return locate


def _unmatched(series: RunSeries, metric: str, history: dict[int, float]) -> UnmatchedError:
    steps = [saved.step for saved in series.listed if saved.step is not None]
    shifts = [shift for shift in (0, -1, 1) if all(step + shift in history for step in steps)]
    hint = f" Offsets that fit: {listing(shifts)}." if steps and shifts else ""
    return UnmatchedError(
        f"The checkpoints of run {series.run.id} (steps: {listing(steps, 6)}) cannot be "
        f"tied with certainty to {metric!r} (steps: {listing(sorted(history), 6)}). {_REMEDY}{hint}"
    )
