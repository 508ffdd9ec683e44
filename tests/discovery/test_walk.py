"""The folder walker and the globs that are built on it."""

import os
import threading
from pathlib import Path

import pytest

from avgtasks.storage import globs
from avgtasks.storage.disk import LocalFolder
from avgtasks.storage.remote import RemoteFolder
from avgtasks.storage.source import MemorySource
from avgtasks.storage.walk import walk


def make(files, **links):
    for name in files.split():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    for name, target in links.items():
        os.symlink(target, f"run/{name}")


def prefixes(**options):
    return [prefix for prefix, _ in walk(LocalFolder(Path("run"), "run"), **options)]


class DiskAsStore:
    """A remote store that serves the current folder."""

    def list(self, path, name):
        return [(entry.name, None if entry.is_dir() else 0) for entry in Path(path).iterdir()]

    def file(self, path, name, size):
        return MemorySource(memoryview(b""), name)

    def open(self, uri):
        return RemoteFolder(self, uri.removeprefix("store://bucket").lstrip("/") or ".", uri)


def test_a_search_follows_links_last_and_only_to_new_folders():
    make("run/epoch_1/a/w.pt elsewhere/w.pt", a_latest="epoch_1", b_other="../elsewhere", up="..")
    skipped = {}
    found = prefixes(enter_twice=False, on_skip=skipped.__setitem__)
    assert found == ["", "epoch_1/", "epoch_1/a/", "b_other/"]
    assert skipped == {"a_latest/": "run/epoch_1", "up/": os.getcwd()}


def test_a_part_may_be_a_link_to_another_part_but_not_back_up():
    make("run/encoder/a/w.pt", decoder="encoder", here=".", up="..")
    assert prefixes(enter_twice=True) == ["", "decoder/", "encoder/", "decoder/a/", "encoder/a/"]
    assert prefixes(enter_twice=True, max_depth=1) == ["", "decoder/", "encoder/"]


def test_the_folders_of_one_remote_level_are_listed_side_by_side():
    make("run/a/w.pt run/b/w.pt run/c/w.pt")
    all_have_started = threading.Barrier(3, timeout=30)

    class Store(DiskAsStore):
        def list(self, path, name):
            if path != "run":
                all_have_started.wait()
            return super().list(path, name)

    assert len(globs.expand_in_store("store://bucket/run/**/*.pt", Store().open)) == 3


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("run/*", "run/lr[1] run/lr1 run/m1.pt"),
        ("run/*/", "run/lr[1] run/lr1"),
        ("run/.*", "run/.hidden"),
        ("run/l?[1]/*", "run/lr[1]/a.pt"),
        ("run/m[12].pt", "run/m1.pt"),
        ("run/*/b.pt", "run/lr1/b.pt"),
        ("run/**/*.pt", "run/m1.pt run/lr[1]/a.pt run/lr1/b.pt"),
    ],
)
def test_a_glob_means_the_same_on_disk_and_in_a_store(pattern, expected):
    make("run/m1.pt run/lr[1]/a.pt run/lr1/b.pt run/.hidden/c.pt")
    in_store = globs.expand_in_store(f"store://bucket/{pattern}", DiskAsStore().open)
    assert {item.name.removeprefix("store://bucket/") for item in in_store} == set(expected.split())
    assert sorted(globs.expand_on_disk(pattern)) == sorted(expected.split())


def test_a_glob_on_disk_keeps_broken_links_and_the_path_as_typed():
    make("run/epoch_1/w.pt", epoch_2="gone")
    assert globs.expand_on_disk("./run/epoch_*") == ["./run/epoch_1", "./run/epoch_2"]
    assert globs.expand_on_disk("run/*/../epoch_1/*") == ["run/epoch_1/../epoch_1/w.pt"]


def test_a_glob_reaches_a_folder_by_its_own_name_rather_than_through_a_link():
    make("run/epoch_1/a/w.pt", a_latest="epoch_1")
    assert globs.expand_on_disk("run/*/**/*.pt") == ["run/epoch_1/a/w.pt"]
