import copy
import pickle
from pathlib import Path

import pytest
from pydantic import ValidationError

from avgtasks import InputError, Recipe
from avgtasks.discovery.paths import places_of
from avgtasks.recipe import placeholders
from avgtasks.utils import limits

BASE = "source:\n  runs: [abc]\nregister:\n  name: model\n"


def read(text, encoding="utf-8"):
    Path("recipe.yaml").write_bytes(text.encode(encoding))
    return Recipe.from_yaml("recipe.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_saved_on_windows(encoding):
    text = BASE.replace("model", "modèle").replace("\n", "\r\n").replace(" ", "\xa0")
    assert read(text, encoding).registry.name == "modèle"


@pytest.mark.parametrize("run_id", ["0123", "12e45678", "1" * 32, "0b1010", "1_000"])
def test_a_run_id_that_looks_like_a_number_stays_as_typed(run_id):
    assert read(BASE.replace("abc", run_id)).source.runs == (run_id,)


def test_values_mean_what_their_author_meant():
    recipe = read(
        BASE.replace("model", "no")
        + "select:\n  steps: 10:20\naverage:\n  weights: ema:0.9\n"
        + "evaluate:\n  function: a:b\n  metric: loss\n"
        + "  args: {lr: 1e-3, n: 5, crop: 10:20, id: 007, quoted: '5', fast: true, no_gpu: ~}\n"
        + "promote:\n"
    )
    assert (recipe.registry.name, recipe.select.steps) == ("no", "10:20")
    assert recipe.evaluate.args == {
        "lr": 0.001,
        "n": 5,
        "crop": "10:20",
        "id": "007",
        "quoted": "5",
        "fast": True,
        "no_gpu": None,
    }
    assert recipe.promote.alias == "champion"
    assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("selct: {last: 3}", "no key 'selct'. Did you mean 'select'?"),
        ("select: {lats: 3}", "select: there is no key 'lats'. Did you mean 'last'?"),
        ("select: {last: 3, last: 4}", "line 5: 'last' appears twice"),
        ("select: {last: 0}", "select.last: input should be greater"),
        ("select: {best: 3}", "Name the logged metric"),
        ("select: {best: 3, metric: reward}", "mode: min or mode: max"),
        ("select: {steps: '20:10'}", "lower step first"),
        ("select: 3", "write keys and values here"),
        ("average: {weights: cosine}", "use uniform, linear"),
        ("average: {search: auto}", "in a recipe, an evaluate section"),
        ("promote: {alias: latest}", "but not latest or vN"),
        ("model: {factory: models.build}", "write module:name"),
        ("model: !!python/object/apply:os.getcwd []", "is not supported"),
        ("select:\n\tlast: 3", "line 6 is not valid YAML"),
        ("a: &a [*a]", "depth of nesting"),
        ("#" * limits.RECIPE_BYTES, "size of the recipe"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_name_the_key_and_the_remedy(text, message):
    with pytest.raises(InputError, match="recipe.yaml") as caught:
        read(BASE + text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("selct: {}", ["there is no key 'selct'. Did you mean 'select'?"]),
        (
            "model: {zzz: 1}",
            ["model: there is no key 'zzz'. Its keys are factory, args, example, device_map."],
        ),
        ("select: {steps: '2:1'}", ["select.steps: steps is '2:1'; put the lower step first."]),
        (
            "evaluate: {metric: loss}",
            ["evaluate: one of function, command and lm_eval is required; add it."],
        ),
        (
            "average: {weights: [x]}",
            [
                "average.weights: input should be a valid string, not ['x'].",
                "average.weights.0: input should be a valid number, unable to parse string as a "
                "number, not 'x'.",
            ],
        ),
        (
            "promote: {guards: {'f1[cat]': {}}}",
            ["promote.guards.f1[cat]: give max_drop or max_rise."],
        ),
    ],
)
def test_each_problem_is_a_sentence_led_by_its_key(text, lines):
    with pytest.raises(InputError) as caught:
        read(BASE + text)
    assert str(caught.value).split("\n  ") == ["recipe.yaml is not a valid recipe:", *lines]


def test_a_recipe_is_a_plain_value():
    recipe = read(BASE + "select: {last: 3}")
    assert dict(recipe) == {name: getattr(recipe, name) for name in Recipe.model_fields}
    for same in (copy.copy(recipe), copy.deepcopy(recipe), pickle.loads(pickle.dumps(recipe))):
        assert same == recipe
    assert recipe.model_copy(update={"code": "elsewhere"}) != recipe
    assert "last=3" in repr(recipe)
    assert recipe.model_dump(mode="json", exclude_defaults=True) == {
        "source": {"runs": ["abc"]},
        "select": {"last": 3},
        "register": {"name": "model"},
        "code": str(Path.cwd()),
    }


@pytest.mark.slow
def test_prefect_takes_a_recipe_as_one_argument():
    from prefect import flow
    from prefect.utilities.collections import isiterable, visit_collection

    @flow
    def takes(recipe: Recipe): ...

    recipe = read(BASE)
    assert not isiterable(recipe)
    renamed = visit_collection(recipe, lambda v: "new" if v == "model" else v, return_data=True)
    assert renamed == read(BASE.replace("model", "new"))
    for parameters in ({"recipe": recipe}, takes.serialize_parameters({"recipe": recipe})):
        assert takes.validate_parameters(parameters) == {"recipe": recipe}


def test_fixed_words_are_read_in_any_letter_case():
    words = "MIN Float16 FLOOR Common CUDA:1 Auto TIES Balanced Max TRUE EMA:0.9".split()
    text = BASE + (
        "select: {{metric: Loss, mode: {}}}\n"
        "average:\n  dtype: {}\n  integers: {}\n  keys: {}\n  device: {}\n  search: {}\n"
        "  method: {}\n  base: /Base\n"
        "model: {{device_map: {}}}\n"
        "evaluate: {{function: A:B, metric: Acc, mode: {}}}\n"
        "promote: {{alias: Live, approval: {}}}\n"
    )
    recipe = read(text.format(*words))
    assert recipe == read(text.format(*map(str.lower, words)))
    assert (recipe.select.mode, recipe.select.metric, recipe.promote.alias) == (
        "min",
        "Loss",
        "Live",
    )
    assert read(f"{BASE}average: {{weights: {words[-1]}}}").average.weights == "ema:0.9"


def test_a_tilde_is_the_home_folder_only_where_a_shell_takes_it_so(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    here = Path.cwd()
    text = "source: {paths: [~old, ~/new]}\nregister: {name: m}\naverage: {base: ~base}\ncode: ~/my"
    Path("~recipe.yaml").write_text(text)
    recipe = Recipe.from_yaml("~recipe.yaml")
    assert places_of(recipe.source.settings, {}) == (f"{here}/~old", "/home/me/new")
    assert (recipe.average.base, recipe.code) == (f"{here}/~base", "/home/me/my")


@pytest.mark.parametrize(
    ("written", "logged", "expected"),
    [
        ("{params.x}", "24", 24),
        ("{params.x}", "1e-05", 1e-5),
        ("{params.x}", "False", False),
        ("{params.x}", "None", None),
        ("{params.x}", "[64, 32]", [64, 32]),
        ("{params.x}", "007", "007"),
        ("{params.x}", "net #2", "net #2"),
        ("{params.x}", "*a: [", "*a: ["),
        ({"params.x": None}, "24", 24),
        ({"sizes": [1, "{params.x}"]}, "24", {"sizes": [1, 24]}),
        ("resnet{params.x}", "18", "resnet18"),
        ("{run_name}", "18", "18"),
        ("{{params.x}} {text} {{jinja}}", "18", "{params.x} {text} {{jinja}}"),
    ],
)
def test_placeholders_in_a_factorys_args(written, logged, expected):
    (value,) = placeholders.filled({"arg": written}, lambda name: logged).values()
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"register": {"name": "m", "package": "a:save"}, "promote": {}}, "Add promote.served"),
        ({"register": {"name": "m", "tags": {"avgtasks.key": "x"}}}, "neither avgtasks. nor"),
        ({"model": {"factory": "a:b", "args": {"n": "{params.n}"}}}, "model.args needs a run"),
    ],
)
def test_packaging_tags_and_placeholders_are_checked_before_anything_runs(sections, message):
    usual = {"source": {"paths": "run"}, "register": {"name": "m"}}
    with pytest.raises(ValidationError, match=message):
        Recipe(evaluate={"function": "a:score", "metric": "loss"}, **usual | sections)
