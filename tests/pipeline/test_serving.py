"""Every version answers through MLflow, at any batch size and length."""

import json
import urllib.request

import mlflow.pyfunc
import numpy as np
import pytest
import torch
from support.servers import BIN, Server, free_port
from support.team import MINE

MODULE = """
import collections
Pair = collections.namedtuple("Pair", "logits norm")

class Pooling(nn.Embedding):
    def __init__(self):
        super().__init__(10, 4, dtype=DTYPE)

    def pool(self, ids, mask):
        return (super().forward(ids) * mask[..., None]).sum(1)

    def forward(self, PARAMETERS):
        logits = self.pool(INPUTS)
        return OUTPUT

build = Pooling

def batch(length):
    ids = torch.arange(2 * length).view(2, length) % 10
    return ids, ids % 3 > 0

def example():
    ids, mask = batch(8)
    return EXAMPLE

def score(model):
    for length in (5, 8):
        ids, mask = batch(length)
        model(CALL)
    return 0.0
"""
USUAL = {
    "DTYPE": "torch.float32",
    "PARAMETERS": "ids, mask",
    "INPUTS": "ids, mask",
    "OUTPUT": "{'logits': logits, 'norm': logits.norm(dim=1)}",
    "EXAMPLE": "{'ids': ids, 'mask': mask}",
    "CALL": "ids=ids, mask=mask",
}
BY_POSITION = {"EXAMPLE": "ids, mask, torch.zeros(2)", "CALL": "ids, mask"}
# How each differs from USUAL; its flavor; and the name of the logits in the answer.
KINDS = {
    "keywords": ({}, "pt2", "logits"),
    "positions": (BY_POSITION | {"OUTPUT": "logits, logits.norm(dim=1)"}, "pt2", "output_0"),
    "one dict": (
        {
            "PARAMETERS": "both",
            "INPUTS": "both['ids'], both['mask']",
            "CALL": "dict(ids=ids, mask=mask)",
        },
        "pt2",
        "logits",
    ),
    "bfloat16": ({"DTYPE": "torch.bfloat16", "OUTPUT": "logits"}, "pt2", None),
    "named tuple": ({"OUTPUT": "Pair(logits, logits.norm(dim=1))"}, "pickle", "logits"),
    "optional mask": (
        BY_POSITION
        | {"PARAMETERS": "ids, mask=None", "INPUTS": "ids, ids >= 0 if mask is None else mask"},
        "pt2",
        "logits",
    ),
    "no example": ({}, "pickle", "logits"),
}


def register(team, kind):
    source = MODULE
    for placeholder, text in (USUAL | KINDS[kind][0]).items():
        source = source.replace(placeholder, text)
    state = team.write_model(source).build().state_dict()
    model = {"factory": "mine:build"} if kind == "no example" else MINE["model"]
    team.run(team.log_near(state, 0.01), model=model, evaluate=MINE["evaluate"])


def request_and_answer(team, rows, length):
    ids = np.random.default_rng(rows).integers(10, size=(rows, length))
    mask = ids % 2 == 0
    weight = team.weights(1)["weight"].double().numpy()
    return {"ids": ids, "mask": mask}, (weight[ids] * mask[..., None]).sum(1)


@pytest.mark.parametrize("kind", KINDS)
def test_pyfunc_answers_at_any_size(team, kind):
    register(team, kind)
    _, flavor, name = KINDS[kind]
    served = mlflow.pyfunc.load_model(f"models:/{team.name}/1")
    assert team.version(1).tags["avgtasks.flavor"] == flavor
    signature = served.metadata.signature
    assert [(spec.name, spec.shape) for spec in signature.inputs] == [
        ("ids", (-1, -1)),
        ("mask", (-1, -1)),
    ]
    assert (signature.outputs.inputs[0].name, signature.outputs.inputs[0].shape) == (name, (-1, 4))
    for rows, length in [(1, 1), (3, 12), (50, 3)]:
        request, expected = request_and_answer(team, rows, length)
        answer = served.predict(request)
        tolerance = 0.1 if kind == "bfloat16" else 1e-5
        np.testing.assert_allclose(answer[name] if name else answer, expected, atol=tolerance)


def test_mlflow_models_serve_needs_neither_avgtasks_nor_the_recipes_code(team, tmp_path):
    register(team, "keywords")
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/avgtasks.py").write_text("raise ImportError('not on this server')")
    port = free_port()
    command = [BIN / "mlflow", "models", "serve", "-m", f"models:/{team.name}/1"]
    options = ["--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    server = Server([*command, *options], tmp_path / "server", PYTHONPATH=str(tmp_path / "hidden"))
    server.url = f"http://127.0.0.1:{port}"
    inputs, expected = request_and_answer(team, 3, 12)
    body = json.dumps({"inputs": {name: array.tolist() for name, array in inputs.items()}})
    request = urllib.request.Request(
        f"{server.url}/invocations", body.encode(), {"Content-Type": "application/json"}
    )
    with server, urllib.request.urlopen(request) as reply:
        np.testing.assert_allclose(json.load(reply)["predictions"]["logits"], expected, atol=1e-5)


def test_a_model_that_takes_text_says_that_it_cannot_be_served(team):
    team.write_model("""
        class build(nn.Linear):
            def __init__(self):
                super().__init__(2, 1)

            def forward(self, x, words):
                return super().forward(x) + len(words)

        example = lambda: {"x": torch.ones(2, 2), "words": ["a", "b"]}
    """)
    state = torch.nn.Linear(2, 1).state_dict()
    outcome = team.run(team.log_near(state, 0.01), model=MINE["model"])
    assert "MLflow cannot serve this version, as its input 'words' is a list" in outcome.summary
