import dataclasses

import pytest
import torch

from avgtasks.models.calls import CallRecorder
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


def test_a_recording_is_bounded_and_has_a_shape_that_comes_late():
    recorder, model = CallRecorder(), torch.nn.ReLU(inplace=True)
    with recorder.watching(model):
        for rows in [8] * 2000 + [3]:
            model(-torch.ones(rows))
    assert len(recorder.calls) < 300
    assert recorder.calls[-1].args[0].tolist() == [-1] * 3
    assert "forward" not in vars(model)
