import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

from avgtasks import InputError
from avgtasks.models.user_code import UserCode


def folder(name, **modules):
    for module, text in modules.items():
        path = Path(name, f"{module.replace('__', '/')}.py").absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return Path(name).absolute()


def call(code, function):
    with code.active():
        return code.resolve(function)()


@pytest.fixture
def imported(monkeypatch):
    """Import a module as the program that calls avgtasks would."""
    names = []

    def run(path, name):
        monkeypatch.syspath_prepend(path)
        names.append(name)
        return importlib.import_module(name)

    yield run
    for name in names:
        del sys.modules[name]


def test_two_folders_with_the_same_names_keep_their_own_even_for_late_imports():
    main = "def which():\n    from parts import helper\n    return helper.NAME"
    a, b = (UserCode(folder(n, mine=main, parts__helper=f"NAME = {n!r}")) for n in "ab")
    before = list(sys.path)
    assert [call(code, "mine:which") for code in (a, b, a, b)] == list("abab")
    assert (sys.path, {"mine", "parts", "parts.helper"} & sys.modules.keys()) == (before, set())


def test_a_module_that_only_another_recipe_has_is_not_found():
    assert call(UserCode(folder("a", helper="def one(): return 1")), "helper:one") == 1
    with pytest.raises(InputError, match="No module named 'helper'"):
        UserCode(folder("b", mine="from helper import one")).resolve("mine:one")


def test_a_module_is_imported_once_for_a_run_and_again_for_the_next():
    path = folder("a", mine="calls = []\ndef count():\n    calls.append(1)\n    return len(calls)")
    first = UserCode(path)
    assert [call(code, "mine:count") for code in (first, first, UserCode(path))] == [1, 2, 1]


def test_an_edit_that_keeps_the_files_size_and_date_is_seen(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for value in (1, 2):
        path = folder("a", mine=f"def value(): return {value}")
        os.utime(path / "mine.py", (1000, 1000))
        assert call(UserCode(path), "mine:value") == value
    assert os.listdir("a") == ["mine.py"]


def test_what_a_module_puts_on_the_path_is_its_own():
    def project(name):
        library = folder(f"{name}-library", shared=f"NAME = {name!r}")
        return UserCode(
            folder(
                name,
                mine=f"import sys\nsys.path.append({str(library)!r})\n"
                "def which():\n    import shared\n    return shared.NAME",
            )
        )

    a, b = project("a"), project("b")
    a.resolve("mine:which")
    assert [call(code, "mine:which") for code in (b, a)] == ["b", "a"]


def test_the_callers_own_import_is_shared_until_its_file_changes(imported):
    path = folder("a", mine="SETTING = 'default'\ndef setting(): return SETTING")
    module = imported(path, "mine")
    module.SETTING = "set by the caller"
    assert call(UserCode(path), "mine:setting") == "set by the caller"
    folder("a", mine="def setting(): return 'edited'")
    assert (call(UserCode(path), "mine:setting"), sys.modules["mine"]) == ("edited", module)


def test_the_callers_module_from_another_folder_is_not_taken_for_the_recipes(imported):
    theirs = imported(folder("elsewhere", helper="NAME = 'theirs'"), "helper")
    path = folder("a", helper="NAME = 'ours'", mine="import helper\nwhich = lambda: helper.NAME")
    assert (call(UserCode(path), "mine:which"), sys.modules["helper"]) == ("ours", theirs)


def test_a_data_folder_does_not_hide_the_package_of_its_name():
    path = folder("a", mine="import numpy\ndef zero(): return numpy.zeros(()).item()")
    (path / "numpy").mkdir()
    assert call(UserCode(path), "mine:zero") == 0


def test_a_default_dtype_stays_with_the_run_that_set_it():
    Path("wide.py").write_text(
        "import torch\ntorch.set_default_dtype(torch.float64)\nnew = lambda: torch.ones(1)"
    )
    code = UserCode(Path.cwd())
    new = code.resolve("wide:new")
    assert torch.get_default_dtype() == torch.float32
    with code.active():
        assert new().dtype == torch.float64
