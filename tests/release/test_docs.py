import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from support.servers import BIN
from support.team import noisy
from support.tensors import load, save_all

from avgtasks import Recipe
from avgtasks.cli.parser import build_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_recipes_commands_targets_and_links_are_real(page):
    text = page.read_text()
    for recipe in blocks(page, "yaml"):
        least = {"source": {"runs": ["abc"]}, "register": {"name": "model"}}
        Path("recipe.yaml").write_text(yaml.safe_dump(least | yaml.safe_load(recipe)))
        Recipe.from_yaml("recipe.yaml")
    shell = "".join(blocks(page, "sh")).replace("\\\n", "")
    for command in re.findall(r"^avgtasks ([^>\n]*)", shell, re.M):
        build_parser().parse_args(shlex.split(command, comments=True))
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.M)) <= set(targets)
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((.*?)\)", text)):
        assert (page.parent / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / (path or page)).read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_recipe_key_and_flag():
    pinned = Path(__file__).with_name("surface.txt").read_text()
    keys = re.findall(r"^recipe [\w.]*?(\w+):", pinned, re.M)
    assert [key for key in keys if key not in (ROOT / "docs/recipe.md").read_text()] == []
    flags = re.findall(r"^avgtasks .*?(--[\w-]+)", pinned, re.M)
    assert [flag for flag in flags if flag not in (ROOT / "docs/api.md").read_text()] == []


def test_the_readmes_commands(remote_team, cli):
    team, readme = remote_team, PAGES[0]
    _, own_run, plain_files = blocks(readme, "sh")
    save_all([noisy(0.1, seed) for seed in range(4)], "checkpoints/epoch_{}.pt")
    environment = os.environ | {"RUN_ID": team.train(), "PATH": f"{BIN}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-ec", own_run + plain_files], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert (team.versions(), load("average.pt").keys()) == ([1], noisy(0, 0).keys())

    (team.folder / "project.py").rename("my_model.py")
    with open("recipe.yaml", "a") as recipe:
        recipe.write(blocks(readme, "yaml")[0])
    assert cli("run", "recipe.yaml").status == 0
    assert team.holder() == 2


def test_the_demo_is_quiet_and_leaves_a_recipe_that_runs(cli, prefect):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("PREFECT")
    }
    done = subprocess.run(
        [BIN / "avgtasks", "demo"], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert len(re.findall(r"^  (last|best|average)\b.* \d\d\.\d%", done.stdout, re.M)) == 3
    assert "mlflow ui --backend-store-uri" in done.stdout
    os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///avgtasks-demo/mlflow.db"
    assert cli("run", "avgtasks-demo/recipe.yaml").out.startswith("Nothing new: version 1")
