import sys

import pytest
from support.team import MINE, in_fresh_process

WIDTH, LAYERS = 2000, 16
MODEL_MIB = LAYERS * WIDTH**2 * 4 / 2**20
MODULE = f"""
def build(width):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range({LAYERS})))

def small_example():
    return torch.ones(2, 4)

def example():
    return torch.ones(2, {WIDTH})

def score(model, width):
    # The mean has less noise in its weights than either input, so it becomes the holder.
    return 0 * model(torch.ones(4, width)).sum() + model[0].weight.double().square().mean()
"""
MEASURE = """
from pathlib import Path
from avgtasks import Recipe
from avgtasks.flows import average_checkpoints

def mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if field in line) / 1024

average_checkpoints(Recipe.from_yaml({small!r}))  # imports all that a run needs
before = mib("VmRSS")
for recipe in {large!r}:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    average_checkpoints(Recipe.from_yaml(recipe))
    print("peak", mib("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.long
def test_the_flow_holds_one_model_at_a_time(team):
    mine = team.write_model(MODULE)
    runs = {w: team.log_near(mine.build(w).state_dict(), 1e-3, count=2) for w in (4, WIDTH)}

    def recipe(file, width, example, **more):
        args = {"args": {"width": width}}
        model = MINE["model"] | args | {"example": example}
        sections = MINE | {"model": model, "evaluate": MINE["evaluate"] | args} | more
        return str(team.recipe(runs[width], file, **sections))

    small = recipe("small.yaml", 4, "mine:small_example", register={"name": f"{team.name}-small"})
    alone = recipe("alone.yaml", WIDTH, "mine:example")
    searching = recipe("searching.yaml", WIDTH, "mine:example", average={"search": "greedy"})
    printed = in_fresh_process(MEASURE.format(small=small, large=[alone, searching]))
    lines = [line.split() for line in printed.splitlines() if line.startswith("peak")]
    peaks = [float(mib) / MODEL_MIB for _, mib in lines]
    print(f"Peak memory in models, without and with a holder: {peaks}")
    assert len(peaks) == 2
    assert max(peaks) < 1.5
    assert "holder/loss" in team.version(2).tags["avgtasks.scores"]
