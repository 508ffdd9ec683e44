"""What a flow and its GPU job send each other. tests/deploy runs real jobs."""

import json
from pathlib import Path

import pytest
from support.team import GATED

from avgtasks import InputError, Recipe
from avgtasks.orchestration.gpu_job import JobRequest, Mailbox
from avgtasks.pipeline.driver import Stages
from avgtasks.pipeline.session import Session
from avgtasks.tracking.results import Results


def test_records_arrive_whole_but_only_from_the_same_version(team):
    recipe = Recipe.from_yaml(team.recipe(team.train(), average={"search": "auto"}, **GATED))
    with Session() as session, Results(session.connection, "avgtasks").mailbox() as model_id:
        stages, mailbox = Stages(session, recipe), Mailbox(session, recipe.registry, model_id)
        built = stages.build(selection := stages.discover())
        version = built.result.registered(stages.register(built.result, built.scores))
        for request in (JobRequest(selection, force=True), JobRequest(version)):
            mailbox.write_request(request)
            assert mailbox.read_request().force == request.force
        assert mailbox.read_request().subject.selection == version.selection
        mailbox.write_request(JobRequest(selection))
        assert mailbox.read_request() == JobRequest(selection)
        mailbox.write_reply(built)
        assert mailbox.read_reply() == built

        file = Path(team.client.get_logged_model(model_id).artifact_location, "Order.json")
        file.write_text(json.dumps({"selection": None, "average": None}))
        with pytest.raises(InputError, match="the other has 0.1.0"):
            mailbox.read_request()
