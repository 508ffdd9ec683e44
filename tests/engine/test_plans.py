import dataclasses

import pytest
import torch

from avgtasks.engine import outputs
from avgtasks.engine.loop import Pass
from avgtasks.engine.plan import validate
from avgtasks.engine.states import as_checkpoint
from avgtasks.settings.options import Options


def plan_of(states, weights=None):
    checkpoints = [as_checkpoint(state, f"input {i}") for i, state in enumerate(states)]
    return validate(checkpoints, Options(), weights)


def test_each_job_is_computed_with_its_own_coefficients():
    states = [dict.fromkeys("ab", torch.tensor([value])) for value in (0.0, 4.0)]
    plan = plan_of(states, [1, 3])
    plan.entries["b"] = dataclasses.replace(plan.entries["b"], coefficients=(1.0, 1.0))
    result = outputs.in_memory(plan)
    assert (result["a"].item(), result["b"].item()) == (3, 2)


@pytest.mark.parametrize(
    ("state", "kind"),
    [
        ({"w": torch.ones(2), "steps": torch.tensor(3)}, "safetensors"),
        ({"w": torch.ones(2), "_extra_state": torch.ones(1)}, "safetensors"),
        ({"w": torch.ones(2), "_extra_state": {"mode": "fast"}}, "bare torch"),
        ({"w": torch.ones(2, dtype=torch.complex128)}, "bare torch"),
        ({"w": torch.ones(2).to(torch.float8_e4m3fnuz)}, "bare torch"),
    ],
)
def test_the_bare_kind_can_be_written(state, kind, tmp_path):
    plan = plan_of([state])
    assert outputs.bare_kind(plan) == kind
    outputs.write(plan, tmp_path / "out", kind, Pass())


@pytest.mark.parametrize("weights", [[1], [1, 2, 3], [0, 0]])
def test_weights_that_do_not_fit_the_inputs(weights):
    with pytest.raises(ValueError, match="cannot have the weights"):
        plan_of([{"w": torch.ones(2)}] * 2, weights)
