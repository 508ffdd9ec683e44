"""Following a training: scoring each new save, and the means of the windows that end in it.

One thread keeps the copies (`keeping.py`), so that it never waits for the evaluator in the other.
"""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from avgtasks.core.keeping import Keeper, Stores, claimed, workspace_in
from avgtasks.core.search import Scorer, score_mix
from avgtasks.core.select import AFTER_A_DELETION, again_if_deleted, in_shared_form
from avgtasks.core.workspace import Workspace, plan_notices
from avgtasks.discovery.kept import KeptFolder, Save, sample_of
from avgtasks.discovery.listers import Lister
from avgtasks.discovery.open_checkpoints import stamp_of
from avgtasks.discovery.screening import open_base
from avgtasks.errors import AvgtasksError, DamagedError, NonFiniteError, listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models.score import legal_key
from avgtasks.records import CurvePoint, Followed, Mix, Ref, Selection
from avgtasks.redaction import redact
from avgtasks.settings.job import Settings
from avgtasks.settings.options import Options
from avgtasks.utils.hashing import hash_of
from avgtasks.utils.progress import tell
from avgtasks.utils.tables import number

_SHORTEST_PAUSE_SECONDS = 0.1
# A store is left alone for this many times as long as it took to answer.
_PAUSE_FACTOR = 4
_SECONDS_BETWEEN_STATUS_CHECKS = 2.0


class RunLog(Protocol):
    """The training's runs, which get the scores and tell when it is over."""

    def has_ended(self, run_id: str) -> bool: ...

    def chart_url(self, run_id: str, metric: str, windows: Sequence[int]) -> str | None:
        """Return where a browser shows these windows' curves together, if it can."""

    def log(self, run_id: str, metric: str, points: Sequence[CurvePoint]) -> bool:
        """Log those of the points that the run does not have yet. Return whether there were any."""


@dataclass(frozen=True, kw_only=True)
class Following:
    """A training to follow, and how."""

    lister: Lister
    stores: Stores
    kept: KeptFolder
    # How many saves each mean has. Every save is also scored alone.
    windows: Sequence[int]
    # Only the options, the base, the metric and a BatchNorm refresh are used.
    settings: Settings
    # Opens the evaluator for some checkpoints. Without it, the saves are only kept.
    scorer: Callable[[Workspace, Selection], AbstractContextManager[Scorer]] | None = None
    # Any JSON value that names the evaluator. Another one's scores are not mixed with its own.
    evaluator: object = None
    run_log: RunLog | None = None
    run_id: str | None = None
    # Called with the curve so far, whenever that has changed.
    show: Callable[[Followed], None] = lambda _: None


def follow(job: Following, *, once: bool) -> Followed:
    """Keep and score a training's saves until its run ends. With `once`, only those due now."""
    with claimed(job.kept) as kept:
        return _Follower(job, kept).run(once)


def _name_of_evaluator(job: Following) -> str:
    """Return the hash that scores are stored under. An option at its default does not count."""
    options, defaults = (dataclasses.asdict(each) for each in (job.settings.options, Options()))
    given = {key: value for key, value in options.items() if value != defaults[key]}
    given.pop("device", None)
    return hash_of([job.evaluator, job.settings.metric_name, given, job.settings.base])[:16]


class _Follower:
    def __init__(self, job: Following, kept: KeptFolder) -> None:
        self._job, self._kept = job, kept
        self._windows = sorted({1, *job.windows})
        self._keeper = Keeper(
            kept, max(job.windows), job.lister, job.stores, self._notify, job.run_id
        )
        self._metric = legal_key(job.settings.metric_name)
        self._evaluator = _name_of_evaluator(job)
        self._notices: dict[str, None] = {}
        # The saves that this process has had its try at, and the evaluator's first failure.
        self._tried: set[str] = set()
        self._failure: AvgtasksError | None = None
        self._shown: Followed | None = None
        self._has_told_of_chart = False

    def run(self, once: bool) -> Followed:
        self._keeper.look()
        last_step = self._kept.saves[-1].step if self._kept.saves else -1
        stop = threading.Event()
        with ThreadPoolExecutor(1, "avgtasks-follow") as pool:
            keeping = pool.submit(self._keep_looking, stop)
            try:
                if once:
                    self._score_all_due(up_to=last_step)
                else:
                    self._score_until_the_end(keeping.done)
            finally:
                stop.set()
        keeping.result()
        if not once:  # the trainer's last save may have come since the last look
            self._keeper.look()
            self._score_all_due(up_to=math.inf)
        self._publish()
        if self._failure:
            raise self._failure
        self._report_unscored(up_to=last_step if once else math.inf)
        return self._result()

    def _keep_looking(self, stop: threading.Event) -> None:
        pause = _SHORTEST_PAUSE_SECONDS
        while not stop.wait(pause):
            try:
                pause = max(_SHORTEST_PAUSE_SECONDS, _PAUSE_FACTOR * self._keeper.look())
            except (AvgtasksError, OSError) as error:
                self._notify(f"Copying failed, and is tried again: {error}")
                pause = _SECONDS_BETWEEN_STATUS_CHECKS

    def _score_all_due(self, up_to: float) -> None:
        while save := self._newest_due(up_to):
            again_if_deleted(functools.partial(self._score, save))
            self._publish()

    def _score_until_the_end(self, has_stopped_keeping: Callable[[], bool]) -> None:
        """Score new saves as they come. A failure is only reported, so that copying goes on."""
        run_log, checked_at = self._job.run_log, -math.inf
        while not has_stopped_keeping():
            try:
                is_check_due = time.monotonic() - checked_at > _SECONDS_BETWEEN_STATUS_CHECKS
                if is_check_due:
                    checked_at = time.monotonic()
                    if run_log and self._keeper.run_id and run_log.has_ended(self._keeper.run_id):
                        return
                if save := self._newest_due(math.inf):
                    self._score_or_report(save)
                if save or is_check_due:
                    self._publish()
            except AvgtasksError as error:
                self._notify(f"Logging failed, and is tried again: {error}")
            time.sleep(_SHORTEST_PAUSE_SECONDS)

    def _score_or_report(self, save: Save) -> None:
        try:
            again_if_deleted(functools.partial(self._score, save))
        except AvgtasksError as error:
            self._failure = self._failure or error
            self._notify(f"Step {save.step} was not scored. {error}")

    def _newest_due(self, up_to: float) -> Save | None:
        with self._keeper.lock:
            for at in reversed(range(len(self._kept.saves))):
                save = self._kept.saves[at]
                is_new = save.step <= up_to and save.copy_key not in self._tried
                if is_new and self._unscored_windows(at):
                    return save
        return None

    def _unscored_windows(self, at: int) -> list[int]:
        """Return the full windows that end in the save at a position, and have no score."""
        scores = self._kept.saves[at].scores.get(self._evaluator, {})
        windows = self._windows if self._job.scorer else ()
        return [size for size in windows if size <= at + 1 and str(size) not in scores]

    def _score(self, save: Save) -> None:
        """Score the windows that end in a save, as far as their checkpoints are still there."""
        job, keeper = self._job, self._keeper
        self._tried.add(save.copy_key)
        with keeper.lock:
            if save not in self._kept.saves:  # the training has just gone back
                return
            at = self._kept.saves.index(save)
            if not (windows := self._unscored_windows(at)):
                return
            members = self._kept.saves[at + 1 - windows[-1] : at + 1]
        with workspace_in(job.stores) as workspace:
            selection = self._select(workspace, members)
            if not (windows := [size for size in windows if size <= len(selection.checkpoints)]):
                return
            plan = workspace.plan(selection.as_plain_mean(), job.settings.options)
            for notice in plan_notices(workspace, plan, job.settings):
                self._notify(notice)
            assert job.scorer
            with job.scorer(workspace, selection) as scorer:
                for size in windows:
                    score = self._score_window(workspace, selection, scorer, size)
                    with keeper.lock:
                        save.scores.setdefault(self._evaluator, {})[str(size)] = score
                        self._kept.store()
                    tell(f"Step {save.step}, last {size}: {self._metric} {number(score)}")

    def _select(self, workspace: Workspace, saves: Sequence[Save]) -> Selection:
        """Open and hold the latest of some saves, back to the first that is gone."""
        refs: list[Ref] = []
        opened: list[Checkpoint] = []
        for save in reversed(saves):
            try:
                if (uri := self._keeper.uri_of(save)) is None:
                    break
                workspace.hold([checkpoint := workspace.open(uri)])
                if sample_of(checkpoint) != save.sample:
                    break
            except (*AFTER_A_DELETION, DamagedError):
                break
            label, training = f"step {save.step}", str(self._kept.folder)
            refs.insert(0, Ref(uri, save.run_id, save.step, label=label, training=training))
            opened.insert(0, checkpoint)
        settings = self._job.settings
        base = None
        if settings.base:
            base = Ref(settings.base, stamp=stamp_of(open_base(settings.base, workspace.add)))
        refs = in_shared_form(workspace, refs, opened, settings) if refs else []
        return Selection(tuple(refs), base=base)

    def _score_window(
        self, workspace: Workspace, selection: Selection, scorer: Scorer, size: int
    ) -> float:
        settings, refs = self._job.settings, selection.checkpoints
        is_refreshed = size > 1 and settings.refresh_batchnorm is not None
        weights = (0.0,) * (len(refs) - size) + (1 / size,) * size
        mix = Mix(weights, is_refreshed, f"last {size} at {refs[-1].label}")
        try:
            return score_mix(workspace, selection, settings, scorer, mix).score
        except NonFiniteError as error:
            self._notify(f"{error.problem} The windows with it have no score.")
            return math.nan

    def _points(self) -> dict[str | None, list[CurvePoint]]:
        """Return the points of each run, in order."""
        points: dict[str | None, list[CurvePoint]] = {}
        with self._keeper.lock:
            for save in self._kept.saves:
                scores = save.scores.get(self._evaluator, {})
                points.setdefault(save.run_id or self._keeper.run_id, []).extend(
                    CurvePoint(save.step, size, scores[str(size)])
                    for size in self._windows
                    if str(size) in scores
                )
        return points

    def _result(self) -> Followed:
        points = sorted(
            (point for own in self._points().values() for point in own),
            key=lambda point: (point.step, point.window),
        )
        with self._keeper.lock:
            copies = [str(path) for path in map(self._kept.copy_of, self._kept.saves) if path]
        return Followed(tuple(points), self._metric, tuple(copies), tuple(self._notices))

    def _publish(self) -> None:
        """Draw and log the curve, if it has changed."""
        result = self._result()
        if self._shown and self._shown.points == result.points:
            return
        self._job.show(result)
        for run_id, points in self._points().items():
            if (run_log := self._job.run_log) and run_id:
                has_new_points = run_log.log(run_id, self._metric, points)
                if has_new_points and not self._has_told_of_chart:
                    self._tell_of_chart(run_log, run_id)
        self._shown = result

    def _tell_of_chart(self, run_log: RunLog, run_id: str) -> None:
        self._has_told_of_chart = True
        if url := run_log.chart_url(run_id, self._metric, self._windows):
            tell(f"The curves in MLflow: {url}")

    def _report_unscored(self, up_to: float) -> None:
        saves = enumerate(self._kept.saves)
        if steps := [s.step for at, s in saves if s.step <= up_to and self._unscored_windows(at)]:
            self._notify(
                f"Some windows have no score at step {listing(steps, 5)}: their checkpoints were "
                "gone or damaged when this evaluator got to them."
            )

    def _notify(self, notice: str) -> None:
        if (notice := redact(notice)) not in self._notices:
            self._notices[notice] = None
            tell(f"Note: {notice}")
