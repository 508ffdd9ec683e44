from types import SimpleNamespace

import pytest
from support.servers import free_port
from support.stores import AWKWARD_NAMES, OPTIMIZER_BYTES, checkpoint, content, state
from support.tensors import assert_same

import avgtasks
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.errors import ChangedError, InputError, UnavailableError
from avgtasks.pipeline.evaluate.context import surviving_input
from avgtasks.settings.options import Options


def test_only_the_weights_are_fetched_and_only_once(web):
    web.files["/epoch=1.pt"] = checkpoint(1)
    assert_same(avgtasks.load_weights(f"{web.url}/epoch%3D1.pt"), state(1))
    first = web.sent.pop("/epoch=1.pt")
    assert_same(avgtasks.load_weights(f"{web.url}/epoch%3D1.pt"), state(1))
    assert first < OPTIMIZER_BYTES / 8
    assert web.sent["/epoch=1.pt"] < 10


@pytest.mark.parametrize("lacks", [(), ("ranges",), ("etags",), ("ranges", "etags", "lengths")])
def test_an_overwritten_file_is_never_served_stale(web, open_uri, lacks):
    vars(web).update(dict.fromkeys(lacks, False))
    for seed in (1, 2):
        web.files["/last.pt"] = checkpoint(seed)
        assert_same(avgtasks.load_weights(f"{web.url}/last.pt"), state(seed))
    source = open_uri(f"{web.url}/last.pt")
    expected = (False, None) if "etags" in lacks else (True, 1735689600)
    assert (source.version is not None, source.saved_at) == expected


@pytest.mark.parametrize("change", ["overwritten", "deleted"])
def test_a_change_between_two_reads_is_reported(web, open_uri, change):
    web.files["/last.pt"] = checkpoint(1)
    source = open_uri(f"{web.url}/last.pt")
    source.read(0, 10)
    web.files = {"/last.pt": checkpoint(2)} if change == "overwritten" else {}
    with pytest.raises(ChangedError):
        source.check_unchanged()
    with pytest.raises(ChangedError):
        source.read(100_000, 10)


def test_an_index_page_is_a_folder_whose_names_reopen(web, open_uri):
    web.files = {f"/run/{name}/{name}.pt": name.encode() for name in AWKWARD_NAMES}
    web.files["/run/empty"] = b""
    run = open_uri(f"{web.url}/run")
    assert (run.files, run.file("empty").size) == (["empty"], 0)
    files = [folder.file(folder.files[0]) for folder in map(run.folder, run.folders)]
    assert {content(open_uri(file.name)).decode() for file in files} == set(AWKWARD_NAMES)
    assert f"{web.url}/run/epoch=2/epoch=2.pt" in [file.name for file in files]


def test_a_signature_is_sent_and_never_shown(web, open_uri):
    web.files["/epoch_1.pt"], web.signature = checkpoint(1), "s3cret"
    plain = f"{web.url}/epoch_1.pt"
    signed = f"{plain}?X-Amz-Date=20250101&X-Amz-Signature=s3cret"
    assert open_uri(signed).name == plain
    assert content(open_uri(plain)) == checkpoint(1)
    assert open_uri(f"{signed}&other=1").name != plain
    assert_same(avgtasks.load_weights(signed), state(1))
    with pytest.raises(InputError, match="expired") as raised:
        open_uri(signed.replace("s3cret", "0ld").replace("://", "://me:hunter2@"))
    assert "0ld" not in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_an_input_behind_a_closed_door_is_not_taken_for_gone(web, open_uri):
    session = SimpleNamespace(workspace=OpenCheckpoints(open_uri, print))
    ref = SimpleNamespace(uri=f"{web.url}/best.pt")
    average = SimpleNamespace(selection=SimpleNamespace(base=None))
    assert surviving_input(session, average, ref, Options()) is None
    web.status = 403
    with pytest.raises(InputError, match="No access"):
        surviving_input(session, average, ref, Options())


def test_failures_say_whose_fault_they_are(web, open_uri):
    with pytest.raises(InputError, match="does not exist"):
        open_uri(f"{web.url}/none.pt")
    web.status = 503
    with pytest.raises(UnavailableError, match="503"):
        open_uri(f"{web.url}/none.pt")
    with pytest.raises(UnavailableError, match="refused"):
        open_uri(f"http://127.0.0.1:{free_port()}/none.pt")
