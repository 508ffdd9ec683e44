"""Which checkpoints to take and how to combine them, whether flags, keywords or a recipe said so.

The rules among these settings are checked here, once. Messages name a setting by the word that its
flag, its keyword and its recipe key share.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, get_args

from avgtasks.errors import InputError, listing
from avgtasks.settings.evaluation import USUAL_BUDGET, Constraint, Mode, SearchMethod, required_mode
from avgtasks.settings.merge import PLAIN, Layer, Merge
from avgtasks.settings.options import Options, Weighting, lower_case, parse_steps, parse_weights


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Which checkpoints to take. docs/recipe.md explains these as the keys of `select`."""

    steps: str | None = None
    every: int | None = None
    per_run: int | None = None
    best: int | None = None
    last: int | None = None
    # The logged metric to rank by.
    metric: str | None = None
    mode: Mode | None = None
    # The step of a checkpoint's logged score, less the number in its name.
    step_offset: int | None = None
    # Rank by the evaluator instead.
    rescore: bool = False

    def __post_init__(self) -> None:
        for name in ("every", "per_run", "best", "last"):
            check_positive(name, getattr(self, name))
        if self.steps is not None:
            parse_steps(self.steps)
        if self.best and self.last:
            raise InputError("Give best or last, not both.")
        has_logged_settings = self.mode or self.step_offset is not None
        if self.rescore and (self.metric or has_logged_settings):
            raise InputError(
                "rescore ranks by evaluate.metric; remove metric, mode and step_offset."
            )
        if self.metric:
            required_mode(self.metric, self.mode)
        elif not self.rescore and (self.best or has_logged_settings):
            raise InputError("Name the logged metric to rank by, or set rescore: true.")

    @property
    def saves_needed(self) -> int:
        """How many saves in a row a training must have, for these rules to be met."""
        return ((self.last or self.best or 1) - 1) * (self.every or 1) + 1

    @property
    def direction(self) -> Mode | None:
        """Whether the logged metric should be low or high. None without a metric."""
        return required_mode(self.metric, self.mode) if self.metric else None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that decides an average, apart from its inputs and its evaluator."""

    rules: Rules = field(default_factory=Rules)
    weighting: Weighting = "uniform"
    options: Options = field(default_factory=Options)
    # The path or URI of a merge's base.
    base: str | None = None
    merge: Merge = PLAIN
    # A search tries other methods only if the user has named none.
    is_method_given: bool = False
    search: SearchMethod = "none"
    budget: int = USUAL_BUDGET
    # The function whose batches refresh BatchNorm.
    refresh_batchnorm: str | None = None
    # The evaluator's score that counts, and whether it should be low or high.
    metric: str | None = None
    mode: Mode | None = None
    # What a search's winner must keep to, if any candidate does.
    constraints: tuple[Constraint, ...] = ()

    @classmethod
    def of(
        cls,
        *,
        weights: str | Sequence[float],
        options: Options,
        base: str | None,
        method: str | None,
        scale: float | None,
        density: float | None,
        seed: int | None,
        layers: tuple[Layer, ...],
        search: SearchMethod,
        budget: int,
    ) -> Self:
        """Make settings of the values of a recipe's `average` section, or of their flags."""
        search = lower_case(search)
        return cls(
            weighting=parse_weights(weights),
            options=options,
            base=base,
            merge=Merge.of(lower_case(method), scale, density, seed, layers, search=search),
            is_method_given=bool(method),
            search=search,
            budget=budget,
        )

    def __post_init__(self) -> None:
        if self.search not in get_args(SearchMethod):
            raise InputError(f"search is {self.search!r}; use {listing(get_args(SearchMethod))}.")
        if self.mode not in (None, *get_args(Mode)):
            raise InputError(f"mode is {self.mode!r}; use min or max.")
        check_positive("budget", self.budget)
        if self.searches and self.weighting != "uniform":
            raise InputError("A search chooses the weights. Remove weights or search.")
        self.merge.check(
            has_base=self.base is not None, weights=self.weighting, searches=self.searches
        )

    def check_evaluator(self, has_evaluator: bool) -> None:
        """Raise if the settings need an evaluator, and there is none."""
        if self.uses_evaluator and not has_evaluator:
            raise InputError(
                "A search, and ranking by fresh scores, need an evaluator. Add one, as in "
                "--evaluate 'python eval.py {path}' --metric loss "
                "(in a recipe, an evaluate section)."
            )

    @property
    def metric_name(self) -> str:
        """The name of the score that counts. A bare number is called "score"."""
        return self.metric or "score"

    @property
    def searches(self) -> bool:
        return self.search != "none"

    @property
    def uses_evaluator(self) -> bool:
        """Whether the evaluator has a say in which checkpoints are mixed."""
        return self.searches or self.rules.rescore

    @property
    def direction(self) -> Mode:
        """Whether the evaluator's score should be low or high."""
        return required_mode(self.metric, self.mode)

    @property
    def weightings(self) -> list[Weighting]:
        """The weights of the whole merge, and then those of each layer that has its own."""
        return [self.weighting, *(layer.weights for layer in self.merge.layers if layer.weights)]

    @property
    def has_explicit_weights(self) -> bool:
        """Whether each checkpoint is given a weight of its own."""
        return any(isinstance(weighting, tuple) for weighting in self.weightings)

    @property
    def takes_the_newest(self) -> bool:
        """Whether the rules choose checkpoints by counting back from the newest."""
        rules = self.rules
        is_ranked = rules.metric or rules.rescore
        return bool(rules.last or rules.every or (rules.per_run and not is_ranked))

    @property
    def needs_order(self) -> bool:
        """Whether the result depends on which checkpoint is newer than which."""
        weighs_by_age = any(isinstance(each, str) and each != "uniform" for each in self.weightings)
        return self.takes_the_newest or weighs_by_age or self.search == "window"

    @property
    def needs_steps(self) -> bool:
        """Whether the result depends on the checkpoints' order or on their steps."""
        return self.needs_order or self.rules.steps is not None or bool(self.rules.metric)


def check_positive(name: str, value: float | None) -> None:
    """Raise if a setting is given, and is not a finite number above zero."""
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{name} is {value}; give a number above 0.")
