from pathlib import Path

import pytest
import torch
from support import project
from support.tensors import assert_identical
from torch import nn

from avgtasks import InputError
from avgtasks.engine.states import as_checkpoint, plan_one
from avgtasks.models.load import BuiltModelLoader
from avgtasks.models.user_code import UserCode


def loader_of(build):
    return BuiltModelLoader(build, "the test", UserCode(Path.cwd()), torch.device("cpu"))


def load(loader, state):
    return loader.load(plan_one(as_checkpoint(state, "weights")), "weights")


def with_leftovers():
    model = project.build()
    model.register_buffer("offset", torch.zeros(()), persistent=False)
    model.notes = {"seen": []}
    return model


CHANGES = {
    "buffer": lambda model: model.offset.data.add_(1),
    "dtype": lambda model: model.half(),
    "mode": lambda model: model.drop.train(),
    "attribute": lambda model: setattr(model.drop, "p", 0.1),
    "nested attribute": lambda model: model.notes["seen"].append(1),
    "layer": lambda model: setattr(model, "drop", nn.Identity()),
    "hook": lambda model: model.last.register_forward_hook(lambda *_: None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_is_reused_until_its_user_changes_it(change):
    loader, states = loader_of(with_leftovers), [project.build(seed=n).state_dict() for n in (1, 2)]
    first = load(loader, states[0])
    first(project.inputs())
    assert load(loader, states[1]) is first
    assert_identical(first.state_dict(), states[1])
    CHANGES[change](first)
    fresh = load(loader, states[0])
    assert fresh is not first
    assert_identical(fresh.state_dict(), states[0])


def tied():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_may_be_given_once_or_as_equal_copies():
    weight = torch.eye(2)
    for state in ({"1.weight": weight}, {"0.weight": weight, "1.weight": weight.clone()}):
        assert torch.equal(load(loader_of(tied), state)[0].weight, weight)
    with pytest.raises(InputError, match="differ, but the model ties them"):
        load(loader_of(tied), {"0.weight": weight, "1.weight": 2 * weight})
