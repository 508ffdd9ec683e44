"""Runs whose scores are in MLflow and whose checkpoints are on a disk."""

import os
import time
from pathlib import Path

from support.team import loss_of, noisy
from support.tensors import save_all


def save(folder, steps, seed=0, name="epoch_{}.pt"):
    """Write a checkpoint for each step, and return the losses by step."""
    losses = {}
    for step in steps:
        state = noisy(0.1, 100 * seed + step)
        path = str(Path(folder, name.format(step)))
        save_all([state], path.replace("{", "{{").replace("}", "}}"))
        losses[step] = loss_of(state)
    return losses


def train(team, folder, steps=range(4), seed=0, finish=True, logged=None, **options):
    """A run that saves to a folder, or to its artifacts. Its losses are in `team.states`."""
    time.sleep(0.03)  # the clock of files is coarse
    run_id = team.start(**options)
    if folder is not None:
        team.client.log_param(run_id, "output_dir", str(folder) if logged is None else logged)
    losses = {}
    for step in steps:
        if folder is None:
            team.log_epoch(run_id, step, state := noisy(0.1, 100 * seed + step))
            losses[step] = loss_of(state)
        else:
            losses |= save(folder, [step], seed)
            team.client.log_metric(run_id, "val_loss", losses[step], step=step)
    team.states[run_id] = losses
    if finish:
        team.client.set_terminated(run_id)
    return run_id


def age(folder, seconds=7200):
    for path in Path(folder).rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


def steps(selection):
    return [ref.step for ref in selection.checkpoints]


def scores(selection):
    return [(ref.run_id, ref.step, ref.metric) for ref in selection.checkpoints]


def logged(team, run_id, steps):
    """What `scores` should give for these steps of a run."""
    return [(run_id, step, team.states[run_id][step]) for step in steps]
