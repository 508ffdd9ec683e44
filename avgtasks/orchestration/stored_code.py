"""Carrying a recipe's modules and scripts to other machines, through MLflow."""

import hashlib
import os
import shutil
from pathlib import Path

from avgtasks.errors import InputError
from avgtasks.evaluators.command import check_script
from avgtasks.evaluators.scripts import script_files
from avgtasks.models.imports import bundle
from avgtasks.models.user_code import module_of
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import Code
from avgtasks.tracking.results import Results
from avgtasks.utils.live_functions import LiveFunction


def store_code(session: Session, code: Code, experiment: str) -> Code:
    """The same code, from a copy in MLflow that is known to import. None needs no copy."""
    if code.is_stored:
        return code
    parts, folder = code.parts, session.code(code).folder
    for function in parts.functions:
        if isinstance(function, LiveFunction) and not function.is_importable:
            raise InputError(
                f"Other machines cannot import {function}. Define it at the top level of a module "
                "in the recipe's code folder."
            )
    copy = session.scratch.new_folder() / "code"
    bundle(folder, map(module_of, parts.functions), copy)
    for script in script_files(folder, parts.commands, parts.task_paths):
        if (inside := Path(os.path.normpath(script))).is_relative_to(folder):
            (target := copy / inside.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(script, target)
    session.code(Code(str(copy), parts)).check()
    for command in parts.commands:
        check_script(copy, command, "below the recipe's code folder, which workers get")
    if not (files := sorted(file for file in copy.rglob("*") if _is_source(file))):
        return Code(None, parts)
    contents = [(str(file.relative_to(copy)), file.read_bytes()) for file in files]
    digest = hashlib.sha256(repr(contents).encode()).hexdigest()
    run_id = Results(session.connection, experiment).stored_code(digest, copy.parent)
    return Code(f"runs:/{run_id}/code", parts)


def _is_source(file: Path) -> bool:
    return file.is_file() and file.suffix != ".pyc"
