"""Which of the files and folders below a folder are checkpoints."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from avgtasks import limits
from avgtasks.discovery.steps import natural_order, steps_of
from avgtasks.formats import filenames, hub
from avgtasks.formats.files import looks_like_checkpoint
from avgtasks.formats.layout import describes_itself, weight_files
from avgtasks.storage.source import Folder, Source

_NEVER_WEIGHTS = re.compile(
    r"^\.|\.(json|jsonl|ya?ml|txt|md|log|csv|png|jpe?g|svg|html|py|npz|zip|pkl|partial|tmp)$", re.I
)
_LISTING_THREADS = 8


class Found(NamedTuple):
    """A checkpoint, not opened yet: the entry `name` of `parent`, at `path` below the root."""

    path: str
    parent: Folder
    name: str

    def open(self) -> Source | Folder:
        return self.parent.child(self.name)

    @property
    def folder(self) -> Folder | None:
        """The checkpoint's folder, or None if it is a single file."""
        return self.parent.folder(self.name) if self.parent.entries[self.name] is None else None


def holds_parts(folder: Folder) -> bool:
    """Whether the files are pieces of one checkpoint, rather than checkpoints of their own."""
    files = weight_files(folder)
    if len(files) < 2:
        return False
    return bool(filenames.rank_siblings(files)) or len(set(steps_of(files))) == 1


def holds_trainer_checkpoints(folder: Folder) -> bool:
    """A Trainer's output folder has the final model beside its `checkpoint-N` folders."""
    return any(
        re.fullmatch(r"(checkpoint|ckpt|epoch|step)[-_]?\d+", name) for name in folder.folders
    )


def find_checkpoints(root: Folder, prefix: str = "") -> list[Found]:
    """Every checkpoint below a folder, found from listings alone where the names allow it."""
    found: list[Found] = []
    unknown: list[Found] = []
    level: list[tuple[Found | None, Folder]] = [(None, root)]
    with ThreadPoolExecutor(_LISTING_THREADS) as pool:
        for depth in range(limits.NESTING + 2):
            if not level:
                break
            limits.check(root.name, "the depth of its folders", depth, limits.NESTING)
            list(pool.map(lambda item: item[1].entries, level))  # each may be a request
            current, level = level, []
            for listed, folder in current:
                if listed and _is_one_checkpoint(listed, folder):
                    found.append(listed)
                    continue
                above = f"{listed.path}/" if listed else prefix
                for name, size in folder.entries.items():
                    entry = Found(above + name, folder, name)
                    if size is None and not name.startswith("."):
                        level.append((entry, folder.folder(name)))
                    elif size is None or hub.is_hub(folder) or filenames.is_training_state(name):
                        continue
                    elif filenames.has_weight_suffix(name):
                        found.append(entry)
                    elif not _NEVER_WEIGHTS.search(name):
                        unknown.append(entry)
    found = found or [e for e in unknown if looks_like_checkpoint(e.parent.file(e.name))]
    return sorted(found, key=lambda entry: natural_order(entry.path))


def _is_one_checkpoint(listed: Found, folder: Folder) -> bool:
    if describes_itself(folder):
        return not holds_trainer_checkpoints(folder)
    return holds_parts(folder) and steps_of([listed.name]) != [None]
