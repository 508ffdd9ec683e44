"""Averaging eight remote checkpoints, beside a plain read of the same bytes. Linux only.

The servers are MLflow's artifact proxy and SeaweedFS, on loopback. The second needs `weed`.
"""

import functools
import itertools
import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import conftest  # noqa: F401 (turns telemetry off)

os.environ.update(MLFLOW_LOGGING_LEVEL="WARNING", MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true")
import requests
import torch
import workload
from mlflow import MlflowClient
from support.servers import Mlflow, s3_client
from through_mlflow import new_run

import avgtasks

REPEATS, THREADS, REQUEST_BYTES = 3, 4, 16 * 2**20
BOUNDS_GB = 20, 0.5


def plain_read(get, inputs):
    """Request every byte in ranges, on a few threads, and drop it."""

    def read(path, start):
        body = get(path.name, f"bytes={start}-{start + REQUEST_BYTES - 1}")
        while body.read(2**20):
            pass

    ranges = itertools.product(range(0, inputs[0].stat().st_size, REQUEST_BYTES), inputs)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda pair: read(pair[1], pair[0]), ranges))


@contextmanager
def peak_on_disk(folder):
    """Yield a list whose only item is the most that a folder has held, counting links once."""
    peak, is_over = [0], threading.Event()

    def watch():
        while not is_over.wait(0.2):
            with suppress(FileNotFoundError):
                sizes = {s.st_ino: s.st_blocks for s in map(Path.stat, Path(folder).rglob("*"))}
                peak[0] = max(peak[0], 512 * sum(sizes.values()))

    (watcher := threading.Thread(target=watch)).start()
    yield peak
    is_over.set()
    watcher.join()


def average(uri, bound, root):
    with tempfile.TemporaryDirectory(dir=root) as folder:
        os.environ.update(AVGTASKS_CACHE_DIR=f"{folder}/cache", AVGTASKS_CACHE_GB=str(bound))
        with peak_on_disk(f"{folder}/cache") as peak:
            seconds = timed(lambda: avgtasks.average(uri, f"{folder}/mean.pt"))
    return seconds, peak[0]


def timed(function):
    os.sync()
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def compare(store, uri, read, root):
    reads, samples = [], {bound: [] for bound in BOUNDS_GB}
    for _ in range(REPEATS):
        reads.append(timed(read))
        for bound in BOUNDS_GB:
            samples[bound].append(average(uri, bound, root))
    floor = statistics.median(reads)
    workload.print_row(store, "a plain read", f"{floor:.1f}", "1.00", "-")
    for bound, own in samples.items():
        seconds, peak = statistics.median(s for s, _ in own), max(size for _, size in own)
        cells = f"{seconds:.1f}", f"{seconds / floor:.2f}", f"{peak / 1e9:.2f}"
        workload.print_row(store, f"avgtasks, with a bound of {bound} GB", *cells)


def main():
    print(f"{workload.machine()}.\n")
    workload.print_row("from", "method", "s", "times the read", "peak cache, GB", header=True)
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as folder:
        root, shapes = Path(folder), workload.shapes("124M")
        with Mlflow(root / "mlflow") as server, requests.Session() as session:
            os.environ["MLFLOW_TRACKING_URI"] = server.url
            run_id, stored = new_run(MlflowClient(), server)
            make = functools.partial(workload.state, shapes, torch.float16)
            inputs = workload.write(stored, 8, make, ".pt")
            files = f"{server.url}/api/2.0/mlflow-artifacts/artifacts"
            files += f"/{stored.relative_to(server.artifacts)}"

            def from_proxy(name, span):
                return session.get(f"{files}/{name}", headers={"Range": span}, stream=True).raw

            read = functools.partial(plain_read, from_proxy, inputs)
            compare("MLflow's proxy", f"runs:/{run_id}/checkpoints", read, root)

        (root / "s3").mkdir()
        with s3_client(root / "s3") as s3:
            keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "admin")
            os.environ.update(keys, MLFLOW_S3_ENDPOINT_URL=s3.meta.endpoint_url)
            for path in inputs:
                s3.upload_file(str(path), "team", f"run/{path.name}")

            def from_s3(name, span):
                return s3.get_object(Bucket="team", Key=f"run/{name}", Range=span)["Body"]

            compare("S3", "s3://team/run", functools.partial(plain_read, from_s3, inputs), root)


if __name__ == "__main__":
    main()
