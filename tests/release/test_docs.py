import inspect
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

import avgtasks
from avgtasks import Recipe, compat, flows, tasks
from avgtasks.cli.parser import build_parser

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("surface.txt").read_text()
PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES += sorted(ROOT.glob("docs/**/*.md"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_recipes_commands_targets_and_links_are_real(page):
    text = page.read_text()
    for recipe in blocks(page, "yaml"):
        if recipe.startswith(("# mergekit.yaml", "# prefect.yaml")):
            continue
        least = {"source": {"runs": ["abc"]}, "register": {"name": "model"}}
        Path("recipe.yaml").write_text(yaml.safe_dump(least | yaml.safe_load(recipe)))
        Recipe.from_yaml("recipe.yaml")
    shell = "".join(blocks(page, "sh")).replace("\\\n", "")
    for command in re.findall(r"^avgtasks ([^>\n]*)", shell, re.M):
        build_parser().parse_args(shlex.split(command, comments=True))
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.M)) <= set(targets)
    links = re.findall(r"\]\((.*?)\)", text) + re.findall(r'src="(.*?)"', text)
    for path, _, anchor in (link.partition("#") for link in links):
        assert (page.parent / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / (path or page)).read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def rows(text):
    """The cells of each row of a page's tables."""
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]


def spans(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_each_recipe_key_has_a_row_under_its_section():
    _, *parts = re.split(r"^## (.*)", (ROOT / "docs/recipe.md").read_text(), flags=re.M)
    documented = {
        f"{section}.{key}".removeprefix("code.")
        for section, text in zip(parts[::2], parts[1::2], strict=True)
        for row in rows(text)
        for key in spans(row[0])
    }
    keys = set(re.findall(r"^recipe ([\w.]+):", PINNED, re.M))
    # The held-out evaluator's keys are those of `evaluate`, and share one row.
    keys = {re.sub(r"(?<=promote\.lm_eval)\..*", "", key) for key in keys}
    assert len(keys) > 50
    assert keys - documented == set()


def test_each_flag_is_in_its_commands_row_or_has_its_own():
    documented = set()
    for first, *others in rows((ROOT / "docs/api.md").read_text()):
        if command := re.match(r"`avgtasks (\w+)", first):
            documented |= {(command[1], span.split()[0]) for span in spans(others[-1])}
        elif first.startswith("`-"):
            documented |= {("average", span.split()[0]) for span in spans(first)}
    flags = set(re.findall(r"^avgtasks (\w+) \S*?(--[\w-]+)", PINNED, re.M))
    assert len(flags) > 50
    assert flags - documented == set()


def test_everything_public_documents_each_argument():
    for module in (avgtasks, compat, flows, tasks):
        for name in module.__all__:
            value = getattr(getattr(module, name), "fn", getattr(module, name))
            wanted = inspect.signature(value).parameters if inspect.isfunction(value) else ()
            assert [each for each in wanted if f"    {each}: " not in value.__doc__] == [], name
            assert value.__doc__.count("\n") > 1, name


def test_the_help_has_each_command_in_a_group_with_an_example_that_parses():
    parser = build_parser()
    (commands,) = parser._subparsers._group_actions
    examples = re.findall(r"\$ avgtasks ([^>\n]*)", parser.format_help())
    shown = [parser.parse_args(shlex.split(example)).command for example in examples]
    assert sorted(shown) == sorted(commands.choices)
    for name, example in zip(shown, examples, strict=True):
        assert example in commands.choices[name].format_help()


def test_the_readmes_commands(remote_team):
    team = remote_team
    average, follow, release, _ = blocks(PAGES[0], "sh")
    save_all([noisy(0.1, seed) for seed in range(4)], "checkpoints/epoch_{}.pt")
    Path("eval.py").write_text("print(1)")
    environment = os.environ | {"RUN_ID": team.train(), "PATH": f"{BIN}:{os.environ['PATH']}"}
    commands = f"{average}{follow.strip()} --once 2>&1\n{release}"
    done = subprocess.run(["sh", "-ec", commands], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line for line in done.stderr.splitlines() if not line.endswith("...")] == []
    assert (team.versions(), load("average.pt").keys()) == ([1], noisy(0, 0).keys())
    assert Path("curves.png").stat().st_size


@pytest.mark.long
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
