"""The command that follows a running training, at a path or by a recipe."""

import dataclasses
from argparse import Namespace

from avgtasks.cli import Printed, options_of
from avgtasks.cli.libraries import configure_mlflow, importing
from avgtasks.errors import InputError
from avgtasks.records import Followed

_WITH_A_RECIPE = ("json", "once", "plot")


def follow(arguments: Namespace) -> Printed:
    """Keep a training's saves, and score them and their averages."""
    is_recipe = arguments.target.lower().endswith((".yaml", ".yml"))
    followed = _follow_recipe(arguments) if is_recipe else _follow_path(arguments)
    from avgtasks.reports.curves import latest_scores

    lines = ["Nothing has been saved yet."]
    if kept := followed.kept:
        lines = [f"Kept {len(kept)} checkpoints, up to {kept[-1]}."]
    if followed.points:
        lines += [f"The latest scores ({followed.metric}):", latest_scores(followed.points)]
        lines += [f"Drew {arguments.plot}."] if arguments.plot else []
    return "\n".join(lines), dataclasses.asdict(followed)


def _follow_path(arguments: Namespace) -> Followed:
    if not (arguments.keep and arguments.windows):
        raise InputError(
            "Add --keep DIR for the copies, and --windows, such as 4,8,16. Or give a recipe, whose "
            "name ends in .yaml."
        )
    if arguments.run:
        configure_mlflow()
    with importing():
        from avgtasks.api.follow import follow_path

    options = options_of(arguments, without="json")
    return follow_path(options.pop("target"), **options)


def _follow_recipe(arguments: Namespace) -> Followed:
    for name, value in options_of(arguments, without="target").items():
        if value is not None and name not in _WITH_A_RECIPE:
            raise InputError(f"The recipe says how to follow. Remove --{name.replace('_', '-')}.")
    configure_mlflow()
    with importing():
        from avgtasks.pipeline.follow import follow as follow_recipe
        from avgtasks.pipeline.session import Session
        from avgtasks.recipe import Recipe

    recipe = Recipe.from_yaml(arguments.target)
    with Session() as session:
        return follow_recipe(session, recipe, once=arguments.once, plot=arguments.plot)
