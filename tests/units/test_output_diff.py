import dataclasses

import pytest
import torch

from avgtasks.models.calls import recording_first_call
from avgtasks.models.output_diff import EXPORT_TOLERANCE, outputs_match, sample_output

X = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0))
MASKED = X.masked_fill(X > 1, -1e9)
ONE_COLUMN = X.index_fill(1, torch.tensor([1]), 0)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


@pytest.mark.parametrize(
    ("ours", "theirs", "same"),
    [
        (X, X * (1 + 1e-6), True),
        (X.log(), X.log(), True),
        (X, X * 1.01, False),
        (X * 1e-8, X * 2e-8, False),
        (MASKED, MASKED + 0.1, False),
        (X, ONE_COLUMN, False),
        (X, X.double(), False),
        (X, X.view(1024, 64), False),
        (X.argmax(1), X.argmax(1) + 1, False),
        ({"a": X, "b": -X}, {"b": -X, "a": X}, True),
        ({"a": X}, {"a": X, "b": X}, False),
        (Output(X), Output(-X), False),
    ],
)
def test_outputs_agree_only_up_to_rounding(ours, theirs, same):
    assert outputs_match(sample_output(ours), sample_output(theirs), EXPORT_TOLERANCE) == same


def test_only_the_first_call_is_recorded_and_no_hook_stays():
    calls, model = [], torch.nn.ReLU(inplace=True)
    with recording_first_call(model, calls):
        for rows in (3, 8):
            model(-torch.ones(rows))
        torch.jit.script(model)
    assert [call.args[0].tolist() for call in calls] == [[-1] * 3]
