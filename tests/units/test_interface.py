"""Which changes of an interface break a client. MLflow's own enforcement is the reference."""

import itertools

import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.models.utils import _enforce_schema
from mlflow.types import ColSpec, ParamSpec, Schema, TensorSpec

from avgtasks.tracking.flavors.interface import Interface, changes_between


def tensor(shape, dtype="float32", name=None):
    return TensorSpec(np.dtype(dtype), shape, name)


INPUTS = [
    [tensor((-1, 6))],
    [tensor((-1, 7))],
    [tensor((-1, -1))],
    [tensor((4, 6))],
    [tensor((-1, 6, 1))],
    [tensor((-1, 6), "int64")],
    [tensor((-1, 6), name="ids")],
    [tensor((-1, 6), name="ids"), tensor((-1, 6), name="mask")],
    [ColSpec("float", "a"), ColSpec("float", "b")],
    [ColSpec("float", "b"), ColSpec("float", "a")],
    [ColSpec("double", "a"), ColSpec("float", "b")],
    [ColSpec("string", "a"), ColSpec("float", "b")],
    [ColSpec("float", "a"), ColSpec("float", "b", required=False)],
    [ColSpec("float", "a"), ColSpec("float", "b"), ColSpec("float", "c")],
    [ColSpec("float"), ColSpec("float")],
]


def breaks(old, new):
    changes = changes_between(Interface("loader", **old), Interface("loader", **new))
    return any(change.breaks for change in changes)


def smallest_request(specs):
    if isinstance(specs[0], TensorSpec):
        arrays = {s.name: np.ones([9 if n < 0 else n for n in s.shape], s.type) for s in specs}
        return arrays.get(None, arrays)
    values = {"float": np.float32(1), "double": np.float64(1), "string": "text"}
    return pd.DataFrame(
        {s.name or at: [values[s.type.name]] for at, s in enumerate(specs) if s.required}
    )


def test_no_request_that_mlflow_would_refuse_is_let_through():
    passed = [
        (old, new)
        for old, new in itertools.permutations(INPUTS, 2)
        if not breaks({"inputs": old}, {"inputs": new})
    ]
    for old, new in passed:
        _enforce_schema(smallest_request(old), Schema(new))
    assert len(passed) == 15
    with pytest.raises(MlflowException):
        _enforce_schema(smallest_request(INPUTS[0]), Schema(INPUTS[1]))


TOP_K, LABEL = ParamSpec("top_k", "long", 1), ColSpec("string", "label")


@pytest.mark.parametrize(
    ("part", "old", "new", "expected"),
    [
        ("inputs", [], INPUTS[0], True),
        ("inputs", INPUTS[0], [], True),
        ("outputs", [tensor((-1, 3))], [tensor((-1, 4))], True),
        ("outputs", [tensor((-1, 8, 3))], [tensor((-1, -1, 3))], False),
        ("outputs", [LABEL], [tensor((-1, 3))], True),
        ("outputs", [LABEL], [ColSpec("double", "score"), LABEL], False),
        ("outputs", [LABEL], [ColSpec("long", "label")], True),
        ("outputs", [], [LABEL], False),
        ("params", [], [TOP_K], False),
        ("params", [TOP_K], [], True),
        ("params", [TOP_K], [ParamSpec("top_k", "long", 3)], True),
        ("task", "llm/v1/chat", "text-generation", True),
        ("prompt_template", "Q: {prompt}", None, True),
        ("model_config", {"stop": ["a"]}, {"stop": ["a"], "batch_size": 2}, False),
        ("model_config", {"top_k": 3}, {}, True),
        ("labels", ["no", "yes"], ["yes", "no"], True),
    ],
)
def test_answers_keep_their_form(part, old, new, expected):
    assert breaks({part: old}, {part: new}) == expected


def test_a_served_model_must_stay_served():
    assert [change.breaks for change in changes_between(Interface("loader"), Interface())] == [True]
    assert [c.breaks for c in changes_between(Interface(), Interface("loader"))] == [False]
