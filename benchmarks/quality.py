"""What averaging gains on Fashion-MNIST: chosen on a validation split, reported on the test set."""

import copy
import itertools
import os
import statistics
import tempfile
from pathlib import Path

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_LOGGING_LEVEL="WARNING")
import fashion
import torch
import workload
from mlflow import MlflowClient

from avgtasks import Recipe, load_weights, tasks

SEEDS = range(5)
COLUMNS = "last", "best single", "plain mean", "with BatchNorm refreshed", "`auto`", "`budget: 15`"


def log_run(client, experiment, model, epochs, keep_all=True):
    run_id = client.create_run(experiment).info.run_id
    for epoch in epochs if keep_all else list(epochs)[-1:]:
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), path := Path(folder, f"epoch_{epoch}.pt"))
            client.log_artifact(run_id, path)
        client.log_metric(run_id, "accuracy", fashion.accuracy(model), step=epoch)
    client.set_terminated(run_id)
    return run_id


def one_run(client, experiment, cosine=False):
    model = fashion.build()
    return [log_run(client, experiment, model, fashion.train(model, 12, 0.05, cosine))], {"last": 5}


def sweep(client, experiment):
    list(fashion.train(base := fashion.build(), 6, 0.05))
    runs = []
    for rate, decay in itertools.product((0.003, 0.01, 0.03, 0.1), (0, 5e-4)):
        epochs = fashion.train(model := copy.deepcopy(base), 2, rate, True, decay)
        runs.append(log_run(client, experiment, model, epochs, keep_all=False))
    return runs, {}


def test_accuracies(runs, plain):
    """A figure for each column, and then how many evaluations `auto` made."""

    def recipe(select, **average):
        return Recipe(
            source={"runs": runs},
            select={"metric": "accuracy", **select},
            average=average,
            model={"factory": "fashion:build"},
            evaluate={"function": "fashion:accuracy", "metric": "accuracy"},
            register={"name": "fashion"},
            code=str(Path(__file__).parent),
        )

    refresh = {"refresh_batchnorm": "fashion:train_batches"}
    recipes = [recipe(plain), recipe(plain, **refresh)]
    recipes += [recipe({}, search="auto", budget=budget, **refresh) for budget in (100, 15)]
    results = [tasks.average.fn(each, tasks.discover.fn(each)) for each in recipes]
    checkpoints = results[-1].selection.checkpoints
    singles = checkpoints[-1], max(checkpoints, key=lambda ref: ref.metric)
    model = fashion.build().eval()
    for source in (*singles, *results):
        model.load_state_dict(load_weights(source.uri))
        yield 100 * fashion.accuracy(model, "test")
    yield len(results[-2].trials)


def main():
    settings = {
        "constant rate": one_run,
        "cosine decay": lambda *where: one_run(*where, cosine=True),
        "sweep of 8 fine-tunes": sweep,
    }
    print(f"{workload.machine()}.\n")
    workload.print_row(
        "test accuracy, %",
        *COLUMNS,
        "evaluations of `auto`",
        "`auto` over best single, by seed",
        header=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        os.environ["AVGTASKS_CACHE_DIR"] = f"{folder}/cache"
        client = MlflowClient()
        experiment = client.create_experiment("fashion", folder)
        for name, train in settings.items():
            rows = []
            for seed in SEEDS:
                torch.manual_seed(seed)
                rows.append(list(test_accuracies(*train(client, experiment))))
            means = [f"{statistics.mean(column):.2f}" for column in zip(*rows, strict=True)]
            workload.print_row(name, *means, ", ".join(f"{row[4] - row[1]:+.2f}" for row in rows))


if __name__ == "__main__":
    main()
