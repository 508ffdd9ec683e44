import json
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from avgtasks import InputError, Recipe
from avgtasks.recipe import yaml_file

BASE = "source:\n  runs: [abc]\nregister:\n  name: model\n"
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
WINDOWS_CHARACTERS = bytes(range(32, 256)).decode("cp1252", "ignore")


def read(data):
    Path("recipe.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return yaml_file.read(Path("recipe.yaml"))


def recipe_of(text):
    Path("recipe.yaml").write_text(text)
    return Recipe.from_yaml("recipe.yaml")


def assert_same(found, expected):
    """Unlike ==, this tells 1 from 1.0 and from True."""
    assert json.dumps(found, sort_keys=True) == json.dumps(expected, sort_keys=True)


def saved_every_way(text):
    yield text.encode()
    for encoding in MARKED:
        yield f"\ufeff{text}".encode(encoding)
    if set(text) <= {*WINDOWS_CHARACTERS, "\n"}:
        data = text.encode("cp1252")
        if "\ufffd" in data.decode(errors="replace"):  # otherwise these bytes are UTF-8 too
            yield data


@pytest.mark.parametrize(
    "comment",
    ["", "coding: cp1252", "=*#~" * 900, "╔═╦╗░▒▓" * 500, "¤§¶±×÷•†" * 400],  # noqa: RUF001
    ids=["none", "declaration", "ascii art", "box art", "symbols"],
)
@pytest.mark.parametrize(
    "value", ["x", "é", "€", "Größe", "ÀÉÎÕÜàéîõü", "“½±°”™", "模型", "модель", "نموذج", "🙂🚀"]
)
def test_any_content_opens_in_any_encoding(comment, value):
    heading = f"# {comment}\n" if comment else ""
    for data in saved_every_way(f"{heading}a: {value}"):
        assert read(data) == {"a": value}


LINES = st.one_of(
    st.text(st.characters().filter(str.isprintable)),
    st.text(st.sampled_from([char for char in WINDOWS_CHARACTERS if char.isprintable()])),
)


@given(comment=LINES, repeats=st.integers(0, 200), value=LINES)
def test_the_encoding_never_changes_a_value(comment, repeats, value):
    quoted = value.replace("'", "''")
    for data in saved_every_way(f"# {comment}\n" * repeats + f"a: '{quoted}'\n"):
        assert read(data) == {"a": value}


@pytest.mark.parametrize(
    "data",
    [b"a: \x81\x8d", BASE.encode("utf-16-le"), BASE.encode("utf-16")[:-1], b"PK\x03\x04"],
    ids=["no encoding", "no mark", "cut short", "zip"],
)
def test_what_is_not_text_is_refused(data):
    with pytest.raises(InputError, match=r"recipe.yaml.* Save .* UTF-8"):
        read(data)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("{<<: *a}", {"x": 1, "y": 0.001}),
        ("{<<: [*a, *b]}", {"x": 1, "y": 0.001, "z": True}),
        ("{<<: [*b, *a]}", {"x": 2, "y": 0.001, "z": True}),
        ("{x: 3, <<: [*a, *b], z: ~}", {"x": 3, "y": 0.001, "z": None}),
        ("{<<: [{<<: *b}, *a]}", {"x": 2, "y": 0.001, "z": True}),
        ("{'<<': 5, <<: [*b]}", {"<<": 5, "x": 2, "z": True}),
        ("{<<: []}", {}),
    ],
)
def test_merged_keys_follow_yamls_order_and_are_typed(args, expected):
    document = read(f"a: &a {{x: 1, y: 1e-3}}\nb: &b {{x: 2, z: true}}\nargs: {args}")
    assert_same(document["args"], expected)


def test_a_section_merges_a_list():
    recipe = recipe_of(BASE + "select: {<<: [{last: 3}, {last: 4, every: 2}]}")
    assert (recipe.select.last, recipe.select.every) == (3, 2)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("!!str 12", "12"),
        ("!!str 1e3", "1e3"),
        ("!!str true", "true"),
        ("!!str null", "null"),
        ("! '12'", "12"),
        ("!!float 1", 1.0),
        ("!!float '1e3'", 1000.0),
        ('!!int "3"', 3),
        ("!!int 0x10", 16),
        ("!!bool 'yes'", True),
        ("!!bool False", False),
        ("!!null ''", None),
        ("0x10", "0x10"),
        ("1_000", 1000),
        ("2024-01-02", "2024-01-02"),
    ],
)
def test_a_tag_decides_an_arguments_type(written, expected):
    assert_same(read(f"args:\n  x: {written}"), {"args": {"x": expected}})


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("x: !!int 1.5", "'1.5' is not a whole number"),
        ("x: !!float ''", "'' is not a number"),
        ("x: !!bool maybe", "'maybe' is not true or false"),
        ("<<: 3", "<< merges keys and values"),
        ("<<: [{a: 1}, b]", "<< merges keys and values"),
    ],
)
def test_a_value_that_belies_its_tag_is_refused(written, message):
    with pytest.raises(InputError, match=f"line 2: {message}"):
        read(f"args:\n  {written}")


LOOKALIKES = ["12e45", "1_000", "no", "<<", "~", "", "a\xa0b", "007", "10:20", "-.5", "=", "args"]
TEXTS = st.text() | st.text("0123456789eE+-._:xo #'\n\xa0\x85") | st.sampled_from(LOOKALIKES)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | TEXTS
    | st.floats(allow_nan=False, allow_infinity=False),
    lambda values: st.lists(values) | st.dictionaries(TEXTS, values),
    max_leaves=12,
)


@given(args=st.dictionaries(TEXTS, JSON), pattern=TEXTS.filter(bool))
@example(args={text: text for text in LOOKALIKES}, pattern="null")
@example(args={"<<": {"small": 1e-07, "large": 1e22, "whole": 1.0, "zero": -0.0}}, pattern="*")
def test_a_written_recipe_reads_back_the_same(args, pattern):
    recipe = Recipe(
        source={"runs": ["12e45"], "pattern": pattern},
        average={"weights": [1e-07, 2]},
        evaluate={"function": "a:b", "metric": "loss", "args": args},
        register={"name": "no"},
        promote={},
        code=str(Path.cwd()),
    )
    document = recipe.model_dump(mode="json", exclude_defaults=True)
    text = yaml_file.dump(document)
    assert text.isascii()
    assert_same(recipe_of(text).model_dump(mode="json", exclude_defaults=True), document)
    assert_same(yaml.safe_load(text), document)
