"""A recipe's secrets reach its code, and neither server nor the terminal."""

import os
import sys
import traceback
from pathlib import Path

import pytest
from prefect import flow
from prefect.logging.handlers import APILogHandler
from support.team import EVALUATE, GATED, MODEL

from avgtasks import InputError, Recipe, tasks
from avgtasks.flows import average_checkpoints

CODE = """
def make(token):
    assert token == SECRET
    return build()

def score(model, database, fail=False):
    assert database == f"postgresql://me:{SECRET}@db/val"
    if fail:
        raise ConnectionError(f"no access with {SECRET}")
    return validate(model)
"""


@pytest.fixture
def secret(team):
    """The code reads it from a file that is no part of the recipe's."""
    Path("secret").write_text(value := f"s{os.urandom(8).hex()}")
    team.write_module("mine", f"SECRET = open({str(Path('secret').absolute())!r}).read()\n{CODE}")
    return value


def with_functions(secret, **more):
    args = {"database": f"postgresql://me:{secret}@db/val", **more}
    return GATED | {
        "model": MODEL | {"factory": "mine:make", "args": {"token": secret}},
        "evaluate": EVALUATE | {"function": "mine:score", "args": args},
    }


@pytest.fixture
def holding(team, prefect, tmp_path, tmp_path_factory):
    """Gives the files of MLflow, of Prefect and of the cache that hold a text."""

    def find(text):
        APILogHandler().flush()
        homes = [Path(team.uri.removeprefix("sqlite:///")).parent, tmp_path / "cache"]
        homes += tmp_path_factory.getbasetemp().glob("prefect*")
        files = [path for home in homes for path in home.rglob("*") if path.is_file()]
        return {path.name for path in files if text.encode() in path.read_bytes()}

    return find


def test_secrets_in_args(team, secret, holding, cli):
    recipe = team.recipe(team.train(), **with_functions(secret), average={"search": "window"})
    done = cli("run", recipe, "--json")
    assert (done.status, team.holder(), secret in done.out + done.err) == (0, 1, False)
    assert holding(secret) == set()
    stored = holding("postgresql://me:***@db/val")
    assert {"avgtasks.json", "recipe.yaml", "mlflow.db"} <= stored
    assert any(name.startswith("prefect.db") for name in stored)
    assert cli("run", recipe).out.startswith("Nothing new")


def test_secrets_in_a_command(team, secret, holding, cli):
    (team.folder / "score.py").write_text(
        "import os, sys\n"
        "assert os.environ['HF_TOKEN'] == sys.argv[3] == open('../secret').read()\n"
        "print(1.0)\n"
    )
    command = f"env HF_TOKEN={secret} {sys.executable} score.py {{path}} --api-key {secret}"
    evaluate = {"command": command, "metric": "loss"}
    done = cli("run", team.recipe(team.train(), evaluate=evaluate, promote={}))
    assert (done.status, team.holder(), secret in done.out + done.err) == (0, 1, False)
    assert holding(secret) == set()
    assert "--api-key ***" in team.result_runs()[0].data.params["evaluate.command"]


def test_an_evaluators_error_does_not_repeat_a_secret(team, secret, holding):
    with pytest.raises(InputError, match=r"no access with \*\*\*") as raised:
        team.run_flow(team.train(), **with_functions(secret, fail=True))
    assert secret not in "".join(traceback.format_exception(raised.value))
    assert (holding(secret), bool(holding("no access with ***"))) == (set(), True)


def test_the_parameters_of_our_flow_and_of_a_users_own(team, secret, holding, prefect):
    @flow
    def own(recipe: Recipe):
        return tasks.discover(recipe), recipe.model.args

    recipe = Recipe.from_yaml(team.recipe(team.train(), **with_functions(secret)))
    assert own(recipe)[1] == {"token": secret}
    uri = f"postgresql://me:{secret}@127.0.0.1/unused"
    state = average_checkpoints(recipe, tracking_uri=uri, return_state=True)
    run = prefect.read_flow_run(state.state_details.flow_run_id)
    assert state.is_completed()
    assert run.parameters["tracking_uri"] == "postgresql://me:***@127.0.0.1/unused"
    assert holding(secret) == set()


def test_what_would_have_to_store_a_secret_is_refused(team, secret, holding, cli):
    recipe = team.recipe(team.train(), **with_functions(secret))
    for command in (["deploy", recipe, "--pool", "cpu"], ["serve", recipe]):
        done = cli(*command)
        assert (done.status, secret in done.err) == (2, False)
        assert "in model.args.token, evaluate.args.database." in done.err
        assert "`environment`" in done.err
    with pytest.raises(InputError, match="`environment`"):
        average_checkpoints(Recipe.from_yaml(recipe), gpu_deployment="job/gpu")
    assert holding(secret) == set()
