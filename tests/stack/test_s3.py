"""`s3://` URIs against SeaweedFS alone."""

import json
import os
from collections import Counter
from contextlib import suppress
from urllib.parse import urlparse

import pytest
from support.proxy import FaultProxy
from support.servers import Mlflow, s3_client
from support.stores import AWKWARD_NAMES, OPTIMIZER_BYTES, checkpoint, content, state
from support.tensors import assert_same, load, reference_mean

import avgtasks
from avgtasks.api.stores import any_store
from avgtasks.errors import ChangedError, InputError
from avgtasks.pipeline.session import Session
from avgtasks.storage.scratch import entries_folder
from avgtasks.tracking.address import Address


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_client(tmp_path_factory.mktemp("s3")) as client:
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


def test_reads_carry_mlflows_key_payer_and_owner(server, put, monkeypatch):
    key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    server.put_object(Bucket="team", Key="locked/epoch_0.pt", Body=checkpoint(0), **key)
    with pytest.raises(InputError):
        avgtasks.load_weights("s3://team/locked/epoch_0.pt")

    monkeypatch.setenv(
        "MLFLOW_S3_UPLOAD_EXTRA_ARGS", json.dumps(key | {"RequestPayer": "requester"})
    )
    assert_same(avgtasks.load_weights("s3://team/locked/epoch_0.pt"), state(0))

    sent = []
    monkeypatch.setenv("MLFLOW_S3_EXPECTED_BUCKET_OWNER", "123456789012")
    with FaultProxy(urlparse(server.meta.endpoint_url).port) as front:
        front.spoil("", lambda exchange: sent.append(exchange.request_headers), times=-1)
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", front.url)
        with suppress(InputError), any_store() as open_uri:  # whoever SeaweedFS says the owner is
            open_uri("s3://team/locked/")
    assert {(h["x-amz-request-payer"], h["x-amz-expected-bucket-owner"]) for h in sent} == {
        ("requester", "123456789012")
    }


def test_gunicorn_in_front_of_a_bucket_that_it_does_not_sign_for(server, put, tmp_path):
    os.environ["MLFLOW_ENABLE_PROXY_MULTIPART_DOWNLOAD"] = "false"
    options = "--gunicorn-opts", "--timeout 60"
    with Mlflow(tmp_path / "mlflow", *options, artifacts="s3://team/proxied") as mlflow:
        for epoch in range(3):
            put(f"proxied/run/epoch_{epoch}.pt", checkpoint(epoch))
        with FaultProxy(mlflow.port) as front:
            os.environ["MLFLOW_TRACKING_URI"] = front.url
            found = avgtasks.average("mlflow-artifacts:/run", None, section="model").state_dict
    assert_same(found, reference_mean([state(epoch) for epoch in range(3)]))
    pulls = Counter(line for line, _ in front.log if "/artifacts/run/epoch_" in line)
    assert sorted(pulls.values()) == [1, 1, 3]
