"""The checks that come before any score counts. Each returns why a promotion is blocked, or None.

The first line of that text is a clause for the verdict. Any further lines give the remedy.
"""

from collections.abc import Sequence

from avgtasks.pipeline.evaluate.context import EvaluationContext
from avgtasks.records import Version
from avgtasks.tracking import lineage
from avgtasks.tracking.flavors.common import PACKAGE, WRAPPER
from avgtasks.tracking.flavors.interface import Change
from avgtasks.tracking.flavors.loading import flavor_of
from avgtasks.tracking.history import ModelHistory

_ADD_PACKAGING = """\
To package the average as your clients expect, set register.package and promote.served:
  register:
    package: MODULE:FUNCTION  # (model, path): writes the MLflow model around the weights
  promote:
    served: MODULE:FUNCTION   # (pyfunc model): scores it as a client would call it"""
_ADD_EXAMPLE = """\
To give the average a signature, set model.example:
  model:
    example: MODULE:FUNCTION  # returns an input batch"""


def broken_clients(
    context: EvaluationContext, holder: Version, changes: Sequence[Change]
) -> str | None:
    """The challenger must take every request that the holder takes, and answer in its form."""
    if not (breaking := [change for change in changes if change.breaks]):
        return None
    config = context.config
    if config.register.package:
        remedy = f"Have {config.register.package} write the same interface, or a wider one."
    elif breaking[0].new == "none" and config.model.factory and not config.model.example:
        remedy = f"{_ADD_EXAMPLE}\n{_ADD_PACKAGING}"
    elif (breaking[0].what, breaking[0].old) == ("inputs", "none") and config.model.factory:
        remedy = f"`avgtasks run --force` exports it again, as the holder is.\n{_ADD_PACKAGING}"
    else:
        remedy = _ADD_PACKAGING
    described = "; ".join(change.describe() for change in breaking)
    problem = f"it would break the clients of version {holder.version}, by changing {described}."
    return f"{problem}\n{remedy}"


def another_model(context: EvaluationContext, holder: Version) -> str | None:
    """Without `promote.served`, a holder from elsewhere must be the recipe's model.

    Otherwise it may prepare its own inputs, and the evaluator would not score what it answers.
    """
    name, folder = f"the holder, version {holder.version},", context.folder_of(holder)
    if flavor_of(folder) in (PACKAGE, WRAPPER):
        return f"{name} has your own code around its network.\n{_ADD_PACKAGING}"
    stored = context.model_in(folder, holder.uri)
    if stored is None or context.registry.read(holder.version).key:
        return None
    if difference := context.compare(stored).difference:
        return f"{name} is not shown to be the recipe's model: {difference}.\n{_ADD_PACKAGING}"
    return None


def too_few_examples(
    context: EvaluationContext, holder: Version | None, examples: int | None
) -> str | None:
    """The evaluator must score at least half as many examples as are on record."""
    if examples is None or 2 * examples >= (recorded := _examples_on_record(context, holder) or 0):
        return None
    remedy = "Check its data."
    if holder:
        command = (
            f"avgtasks promote RECIPE --version {holder.version} --alias {context.config.alias}"
        )
        remedy += f" If so few are meant, `{command}` puts their number on record."
    return f"the evaluator scored {examples:,} examples, and {recorded:,} are on record.\n{remedy}"


def _examples_on_record(context: EvaluationContext, holder: Version | None) -> int | None:
    """Return how many examples the holder was last judged on, or else any version for its alias."""
    registry, alias = context.registry, context.config.alias
    assert alias
    events = registry.read(holder.version).own_events if holder else []
    if not any(event.examples and event.alias == alias for event in events):
        history = ModelHistory(registry.name, registry.read_all(), registry.model())
        events = [dated.stored for dated in history.events(alias)]
    if counts := [event.examples for event in events if event.examples and event.alias == alias]:
        return counts[-1]
    return lineage.examples_in_interval(context.session.artifacts, holder) if holder else None
