"""What `avgtasks run` costs beyond the libraries that it cannot do without, on the demo's model."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workload

REPEATS = 3
OPEN_MLFLOW = "import mlflow; mlflow.MlflowClient().search_experiments()"
EMPTY_FLOW = "import prefect; prefect.flow(lambda: None, name='empty')()"


def seconds_of(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.pop("PREFECT_API_URL", None)
        os.environ.update(
            AVGTASKS_CACHE_DIR=str(folder / "cache"),
            DO_NOT_TRACK="true",
            MLFLOW_DISABLE_TELEMETRY="true",
            MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db",
            PREFECT_HOME=str(folder / "prefect"),
            PREFECT_SERVER_ANALYTICS_ENABLED="false",
            PREFECT_SERVER_EPHEMERAL_ENABLED="true",
            PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS="180",
        )
        seconds_of("-m", "avgtasks", "demo", "--folder", folder)
        recipe = folder / "recipe.yaml"
        text, turns = recipe.read_text(), []
        for turn in range(REPEATS):
            recipe.write_text(text.replace("name: digits", f"name: digits-{turn}"))
            os.environ["AVGTASKS_CACHE_DIR"] = str(folder / f"cache-{turn}")  # no kept scores
            run = "-m", "avgtasks", "run", recipe
            rarely = recipe.with_name("rarely.yaml")
            rarely.write_text(
                recipe.read_text().replace("mode: min\nreg", "mode: min\n  recheck: 12h\nreg")
            )
            commands = [run, ("-c", EMPTY_FLOW), run, (*run[:-1], rarely), ("-c", OPEN_MLFLOW)]
            turns.append([seconds_of(*command) for command in commands])
    whole, empty, measured, nothing_new, opened = map(statistics.median, zip(*turns, strict=True))
    print(f"{workload.machine()}.\n")
    workload.print_row("`avgtasks run`", "s", "beside", "s", "ratio", header=True)
    for case, ours, other, theirs in (
        ("nothing new, with no check due", nothing_new, "a process that only opens MLflow", opened),
        ("nothing new, measured again", measured, "the same", opened),
        ("the demo's recipe", whole, "an empty flow on the embedded server", empty),
    ):
        workload.print_row(case, f"{ours:.1f}", other, f"{theirs:.1f}", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    main()
