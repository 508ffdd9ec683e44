import os
from pathlib import Path

import pytest
from mlflow import MlflowClient
from support.stores import checkpoint, content, state
from support.tensors import assert_same

import avgtasks
from avgtasks.api.stores import any_store
from avgtasks.errors import InputError
from avgtasks.pipeline.session import Session


def test_mlflows_uris_open_with_no_run_and_their_names_reopen(mlflow_server):
    os.environ["MLFLOW_TRACKING_URI"] = mlflow_server.url
    client = MlflowClient(mlflow_server.url)
    run = client.create_run(experiment := client.create_experiment("uris")).info
    Path("saves").mkdir()
    Path("saves/weights.pt").write_bytes(checkpoint(1))
    client.log_artifacts(run.run_id, "saves", "saves")
    logged = client.create_logged_model(experiment, "net", source_run_id=run.run_id)
    client.log_model_artifacts(logged.model_id, "saves")
    client.finalize_logged_model(logged.model_id, "READY")
    client.create_registered_model("uris")
    client.create_model_version("uris", f"{run.artifact_uri}/saves", run.run_id)

    in_run = f"runs:/{run.run_id}"
    proxied = run.artifact_uri.replace(":", "/artifacts", 1)
    folders = [
        f"{in_run}/saves",
        f"{in_run}/net",
        "models:/uris/latest",
        f"{run.artifact_uri}/saves",
    ]
    with any_store() as open_uri, Session() as session:
        for uri in [*folders, f"{mlflow_server.url}/api/2.0/{proxied}/saves"]:
            name = open_uri(uri).file("weights.pt").name
            assert content(session.artifacts.open(name)) == checkpoint(1)
            with pytest.raises(InputError, match="does not exist"):
                open_uri(f"{uri}/none.pt")
        with pytest.raises(InputError, match="a password or a signature"):
            session.artifacts.open(f"{mlflow_server.url}/a.pt?X-Amz-Signature=1")
    assert_same(avgtasks.load_weights(f"{in_run}/saves/weights.pt"), state(1))
