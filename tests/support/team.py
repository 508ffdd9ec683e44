"""A team's MLflow, its training runs and a folder with a recipe."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path
from types import SimpleNamespace

import torch
import yaml
from mlflow import MlflowClient

from avgtasks import Recipe, load_weights
from support import project
from support.tensors import assert_same, reference_mean

MODEL = {"factory": "project:build", "example": "project:example"}
EVALUATE = {"function": "project:validate", "metric": "loss", "mode": "min"}
GATED = {"model": MODEL, "evaluate": EVALUATE, "promote": {"alias": "champion"}}
MINE = {
    "model": {"factory": "mine:build", "example": "mine:example"},
    "evaluate": {"function": "mine:score", "metric": "loss"},
    "promote": {"alias": "champion"},
}
# A module for MINE. Its network is its own teacher: the closer the weights, the lower the loss.
TEACHER = """
class Net(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(6, 16), getattr(nn, act)(), nn.Linear(16, 1)

    def forward(self, x):
        return self.last(self.encode(x))

    def encode(self, x):
        return self.act(self.first(x))

    def generate(self, x):
        return (self(x) + self.forward(x)) / 2

def network(act):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Net(act)

def build(act="ReLU"):
    return network(act)

X = torch.randn(500, 6, generator=torch.Generator().manual_seed(1))
Y = network("ReLU")(X).detach()

def example():
    return X[:2]

def score(model):
    return (model(X) - Y).square().mean()
"""


def noisy(noise, seed, **options):
    """The right weights plus noise, which averaging reduces."""
    generator, model = torch.Generator().manual_seed(seed), project.build(**options)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn(parameter.shape, generator=generator)
    return model.state_dict()


def loss_of(state):
    model = project.build()
    model.load_state_dict(state)
    return project.errors(model, 1).mean().item()


class Team:
    def __init__(self, uri, folder):
        self.uri, self.client, self.folder = uri, MlflowClient(uri), folder
        self.name = f"model-{uuid.uuid4().hex[:8]}"
        local = str(folder.parent / "artifacts") if uri.startswith("sqlite") else None
        self.experiment = self.client.create_experiment(self.name, local)
        self.states = {}
        folder.mkdir()
        shutil.copy(project.__file__, folder)

    def start(self, **options):
        run_id = self.client.create_run(self.experiment, **options).info.run_id
        self.states[run_id] = {}
        return run_id

    def log(self, run_id, path, payload):
        file = self.folder.parent / "upload" / Path(path).name
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(payload) if isinstance(payload, bytes) else torch.save(payload, file)
        self.client.log_artifact(run_id, str(file), os.path.dirname(path) or None)

    def log_epoch(self, run_id, epoch, state, score=None, **beside):
        self.log(run_id, f"checkpoints/epoch_{epoch}.pt", {"model": state, **beside})
        self.client.log_metric(
            run_id, "val_loss", loss_of(state) if score is None else score, step=epoch
        )
        self.states[run_id][epoch] = state

    def train(self, epochs=4, noise=0.1, seed=0, finish=True, **options):
        run_id = self.start(**options)
        for epoch in range(epochs):
            self.log_epoch(run_id, epoch, noisy(noise, 100 * seed + epoch))
        if finish:
            self.client.set_terminated(run_id)
        return run_id

    def recipe(self, source, file="recipe.yaml", **sections):
        source = {"runs": [source]} if isinstance(source, str) else source
        recipe = {"source": source, "register": {"name": self.name}, **sections}
        (path := self.folder / file).write_text(yaml.safe_dump(recipe))
        return path

    def run(self, source, force=False, **sections):
        """The flow's stages without Prefect, which is faster."""
        from avgtasks.pipeline import driver
        from avgtasks.pipeline.session import Session
        from avgtasks.tracking.address import Address

        recipe = Recipe.from_yaml(self.recipe(source, **sections))
        with Session(Address.of_process()) as session:
            return driver.run(driver.Stages(session, recipe, force=force))

    def run_flow(self, source, force=False, **sections):
        from avgtasks.flows import average_checkpoints

        return average_checkpoints(Recipe.from_yaml(self.recipe(source, **sections)), force=force)

    def select(self, source, **select):
        from avgtasks import tasks

        return tasks.discover.fn(Recipe.from_yaml(self.recipe(source, select=select)))

    def write_module(self, name, text):
        (self.folder / f"{name}.py").write_text("import torch\nfrom project import *\n" + text)

    def versions(self):
        found = self.client.search_model_versions(f"name = '{self.name}'")
        return sorted(int(version.version) for version in found)

    def version(self, number):
        return self.client.get_model_version(self.name, number)

    def holder(self, alias="champion"):
        models = self.client.search_registered_models(f"name = '{self.name}'")
        number = models and self.client.get_registered_model(self.name).aliases.get(alias)
        return int(number) if number else None

    def adopt(self, save):
        """Register what `save(path)` writes, as the team's own code would, and make it champion."""
        save(path := str(self.folder.parent / uuid.uuid4().hex))
        if not self.versions():
            self.client.create_registered_model(self.name)
        number = self.client.create_model_version(self.name, path).version
        self.client.set_registered_model_alias(self.name, "champion", str(number))

    def answer(self, request):
        """What a client of the champion gets."""
        import mlflow.pyfunc

        return mlflow.pyfunc.load_model(f"models:/{self.name}/{self.holder()}").predict(request)

    def served(self, number=None):
        """A version, or the champion, as MLflow itself loads it."""
        import mlflow.pytorch

        return mlflow.pytorch.load_model(f"models:/{self.name}/{number or self.holder()}")

    def history(self, number):
        tags = self.version(number).tags
        return [json.loads(tags[name]) for name in sorted(tags) if ".history." in name]

    def log_near(self, state, noise, seed=0, count=4):
        """A finished run whose checkpoints are these weights plus noise."""
        run_id, generator = self.start(), torch.Generator().manual_seed(seed)
        for epoch in range(count):
            near = {
                key: value + noise * torch.randn(value.shape, generator=generator).to(value.dtype)
                for key, value in state.items()
            }
            self.log_epoch(run_id, epoch, near, score=0)
        self.client.set_terminated(run_id)
        return run_id

    def write_model(self, source):
        """Save a module with `build`, `example` and `score`, for MINE. Returns what it defines."""
        text = "import torch\nfrom torch import nn\n" + textwrap.dedent(source)
        (self.folder / "mine.py").write_text(text)
        sys.modules.pop("mine", None)  # MLflow leaves a loaded pickle's modules imported
        exec(text, names := {"__name__": "reference"})
        return SimpleNamespace(**names)

    def result_runs(self):
        experiment = self.client.get_experiment_by_name("avgtasks")
        named = f"tags.`avgtasks.model` = '{self.name}'"
        return self.client.search_runs([experiment.experiment_id], named) if experiment else []

    def weights(self, number):
        return load_weights(f"models:/{self.name}/{number}")

    def assert_is_mean(self, number, run_id, epochs=None):
        states = self.states[run_id]
        assert_same(self.weights(number), reference_mean([states[e] for e in epochs or states]))


def in_fresh_process(code):
    """Runs where neither the recipe's folder nor the tests can be imported."""
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
