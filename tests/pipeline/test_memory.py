import sys

import pytest
import torch
from support.team import MINE, in_fresh_process

MODULE = """
def build(width=2500):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(16)))

def example():
    return torch.ones(2, next(iter(SIZES)))

def score(model):
    return model(torch.ones(4, next(iter(SIZES)))).square().mean()
"""
MODEL_MIB = 16 * 2500**2 * 4 / 2**20
MEASURE = """
from avgtasks import Recipe
from avgtasks.flows import average_checkpoints

def mib(field):
    return next(int(l.split()[1]) for l in open("/proc/self/status") if field in l) / 1024

average_checkpoints(Recipe.from_yaml({small!r}))  # imports all that a run needs
for recipe in {large!r}:
    open("/proc/self/clear_refs", "w").write("5")
    if recipe == {large!r}[0]:
        before = mib("VmRSS")
    outcome = average_checkpoints(Recipe.from_yaml(recipe))
    print("peak", mib("VmHWM") - before, outcome.version)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_flow_holds_one_model_at_a_time(team):
    def recipe(name, width, **more):
        (team.folder / f"{name}.py").write_text(
            "import torch\nfrom torch import nn\n" + MODULE.replace("next(iter(SIZES))", str(width))
        )
        model = {"factory": f"{name}:build", "example": f"{name}:example", "args": {"width": width}}
        evaluate = MINE["evaluate"] | {"function": f"{name}:score"}
        sections = {"model": model, "evaluate": evaluate, "promote": {}, **more}
        return str(team.recipe(runs[width], f"{name}.yaml", **sections))

    runs = {}
    for width in (4, 2500):
        layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(16)))
        runs[width] = team.log_near(layers.state_dict(), 1e-3, count=2)
    small = recipe("small", 4, register={"name": f"{team.name}-small"})
    large = [recipe("first", 2500), recipe("second", 2500, average={"search": "greedy"})]
    team.client.create_registered_model(team.name)
    printed = in_fresh_process(MEASURE.format(small=small, large=large))
    peaks = [float(line.split()[1]) for line in printed.splitlines() if line.startswith("peak")]
    print([peak / MODEL_MIB for peak in peaks])
    assert len(peaks) == 2
    assert max(peaks) < 1.5 * MODEL_MIB
    assert "holder/loss" in team.version(2).tags["avgtasks.scores"]
