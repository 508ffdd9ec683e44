import io
import tarfile
import time
import zipfile
from pathlib import Path
from typing import ClassVar

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile
from support.stores import AWKWARD_NAMES, OPTIMIZER_BYTES, checkpoint, content, state
from support.tensors import assert_same, load, reference_mean

import avgtasks
from avgtasks.api.stores import any_store
from avgtasks.errors import ChangedError, InputError


class Shelf(fsspec.AbstractFileSystem):
    """A user's own driver, which caches its listings as most do, and has one flat folder."""

    protocol = "shelf"
    files: ClassVar = {}
    has_etags, sent = True, 0

    def ls(self, path, detail=True, **_):
        if path not in ("", "run"):
            raise FileNotFoundError(path)
        listed = [
            {"name": name, "type": "file", "size": len(data)}
            | ({"ETag": str(hash(data))} if self.has_etags else {})
            for name, data in self.files.items()
        ]
        top = [{"name": "run", "type": "directory", "size": 0}]
        return self.dircache.setdefault(path, listed if path else top)

    def _open(self, path, mode="rb", **options):
        return ShelfFile(self, path, mode, **options)


class ShelfFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        Shelf.sent += len(data := Shelf.files[self.path][start:end])
        return data


@pytest.fixture(params=[True, False], ids=["etags", "no version"])
def shelf(request):
    fsspec.register_implementation("shelf", Shelf)
    Shelf.files, Shelf.sent, Shelf.has_etags = {}, 0, request.param
    return Shelf


@pytest.fixture
def memory():
    yield (filesystem := fsspec.filesystem("memory"))
    filesystem.store.clear()


def test_a_folder_is_averaged_from_the_weights_alone(shelf):
    shelf.files = {f"run/epoch_{n}.pt": checkpoint(n) for n in (1, 2, 10)}
    done = avgtasks.average("shelf://run", "out.pt", last=2, weights_only=True)
    assert [each.path for each in done.inputs] == [f"shelf://run/epoch_{n}.pt" for n in (2, 10)]
    assert_same(load("out.pt"), reference_mean([state(2), state(10)]))
    assert shelf.sent < OPTIMIZER_BYTES


def test_an_overwritten_file_is_never_served_stale(shelf, open_uri):
    for seed in (1, 2):
        shelf.files["run/last.pt"] = checkpoint(seed)
        source = open_uri("shelf://run/last.pt")
        assert content(source) == checkpoint(seed)
        assert (source.version is not None) == shelf.has_etags


def test_a_change_between_two_reads_is_reported(shelf, open_uri):
    shelf.files["run/last.pt"] = checkpoint(1)
    source = open_uri("shelf://run/last.pt")
    source.read(0, 10)
    source.check_unchanged()
    shelf.files["run/last.pt"] = checkpoint(2)
    with pytest.raises(ChangedError):
        source.check_unchanged()
    if shelf.has_etags:
        with pytest.raises(ChangedError):
            source.read(100_000, 10)


def test_names_reopen_elsewhere(memory, open_uri):
    memory.pipe({f"/run/{name}/{name}": name.encode() for name in AWKWARD_NAMES[:4]})
    run = open_uri("simplecache::memory://run/")
    files = [run.folder(name).file(name) for name in run.folders]
    with any_store() as elsewhere:
        assert [content(elsewhere(f.name)).decode() for f in files] == sorted(AWKWARD_NAMES[:4])
    assert abs(files[0].saved_at - time.time()) < 600
    with pytest.raises(InputError, match="does not exist"):
        open_uri("memory://run/none")


def archive(kind, seeds):
    members = {f"run/epoch_{n}.pt": checkpoint(seed) for n, seed in enumerate(seeds)}
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as file:
            for name, data in members.items():
                file.writestr(name, data)
    else:
        with tarfile.open(fileobj=buffer, mode="w") as file:
            for name, data in members.items():
                (info := tarfile.TarInfo(name)).size = len(data)
                file.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize(("kind", "is_local"), [("zip", True), ("zip", False), ("tar", False)])
def test_checkpoints_in_an_archive(web, kind, is_local):
    target = f"all.{kind}" if is_local else f"{web.url}/all.{kind}"
    for seeds in ((1, 2), (3, 4)):
        web.files[f"/all.{kind}"] = data = archive(kind, seeds)
        Path(f"all.{kind}").write_bytes(data)
        uri = f"{kind}://run::{target}"
        done = avgtasks.average(uri, "out.pt", weights_only=True, force=True)
        assert_same(load("out.pt"), reference_mean([state(seed) for seed in seeds]))
        assert_same(avgtasks.load_weights(done.inputs[0].path), state(seeds[0]))
        assert_same(avgtasks.load_weights(uri.replace("run", "run/epoch_1.pt", 1)), state(seeds[1]))


def test_another_chain(memory, open_uri):
    memory.pipe("/run/sub/a.txt", b"a")
    file = open_uri("dir://sub::memory://run").file("a.txt")
    assert content(open_uri(file.name)) == b"a"


@pytest.mark.parametrize("folder", ["", "run/"])
def test_a_glob_inside_an_archive(folder):
    with zipfile.ZipFile("saved.zip", "w") as archive:
        for step in (1, 3, 20):
            archive.writestr(f"{folder}step_{step}.pt", checkpoint(step))
    result = avgtasks.average(f"zip://{folder}step_?.pt::saved.zip", None)
    assert_same(result.state_dict, reference_mean([state(1), state(3)]))
