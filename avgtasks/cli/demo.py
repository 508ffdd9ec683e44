"""The demo command. The network and the recipe that it uses are in `avgtasks/demo/`."""

import os
import shlex
import shutil
import sys
from argparse import Namespace
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

from avgtasks.cli import Printed
from avgtasks.cli.libraries import configure_mlflow_and_prefect, importing
from avgtasks.cli.recipes import format_outcome, run_flow
from avgtasks.errors import InputError
from avgtasks.recipe import Recipe
from avgtasks.records import Outcome, Version
from avgtasks.utils.progress import plain_lines
from avgtasks.utils.tables import table


def demo(arguments: Namespace) -> Printed:
    """Train a small network, then run the ordinary flow on it, from an ordinary recipe."""
    if find_spec("sklearn") is None:
        raise InputError("The demo needs scikit-learn. Install avgtasks with its `demo` extra.")
    folder = Path(arguments.folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("digits.py", "recipe.yaml"):
        if not (folder / name).exists():  # the user may have changed it
            (folder / name).write_bytes((resources.files("avgtasks.demo") / name).read_bytes())
    # The demo keeps to its own folder, whichever servers are configured.
    uri = f"sqlite:///{folder / 'mlflow.db'}"
    os.environ.pop("MLFLOW_REGISTRY_URI", None)
    os.environ.pop("PREFECT_API_URL", None)
    os.environ.update(MLFLOW_TRACKING_URI=uri, PREFECT_HOME=str(folder / "prefect"))
    configure_mlflow_and_prefect()

    print("Training a small network on scikit-learn's digits...", flush=True)
    with importing():  # only now, as Prefect reads the environment when it is imported
        from avgtasks.orchestration.server import embedded_server

        embedded_server()  # it starts during the training
        from avgtasks.demo import digits

    digits.train_in(uri, folder / "artifacts")
    recipe_path = os.path.relpath(folder / "recipe.yaml")
    print(f"Running {recipe_path}...", flush=True)
    with plain_lines(sys.stdout, every_stage=False):
        outcome = run_flow(Recipe.from_yaml(recipe_path))
    summary, _ = format_outcome(outcome)
    # The printed commands must also work if the virtual environment is not activated.
    tools = "" if shutil.which("avgtasks") else f"{os.path.relpath(Path(sys.executable).parent)}/"
    lines = [
        summary,
        "",
        "On held-out data:",
        _held_out_scores(outcome),
        "",
        f"See version {outcome.version} of {outcome.name} and its report:",
        f"  {tools}mlflow ui --backend-store-uri {shlex.quote(uri)}",
        "Change the recipe and run it again:",
        f"  MLFLOW_TRACKING_URI={shlex.quote(uri)} {tools}avgtasks run {shlex.quote(recipe_path)}",
    ]
    return "\n".join(lines), None


def _held_out_scores(outcome: Outcome) -> str:
    """Return a table that compares the last checkpoint, the best one and the average."""
    import torch

    from avgtasks.api.stores import load_weights
    from avgtasks.demo import digits
    from avgtasks.pipeline.session import Session
    from avgtasks.tracking import lineage

    version = Version(outcome.name, outcome.version or 0, outcome.created, outcome.run_id)
    with Session() as session:
        average = lineage.read(session.artifacts, version)
    last = average.selection.checkpoints[-1]
    best = average.best_input or last
    named = {
        f"last ({last.label})": last.uri,
        f"best ({best.label})": best.uri,
        "average": version.uri,
    }
    model, rows = digits.build().eval(), []
    for name, uri in named.items():
        model.load_state_dict(load_weights(uri))
        with torch.no_grad():
            scores = digits.score(model, "holdout")
        rows.append((name, f"{scores['accuracy']:.1%}", f"{scores['loss']:.3f}"))
    return table(("", "accuracy", "loss"), *rows)
