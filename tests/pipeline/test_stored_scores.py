"""Whatever an evaluator does, a version gets the score that the model itself gets, or none."""

import mlflow
import pytest
import torch

from avgtasks import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
MODULE = """
import copy, dataclasses, enum, io, torch
from torch import nn
from torch.nn import functional as F

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(6, 16), nn.Dropout(0.5), nn.Linear(16, 1)
        self.energy = torch.zeros(())

    def forward(self, x):
        hidden = F.relu(self.first(x))
        self.energy = hidden.square().mean()
        return self.last(self.drop(hidden))

X = torch.randn(640, 6, generator=torch.Generator().manual_seed(1))

def example():
    return X[:4]

def plain(model):
    return sum((model(x) - x[:, :1]).square().mean() for x in X.split(16))

def attribute(model):
    return sum(model(x).mean() + model.energy for x in X.split(16))

def pruned_copy(model):
    pruned = copy.deepcopy(model)
    pruned.last.weight[:, :8] = 0
    return plain(model) + 2 * plain(pruned)

def late_dropout(model):
    return plain(model) + 2 * plain(model.train())

def fine_tuned(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with torch.enable_grad():
        plain(model).backward()
    optimizer.step()
    return plain(model)

def jacobian(model):
    return torch.func.vmap(torch.func.jacrev(model))(X[:5, None]).square().mean()

def scripted(model):
    return plain(model) + plain(torch.jit.script(model))

def by_class(model):
    return plain(model) + sum(100 for layer in model.modules() if isinstance(layer, Net))

def by_name(model):
    return plain(model) + sum(100 for layer in model.modules() if type(layer).__name__ == 'Linear')

Task = enum.Enum("Task", "UP DOWN")

@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor

class Tasked(Net):
    def forward(self, batch, task):
        return super().forward(batch.x) + (5 if task is Task.UP else 0)

def own_types(model):
    return model(Batch(X), task=Task.UP).mean()
"""
# The flavor of a new version, for each evaluator.
FLAVORS = {
    "attribute": "pickle",
    "pruned_copy": "pt2",
    "late_dropout": "pickle",
    "fine_tuned": "pt2",
    "jacobian": "pt2",
    "scripted": "pickle",
    "by_name": "pickle",
}


def sections(evaluator, **model):
    return {
        "model": model or {"factory": "mine:Net", "example": "mine:example"},
        "evaluate": {"function": f"mine:{evaluator}", "metric": "loss"},
        "promote": {},
    }


def score_of(mine, evaluator, state):
    model = mine.Net().eval()
    model.load_state_dict(state)
    torch.manual_seed(0)
    with torch.no_grad():
        return getattr(mine, evaluator)(model).item()


@pytest.mark.parametrize("evaluator", FLAVORS)
def test_a_new_export_and_a_graph_that_holds_the_alias(team, evaluator):
    mine = team.write_model(MODULE)
    holder = mine.Net().eval()
    example = mine.X[:4].numpy()
    team.adopt(
        lambda path: mlflow.pytorch.save_model(
            holder, path, input_example=example, pip_requirements=[]
        )
    )
    outcome = team.run(team.log_near(holder.state_dict(), 0.01), **sections(evaluator))
    assert team.version(2).tags["avgtasks.flavor"] == FLAVORS[evaluator]
    reference = "plain" if evaluator == "scripted" else evaluator  # TorchScript needs a file
    factor = 2 if evaluator == "scripted" else 1
    expected = [
        factor * score_of(mine, reference, s) for s in (team.weights(2), holder.state_dict())
    ]
    assert [outcome.metrics["loss"], outcome.metrics["holder/loss"]] == pytest.approx(expected)


@pytest.mark.parametrize(("evaluator", "factory"), [("by_class", "Net"), ("own_types", "Tasked")])
def test_an_evaluator_that_needs_the_very_classes_is_refused(team, evaluator, factory):
    run_id = team.log_near(team.write_model(MODULE).Net().state_dict(), 0.01)
    with pytest.raises(InputError, match="own copies of your classes"):
        team.run(run_id, **sections(evaluator, factory=f"mine:{factory}"))
    assert team.versions() == []
