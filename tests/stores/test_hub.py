import json
import os
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save
from support.servers import free_port
from support.stores import AWKWARD_NAMES, checkpoint, content, state
from support.tensors import assert_same, reference_mean

import avgtasks
from avgtasks.api.stores import any_store
from avgtasks.errors import InputError, UnavailableError


@pytest.fixture
def hub(web):
    os.environ.update(HF_ENDPOINT=web.url, HF_HUB_CACHE=str(Path("hub").absolute()), HF_TOKEN="no")
    return web


def model(seed):
    return {"config.json": b"{}", "model.safetensors": save(state(seed))}


def test_a_revision_is_resolved_once_and_the_name_keeps_its_commit(hub, open_uri):
    first = hub.commit(model(1))
    assert open_uri("hf://org/net").name == f"hf://org/net@{first}"
    hub.commit(model(2))
    file = open_uri("hf://org/net/model.safetensors")
    assert content(file) == save(state(1))
    assert_same(avgtasks.load_weights(file.name), state(1))
    assert_same(avgtasks.load_weights("hf://org/net"), state(2))


@pytest.mark.parametrize(
    ("uri", "revision", "kind"),
    [
        ("hf://org/net@refs/pr/3/sub", "refs/pr/3", "model"),
        ("hf://models/org/net@fix%2Fbias/sub/", "fix/bias", "model"),
        ("hf://datasets/org/net@v1.0/sub", "v1.0", "dataset"),
    ],
)
def test_revisions_kinds_and_awkward_names(hub, open_uri, uri, revision, kind):
    hub.commit({f"sub/{n}": n.encode() for n in AWKWARD_NAMES}, revision, (kind, "org/net"))
    folder = open_uri(uri)
    with any_store() as elsewhere:
        found = [content(elsewhere(folder.file(name).name)).decode() for name in folder.files]
    assert found == sorted(AWKWARD_NAMES)


def test_a_mirror_whose_index_names_a_commit_that_it_lacks(hub, open_uri):
    commit, hub.stale_commit = hub.commit(model(1)), "f" * 40
    folder = open_uri("hf://org/net")
    assert (folder.name, set(folder.files)) == (f"hf://org/net@{commit}", set(model(1)))


def test_copies_for_other_frameworks_are_not_fetched(hub, cli):
    junk = bytes(range(256)) * 8000
    copies = dict.fromkeys(
        "flax_model.msgpack 64.tflite onnx/model.onnx openvino/openvino_model.bin "
        "coreml/a.mlpackage/Data/weights/weight.bin".split(),
        junk,
    )
    copies |= {"tf_model.h5": b"\x89HDF" + junk, "pytorch_model.bin": checkpoint(9)}
    commits = [hub.commit(model(seed) | copies, f"v{seed}") for seed in (1, 2)]
    report = json.loads(cli("inspect", "hf://org/net@v1", "--json").out)
    assert [each["path"] for each in report["checkpoints"]] == [f"hf://org/net@{commits[0]}"]
    assert report["checkpoints"][0]["step"] is None
    avgtasks.average(["hf://org/net@v1", "hf://org/net@v2"], "out")
    assert_same(load_file("out/model.safetensors"), reference_mean([state(1), state(2)]))
    assert max(hub.sent.get(f"/{c}/{path}", 0) for c in commits for path in copies) < 140_000


def test_the_hubs_own_cache_is_read_in_place_and_serves_offline(hub, open_uri):
    commit = hub.commit(model(1))
    fetched = open_uri("hf://org/net/model.safetensors")
    (snapshot := Path("hub/models--org--net/snapshots", commit)).mkdir(parents=True)
    for name, data in model(1).items():
        (snapshot / name).write_bytes(data)
    hub.sent.clear()
    assert_same(avgtasks.load_weights("hf://org/net"), state(1))
    assert hub.sent == {}
    assert open_uri(fetched.name).version == fetched.version

    os.environ["HF_HUB_OFFLINE"], hub.requests = "1", []
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        avgtasks.load_weights("hf://org/net")
    Path("hub/models--org--net/refs").mkdir()
    Path("hub/models--org--net/refs/main").write_text(commit)
    assert_same(avgtasks.load_weights("hf://org/net"), state(1))
    assert hub.requests == []


def test_a_gated_repository_needs_a_token(hub):
    hub.commit(model(1))
    hub.token = "hf_right"
    for uri in ("hf://org/net", "hf://org/net/model.safetensors"):
        with pytest.raises(InputError, match="HF_TOKEN"):
            avgtasks.load_weights(uri)
    os.environ["HF_TOKEN"] = hub.token
    assert_same(avgtasks.load_weights("hf://org/net"), state(1))


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("hf://org/other", "does not exist, or is private"),
        ("hf://org/net@v9", "no branch, tag or commit 'v9'"),
        ("hf://org/net/none.pt", "none.pt.* does not exist"),
        ("hf://gpt2", "ORG/REPO"),
    ],
)
def test_what_is_missing_is_named(hub, open_uri, uri, message):
    hub.commit(model(1))
    with pytest.raises(InputError, match=message):
        open_uri(uri)


def test_an_unreachable_hub(hub, open_uri):
    os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(UnavailableError, match="HF_ENDPOINT"):
        open_uri("hf://org/net")


def test_a_listing_that_stalls_is_given_up(hub, open_uri, monkeypatch):
    monkeypatch.setattr("avgtasks.storage.hub._LISTING_SECONDS", 0.2)
    hub.commit(model(1))
    hub.may_list.clear()
    try:
        with pytest.raises(UnavailableError, match=r"listing hf://org/net.*no answer in 0\.2 s"):
            open_uri("hf://org/net")
    finally:
        hub.may_list.set()


def test_revisions_keep_the_order_in_which_they_are_given(hub):
    commits = {seed: hub.commit(model(seed), f"v{seed}") for seed in (1, 2, 3)}
    done = avgtasks.average([f"hf://org/net@v{n}" for n in (2, 3, 1)], "out", weights=[1, 2, 5])
    assert [(each.path, each.weight) for each in done.inputs] == [
        (f"hf://org/net@{commits[n]}", weight / 8) for n, weight in ((2, 1), (3, 2), (1, 5))
    ]


def test_the_hub_is_asked_for_a_file_once_and_again_when_its_redirect_expires(hub, open_uri):
    data = bytes(range(256)) * 4000
    hub.commit({"config.json": b"{}", "large": data})
    file = open_uri("hf://org/net/large")
    for signature, starts in ((None, (0, 200_000, 400_000)), ("new", (600_000, 800_000))):
        hub.signature = signature
        for start in starts:
            assert file.read(start, 100) == data[start : start + 100]
    assert sum("/resolve/" in request for request in hub.requests) == 2


@pytest.mark.parametrize("where", ["/revision/", "/tree/", "/resolve/"])
@pytest.mark.parametrize("header", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=0'}])
def test_a_rate_limit_is_waited_out(hub, where, header):
    hub.commit(model(1))
    hub.limited, hub.refusals = where, [header]
    started = time.monotonic()
    assert_same(avgtasks.load_weights("hf://org/net"), state(1))
    assert (hub.refusals, time.monotonic() - started >= 1) == ([], True)


def test_a_rate_limit_of_an_hour_is_named(hub):
    hub.commit(model(1))
    hub.limited, hub.refusals = "/resolve/", [{"Retry-After": "3600"}] * 9
    with pytest.raises(UnavailableError, match=r"rate limit was reached .* HF_TOKEN"):
        avgtasks.load_weights("hf://org/net")
