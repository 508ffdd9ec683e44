"""Letting an evaluator use the factory's model while a stored model is what is being scored.

An exported graph has none of a model's methods, attributes, layers or train mode, which an
evaluator may need. So the evaluator is given the factory's model, and its `forward` is intercepted:
a `ShadowRun` checks the stored model against it, and a `ForwardRedirect` runs the stored model in
its place.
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
from avgtasks.models.running import reseeded, restoring_rng_state
from avgtasks.models.torch_private import has_forward_hooks

# How many calls are compared whatever their shapes, and how many are kept to compare afterwards.
_FIRST_CALLS = 16


class NotEquivalentError(InputError):
    """A stored model does not do all that the recipe's model does.

    The message is a clause, which the caller puts into a notice or an error.
    """

    # The evaluator's call that showed it, if one did.
    call: Call | None = None


class ForwardInterceptor(ABC):
    """Handles the calls of a model's `forward`, and notices when its layers are run around it."""

    def __init__(self, model: nn.Module, stored: nn.Module) -> None:
        self._model, self._stored = model, stored
        self._layers = {id(layer) for layer in model.modules() if layer is not model}
        self._is_in_forward = False
        self._failure: NotEquivalentError | None = None

    @contextmanager
    def in_effect(self) -> Iterator[None]:
        """Intercept the model's calls. The caller must be inside `UserCode.active`."""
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
    def _handle_call(self, forward: Any, call: Call) -> Any:
        """Return the output that the evaluator gets for a call of the model."""

    @abstractmethod
    def _on_bypass(self, call: Call) -> None:
        """React to the evaluator calling one of the model's layers itself."""

    def _on_forward(self, forward: Any, call: Call) -> Any:
        if self._is_in_forward:
            return call.on(forward)
        self._is_in_forward = True
        try:
            return self._handle_call(forward, call)
        finally:
            self._is_in_forward = False

    def _on_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_in_forward and self._is_bypass(module):
            self._on_bypass(Call(args, {}))

    def _is_bypass(self, module: nn.Module) -> bool:
        return id(module) in self._layers

    def _is_in_train_mode(self) -> bool:
        return any(layer.training for layer in self._model.modules())

    def _fail(self, clause: str, call: Call | None = None) -> NotEquivalentError:
        """Return the error to raise. The first is remembered, in case the evaluator catches it."""
        if self._failure is None:
            self._failure = NotEquivalentError(clause)
            self._failure.call = call
        return self._failure


class ShadowRun(ForwardInterceptor):
    """Runs the stored model beside the factory's, and fails if their outputs differ.

    The evaluator gets the output of the factory's model. A new export (`is_new`) must be able to do
    all that the evaluator asks. It was made from this very code, so only the first calls and each
    new shape are compared. Any other stored model is compared on every call that it takes.
    """

    def __init__(
        self, model: nn.Module, stored: nn.Module, device: torch.device, *, is_new: bool
    ) -> None:
        super().__init__(model, stored)
        self._device, self._is_new = device, is_new
        self._shape_keys: set[str] = set()
        self._for_later: list[Call] = []
        # How many calls matched, were rejected by the stored model, or could not be compared.
        self.matched = self.rejected = self.not_comparable = 0

    def compare_afterwards(self, examples: Sequence[Call]) -> None:
        """Compare the models on examples, and on the calls that were kept for later."""
        self._model.eval()
        for call in (*self._for_later, *examples):
            with reseeded(self._device):
                stored_output = run_call(self._stored, call, self._device)
            if not isinstance(stored_output, FailedCall):
                with reseeded(self._device):
                    self._require_match(
                        run_call(self._model, call, self._device), stored_output, call
                    )

    def _handle_call(self, forward: Any, call: Call) -> Any:
        if self._is_in_train_mode():
            self._cannot_compare("the evaluator puts the model in train mode", call)
        elif not call.is_plain():
            self._cannot_compare("the evaluator passes more than plain tensors", call)
        elif self._should_compare(call):
            return self._run_both(forward, call)
        return call.on(forward)

    def _should_compare(self, call: Call) -> bool:
        if not self._is_new or self.matched < _FIRST_CALLS:
            return True
        return call.shape_key() not in self._shape_keys

    def _run_both(self, forward: Any, call: Call) -> Any:
        self._shape_keys.add(call.shape_key())
        with restoring_rng_state(self._device):
            stored_output = run_call(self._stored, call, None)
        output = call.on(forward)  # a call that is simply wrong fails here
        if not isinstance(stored_output, FailedCall):
            self._require_match(sample_output(output), stored_output, call)
        elif self._is_new:
            raise self._fail(
                f"it rejects a call of the evaluator's, with {stored_output.error}", call
            )
        else:
            self.rejected += 1
        return output

    def _on_bypass(self, call: Call) -> None:
        # The call is kept, since what a method such as `encode` gives the first layer is often
        # what `forward` takes.
        self._cannot_compare("the evaluator runs the model's layers outside its forward", call)

    def _cannot_compare(self, clause: str, call: Call) -> None:
        if self._is_new:
            raise self._fail(clause)
        self.not_comparable += 1
        if len(self._for_later) < _FIRST_CALLS and call.is_plain():
            self._for_later.append(call.copied_to())

    def _require_match(self, expected: Any, stored_output: Any, call: Call) -> None:
        if not outputs_match(expected, stored_output, EXPORT_TOLERANCE):
            raise self._fail("its outputs are not those of the factory's model", call)
        self.matched += 1


class ForwardRedirect(ForwardInterceptor):
    """Runs the stored model in place of the factory's `forward`.

    This is for a factory's model that computes something else. It only lends the evaluator its
    methods and attributes, so any other use of its layers is a failure.
    """

    redirected = 0

    def _handle_call(self, forward: Any, call: Call) -> Any:
        if has_forward_hooks(self._model):
            raise self._fail("the model has hooks of its own, which would run twice")
        if self._is_in_train_mode():
            raise self._fail("the evaluator puts the model in train mode")
        self.redirected += 1
        return call.on(self._stored)

    def _is_bypass(self, module: nn.Module) -> bool:
        may_be_a_copy = module is not self._model and type(module) is type(self._model)
        return may_be_a_copy or super()._is_bypass(module)

    def _on_bypass(self, call: Call) -> None:
        raise self._fail("the evaluator runs the model's layers outside its forward")
