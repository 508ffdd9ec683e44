"""A description of the evaluator that a recipe names, whatever its kind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from avgtasks.evaluators.command import CommandEvaluator, check_command, command_name
from avgtasks.evaluators.harness import HarnessEvaluator, check_harness, harness_name, task_paths
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models.score import Evaluator
from avgtasks.models.user_code import UserCode
from avgtasks.settings.evaluation import USUAL_TIMEOUT_SECONDS
from avgtasks.utils.lazy import torch


@dataclass(frozen=True)
class Parts:
    """The functions, commands and files that a recipe names, which are copied to workers."""

    functions: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    uses_harness: bool = False
    # The harness's task files, and folders of them.
    task_paths: tuple[str, ...] = ()
    # The globs in the recipe's `files`.
    files: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.functions or self.commands or self.task_paths or self.files)

    def __add__(self, other: Parts) -> Parts:
        return Parts(
            self.functions + other.functions,
            self.commands + other.commands,
            self.uses_harness or other.uses_harness,
            self.task_paths + other.task_paths,
            self.files + other.files,
        )

    def check(self, code: UserCode) -> None:
        """Raise if a function, a program or the harness is missing."""
        code.check()
        for command in self.commands:
            check_command(code.folder, command)
        if self.uses_harness:
            check_harness(code.folder, self.task_paths)

    @classmethod
    def of_functions(cls, *names: str | None) -> Parts:
        return cls(tuple(name for name in names if name))


@dataclass(frozen=True)
class EvaluatorSpec:
    """An evaluator's settings. Exactly one of `function`, `command` and `lm_eval` is set."""

    metric: str
    function: str | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    command: str | None = None
    timeout: float = USUAL_TIMEOUT_SECONDS
    lm_eval: Mapping[str, Any] | None = None

    @property
    def name(self) -> str:
        if self.lm_eval:
            return harness_name(self.lm_eval)
        return command_name(self.command) if self.command else str(self.function)

    @property
    def parts(self) -> Parts:
        if self.lm_eval:
            return Parts(uses_harness=True, task_paths=task_paths(self.lm_eval))
        if self.command:
            return Parts(commands=(self.command,))
        return Parts.of_functions(self.function)

    def for_files(self, code: UserCode) -> CommandEvaluator:
        """Return the evaluator that runs the command on a file."""
        assert self.command
        return CommandEvaluator(code, self.command, self.metric, self.timeout)

    def for_models(
        self, code: UserCode, device: torch.device, described_by: Checkpoint | None
    ) -> Evaluator:
        """Return the evaluator of models. The harness takes its tokenizer from `described_by`."""
        if self.lm_eval:
            return HarnessEvaluator(code, self.lm_eval, self.metric, device, described_by)
        assert self.function
        return Evaluator(code, self.function, self.args, self.metric, device)
