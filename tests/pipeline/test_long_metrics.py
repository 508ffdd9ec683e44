"""A metric with a value for each batch is read only where the files' times leave a doubt."""

import os
import time

import pytest
from support.disks import save, steps


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_long_metric_is_read_only_if_a_lower_step_was_saved_later(
    proxied_team, proxy, is_resumed
):
    team, start = proxied_team, time.time()
    run_id = team.start()
    saved = [1, 2, 3, 4, 5, 6, *([3, 4] if is_resumed else [])]
    for hours, step in enumerate(30_000 * number for number in saved):
        save("out", [step], seed=hours, name="step_{}.pt")
        when = start + 3600 * hours
        os.utime(f"out/step_{step}.pt", (when + 1, when + 1))
        team.client.log_metric(run_id, "loss", 1 / (hours + 1), int(1000 * when), step)
    source = {"runs": [run_id], "paths": [os.path.abspath("out")]}
    last = 4 if is_resumed else 6
    assert steps(team.select(source, last=2)) == [30_000 * (last - 1), 30_000 * last]
    assert any("get-history" in line for line, _ in proxy.log) == is_resumed
