"""Today's model as the evaluator knows it, with a stored model run beside it.

An exported graph has none of a model's methods, attributes, layers or train mode. So the evaluator
gets today's model with the same weights, and the stored one has to give the same outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from avgtasks.errors import InputError
from avgtasks.models.calls import Call, intercepted
from avgtasks.models.output_diff import (
    EXPORT_TOLERANCE,
    FailedCall,
    outputs_match,
    run_call,
    sample_output,
)
from avgtasks.models.running import reseeded, same_random_numbers

_FIRST_CALLS = 16


class NotEquivalentError(InputError):
    """A stored model cannot stand for today's in an evaluation. The message is a clause."""

    # The evaluator's call that showed it, if one did.
    call: Call | None = None


class ForwardInterceptor(ABC):
    """Gets the calls of a model's `forward`, and learns of its layers being run from elsewhere."""

    def __init__(self, model: nn.Module, stored: nn.Module) -> None:
        self._model, self._stored = model, stored
        self._layers = {id(layer) for layer in model.modules() if layer is not model}
        self._is_inside = False
        self._failure: NotEquivalentError | None = None

    @contextmanager
    def in_effect(self) -> Iterator[None]:
        """Follow an evaluation. The caller holds the lock of the recipe's code."""
        with ExitStack() as stack:
            stack.enter_context(intercepted(self._model, self._on_forward))
            stack.callback(register_module_forward_pre_hook(self._on_module).remove)
            try:
                yield
            except InputError:
                if not self._failure:
                    raise
        if self._failure:  # also where the evaluator has caught it
            raise self._failure

    @abstractmethod
    def _answer(self, forward: Any, call: Call) -> Any:
        """What the evaluator gets for a call of the model."""

    @abstractmethod
    def _note_bypass(self, call: Call) -> None:
        """The evaluator has itself called a layer, or another model of the same class."""

    def _on_forward(self, forward: Any, call: Call) -> Any:
        if self._is_inside:
            return call.on(forward)
        self._is_inside = True
        try:
            return self._answer(forward, call)
        finally:
            self._is_inside = False

    def _on_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_inside and self._is_bypass(module):
            self._note_bypass(Call(args, {}))

    def _is_bypass(self, module: nn.Module) -> bool:
        return id(module) in self._layers

    def _is_in_train_mode(self) -> bool:
        return any(layer.training for layer in self._model.modules())

    def _fail(self, clause: str, call: Call | None = None) -> NotEquivalentError:
        if self._failure is None:
            self._failure = NotEquivalentError(clause)
            self._failure.call = call
        return self._failure


class ShadowRun(ForwardInterceptor):
    """Today's model answers, and the stored one is held to that.

    A new export must be able to do all that the evaluator asks. Being made from this very code, it
    is compared on the first calls and on each further shape. Any other is compared on every call
    that it can take.
    """

    def __init__(
        self, model: nn.Module, stored: nn.Module, device: torch.device, *, is_new: bool
    ) -> None:
        super().__init__(model, stored)
        self._device, self._is_new = device, is_new
        self._kinds: set[str] = set()
        self._for_later: list[Call] = []
        # Numbers of calls.
        self.agreed = self.rejected = self.not_comparable = 0

    def compare_afterwards(self, examples: Sequence[Call]) -> None:
        """Make up for the calls that could not be compared as they came."""
        self._model.eval()
        for call in (*self._for_later, *examples):
            with reseeded(self._device):
                theirs = run_call(self._stored, call, self._device)
            if not isinstance(theirs, FailedCall):
                with reseeded(self._device):
                    self._hold_to(run_call(self._model, call, self._device), theirs, call)

    def _answer(self, forward: Any, call: Call) -> Any:
        if self._is_in_train_mode():
            self._cannot_compare("the evaluator puts the model in train mode", call)
        elif not call.is_plain():
            self._cannot_compare("the evaluator passes more than plain tensors", call)
        elif not self._is_new or self.agreed < _FIRST_CALLS or call.kind() not in self._kinds:
            return self._compared(forward, call)
        return call.on(forward)

    def _compared(self, forward: Any, call: Call) -> Any:
        self._kinds.add(call.kind())
        with same_random_numbers(self._device):
            theirs = run_call(self._stored, call, None)
        output = call.on(forward)  # a call that is simply wrong fails here
        if not isinstance(theirs, FailedCall):
            self._hold_to(sample_output(output), theirs, call)
        elif self._is_new:
            raise self._fail(f"it rejects a call of the evaluator's, with {theirs.error}", call)
        else:
            self.rejected += 1
        return output

    def _note_bypass(self, call: Call) -> None:
        # What `encode` gives the first layer is often what `forward` takes.
        self._cannot_compare("the evaluator runs the model's layers outside its forward", call)

    def _cannot_compare(self, clause: str, call: Call) -> None:
        if self._is_new:
            raise self._fail(clause)
        self.not_comparable += 1
        if len(self._for_later) < _FIRST_CALLS and call.is_plain():
            self._for_later.append(call.copied_to())

    def _hold_to(self, ours: Any, theirs: Any, call: Call) -> None:
        if not outputs_match(ours, theirs, EXPORT_TOLERANCE):
            raise self._fail("its outputs are not those of the factory's model", call)
        self.agreed += 1


class ForwardRedirect(ForwardInterceptor):
    """The stored model answers. Today's differs, so it lends its methods and computes nothing."""

    answered = 0

    def _answer(self, forward: Any, call: Call) -> Any:
        if self._model._forward_hooks or self._model._forward_pre_hooks:
            raise self._fail("the model has hooks of its own, which would run twice")
        if self._is_in_train_mode():
            raise self._fail("the evaluator puts the model in train mode")
        self.answered += 1
        return call.on(self._stored)

    def _is_bypass(self, module: nn.Module) -> bool:
        may_be_a_copy = module is not self._model and type(module) is type(self._model)
        return may_be_a_copy or super()._is_bypass(module)

    def _note_bypass(self, call: Call) -> None:
        raise self._fail("the evaluator runs the model's layers outside its forward")
