"""The private names of other libraries that formats/ and storage/ rely on.

Most are overridden or called only in a rare case, so nothing else would fail if one were renamed.
"""

import inspect
import io
import pickle

import fsspec
import pytest
from torch.distributed.checkpoint import filesystem

from avgtasks.formats import pickles


@pytest.mark.parametrize("name", ["find_class", "persistent_load", "get_extension"])
def test_the_unpickler_still_calls_the_methods_that_keep_a_files_code_from_running(name):
    assert f"self.{name}(" in inspect.getsource(pickle._Unpickler)
    assert name in vars(pickles.InertUnpickler)


def test_the_unpickler_still_has_its_table_of_opcodes_and_its_stack():
    seen = {}

    class Unpickler(pickle._Unpickler):
        def load_none(self):
            seen.update(vars(self))
            self.stack.append("ours")

        dispatch = pickle._Unpickler.dispatch | {pickle.NONE[0]: load_none}

    assert Unpickler(io.BytesIO(pickle.dumps(None, 2))).load() == "ours"
    assert seen.keys() >= {"stack", "read", "proto", "memo"}


@pytest.mark.parametrize("name", ["save", "persistent_id", "memoize", "write", "memo", "dispatch"])
def test_the_pickler_still_has_what_ours_builds_on(name):
    assert hasattr(pickle._Pickler(io.BytesIO()), name)
    assert f"self.{name}" in inspect.getsource(pickle._Pickler)


def test_pickle_still_has_the_names_of_python_2():
    assert pickle._compat_pickle.IMPORT_MAPPING["__builtin__"] == "builtins"
    assert pickle._compat_pickle.NAME_MAPPING["__builtin__", "xrange"] == ("builtins", "range")


def test_fsspec_still_splits_a_uri_into_a_path_and_options():
    driver, uri = fsspec.get_filesystem_class("ftp"), "ftp://me@host:2121/runs/a.pt"
    assert driver._strip_protocol(uri) == "/runs/a.pt"
    assert driver._get_kwargs_from_urls(uri) == {"host": "host", "port": 2121, "username": "me"}


def test_torch_still_has_the_class_that_our_distributed_checkpoints_name():
    place = filesystem._StorageInfo(relative_path="__0_0.distcp", offset=1, length=2)
    assert vars(place).keys() >= {"relative_path", "offset", "length"}
