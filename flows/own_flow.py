"""A flow of your own from avgtasks' tasks. This one registers only an accurate enough model."""

from pathlib import Path

from prefect import flow

from avgtasks import Recipe, tasks


@flow(log_prints=True)
def release(lowest_accuracy: float = 0.8):
    recipe = Recipe.from_yaml(Path(__file__).with_name("nightly.yaml"))
    selection = tasks.discover(recipe)
    if selection.waiting:
        print(selection.waiting)
        return
    result = tasks.average(recipe, tasks.fetch(recipe, tasks.validate(recipe, selection)))
    scores = tasks.evaluate(recipe, result)
    if scores.average["accuracy"] < lowest_accuracy:
        print(f"An accuracy of {scores.average['accuracy']:.1%} is too low to register.")
        return
    version = tasks.register(recipe, result, scores)
    print(tasks.promote(recipe, version, scores).reason)


if __name__ == "__main__":
    release()
