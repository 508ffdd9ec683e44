"""Whatever an evaluator does, a stored model gets the score that the model itself gets."""

import shutil
from pathlib import Path

import pytest
import torch
from avgtasks.models.pickle_class_alias import alias_classes
from avgtasks.models.shadow_run import NotEquivalentError
from avgtasks.models.stored_scoring import StoredModel, StoredScorer

from avgtasks.engine.states import as_checkpoint, plan_one
from avgtasks.models.calls import Call, CallRecorder
from avgtasks.models.dynamic_shapes import probe_larger_sizes, probe_shapes
from avgtasks.models.isolated_imports import BundledModules
from avgtasks.models.load import BuiltModelLoader
from avgtasks.models.pt2_programs import load_exported, save_program, size_check
from avgtasks.models.running import CPU
from avgtasks.models.score import Evaluator
from avgtasks.models.user_code import UserCode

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

Task = enum.Enum("Task", "UP DOWN")

@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor

class Tasked(Net):
    def forward(self, batch, task):
        assert isinstance(batch, Batch)
        return super().forward(batch.x) + (5 if task is Task.UP else 0)

def own_types(model):
    return model(Batch(X), task=Task.UP).mean()
"""
# Whether a new pt2 export does all that each evaluator asks.
FOLLOWED = {
    "attribute": True,
    "pruned_copy": True,
    "late_dropout": False,
    "fine_tuned": True,
    "jacobian": False,
    "scripted": True,
    "by_class": True,
}


class Project:
    def __init__(self, evaluator, factory="Net"):
        Path("nets.py").write_text(MODULE)
        self.code = UserCode(Path.cwd())
        build = self.code.resolve(f"nets:{factory}")
        self.plan = plan_one(as_checkpoint(build().state_dict(), "weights"))
        self.loader = BuiltModelLoader(build, "the test", self.code, CPU)
        evaluate = Evaluator(self.code, f"nets:{evaluator}", {}, "loss", CPU)
        self.expected = pytest.approx(evaluate(self.model(), "the model").metrics)
        self.scorer = StoredScorer(evaluate, self.loader, has_factory=True)

    def model(self):
        return self.loader.load(self.plan, "the model")

    def as_pt2(self):
        probe = probe_shapes(self.code, self.model(), Call((torch.ones(2, 6),), {}))
        save_program(self.model(), probe, Path("model.pt2"))

        def load():
            program, example = load_exported(Path("model.pt2"), CPU)
            return program, [Call(*example)]

        return StoredModel("the export", "pt2", True, load, lambda: self.plan)

    def as_pickle(self):
        Path("bundle").mkdir()
        shutil.copy("nets.py", "bundle")
        with self.code.active():
            torch.save(self.model(), "model.pth")

        def load():
            bundled = BundledModules(Path("bundle").absolute())
            with self.code.active():
                with bundled.in_place():
                    model = torch.load("model.pth", weights_only=False)
                alias_classes(model, bundled.imported)
            return model, []

        return StoredModel("the export", "pickle", False, load, lambda: self.plan)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("evaluator", FOLLOWED)
def test_a_graph_as_a_holder_and_as_a_new_export(evaluator):
    project = Project(evaluator)
    stored = project.as_pt2()
    assert project.scorer.score(stored).scores.metrics == project.expected
    if FOLLOWED[evaluator]:
        assert project.scorer.score_new(stored, CallRecorder()).scores.metrics == project.expected
    else:
        with pytest.raises(NotEquivalentError):
            project.scorer.score_new(stored, CallRecorder())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("evaluator", [*FOLLOWED, "own_types"])
def test_a_pickle_with_classes_of_its_own(evaluator):
    project = Project(evaluator, "Tasked" if evaluator == "own_types" else "Net")
    result = project.scorer.score_new(project.as_pickle(), CallRecorder())
    assert result.scores.metrics == project.expected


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


def test_a_default_dtype_stays_with_the_run_that_set_it():
    Path("wide.py").write_text(
        "import torch\ntorch.set_default_dtype(torch.float64)\nnew = lambda: torch.ones(1)"
    )
    code = UserCode(Path.cwd())
    new = code.resolve("wide:new")
    assert torch.get_default_dtype() == torch.float32
    with code.active():
        assert new().dtype == torch.float64
