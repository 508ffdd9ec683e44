"""Writing a model as a pt2 program."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from avgtasks.models.calls import Call
from avgtasks.models.example import Tryout

_TORCHS_OWN_OPERATORS = ("aten", "prims", "higher_order")


def save_program(model: nn.Module, tryout: Tryout, file: Path) -> ExportedProgram:
    """Export a model that is on the CPU, with each dimension dynamic that it takes in any size."""
    call = tryout.for_export.copied_to()
    shapes = ShapesCollection()
    for at, tensor in enumerate(call.tensors()):
        axes = [axis for axis in range(tensor.dim()) if (at, axis) in tryout.variable]
        shapes[tensor] = dict.fromkeys(axes, Dim.AUTO)
    dynamic = shapes.dynamic_shapes(model, call.args, call.kwargs)
    program = torch.export.export(model, call.args, call.kwargs, dynamic_shapes=dynamic)
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, file)
    return program


def size_check(program: ExportedProgram) -> Callable[[Call], bool]:
    """A test of whether a call's sizes meet the conditions that tracing has put on them."""
    guards = getattr(program.module(), "_guards_fn", lambda *inputs: None)

    def is_allowed(call: Call) -> bool:
        try:
            guards(*call.leaves())
        except AssertionError:
            return False
        return True

    return is_allowed


def needs_only_torch(program: ExportedProgram) -> bool:
    """Whether the program names no operator, and no class of input or output, from elsewhere."""
    for node in program.graph.nodes:
        if node.op == "call_function":
            namespace = getattr(node.target, "namespace", None)
            if namespace is not None and namespace not in _TORCHS_OWN_OPERATORS:
                return False
    pending = [program.call_spec.in_spec, program.call_spec.out_spec]
    while pending:
        spec = pending.pop()
        if spec.type not in (None, tuple, list, dict):
            return False
        pending += spec.children() if hasattr(spec, "children") else spec.children_specs
    return True
