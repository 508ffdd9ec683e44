"""A pickled version brings its own code, and needs only what an index has."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from support.team import TEACHER, in_fresh_process

SHIFTED = """
import shifts.early

class build(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x):
        from shifts.late import LATE

        return 0 * super().forward(x) + OWN + shifts.early.EARLY + LATE
"""


@pytest.mark.long
def test_two_pickles_in_one_process_each_run_their_own_code(team):
    (team.folder / "shifts").mkdir()
    for seed, digit in enumerate("12"):
        (team.folder / "shifts/early.py").write_text(
            f"from .base import TEN\nEARLY = {digit} * TEN"
        )
        (team.folder / "shifts/base.py").write_text("TEN = 10")
        (team.folder / "shifts/late.py").write_text(f"LATE = {digit}00")
        (team.folder / "mine.py").write_text(f"from torch import nn\nOWN = {digit}\n{SHIFTED}")
        state = {"weight": torch.ones(1, 2), "bias": torch.ones(1)}
        team.run(team.log_near(state, 0.1, seed), model={"factory": "mine:build"})
    printed = in_fresh_process(f"""
import mlflow, torch
uris = ["models:/{team.name}/1", "models:/{team.name}/2"]
models, served = [*map(mlflow.pytorch.load_model, uris)], [*map(mlflow.pyfunc.load_model, uris)]
x = torch.ones(1, 2)
print([model(x).item() for model in models] + [each.predict(x.numpy()).item() for each in served])
""")
    assert json.loads(printed) == [111, 222, 111, 222]


@pytest.mark.long
def test_an_editable_project_and_avgtasks_are_bundled_and_not_pinned(team, tmp_path, monkeypatch):
    (source := tmp_path / "src/team_models").mkdir(parents=True)
    (source / "__init__.py").write_text(f"import avgtasks, torch\nfrom torch import nn\n{TEACHER}")
    (installed := tmp_path / "site-packages/team_models-1.0.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Name: team-models\nVersion: 1.0\n")
    (installed / "top_level.txt").write_text("team_models\n")
    (installed / "direct_url.json").write_text('{"dir_info": {"editable": true}}')
    monkeypatch.setattr(sys, "path", [*sys.path, str(installed.parent), str(source.parent)])
    state = team.write_model(TEACHER).build().state_dict()
    team.run(team.log_near(state, 0.01), model={"factory": "team_models:build"})
    del sys.modules["team_models"]
    folder = Path(team.version(1).source)
    pinned = {line.partition("==")[0] for line in (folder / "requirements.txt").read_text().split()}
    assert "torch" in pinned
    assert pinned.isdisjoint({"team-models", "avgtasks"})
    assert {"team_models", "avgtasks"} <= set(os.listdir(folder / "code"))
    printed = in_fresh_process(f"""
import sys; sys.modules["avgtasks"] = None
import mlflow, numpy
print(mlflow.pyfunc.load_model({str(folder)!r}).predict(numpy.ones((3, 6), "float32")).shape)
""")
    assert printed.strip() == "(3, 1)"
