from pathlib import Path

import pytest
import torch

from avgtasks.models.calls import Call
from avgtasks.models.dynamic_shapes import probe_larger_sizes, probe_shapes
from avgtasks.models.pt2_programs import save_program, size_check
from avgtasks.models.user_code import UserCode


@pytest.mark.parametrize(
    ("forward", "shape"),
    [
        (lambda x: x.tanh().mean(2), None),
        (lambda x: x if x.shape[2] % 2 else -x, (4, 3, 17)),
        (lambda x: x if x.shape[2] <= 100 else x[:, :, -100:], (4, 3, 129)),
        (lambda x: torch.cat([part.tanh() for part in x.split(64)]), (65, 3, 16)),
        (lambda x: x + torch.ones(100)[: x.shape[2]], None),
    ],
)
def test_sizes_that_only_the_graph_rejects_are_found(forward, shape):
    model = type("Net", (torch.nn.Module,), {"forward": lambda self, x: forward(x)})()
    code = UserCode(Path.cwd())
    probe = probe_shapes(code, model, Call((torch.ones(2, 3, 16),), {}))
    known = len(probe.calls)
    probe_larger_sizes(
        code, model, probe, size_check(save_program(model, probe, Path("model.pt2")))
    )
    assert [call.args[0].shape for call in probe.calls[known:]] == ([shape] if shape else [])
