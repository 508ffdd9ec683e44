"""The options that let an evaluator choose, checked before any checkpoint is read."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from avgtasks.errors import InputError, listing
from avgtasks.settings.evaluation import Mode, SearchMethod, usual_mode
from avgtasks.settings.options import Weighting


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The options that let an evaluator choose. `avgtasks.average` explains them."""

    evaluate: str | Callable[[Path], Any] | None
    search: SearchMethod
    best: int | None
    metric: str | None
    mode: Mode | None
    budget: int | None
    timeout: float | None

    @property
    def is_wanted(self) -> bool:
        return self.search != "none" or self.best is not None

    @property
    def direction(self) -> Mode:
        if mode := self.mode or usual_mode(self.metric or ""):
            return mode
        what = repr(self.metric) if self.metric else "the score"
        raise InputError(f"Say whether {what} should be low or high, with --mode min or max.")

    def check_count(self, count: int) -> None:
        if (self.best or 0) > count:
            raise InputError(
                f"The best {self.best} checkpoints were asked for, but there are only {count} "
                "distinct ones. Ask for fewer."
            )

    def check(self, weighting: Weighting, last: int | None) -> None:
        """Raise if the options do not go together, or the command cannot start."""
        if self.search not in get_args(SearchMethod):
            raise InputError(f"search is {self.search!r}; use {listing(get_args(SearchMethod))}.")
        if self.mode not in (None, *get_args(Mode)):
            raise InputError(f"mode is {self.mode!r}; use min or max.")
        for name in ("best", "budget", "timeout"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} is {value}; give a number above 0.")
        if self.budget and self.search == "none":
            raise InputError("--budget is for a search. Add --search auto, or remove it.")
        if not self.is_wanted:
            for name in ("evaluate", "metric", "mode", "timeout"):
                if getattr(self, name) is not None:
                    raise InputError(f"--{name} needs --search or --best. Add one, or remove it.")
            return
        if not self.evaluate:
            raise InputError(
                "--search and --best need an evaluator. Add one, as in "
                "--evaluate 'python eval.py {path}' --metric loss."
            )
        if self.search != "none" and weighting != "uniform":
            raise InputError("A search chooses the weights. Remove --weights or --search.")
        if self.best and last:
            raise InputError("Give --best or --last, not both. --steps narrows what is scored.")
        if isinstance(self.evaluate, str):
            from avgtasks.evaluators.command import check_command

            check_command(Path.cwd(), self.evaluate)
        elif self.timeout:
            raise InputError("timeout is for a command. Remove it.")
        _ = self.direction
