"""Everything that one run holds: its MLflow client, scratch space, checkpoints, code and models."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from avgtasks.core.workspace import Workspace
from avgtasks.evaluators.scripts import runnable_copy
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models.build import ModelSpec, loader_for
from avgtasks.models.user_code import UserCode
from avgtasks.recipe.stage_config import Code
from avgtasks.records import Selection
from avgtasks.storage import expand_home
from avgtasks.storage.copies import local_copy
from avgtasks.storage.disk import pooled_handle
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.scratch import Scratch
from avgtasks.tracking.address import Address, MlflowEnvGuard
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.connection import Connection

if TYPE_CHECKING:
    from avgtasks.models.load import ModelLoader


class Session:
    """The state of one run. Its stages may use it from several threads.

    It ends with `close`, or when nothing refers to it any more.

    `results` is where averages go if they must outlive the session. That is so for tasks outside
    our own flow, where we cannot tell which task is the last. Such a session also keeps no model in
    memory from one task to the next.
    """

    def __init__(
        self,
        address: Address | None = None,
        *,
        block: str | None = None,
        results: Scratch | None = None,
    ) -> None:
        self.connection = Connection(address or Address.of_process())
        # The name of the connection block, which GPU jobs and Dask workers load too.
        self.block = block
        # What a command selected before it started its flow, so that the flow need not look again.
        self.selection: Selection | None = None
        # Whether a schedule started the run, and not a person or a trigger.
        self.is_scheduled = False
        # For each version that this run has measured again, by URI: whether it is still the result.
        self.rechecked: dict[str, bool] = {}
        self.scratch = Scratch()
        self.results = results or self.scratch
        self._downloads = Downloads(self.scratch)
        self.artifacts = Artifacts(self.connection, self._downloads, self.scratch)
        self.workspace = Workspace(self.artifacts.open, self._downloads.discard)
        self._lock = threading.Lock()
        self._code: dict[Code, UserCode] = {}
        self._keeps_models = results is None
        self._idle_loaders: dict[object, ModelLoader] = {}
        self._clean_up = weakref.finalize(self, _clean_up, self._downloads, self.scratch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._idle_loaders:
            self._idle_loaders.popitem()[1].release()
        self._code.clear()
        self.workspace.clear()
        self._clean_up()

    def downloading(self) -> AbstractContextManager[None]:
        """Return a context for downloads, which keeps the cache bounded and free of damage."""
        return self._downloads.tidied()

    def code(self, code: Code) -> UserCode:
        """Return a recipe's functions, which this run imports only once."""
        with self._lock:
            if code not in self._code:
                guard = MlflowEnvGuard(self.connection.address)
                # A worker's own folder has none of the files that the code may open by name.
                works_in_folder = code.is_stored and bool(code.parts.files)
                folder, functions = self._folder_of(code), code.parts.functions
                self._code[code] = UserCode(folder, functions, guard, works_in_folder)
            return self._code[code]

    def check_code(self, code: Code) -> None:
        """Raise now if a function, a program or a file that the recipe names is missing."""
        code.parts.check(self.code(code))

    def _folder_of(self, code: Code) -> Path:
        """Return the folder that holds a recipe's code. Stored code is downloaded first."""
        if not (code.parts or code.parts.uses_harness):  # then it need not be on this machine
            return self.scratch.new_folder()
        if not code.is_stored:
            return expand_home(code.location or ".").absolute()
        stored = local_copy(self.artifacts.open_folder(code.location or ""), self.scratch)
        may_write = code.parts.commands or code.parts.files
        return runnable_copy(stored, self.scratch.new_folder()) if may_write else stored

    @contextmanager
    def loader(
        self, spec: ModelSpec, code: Code, described_by: Checkpoint | None
    ) -> Iterator[ModelLoader | None]:
        """Yield a model loader that no other thread is using, or None if there is no model."""
        key = repr(spec), code, None if spec.factory else described_by
        loader = self._idle_loaders.pop(key, None)
        loader = loader or loader_for(spec, self.code(code), described_by, self.scratch)
        is_reusable = False
        try:
            yield loader
            is_reusable = self._keeps_models
        finally:
            if loader and is_reusable:
                self._idle_loaders = {key: loader}
            elif loader:
                loader.release()


def _clean_up(downloads: Downloads, scratch: Scratch) -> None:
    downloads.cancel()
    scratch.close()
    pooled_handle.cache_clear()  # an open handle would keep a removed file's space
