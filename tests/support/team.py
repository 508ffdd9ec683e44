"""A team's MLflow, its training runs and a folder with a recipe."""

import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import torch
import yaml
from mlflow import MlflowClient

from avgtasks import Recipe, load_weights
from support import project
from support.tensors import assert_same, reference_mean

MODEL = {"factory": "project:build", "example": "project:example"}
EVALUATE = {"function": "project:validate", "metric": "loss", "mode": "min"}
GATED = {"model": MODEL, "evaluate": EVALUATE, "promote": {"alias": "champion"}}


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

    def run(self, source, **sections):
        from avgtasks.flows import average_checkpoints

        return average_checkpoints(Recipe.from_yaml(self.recipe(source, **sections)))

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

    def result_runs(self):
        experiment = self.client.get_experiment_by_name("avgtasks")
        named = f"attributes.run_name = '{self.name}-average'"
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
