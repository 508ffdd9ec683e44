"""MLflow's GCS and Azure stores, and fsspec's drivers, against emulators and an SFTP server.

Each test is skipped without its client library and its server: gcp-storage-emulator (PyPI),
azurite (npm) and rclone.
"""

import base64
import os
import shutil
import socket
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from mlflow import MlflowClient
from support.servers import Process, free_port, wait_for
from support.stores import OPTIMIZER_BYTES, checkpoint, content, state
from support.tensors import assert_same, load, reference_mean

import avgtasks
from avgtasks.api.stores import any_store
from avgtasks.errors import ChangedError, InputError
from avgtasks.storage.scratch import entries_folder

AZURE_KEY = base64.b64encode(b"dummy").decode()


@contextmanager
def serving(command, port, **env):
    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    with Process(command, "server", **env):
        wait_for(listens, command[0])
        yield


@pytest.fixture
def gcs(monkeypatch):
    import fsspec

    address = f"127.0.0.1:{(port := free_port())}"
    # Google's libraries would otherwise ask a metadata address, and Google, about this machine.
    os.environ.update(
        STORAGE_EMULATOR_HOST=f"http://{address}",
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST=address,
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    )
    for protocol in ("gs", "gcs"):
        monkeypatch.setitem(fsspec.config.conf, protocol, {"token": "anon"})
    pytest.importorskip("google.cloud.storage")
    pytest.importorskip("gcp_storage_emulator")
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1"]
    with serving([*command, "--port", port, "--in-memory", "--default-bucket", "team"], port):
        yield "gs://team", "gs://team", "gcsfs"


@pytest.fixture
def azure():
    blobs = pytest.importorskip("azure.storage.blob")
    port = free_port()
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = connection = (
        f"DefaultEndpointsProtocol=http;AccountName=lab;AccountKey={AZURE_KEY};"
        f"BlobEndpoint=http://127.0.0.1:{port}/lab;"
    )
    command = "azurite-blob --disableTelemetry --skipApiVersionCheck --blobHost 127.0.0.1".split()
    with serving([*command, "--blobPort", port], port, AZURITE_ACCOUNTS=f"lab:{AZURE_KEY}"):
        blobs.BlobServiceClient.from_connection_string(connection).create_container("team")
        yield "wasbs://team@lab.blob.core.windows.net", "az://team", "adlfs"


def check_folder(uri, write):
    """Average a folder of three epochs, and overwrite one of them while it is being read."""
    shutil.rmtree(entries_folder(), ignore_errors=True)
    for epoch in range(3):
        write(f"epoch={epoch}.ckpt", checkpoint(epoch))
    done = avgtasks.average(uri, "out.pt", weights_only=True, force=True)
    assert_same(load("out.pt"), reference_mean([state(epoch) for epoch in range(3)]))
    assert 0 < sum(e.stat().st_blocks * 512 for e in entries_folder().iterdir()) < OPTIMIZER_BYTES
    with any_store() as open_uri:
        source = open_uri(f"{uri}/epoch=0.ckpt")
        assert source.saved_at
        write("epoch=0.ckpt", checkpoint(7))
        with pytest.raises(ChangedError):
            content(source)
        assert content(open_uri(source.name)) == checkpoint(7)
        with pytest.raises(InputError, match="does not exist"):
            open_uri(f"{uri}/none.ckpt")
    return done


@pytest.mark.parametrize("cloud", ["gcs", "azure"])
def test_a_runs_artifacts_are_read_by_ranges(request, sqlite_uri, cloud):
    location, fsspec_location, driver = request.getfixturevalue(cloud)
    os.environ["MLFLOW_TRACKING_URI"] = sqlite_uri
    client = MlflowClient(sqlite_uri)
    run = client.create_run(client.create_experiment(cloud, f"{location}/runs")).info

    def write(name, data):
        Path(name).write_bytes(data)
        client.log_artifact(run.run_id, name, "saves")

    check_folder(f"runs:/{run.run_id}/saves", write)
    if location.startswith("wasbs"):  # fsspec has no such scheme, so MLflow's client reads it
        check_folder(f"{run.artifact_uri}/saves", write)
    pytest.importorskip(driver)
    check_folder(f"{run.artifact_uri}/saves".replace(location, fsspec_location), write)


def test_sftp_with_a_password():
    pytest.importorskip("paramiko")
    (folder := Path("files/run").absolute()).mkdir(parents=True)
    port = free_port()
    command = ["rclone", "serve", "sftp", folder.parent, "--addr", f"127.0.0.1:{port}"]
    command += "--user me --pass hunter2 --dir-cache-time 0s --cache-dir cache".split()
    with serving(command, port):
        uri = f"sftp://me:hunter2@127.0.0.1:{port}/run"
        done = check_folder(uri, lambda name, data: (folder / name).write_bytes(data))
        assert "hunter2" not in repr(done)
        with pytest.raises(InputError, match="No access"):
            avgtasks.load_weights(uri.replace("hunter2", "wrong"))
