"""`init`: print a recipe for a run."""

from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.libraries import quiet_libraries


def command(arguments: Namespace) -> Printed:
    quiet_libraries()
    from avgtasks.recipe import Source
    from avgtasks.recipe.drafts import TrainingRun, draft
    from avgtasks.session import Session
    from avgtasks.stages.discover import discover
    from avgtasks.tracking import runs
    from avgtasks.tracking.scores import match_scores
    from avgtasks.tracking.series import find_series

    with Session() as session:
        run = runs.get_run(session.connection, arguments.run_id)
        series = find_series(session.artifacts, session.checkpoints, run, None)
        described = TrainingRun(
            id=arguments.run_id,
            name=run.info.run_name,
            experiment=runs.experiment_name(session.connection, run),
            metrics=list(run.data.metrics),
            paths=[listed.path for listed in series.listed],
        )

        def find_offset(source: Source, metric: str) -> int | None:
            chosen = series
            if source.pattern:
                chosen = find_series(session.artifacts, session.checkpoints, run, source.pattern)
            return match_scores(chosen, metric, None).offset

        text = draft(
            described,
            lambda *sections: discover(session, *sections).checkpoints,
            session.checkpoints.chosen,
            find_offset,
        )
    return text, None
