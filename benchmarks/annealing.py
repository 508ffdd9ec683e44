"""How much of a learning-rate decay's gain the averages of a followed training recover.

The trainer keeps two saves, and `avgtasks follow` runs beside it. Give a file's name for a picture.
"""

import copy
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_LOGGING_LEVEL="WARNING")
import tiny_lm
import torch
import workload
from mlflow import MlflowClient

import avgtasks
from avgtasks.records import CurvePoint, Followed
from avgtasks.reports.curves import draw_curves
from avgtasks.reports.drawing import drawing, legend

RATE, WARM_UP, BATCH, SAVE_EVERY = 3e-3, 100, 32, 20
WINDOWS = 4, 8, 16
# Each decay takes the last fifth of the steps up to its end, and sees the same batches.
DECAYS = {800: 1000, 1600: 2000, 2400: 3000}
FIRST_STEP_DRAWN = 600


def train_step(model, optimizer, step, rate):
    optimizer.param_groups[0]["lr"] = rate
    tiny_lm.loss_on(model, tiny_lm.blocks("train", BATCH, seed=step)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def train(folder):
    """Train at a constant rate. Return the weights of each save, and where each decay starts."""
    torch.manual_seed(0)
    model = tiny_lm.Model()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    states, branches = {}, {}
    for step in range(1, max(DECAYS.values()) + 1):
        train_step(model, optimizer, step, RATE * min(1, step / WARM_UP))
        if step % SAVE_EVERY == 0:
            states[step] = copy.deepcopy(model.state_dict())
            save = {"model": states[step], "optimizer": optimizer.state_dict(), "step": step}
            torch.save(save, folder / f"step_{step}.pt")
            (folder / f"step_{step - 2 * SAVE_EVERY}.pt").unlink(missing_ok=True)
        if step in DECAYS:
            branches[step] = copy.deepcopy((model, optimizer))
    return states, branches


def train_and_follow(folder):
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    client = MlflowClient()
    run_id = client.create_run(client.create_experiment("tiny", str(folder))).info.run_id
    (saves := folder / "saves").mkdir()
    recipe = {
        "source": {"runs": [run_id], "paths": [str(saves)]},
        "model": {"factory": "tiny_lm:Model"},
        "evaluate": {"function": "tiny_lm:score", "metric": "loss"},
        "follow": {"keep": "kept", "windows": WINDOWS},
        "register": {"name": "tiny"},
        "code": str(Path(__file__).parent),
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    command = [sys.executable, "-m", "avgtasks", "follow", folder / "recipe.yaml", "--json"]
    with (folder / "follow.log").open("w") as log:
        follower = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
    try:
        trained = train(saves)
    finally:
        client.set_terminated(run_id)
        output = follower.communicate()[0]
    if follower.returncode:
        raise SystemExit((folder / "follow.log").read_text()[-2000:])
    followed = json.loads(output)
    print(f"{len(followed['points'])} points.", *followed["notices"], "\n")
    return *trained, [CurvePoint(**point) for point in followed["points"]]


def decay(model, optimizer, start, end):
    for step in range(start + 1, end + 1):
        train_step(model, optimizer, step, RATE * (end + 1 - step) / (end + 1 - start))
    return model.eval()


def test_loss(states, end, window):
    model = tiny_lm.Model().eval()
    members = [states[end - SAVE_EVERY * back] for back in reversed(range(window))]
    model.load_state_dict(avgtasks.average(members, None).state_dict)
    return tiny_lm.score(model, "test")


def draw(path, points, decayed):
    shown = tuple(point for point in points if point.step >= FIRST_STEP_DRAWN)
    with drawing(path, (7, 3.8)) as figure:
        draw_curves(axes := figure.subplots(), Followed(shown, "validation loss", (), ()), "min")
        stars = {"marker": "*", "label": "a real decay", "zorder": 3}
        axes.scatter(decayed.keys(), decayed.values(), 110, "#c23b55", **stars)
        legend(axes, columns=5)


def main():
    os.environ["OMP_NUM_THREADS"] = "1"  # a core for the trainer, and one for the follower
    torch.set_num_threads(1)
    print(f"{workload.machine()}.\n")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AVGTASKS_CACHE_DIR"] = f"{folder}/cache"
        states, branches, points = train_and_follow(Path(folder))
    columns = "alone", *(f"last {window}" for window in WINDOWS), "a real decay"
    workload.print_row("test loss at step", *columns, "best window", "recovered", header=True)
    decayed = {}
    for start, end in DECAYS.items():
        model = decay(*branches[start], start, end)
        decayed[end], annealed = tiny_lm.score(model), tiny_lm.score(model, "test")
        losses = {window: test_loss(states, end, window) for window in (1, *WINDOWS)}
        means = [point for point in points if point.step == end and point.window > 1]
        best = min(means, key=lambda point: point.score).window
        recovered = (losses[1] - losses[best]) / (losses[1] - annealed)
        cells = [f"{loss:.3f}" for loss in (*losses.values(), annealed)]
        workload.print_row(str(end), *cells, f"last {best}", f"{recovered:.0%}")
    if sys.argv[1:]:
        draw(Path(sys.argv[1]), points, decayed)


if __name__ == "__main__":
    main()
