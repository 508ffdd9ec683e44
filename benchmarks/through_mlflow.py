"""Eight Adam checkpoints on a loopback MLflow: avgtasks against download, loop and upload."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import conftest  # noqa: F401 (turns telemetry off)

os.environ.update(
    MLFLOW_LOGGING_LEVEL="WARNING",
    MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true",
    PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="WARNING",
)
del os.environ["OMP_NUM_THREADS"]  # the tests' setting would slow the loop that is compared
import methods
import torch
import workload
from mlflow import MlflowClient
from mlflow.entities import Metric
from support.servers import Mlflow, Prefect

import avgtasks

REPEATS = 3


def loopback_bytes():
    return int(Path("/sys/class/net/lo/statistics/rx_bytes").read_text())


def by_hand(client, run_id, folder):
    downloaded = Path(client.download_artifacts(run_id, "checkpoints", folder))
    methods.load_and_add(sorted(downloaded.iterdir()), output := f"{folder}/mean.pt")
    client.log_artifact(run_id, output)
    return output


def with_avgtasks(run_id, folder, name, steps="0:7"):
    from avgtasks.flows import average_checkpoints

    os.environ["AVGTASKS_CACHE_DIR"] = folder
    source = {"runs": [run_id], "pattern": "checkpoints/*"}
    average_checkpoints(
        avgtasks.Recipe(source=source, select={"steps": steps}, register={"name": name})
    )


def new_run(client, server):
    run_id = client.create_run("0").info.run_id
    (folder := server.artifacts / "0" / run_id / "artifacts/checkpoints").mkdir(parents=True)
    client.set_terminated(run_id)
    return run_id, folder


def compare(client, server, root):
    shapes, samples = workload.shapes("124M"), {}
    run_id, stored = new_run(client, server)
    make = lambda step: workload.with_adam(workload.state(shapes, torch.float32, step))  # noqa: E731
    *inputs, ninth = workload.write(stored, 9, make, ".pt")
    total, aside = sum(path.stat().st_size for path in inputs), ninth.rename(root / "ninth")

    def timed(name, function, *arguments):
        os.sync()
        workload.warm(inputs)
        sent, started = loopback_bytes(), time.perf_counter()
        result = function(*arguments)
        samples.setdefault(name, []).append(
            (time.perf_counter() - started, loopback_bytes() - sent)
        )
        return result

    for turn in range(REPEATS):
        name = f"model-{turn}"
        with tempfile.TemporaryDirectory(dir=root) as folder:
            expected = methods.load(
                timed("download, loop, upload", by_hand, client, run_id, folder)
            )
        with tempfile.TemporaryDirectory(dir=root) as folder:
            timed("avgtasks, empty cache", with_avgtasks, run_id, folder, name)
            timed("avgtasks, nothing new", with_avgtasks, run_id, folder, name)
            aside.rename(ninth)
            timed("avgtasks, window moved by one", with_avgtasks, run_id, folder, name, "1:8")
            ninth.rename(aside)
            torch.testing.assert_close(avgtasks.load_weights(f"models:/{name}/1"), expected)
    upload = sum(tensor.nbytes for tensor in expected.values())
    workload.print_row("method", "s", f"downloaded, of {total / 1e9:.1f} GB", header=True)
    for name, own in samples.items():
        seconds, traffic = map(statistics.median, zip(*own, strict=True))
        downloaded = traffic - upload * ("nothing" not in name)
        workload.print_row(name, f"{seconds:.1f}", f"{downloaded / total:.1%}")


def plan_many(client, server, root):
    run_id, stored = new_run(client, server)
    workload.write(stored, 1000, lambda step: {"w": torch.full((250_000,), float(step))}, ".pt")
    client.log_batch(run_id, [Metric("val_loss", -step, 0, step) for step in range(1000)])
    recipe = f"source: {{runs: [{run_id}]}}\n" + "select: {best: 5, metric: val_loss}\n"
    (path := root / "recipe.yaml").write_text(recipe + "register: {name: many}")
    sent = loopback_bytes()
    seconds = workload.measure([sys.executable, "-m", "avgtasks", "plan", path, "--json"])[
        "seconds"
    ]
    print(
        f"\n`plan` on 1,000 checkpoints: {seconds:.1f} s, {(loopback_bytes() - sent) / 1e6:.1f} MB."
    )


def main():
    from prefect.settings import PREFECT_API_URL, temporary_settings

    print(f"{workload.machine()}.\n")
    with (
        tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as folder,
        Mlflow(Path(folder, "mlflow")) as server,
        Prefect(Path(folder, "prefect")) as prefect,
        temporary_settings({PREFECT_API_URL: prefect.url}),
    ):
        os.environ["MLFLOW_TRACKING_URI"] = server.url
        import avgtasks.flows  # noqa: F401 (start-up is not counted)

        for benchmark in (compare, plan_many):
            benchmark(MlflowClient(), server, Path(folder))


if __name__ == "__main__":
    main()
