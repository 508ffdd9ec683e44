from pathlib import Path

import numpy as np
import pytest
import torch
from mlflow.utils.validation import _validate_metric_name
from support import project
from torch.optim.swa_utils import update_bn

from avgtasks import InputError
from avgtasks.models.batchnorm import refresh
from avgtasks.models.score import Evaluator, legal_key
from avgtasks.models.user_code import UserCode

CPU = torch.device("cpu")


def scores_of(result, metric="loss"):
    model = torch.nn.Module()
    model.forward = result if callable(result) else lambda: result
    return Evaluator(UserCode(Path.cwd()), "operator:call", {}, metric, CPU)(model, "the average")


def test_nested_results_are_flattened_into_legal_keys():
    result = {
        "loss": torch.tensor([0.5]),
        "top": {"acc@1": np.float32(1), "by": [2, torch.ones(2)]},
        "note": "text",
    }
    assert scores_of(result).metrics == {
        "loss": 0.5,
        "top/acc_at_1": 1,
        "top/by/0": 2,
        "top/by/1/0": 1,
        "top/by/1/1": 1,
    }
    assert scores_of(torch.tensor(3, dtype=torch.bfloat16)).metrics == {"loss": 3}


@pytest.mark.parametrize("name", ["../up", "/root", "a//b/", "f1 (macro)", ".", "a/./b", "", "é%"])
def test_mlflow_accepts_every_key(name):
    _validate_metric_name(key := legal_key(name))
    assert legal_key(key) == key


def test_batches_are_averaged_by_their_size():
    assert scores_of(iter([({"loss": 1.0}, 3), ({"loss": 5.0}, 1)])).metrics == {"loss": 2}
    assert scores_of(iter([1.0, 5.0])).metrics == {"loss": 3}
    scores = scores_of(iter([{"per_example": [1, 1, 1]}, {"per_example": torch.tensor([5.0])}]))
    assert (scores.metrics, scores.per_example.tolist()) == ({"loss": 2}, [1, 1, 1, 5])


def test_failures_name_the_function_and_the_candidate():
    with pytest.raises(InputError, match="operator:call, given the average, raised ZeroDivision"):
        scores_of(lambda: 1 / 0)
    with pytest.raises(InputError, match=r"given the average, returned no 'loss'.*mean 'los'"):
        scores_of({"los": 1})


def test_every_candidate_sees_the_same_random_numbers_and_the_callers_are_untouched():
    def noisy():
        return torch.rand(1) + np.random.rand()

    before = torch.get_rng_state()
    assert scores_of(noisy) == scores_of(noisy)
    assert torch.equal(before, torch.get_rng_state())


def tensors():
    return project.inputs().split(50)


def pairs():
    return [(x, torch.zeros(len(x))) for x in tensors()]


def dicts():
    return [{"x": x, "label": 0} for x in tensors()]


def named_otherwise():
    return [{"image": x, "label": 0} for x in tensors()]


@pytest.mark.parametrize("batches", [tensors, pairs, dicts, named_otherwise])
def test_a_refresh_equals_torchs_and_touches_nothing_else(batches, monkeypatch):
    monkeypatch.setattr(project, "given", batches, raising=False)
    model, expected = project.build(), project.build()
    update_bn(tensors(), expected)
    expected.norm.num_batches_tracked.zero_()
    changed = refresh(model, UserCode(Path.cwd()), "support.project:given", CPU)
    assert changed == {"norm.running_mean", "norm.running_var"}
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert (model.norm.training, model.norm.momentum) == (False, 0.1)


def test_dropout_stays_off_and_a_short_batch_counts_for_less():
    model = torch.nn.Sequential(torch.nn.Dropout(0.9), torch.nn.BatchNorm1d(6)).eval()
    refresh(model, UserCode(Path.cwd()), "support.project:batches", CPU)
    torch.testing.assert_close(model[1].running_mean, project.inputs(3).mean(0))


@pytest.mark.parametrize(
    ("result", "examples"),
    [
        (0.5, None),
        ({"per_example": [1.0, 2.0, 3.0]}, 3),
        ({"loss": 0.5, "examples": 40}, 40),
        (lambda: iter([(0.5, 8), (0.25, 3)]), 11),
        (lambda: iter([0.5, 0.25]), None),
    ],
)
def test_the_number_of_examples_is_known_only_if_the_evaluator_gives_it(result, examples):
    assert scores_of(result).examples == examples
