"""Carrying a recipe's modules to other machines, through MLflow."""

import hashlib

from avgtasks.models.imports import bundle
from avgtasks.models.user_code import module_of
from avgtasks.recipe.needs import Code
from avgtasks.session import Session
from avgtasks.tracking.results import Results


def store_code(session: Session, code: Code, experiment: str) -> Code:
    """The same functions, from a copy in MLflow that is known to import. None needs no copy."""
    if code.is_stored:
        return code
    copy = session.scratch.new_folder() / "code"
    bundle(session.code(code).folder, map(module_of, code.functions), copy)
    session.code(Code(str(copy), code.functions)).check()
    if not (files := sorted(copy.rglob("*.py"))):
        return Code(None, code.functions)
    contents = [(str(file.relative_to(copy)), file.read_bytes()) for file in files]
    digest = hashlib.sha256(repr(contents).encode()).hexdigest()
    run_id = Results(session.connection, experiment).stored_code(digest, copy.parent)
    return Code(f"runs:/{run_id}/code", code.functions)
