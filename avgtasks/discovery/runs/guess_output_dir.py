"""Guessing where a run's trainer kept its checkpoints, for `avgtasks init` and for hints."""

import itertools
import os
import re
from collections.abc import Iterator

from avgtasks import storage
from avgtasks.discovery.runs.tracker import Run
from avgtasks.settings.sources import SourceSettings, escaped
from avgtasks.storage.source import Folder
from avgtasks.storage.walk import ShellFolder, visible_subfolders, walk

# Such as `output_dir`, `checkpoint/dirpath`, `trainer.default_root_dir` and `ckptPath`.
_FOLDER_KEY = re.compile(
    r"(?i)(checkpoints?|ckpts?|out(puts?)?|saved?|root|work|run|exp(eriment)?|results?|logs?|model)"
    r"[\W_]?(dir(ectory|path)?|path|folder|root|uri)$|[\W_](dirpath|output|out)$"
)
# These name what a run read.
_INPUT_KEY = re.compile(r"(?i)resum|pretrain|data|cache|init|load|base_?model|teacher|name_or|from")
_LIKELIEST = re.compile(r"(?i)(checkpoints?|ckpts?|save)[\W_]?dir|dirpath|out|^run_id$")
# These bound the search for a run's folder, which may start in a large home folder.
_DEEPEST, _MOST_FOLDERS = 4, 5000


def names_output(placeholder: str) -> bool:
    """Whether a placeholder plainly leads to what a run wrote."""
    return bool(_LIKELIEST.search(placeholder))


def logged_folders(run: Run) -> dict[str, str]:
    """Return the params and tags that may name a run's output folder, the likeliest first."""
    found = {}
    for name, value in run.placeholder_values().items():
        names_a_folder = _FOLDER_KEY.search(name) and not _INPUT_KEY.search(name)
        can_be_placeholder = "{" not in name and "}" not in name
        if names_a_folder and can_be_placeholder and value != "None":
            found[name] = value
    return dict(sorted(found.items(), key=lambda named: not names_output(named[0])))


def likely_sources(run: Run, tracking_uri: str) -> Iterator[SourceSettings]:
    """Yield sources that may lead to a run's checkpoints.

    They use placeholders, so that they fit later runs too.
    """
    run_id, starts = run.id, _starts(run)
    # Lightning puts this below `default_root_dir`, or below a tracking folder.
    lightning = f"{escaped(run.experiment_id)}/{{run_id}}/checkpoints"
    for name, value in logged_folders(run).items():
        for start in [None] if storage.is_absolute(value) else starts:
            for below in (f"/{lightning}", "/{run_id}", "/{run_name}", ""):
                yield SourceSettings(
                    runs=(run_id,), paths=(f"{{{name}}}{below}",), relative_to=start
                )
    if tracking_uri.startswith("file:"):
        starts.append(tracking_uri)
    for start in starts:
        for path in (lightning, *_near(start, run)):
            yield SourceSettings(runs=(run_id,), paths=(f"{escaped(start).rstrip('/')}/{path}",))


def _starts(run: Run) -> list[str]:
    """Return the folders that a relative path may have started at. MLflow does not record it."""
    script = run.tags.get("mlflow.source.name", "")
    beside_script = [os.path.dirname(script)] if os.path.isabs(script) else []
    return list(dict.fromkeys([os.getcwd(), *filter(os.path.isdir, beside_script)]))


def _near(start: str, run: Run) -> Iterator[str]:
    """Yield the folders near `start` that have the run's id or name, with a placeholder for it."""
    for folder in itertools.islice(_folders_below(start), _MOST_FOLDERS):
        above, name = os.path.split(os.path.relpath(folder, start))
        if name == run.id:
            own = "/checkpoints" if os.path.isdir(f"{folder}/checkpoints") else ""
            yield os.path.join(escaped(above), f"{{run_id}}{own}")
        elif name == run.name:
            yield os.path.join(escaped(above), "{run_name}")


def _folders_below(start: str) -> Iterator[str]:
    """Yield the visible folders below one, the shallower first."""
    # The deepest folders are named by their parents' listings, and need not be entered.
    top = ShellFolder(start)
    for prefix, folder in walk(top, _subfolders, enter_twice=True, max_depth=_DEEPEST - 1):
        yield from (below.name for below in _subfolders(prefix, folder).values())


def _subfolders(prefix: str, folder: Folder) -> dict[str, Folder]:
    try:
        return visible_subfolders(prefix, folder)
    except OSError:  # a broken mount nearby must not stop a guess
        return {}
