"""A metric with a value for each batch is read only where the files' times leave a doubt."""

import os
import time

import pytest
from support.disks import save, steps

from avgtasks import InputError


def train(team, saved, logged_since=()):
    """A running job that saved every hour, in steps of 30,000, and has just logged."""
    run_id = team.start(start_time=int(1000 * (time.time() - 24 * 3600)))
    steps_in_order = [30_000 * n for n in (*saved, *logged_since)]
    for hours, step in enumerate(steps_in_order):
        when = time.time() - 3600 * (len(steps_in_order) - 1 - hours)
        team.client.log_metric(run_id, "loss", 1 / (hours + 1), int(1000 * when), step)
        if hours < len(saved):
            save("out", [step], seed=hours, name="step_{}.pt")
            os.utime(f"out/step_{step}.pt", (when - 30, when - 30))
    return {"runs": [run_id], "paths": [os.path.abspath("out")]}


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_long_metric_is_read_only_if_the_run_may_have_gone_back(proxied_team, proxy, is_resumed):
    source = train(proxied_team, [1, 2, 3, 4, 5, 6, *([3, 4] if is_resumed else [])])
    last = 4 if is_resumed else 6
    assert steps(proxied_team.select(source, last=2)) == [30_000 * (last - 1), 30_000 * last]
    assert any("get-history" in line for line, _ in proxy.log) == is_resumed


def test_a_run_that_went_back_and_has_not_saved_yet_is_refused(team):
    source = train(team, [1, 2, 3, 4, 5, 6], logged_since=[3, 4])
    with pytest.raises(InputError, match="may have been resumed"):
        team.select(source, last=2)
