import sys
from pathlib import Path

import pytest

from avgtasks.models import fingerprint
from avgtasks.models.user_code import UserCode

FILES = {
    "entry.py": "from parts import near\n\ndef score(model):\n    import late\n    return near.A\n",
    "parts/__init__.py": "",
    "parts/near.py": "from .far import B\nA = B + 1\n",
    "parts/far.py": "B = 1\n",
    "late.py": "C = 1\n",
    "unrelated.py": "D = 1\n",
}


def hash_with(edits=()):
    Path("parts").mkdir(exist_ok=True)
    for name, text in (FILES | dict(edits)).items():
        Path(name).write_text(text, newline="")
    return fingerprint.of_functions(UserCode(Path.cwd(), ["entry:score"]), ["entry:score"])


@pytest.mark.parametrize("name", FILES)
def test_every_imported_file_counts_and_no_other(name):
    is_changed = hash_with() != hash_with({name: f"{FILES[name]}EDIT = 2\n"})
    assert is_changed == (name != "unrelated.py")


@pytest.mark.parametrize("text", ["# why\nB = 1  # one\n", "B=(1)\r\n\r\n", "\ufeffB = 1"])
def test_comments_and_layout_do_not_count(text):
    assert hash_with() == hash_with({"parts/far.py": text})


def test_the_folders_place_does_not_count(monkeypatch):
    here = hash_with()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert hash_with() == here


def test_a_notebooks_functions_and_settings_count_but_not_its_counters(monkeypatch):
    notebook = vars(sys.modules["__main__"])
    for name in ("score", "helper", "SCALE", "calls"):
        monkeypatch.setitem(notebook, name, 0)

    def after(cell):
        exec(cell, notebook)
        return fingerprint.of_functions(UserCode(Path.cwd()), ["__main__:score"])

    first = after(
        "def helper(): return SCALE\n"
        "def score(model):\n    global calls\n    calls += 1\n    return helper()"
    )
    assert after("score(None)") == first
    assert len({first, after("SCALE = 2"), after("def helper(): return -SCALE")}) == 3
