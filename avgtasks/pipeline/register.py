"""Register: the one version of a result that has been uploaded."""

from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import Evaluation, RegisteredAverage, UploadedAverage, Version
from avgtasks.redaction import masked
from avgtasks.reports import text
from avgtasks.tracking import write_tags
from avgtasks.tracking.cleanup import delete_run
from avgtasks.tracking.connection import best_effort
from avgtasks.tracking.registry import Registry


def register(
    session: Session,
    config: GateConfig,
    average: UploadedAverage | RegisteredAverage,
    evaluation: Evaluation | None,
) -> Version:
    """The one version of a result. Call this under the model's lock."""
    registry = Registry(session.connection, config.register.name)
    if isinstance(average, RegisteredAverage):
        version = average.version
        if record := registry.pruned(version.version):
            write_tags.add_cache_keys_to_pruned(registry, record, average.cache_keys)
            return version
        if average.is_rechecked:
            write_tags.set_rechecked(registry, version.version, config.alias)
    elif found := registry.with_build(average.key, average.build.id):  # another run uploaded it too
        version = found
    else:
        evaluation = scores_of(average.build.id, evaluation)
        description = text.markdown(text.Report(config, average, evaluation), brief=True)
        tags = write_tags.first_tags(average, evaluation) | masked(config.register.tags)
        version = registry.create(average, tags, description)
    registry.remove_duplicates(version)
    write_tags.assign_cache_keys(registry, version, average.cache_keys)
    if isinstance(average, UploadedAverage) and not registry.uses(average):
        # Another run registered the same result first.
        with best_effort():
            delete_run(session.connection, average.run_id)
    return version


def scores_of(build: str | None, evaluation: Evaluation | None) -> Evaluation | None:
    """The scores, unless they are another model's."""
    return evaluation if evaluation and evaluation.subject == build else None
