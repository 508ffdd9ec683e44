import os
from contextlib import ExitStack

import pytest
import torch
from distributed import Client
from support.servers import BIN, Process, free_port
from support.team import GATED
from support.tensors import assert_identical, random_states

from avgtasks import Recipe
from avgtasks.flows import average_checkpoints


@pytest.mark.long
def test_a_cluster_that_loses_a_worker_gives_one_machines_bits(proxied_team, proxy, tmp_path):
    team, port = proxied_team, free_port()
    address, loopback = (
        f"tcp://127.0.0.1:{port}",
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )

    def both_ways(run_id, **sections):
        results, name = [], team.name
        for dask in (address, None):
            team.name = f"{name}-{bool(dask)}"
            outcome = average_checkpoints(
                Recipe.from_yaml(team.recipe(run_id, **sections)), dask=dask
            )
            results.append((team.weights(outcome.version), team.version(outcome.version).tags))
            os.environ.pop("EVALUATION_LOG", None)
        team.name = name
        assert_identical(results[0][0], results[1][0])
        for tag in ("avgtasks.key", "avgtasks.inputs", "avgtasks.base"):
            assert results[0][1].get(tag) == results[1][1].get(tag)

    with ExitStack() as stack:
        stack.enter_context(
            Process([BIN / "dask", "scheduler", "--port", port, *loopback], tmp_path / "scheduler")
        )
        workers = []
        for number in range(3):
            own = {
                "AVGTASKS_CACHE_DIR": str(tmp_path / f"w{number}"),
                "EVALUATION_LOG": str(tmp_path / "calls"),
            }
            command = [BIN / "dask", "worker", address, "--nthreads", "1", "--no-nanny", *loopback]
            workers.append(
                stack.enter_context(
                    Process(command, tmp_path / f"w{number}", MLFLOW_TRACKING_URI="", **own)
                )
            )
        with Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(3, 60)

        large = team.start()
        for epoch, state in enumerate(
            random_states(3, torch.bfloat16, {f"w{n}": (300, 300) for n in range(9)})
        ):
            team.log(
                large,
                f"epoch_{epoch}.pt",
                state | {"tied": state["w0"], "count": torch.tensor(epoch)},
            )
        proxy.spoil(r"PUT .*/artifacts/\d+\.pt", lambda _: workers[0].stop())
        both_ways(large, average={"weights": "ema:0.7"})
        assert proxy.fired == 1

        base = {f"net.{key}": value / 2 for key, value in state.items()}
        team.log(other := team.start(), "base.pt", base | {"dropped.weight": torch.ones(3)})
        both_ways(large, average={"base": f"runs:/{other}/base.pt", "method": "dare_ties"})

        both_ways(
            team.train(5),
            average={"search": "auto", "refresh_batchnorm": "project:batches"},
            **GATED,
        )
        assert set((tmp_path / "calls").read_text().split()) == {
            str(w.child.pid) for w in workers[1:]
        }
