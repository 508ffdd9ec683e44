"""Synthetic training loops: what each leaves in a tracker, and which score is whose.

A loop is played event by event, and knows nothing of how avgtasks reads it.
"""

import itertools
import math
import random
from dataclasses import dataclass, field, replace

from avgtasks.discovery.scores.evidence import Evidence, MetricHistory, MetricPoint
from avgtasks.discovery.scores.lookup import read_scores, unexplained_restart
from avgtasks.discovery.scores.matching import choose_rule
from avgtasks.discovery.scores.stale_after_resume import abandoned_branch

START = 1_800_000_000.0
CHOICES = {
    "epochs": (7, 12),
    "name_from": (0, 1),
    "header_from": (None, 0, 1),
    "step_from": (0, 1),
    # What the name and the logged step count.
    "units": (("epoch", "epoch"), ("epoch", "batch"), ("batch", "batch"), ("batch", "epoch")),
    "baseline": (False, True),
    # "other" saves when another metric than the logged one improves.
    "saves": (1, 2, 3, "improved", "other"),
    "validates": (1, 2, 3),
    # Whether "every k" is written `(epoch + 1) % k == 0` or `epoch % k == 0`.
    "phase": (1, 0),
    "save_first": (False, True),
    "ending": ("finished", "running", "killed", "resumed", "caught up", "restarted"),
}
USABLE_TIMES = ("exact", "whole seconds")
# "skewed" is by up to ten epochs either way; "an epoch off" is the worst skew that there is.
OTHER_TIMES = ("absent", "uploaded at the end", "skewed", "an epoch off")


@dataclass(frozen=True)
class Loop:
    epochs: int = 12
    name_from: int = 0
    header_from: int | None = None
    step_from: int = 0
    units: tuple[str, str] = ("epoch", "epoch")
    baseline: bool = False
    saves: int | str = 1
    validates: int = 1
    phase: int = 1
    save_first: bool = False
    ending: str = "finished"
    seed: int = 0


@dataclass(frozen=True)
class File:
    step: int
    counts_batches: bool
    counters: dict
    saved_at: float | None
    # What avgtasks is not told: its own score, if that was logged, and whether the run left it.
    score: float | None = None
    abandoned: bool = False


@dataclass
class Played:
    period: float
    files: list = field(default_factory=list)
    points: list = field(default_factory=list)
    finished: bool = False
    ended_at: float | None = None

    def evidence(self):
        return Evidence(self.files, MetricHistory(self.points), self.finished, self.ended_at)


def every_loop():
    combinations = itertools.product(*CHOICES.values())
    for seed, values in enumerate(combinations):
        loop = Loop(**dict(zip(CHOICES, values, strict=True)), seed=seed)
        if loop.phase or loop.validates > 1 or loop.saves in (2, 3):  # else the same as phase 1
            yield loop


def some_loops(count, seed=0):
    chance = random.Random(seed)
    for number in range(count):
        yield Loop(**{key: chance.choice(values) for key, values in CHOICES.items()}, seed=number)


class _Trainer:
    def __init__(self, loop):
        self.loop, self.chance = loop, random.Random(loop.seed)
        self.batches = self.chance.choice((10, 50, 391))
        self.period = math.exp(self.chance.uniform(math.log(10), math.log(3600)))
        self.jitter = self.chance.choice((0.002, 0.02, 0.1))
        self.validation = self.chance.uniform(0.01, 0.3)
        self.upload = self.chance.uniform(0.002, 0.15)
        self.now, self.files, self.points = START, {}, []
        # For each file's name, the epoch and the event that wrote it.
        self.written, self.scores = {}, {}

    def wait(self, share, jitter):
        self.now += self.period * share * self.chance.lognormvariate(0, jitter)

    def number(self, epoch, unit, origin):
        return (epoch + 1) * (self.batches if unit == "batch" else 1) - 1 + origin

    def due(self, epoch, every):
        return (epoch + self.loop.phase) % every == 0

    def train(self, epochs, stop_midway=False, steps_from_epoch=0):
        """Run these epochs. With `stop_midway`, the last may end between its save and its score."""
        loop, best = self.loop, math.inf
        for epoch in epochs:
            self.wait(1, self.jitter)
            loss, other = (1 / (2 + epoch) + self.chance.gauss(0, 0.03) for _ in range(2))
            validates = self.due(epoch, loop.validates)
            if isinstance(loop.saves, int):
                saves = self.due(epoch, loop.saves)
            else:
                watched = loss if loop.saves == "improved" else other
                saves = validates and watched < best
                best = watched if saves else best
            # A save that depends on the score cannot come before the validation.
            order = ["validate", "log", "save"]
            if loop.save_first:
                order.insert(0 if isinstance(loop.saves, int) else 1, order.pop())
            if stop_midway and epoch == epochs[-1]:
                order = order[:-1]
            for action in order:
                if action == "save" and saves:
                    self.save(epoch, loss)
                elif action == "validate" and validates:
                    self.wait(self.validation, self.jitter)
                elif action == "log" and validates:
                    step = self.number(epoch - steps_from_epoch, loop.units[1], loop.step_from)
                    self.log(step, loss)

    def log(self, step, loss):
        self.now += 0.01
        self.points.append(MetricPoint(step, loss, round(self.now, 3)))

    def save(self, epoch, loss):
        loop = self.loop
        self.wait(self.upload, 0.3)
        counters = {}
        if loop.header_from is not None:
            counters["epoch"] = epoch + loop.header_from
            if "batch" in loop.units:
                counters["global_step"] = self.number(epoch, "batch", 1)
        name = self.number(epoch, loop.units[0], loop.name_from)
        self.files[name] = File(name, loop.units[0] == "batch", counters, self.now, loss)
        self.written[name] = epoch


def play(loop):
    """Run a loop, with exact times."""
    trainer = _Trainer(loop)
    chance, last, head = trainer.chance, loop.epochs, loop.epochs
    if loop.baseline:
        trainer.log(0, 2.0)
    finished = loop.ending in ("finished", "caught up", "restarted")
    # A killed run stops anywhere; a running one is mostly seen while it trains.
    midway = chance.random() < (0.5 if loop.ending == "killed" else 0.2)
    if loop.ending in ("finished", "running", "killed"):
        trainer.train(range(last), stop_midway=midway and not finished)
    else:
        crash = last if loop.ending == "resumed" else last - 2
        trainer.train(range(crash))
        trainer.wait(chance.uniform(0.2, 20), 0)
        resumed_at = trainer.now
        saved = sorted(trainer.written.values())
        if loop.ending == "restarted":  # the names go on, and the logged steps start again
            start = saved[-1] + 1 if saved else 0
            trainer.train(range(start, last + 3), steps_from_epoch=start)
        else:
            start = chance.choice([epoch for epoch in saved if epoch < crash - 2] or [-1]) + 1
            head = last if finished else chance.randrange(start + 1, crash)
            trainer.train(range(start, head), stop_midway=midway and not finished)
        events = [p.time for p in trainer.points] + [f.saved_at for f in trainer.files.values()]
        if max(events) < resumed_at:  # it has left no trace yet, so it is the run that crashed
            head = last
    logged = {point.value for point in trainer.points}
    files = [
        replace(
            file,
            score=file.score if file.score in logged else None,
            abandoned=loop.ending == "resumed" and trainer.written[name] >= head,
        )
        for name, file in sorted(trainer.files.items())
    ]
    ended_at = trainer.now + 0.1 if finished or loop.ending == "killed" else None
    return Played(trainer.period, files, trainer.points, finished, ended_at)


def seen_with(times, played, seed=0):
    """The same run as a store with such times shows it."""
    chance, period = random.Random(seed), played.period
    end = max(event for event in (played.points[-1].time, *(f.saved_at for f in played.files)))
    skew = {
        "whole seconds": chance.uniform(-0.5, 0.5),
        "skewed": chance.uniform(-10, 10) * period,
        "an epoch off": chance.choice((-1.2, 1.2)) * period,
    }.get(times, 0)
    by_name = sorted(played.files, key=lambda file: str(file.step))

    def stamp(file):
        if times == "absent":
            return None
        if times == "uploaded at the end":
            return end + 0.05 * period * (1 + by_name.index(file))
        return file.saved_at if times == "exact" else float(math.floor(file.saved_at + skew))

    files = [replace(file, saved_at=stamp(file)) for file in played.files]
    ended_at = played.ended_at
    if ended_at and times == "uploaded at the end":
        ended_at = max(file.saved_at for file in files) + 0.1
    return replace(played, files=files, ended_at=ended_at)


def can_be_ranked(played):
    return sum(file.score is not None for file in played.files) >= 2


def judge_scores(played):
    """Whether the scores come out "right", "refused" or "wrong". One wrong score is enough."""
    evidence = played.evidence()
    branch = abandoned_branch(evidence, "loss", by_age=False, ranked=True)
    if branch and not branch.certain:
        return "refused"
    chosen = choose_rule(evidence)
    if chosen is None or unexplained_restart(chosen.rule.steps, evidence):
        return "refused"
    steps = ["no step" if step is None else step for step in chosen.rule.steps]
    given = zip(played.files, read_scores(steps, evidence, "loss"), strict=True)
    kept = list(given)[: branch.start if branch else None]
    scored = [(file, score) for file, score in kept if not isinstance(score, str)]
    if any(score != file.score for file, score in scored):
        return "wrong"
    return "right" if len(scored) >= 2 else "refused"


def judge_newest(played):
    """The same for the checkpoints that `last` may take: none is abandoned, and none is lost."""
    evidence = played.evidence()
    branch = abandoned_branch(evidence, "loss", by_age=True, ranked=False)
    if branch and not branch.certain:
        return "refused"
    kept = played.files[: branch.start] if branch else played.files
    return "wrong" if any(file.abandoned for file in kept) else "right"
