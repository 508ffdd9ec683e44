"""Importing and calling the functions that a recipe names, and reporting their failures."""

from __future__ import annotations

import copy
import functools
import importlib
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from avgtasks import redaction
from avgtasks.errors import AvgtasksError, InputError, suggestion
from avgtasks.models.isolated_imports import PrivateModules, is_library
from avgtasks.utils import lazy
from avgtasks.utils.lazy import torch
from avgtasks.utils.live_functions import LiveFunction

# Imports, random generators and torch's tracing belong to the whole process, so only one run's
# code may be active at a time.
user_code_lock = threading.RLock()
_ERROR_CHARACTERS = 1000


class UserCode:
    """One run's view of the recipe's `module:name` functions, looked for in `folder` first.

    `surroundings` returns a context that is entered around them, to point them at the run's MLflow.
    With `works_in_folder`, the folder is the current one while they run.
    """

    def __init__(
        self,
        folder: Path,
        functions: Collection[str] = (),
        surroundings: Callable[[], AbstractContextManager[None]] = nullcontext,
        works_in_folder: bool = False,
    ) -> None:
        if not folder.is_dir():
            raise InputError(
                f"The recipe's code folder {folder} is not on this machine. Check `code`."
            )
        self.folder, self._functions, self._surroundings = folder, functions, surroundings
        named = [name for name in functions if not isinstance(name, LiveFunction)]
        self._modules = PrivateModules(folder, [module_of(name) for name in named])
        self._works_in_folder, self._is_active = works_in_folder, False
        self._default_dtype: torch.dtype | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Take the lock, and put this run's modules in place. Any call into them needs this."""
        with user_code_lock:
            if self._is_active:
                yield
                return
            self._is_active = True
            uses_torch = self._functions or lazy.is_imported()  # a command alone does not
            try:
                with (
                    self._own_default_dtype() if uses_torch else nullcontext(),
                    self._surroundings(),
                    chdir(self.folder) if self._works_in_folder else nullcontext(),
                    self._modules.in_place(),
                ):
                    yield
            finally:
                self._is_active = False

    @contextmanager
    def _own_default_dtype(self) -> Iterator[None]:
        """Keep a default dtype that the recipe's code sets to that code alone."""
        outer = torch.get_default_dtype()
        torch.set_default_dtype(self._default_dtype or outer)
        try:
            yield
        finally:
            self._default_dtype = torch.get_default_dtype()
            torch.set_default_dtype(outer)

    def check(self) -> None:
        """Raise if a function cannot be imported."""
        for function in self._functions:
            self.resolve(function)

    def call(self, function: str, args: Mapping[str, Any], *positional: object) -> Any:
        """Call a function with a recipe's `args`."""
        guard_secrets(dict(args), "args")
        # A copy, since a function that changes its arguments would change the recipe.
        return self.resolve(function)(*positional, **copy.deepcopy(args))

    def resolve(self, function: str) -> Callable[..., Any]:
        """Import and return the function that `module:name` names."""
        if isinstance(function, LiveFunction):
            return function.target
        module_name, _, path = function.partition(":")
        with self.active(), blamed(f"Importing {function}"):
            try:
                module = importlib.import_module(module_name)
            except ModuleNotFoundError as error:
                is_itself_missing = f"{module_name}.".startswith(f"{error.name}.")
                if not is_itself_missing:  # it is there, and lacks something that it imports
                    raise
                raise InputError(
                    f"{function}: there is no module {error.name!r}. Put it beside the recipe, or "
                    "install it."
                ) from None
            try:
                found = functools.reduce(getattr, path.split("."), module)
            except AttributeError:
                raise InputError(
                    f"{function}: {getattr(module, '__file__', module_name)} has no {path!r}."
                    + (suggestion(path, vars(module)) or " Check the name.")
                ) from None
        if not callable(found):
            raise InputError(f"{function} is not a function. Name a function or a class.")
        return found


def module_of(function: str) -> str:
    return function.partition(":")[0]


def guard_secrets(given: object, key: str) -> None:
    """Keep the secrets in a command or in `args` out of later messages. Raise if one is masked."""
    for path, secret in redaction.secrets_in(given, path=key):
        if secret == redaction.MASK:
            raise InputError(
                f"{path} has {secret} in place of a secret, as a recipe on record does. Put the "
                "real value back, or have your code read it from the environment."
            )
        redaction.remember(secret)


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Turn a failure of the user's code into an InputError that names `what` and their line."""
    try:
        yield
    except AvgtasksError:
        raise
    except (Exception, SystemExit) as error:
        # Prefect logs the whole chain of causes, whose text cannot be masked.
        trace = "".join(traceback.format_exception(error))
        cause = error if redaction.redact(trace) == trace else None
        message = redaction.redact(error)[:_ERROR_CHARACTERS].rstrip(".")
        raise InputError(
            f"{what} raised {type(error).__name__}: {message}{_where(error)}. "
            "Fix that, then run again."
        ) from cause


def _where(error: BaseException) -> str:
    """Return the traceback's last line in the user's code, or else its last outside avgtasks."""
    ours = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith((ours, "<"))]
    theirs = [frame for frame in outside if not is_library(Path(frame.filename))] or outside
    return f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
