"""A recipe's own modules: found beside it, or carried to other machines through MLflow."""

import hashlib
import importlib.metadata
import shutil
from collections.abc import Iterable
from pathlib import Path

from avgtasks import limits
from avgtasks.evaluation.user_code import import_closure, put_on_path, resolve
from avgtasks.recipe import Recipe
from avgtasks.storage.scratch import workspace
from avgtasks.tracking import artifacts, results


def functions_of(recipe: Recipe) -> list[str]:
    named = [
        recipe.model.factory,
        recipe.model.example,
        recipe.average.refresh_batchnorm,
        recipe.evaluate and recipe.evaluate.function,
        recipe.promote and recipe.promote.function,
    ]
    return [name for name in named if name]


def folder_of(recipe: Recipe) -> Path:
    code = recipe.code or "."
    if not code.startswith("runs:/"):
        return Path(code).expanduser().absolute()

    def fetch() -> Path:
        # Always a copy: importing writes bytecode, and a local store must stay as it is.
        stored = artifacts.local_copy(artifacts.open_folder(code))
        return Path(shutil.copytree(stored, workspace.new_folder() / "code"))

    return workspace.kept(f"code {code}", fetch)


def activate(recipe: Recipe) -> None:
    """Make the recipe's functions importable, and fail now if one is not."""
    if functions := functions_of(recipe):
        put_on_path(folder_of(recipe))
        for function in functions:
            resolve(function)


def bundle(recipe: Recipe, modules: Iterable[str]) -> tuple[Path, set[str]]:
    """A copy of the local files that some modules import, and the distributions they need."""
    folder, copy = folder_of(recipe), workspace.new_folder() / "code"
    files, outside = import_closure(folder, modules)
    size = sum(file.stat().st_size for file in files)
    limits.check(str(folder), "the size of the recipe's modules", size, limits.CODE_BYTES)
    copy.mkdir()
    for file in files:
        (target := copy / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    providers = importlib.metadata.packages_distributions()
    return copy, {providers[name][0] for name in outside if name in providers}


def portable(recipe: Recipe) -> Recipe:
    """The same recipe, with its modules in MLflow and known to import from there."""
    if (recipe.code or "").startswith("runs:/"):
        return recipe
    copy, _ = bundle(recipe, [name.partition(":")[0] for name in functions_of(recipe)])
    activate(recipe.model_copy(update={"code": str(copy)}))
    if not (files := sorted(copy.rglob("*.py"))):
        return recipe.model_copy(update={"code": None})
    contents = [(str(file.relative_to(copy)), file.read_bytes()) for file in files]
    for cached in list(copy.rglob("__pycache__")):
        shutil.rmtree(cached)
    digest = hashlib.sha256(repr(contents).encode()).hexdigest()
    run_id = results.stored_code(recipe.registry.experiment, digest, copy.parent)
    return recipe.model_copy(update={"code": f"runs:/{run_id}/code"})
