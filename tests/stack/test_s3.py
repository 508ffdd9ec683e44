"""`s3://` URIs against SeaweedFS alone."""

import json
import os
from contextlib import suppress

import boto3
import pytest
from botocore.exceptions import BotoCoreError, ClientError
from support.servers import Process, free_port, wait_for
from support.stores import AWKWARD_NAMES, OPTIMIZER_BYTES, checkpoint, content, state
from support.tensors import assert_same, load, reference_mean

import avgtasks
from avgtasks.errors import ChangedError, InputError
from avgtasks.local.stores import any_store
from avgtasks.session import Session
from avgtasks.storage.cache import entries_folder
from avgtasks.tracking.address import Address

ACCOUNTS = {"admin": ["Admin", "Read", "Write", "List"], "reader": ["Read"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": name}], "actions": actions}
        for name, actions in ACCOUNTS.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    command = "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false".split()
    command += "-s3 -s3.config=s3.json -s3.port.iceberg=0 -master.volumeSizeLimitMB=64".split()
    command += ["-volume.max=0", *(f"-{name}={port}" for name, port in ports.items())]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    client = boto3.client(
        "s3", endpoint_url=url, aws_access_key_id="admin", aws_secret_access_key="admin"
    )

    def has_bucket():
        with suppress(BotoCoreError, ClientError):
            return client.create_bucket(Bucket="team")

    with Process(command, folder):
        wait_for(has_bucket, "SeaweedFS")
        yield client


def settings(server, account="admin"):
    keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], account)
    return keys | {"MLFLOW_S3_ENDPOINT_URL": server.meta.endpoint_url}


@pytest.fixture
def put(server):
    os.environ.update(settings(server))
    return lambda key, data=b"": server.put_object(Bucket="team", Key=key, Body=data)


def test_a_prefix_is_averaged_from_the_weights_alone(put):
    put("run 1/")
    for epoch in (1, 2, 10):
        put(f"run 1/epoch={epoch}.ckpt", checkpoint(epoch))
    avgtasks.average("s3a://team/run 1", "out.pt", last=2, weights_only=True)
    assert_same(load("out.pt"), reference_mean([state(2), state(10)]))
    assert 0 < sum(e.stat().st_blocks * 512 for e in entries_folder().iterdir()) < OPTIMIZER_BYTES


def test_long_listings_markers_and_awkward_names(put):
    for name in AWKWARD_NAMES:
        put(f"odd/{name}/")
        put(f"odd/{name}_$folder$")
        put(f"odd/{name}/{name}", name.encode())
    for number in range(1001):
        put(f"many/{number}")
    with any_store() as open_uri, any_store() as elsewhere:
        assert len(open_uri("s3://team/many/").files) == 1001
        odd = open_uri("s3://team").folder("odd")
        assert odd.entries == dict.fromkeys(AWKWARD_NAMES)
        for name in AWKWARD_NAMES:
            assert content(elsewhere(odd.folder(name).file(name).name)) == name.encode()


def test_an_overwrite_is_seen(put):
    put("last.pt", checkpoint(1))
    with any_store() as open_uri:
        source = open_uri("s3://team/last.pt")
        source.read(0, 10)
        put("last.pt", checkpoint(2))
        with pytest.raises(ChangedError):
            source.read(100_000, 10)
        assert content(open_uri(source.name)) == checkpoint(2)
        assert source.saved_at


def test_a_blocks_environment_and_an_account_that_may_not_list(server):
    server.put_object(Bucket="team", Key="closed/a.pt", Body=b"a")
    with Session(Address("sqlite:///none.db", variables=settings(server, "reader"))) as session:
        assert content(session.artifacts.open("s3://team/closed/a.pt")) == b"a"
        with pytest.raises(InputError, match="No access.*AWS_PROFILE"):
            session.artifacts.open("s3://team/closed/")
        with pytest.raises(InputError, match="No access.*AWS_PROFILE"):
            session.artifacts.root_folder("s3://team/closed", "runs:/1").file("a.pt")


@pytest.mark.parametrize(
    ("uri", "account", "message"),
    [
        ("s3://team/none", "admin", "does not exist"),
        ("s3://none/run", "admin", "the bucket does not exist"),
        ("s3://team/run", "stranger", "AWS_ACCESS_KEY_ID"),
    ],
)
def test_what_is_missing_is_exit_2(server, cli, uri, account, message):
    os.environ.update(settings(server, account))
    done = cli("inspect", uri)
    assert done.status == 2
    assert message in done.err
