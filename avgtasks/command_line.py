"""An evaluation command as the user types it, checked once for the flag and the recipe."""

import shlex

from avgtasks.errors import InputError

PLACEHOLDER = "{path}"
USUAL_TIMEOUT_SECONDS = 6 * 3600.0
_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1", "&>", "2>/dev/null"}


def split_command(command: str) -> list[str]:
    """The program and its arguments, split as a shell would split them."""
    joined = command.replace("\\\n", "")
    try:
        words = shlex.split(joined)
    except ValueError as error:
        raise InputError(f"The command cannot be split: {error}. Check its quotes.") from None
    unquoted = _OPERATORS.intersection(joined.split())
    if operator := next((word for word in words if word in unquoted), None):
        raise InputError(
            f"The command has {operator}, but it runs without a shell. Put it in a script, or "
            f"""write: sh -c 'python eval.py "$1" {operator} ...' sh {PLACEHOLDER}"""
        )
    if not any(PLACEHOLDER in word for word in words[1:]):
        raise InputError(
            f"The command has no {PLACEHOLDER}, so it would never see a candidate. Put that where "
            f"the checkpoint goes, as in: python eval.py --checkpoint {PLACEHOLDER}"
        )
    return words
