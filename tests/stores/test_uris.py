import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.servers import free_port
from support.stores import AWKWARD_NAMES, checkpoint, content

from avgtasks.errors import InputError, UnavailableError
from avgtasks.storage import uris


def test_a_path_imports_no_client_and_makes_no_folder():
    Path("epoch_1.pt").write_bytes(checkpoint(1))
    script = """
import sys
from avgtasks.api.stores import any_store
with any_store() as open_uri:
    open_uri("epoch_1.pt").read(0, 10)
print(*sys.modules)"""
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    modules = subprocess.check_output([sys.executable, "-c", script], env=os.environ | root)
    assert not set(b"mlflow prefect requests tenacity boto3 fsspec".split()) & set(modules.split())
    assert os.listdir() == ["epoch_1.pt"]


@pytest.mark.parametrize("name", [*AWKWARD_NAMES, "try:"])
def test_local_files_escaped_or_not(open_uri, name):
    Path(name).mkdir()
    (path := Path(name, "a.pt").absolute()).write_bytes(b"x")
    escaped = path.as_uri()
    for uri in (f"{name}/a.pt", f"file://{path}", escaped, escaped.replace("//", "//localhost", 1)):
        assert content(open_uri(uri)) == b"x"


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("sftp://me:p@ss@host:22/a.pt", "sftp://me@host:22/a.pt"),
        ("https://t0ken@host/a.pt", "https://host/a.pt"),
        ("https://host/a.pt?sv=1&sig=abc", "https://host/a.pt"),
        ("zip://a.pt::https://host/a.zip?api_key=1", "zip://a.pt::https://host/a.zip"),
        ("s3://AKIA:se/cret@bucket/a.pt", "s3://bucket/a.pt"),
    ],
)
def test_secrets_are_taken_out_and_refused_in_a_pipeline(uri, public):
    assert uris.without_secrets(uri) == public
    with pytest.raises(InputError) as raised:
        uris.refuse_secrets(uri)
    assert f" {public} " in str(raised.value)


@pytest.mark.parametrize(
    "uri",
    [
        "abfss://container@account.dfs.core.windows.net/a.pt",
        "hf://org/net@main/a.pt",
        "s3://bucket/a?token=1:2@3",
        "https://host:8443/a@b.pt?download=true",
        "zip://a.pt::run@2.zip",
    ],
)
def test_what_only_looks_like_a_secret_stays(uri):
    assert uris.without_secrets(uri) == uri


@pytest.mark.parametrize(
    ("uri", "hidden", "remedy"),
    [
        ("s3://bucket/a.pt", ["boto3"], "avgtasks[s3]"),
        ("gs://bucket/a.pt", ["gcsfs", "google.cloud"], "gcsfs"),
        ("az://container/a.pt", ["adlfs"], "pip install adlfs"),
        ("s4://bucket/a.pt", [], "unknown scheme"),
        ("s3://", [], "names no bucket"),
    ],
)
def test_a_missing_package_or_scheme_is_exit_2(cli, monkeypatch, uri, hidden, remedy):
    for module in hidden:
        monkeypatch.setitem(sys.modules, module, None)
    done = cli("inspect", uri)
    assert done.status == 2
    assert remedy in done.err


def test_s3_without_credentials_and_without_a_server(cli, open_uri):
    os.environ.update(
        MLFLOW_S3_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}",
        AWS_SHARED_CREDENTIALS_FILE="none",
        AWS_CONFIG_FILE="none",
        AWS_MAX_ATTEMPTS="1",
    )
    done = cli("inspect", "s3://bucket/run")
    assert done.status == 2
    assert "AWS_ACCESS_KEY_ID" in done.err
    os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
    with pytest.raises(UnavailableError, match="MLFLOW_S3_ENDPOINT_URL"):
        open_uri("s3://bucket/run")
