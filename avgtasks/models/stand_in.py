"""Today's model, with a stored model answering for its `forward`.

An evaluator may call a model's own methods, which an exported graph does not have. It gets today's
model for those, while every answer of `forward` is the stored model's.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from avgtasks.errors import InputError
from avgtasks.models.answers import AS_EXPORTED, agree, first_line, sampled
from avgtasks.models.calls import Call, intercepted
from avgtasks.models.running import same_random_numbers

_FIRST_CALLS_COMPARED = 16
_KINDS_COMPARED = 64


class NotFollowedError(InputError):
    """A stored model cannot stand for today's in an evaluation. The message is a clause."""

    # The evaluator's call that showed it, if one did.
    call: Call | None = None


class StandIn:
    """Lets an evaluator use `model`, and notes all that `stored` did not answer.

    With `compare`, both have the same weights, and are held to the same outputs on a sample of the
    calls. With `tolerant`, today's model may then answer what the stored one cannot.
    """

    def __init__(
        self,
        model: nn.Module,
        stored: nn.Module,
        device: torch.device,
        *,
        compare: bool,
        tolerant: bool,
    ) -> None:
        self._model, self._stored, self._device = model, stored, device
        self._compare, self._tolerant = compare, tolerant
        self._layers = {id(layer) for layer in model.modules() if layer is not model}
        self._hooks_at_first = _count_hooks(model)
        self._kinds: set[str] = set()
        self._is_inside = False
        self._failure: NotFollowedError | None = None
        # The calls of `forward` that the stored model answered, and those that it rejected.
        self.answered = self.rejected = 0
        # The calls of the model's layers from elsewhere than `forward`.
        self.bypassed = 0
        self.agreed = 0

    @contextmanager
    def in_effect(self) -> Iterator[None]:
        """Route the calls. The caller holds the lock of the recipe's code."""
        if self._model._forward_hooks or self._model._forward_pre_hooks:
            raise NotFollowedError("the model has hooks of its own, which would run twice")
        with ExitStack() as stack:
            stack.enter_context(intercepted(self._model, self._answer))
            stack.callback(register_module_forward_pre_hook(self._note_layer).remove)
            try:
                yield
            except InputError:
                if not self._failure:
                    raise
        if self._failure:  # also where the evaluator has caught it
            raise self._failure

    def probe(self, call: Call) -> None:
        """Compare the two on a call that the evaluator did not make, if both take it."""
        accepted, output = self._attempt(self._stored, call.copied_to(self._device))
        if accepted:
            self._hold_to(output, *self._attempt(self._model, call, copy=True), call)

    def _answer(self, forward: Any, call: Call) -> Any:
        if self._is_inside:
            return call.on(forward)
        ours = self._attempt(forward, call, copy=True) if self._wants_comparing(call) else None
        try:
            output = call.on(self._stored)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            return self._instead(forward, call, ours, first_line(error))
        self.answered += 1
        if ours:
            self._hold_to(output, *ours, call)
        return output

    def _instead(
        self, forward: Any, call: Call, ours: tuple[bool, Any] | None, rejection: str
    ) -> Any:
        """Today's answer to a call that the stored model rejects."""
        if self._compare and not (ours and ours[0]):
            with self._inside():
                ours = True, call.on(forward)  # a call that is simply wrong fails here
        if not (ours and self._tolerant):
            raise self._fail(f"it rejects a call of the evaluator's, with {rejection}", call)
        self.rejected += 1
        return ours[1]

    def _wants_comparing(self, call: Call) -> bool:
        if not (self._compare and call.is_plain()):
            return False
        # The evaluator's hooks on the layers fire only in today's model.
        if _count_hooks(self._model) != self._hooks_at_first:
            return True
        is_new = call.kind() not in self._kinds and len(self._kinds) < _KINDS_COMPARED
        if is_new:
            self._kinds.add(call.kind())
        return is_new or self.answered < _FIRST_CALLS_COMPARED

    def _hold_to(self, output: Any, accepted: bool, ours: Any, call: Call) -> None:
        if not (accepted and agree(sampled(ours), sampled(output), AS_EXPORTED)):
            raise self._fail("its outputs are not those of the factory's model", call)
        self.agreed += 1

    def _note_layer(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if self._is_inside or id(layer) not in self._layers:
            return
        if not self._tolerant:
            raise self._fail("the evaluator runs the model's layers outside its forward", None)
        self.bypassed += 1
        # What `encode` gives the first layer is often what `forward` takes.
        call = Call(args, {})
        if self.bypassed <= _FIRST_CALLS_COMPARED and call.is_plain():
            self.probe(call)

    def _attempt(self, function: Any, call: Call, copy: bool = False) -> tuple[bool, Any]:
        """Whether a function takes a call, and its answer. The evaluator sees no trace of it."""
        try:
            with self._inside(), same_random_numbers(self._device), torch.no_grad():
                return True, (call.copied_to(self._device) if copy else call).on(function)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:
            return False, None

    @contextmanager
    def _inside(self) -> Iterator[None]:
        was_inside, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = was_inside

    def _fail(self, clause: str, call: Call | None) -> NotFollowedError:
        if self._failure is None:
            self._failure = NotFollowedError(clause)
            self._failure.call = call
        return self._failure


def _count_hooks(model: nn.Module) -> int:
    layers = [layer for layer in model.modules() if layer is not model]
    return sum(len(layer._forward_hooks) + len(layer._forward_pre_hooks) for layer in layers)
