"""Writing a user's output. `--force` replaces what avgtasks wrote there, and nothing else.

We know our own weight file by a marker in its metadata, and our own folder by its manifest.
"""

import filecmp
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from avgtasks.engine import loop, outputs
from avgtasks.engine.plan import Plan
from avgtasks.errors import InputError
from avgtasks.formats import filenames, opening
from avgtasks.storage.atomic import files_below, staged
from avgtasks.storage.disk import FileSource, LocalFolder
from avgtasks.storage.walk import walk

# Hidden, so that it is not copied along when the result is an input.
MANIFEST = Path(".avgtasks-output.json")
# With the size, this much tells a file from an edited or a newer one. Weights are too long to hash.
_HASHED_BYTES = 2**24


def write_output(
    plan: Plan,
    output: Path,
    kind: outputs.Kind,
    how: loop.Pass,
    record: Mapping[str, Any],
    *,
    force: bool,
) -> None:
    """Compute a plan into the file or folder that a user named. A folder keeps `record`."""
    find_replaced = functools.partial(_replaced_files, output, kind) if force else None
    with staged(output, find_replaced) as staging:
        outputs.write_into(staging, plan, kind, how)
        if kind == "folder":
            names = sorted(files_below(staging.root))
            files = {str(name): _describe(staging.root / name) for name in names}
            manifest = json.dumps({**record, "files": files}, indent=1).encode()
            staging.create(str(MANIFEST)).write(0, memoryview(manifest))


def check_spares_inputs(output: Path, inputs: Iterable[str]) -> None:
    """Raise if the output is one of these inputs, lies in one, or holds a file of one.

    Files are compared by device and inode, so no link or other spelling hides them.
    """
    place = Path(os.path.realpath(output))
    parent_ids = {_file_id(path) for path in place.parents} - {None}
    output_ids = {_file_id(place / name, follow_links=False) for name in files_below(place)}
    output_ids = {_file_id(place), *output_ids} - {None}
    for name in inputs:
        is_inside_input = _file_id(Path(name)) in parent_ids
        # An input is walked only if there is something at the output that it could share.
        if is_inside_input or (output_ids and not output_ids.isdisjoint(_file_ids_in(Path(name)))):
            raise InputError(
                f"Writing {output} would change the input {name}. Choose another output."
            )


def check_replaceable(output: Path, kind: outputs.Kind) -> None:
    """Raise if something is at the output's place that this kind of result may not replace."""
    if not os.path.lexists(output):
        return
    if output.is_symlink():
        raise InputError(f"{output} is a link. Name its target as the output, or delete the link.")
    if output.is_dir() != (kind == "folder"):
        what = "folder" if output.is_dir() else "file"
        raise InputError(f"{output} is a {what} that this result cannot replace. Name another.")
    if not output.is_dir():
        if not (is_empty_file(output) or _is_average(output)):
            raise not_ours(output)
        return
    listed = _read_manifest(output)
    for name in files_below(output):
        path = output / name
        if name in listed and _describe(path) != listed[name]:
            raise InputError(
                f"{path} has changed since avgtasks wrote it, so it is not replaced. Move it away, "
                "or choose another output."
            )
        if name not in listed and _holds_weights(name) and not _is_average(path):
            raise _other_weights_error(output, name)


def is_empty_file(path: Path) -> bool:
    """Whether a path is a file with nothing to lose, as `mktemp` makes one."""
    return path.is_file() and not path.stat().st_size


def not_ours(path: Path) -> InputError:
    """Return the error for a file that avgtasks cannot prove to have written."""
    return InputError(
        f"{path} is not known to be avgtasks' own, so it is not replaced. Choose another output, "
        "or move or delete it yourself."
    )


def _other_weights_error(folder: Path, name: Path) -> InputError:
    return InputError(
        f"{folder} is a folder that this result cannot replace: it holds other weights ({name}), "
        "which a loader could take for the result's. Choose another output, or move them away."
    )


def _replaced_files(output: Path, kind: outputs.Kind, new: Path) -> list[Path]:
    """Return the files in an output folder that make way for those in `new`."""
    check_replaceable(output, kind)  # again, as a search may have taken hours
    listed, replaced = _read_manifest(output), []
    for name in files_below(output):
        old, successor = output / name, new / name
        if name in listed or (listed and name == MANIFEST):
            replaced.append(name)
        elif successor.exists():
            # Folders from before 0.2.0 have no manifest.
            if not (_is_average(old) or _have_same_bytes(old, successor)):
                raise not_ours(old)
            replaced.append(name)
        elif _holds_weights(name):
            raise _other_weights_error(output, name)
    for name in files_below(new):
        if (output / name).is_dir():
            raise not_ours(output / name)
    return replaced


def _read_manifest(folder: Path) -> dict[Path, object]:
    """Return the files of the result in a folder, as `_describe` saw them. Empty if it has none."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        files = json.loads((folder / MANIFEST).read_bytes())["files"]
        return {Path(name): description for name, description in files.items()}
    return {}


def _describe(path: Path) -> dict[str, object] | None:
    """Return a file's entry in the manifest, or None if it is not a plain file."""
    if not _is_plain_file(path):
        return None
    with path.open("rb") as file:
        start = file.read(_HASHED_BYTES)
    return {"size": path.stat().st_size, "sha256_of_start": hashlib.sha256(start).hexdigest()}


def _is_average(path: Path) -> bool:
    """Whether a file has the marker that avgtasks puts on the weights that it writes."""
    with suppress(InputError):
        if _is_plain_file(path):
            return opening.open_checkpoint(FileSource(path, str(path))).is_average
    return False


def _have_same_bytes(old: Path, new: Path) -> bool:
    return _is_plain_file(old) and filecmp.cmp(old, new, shallow=False)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _holds_weights(name: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in name.parts)
    return filenames.is_weight_file(name.name) and not is_hidden


def _file_id(path: Path, follow_links: bool = True) -> tuple[int, int] | None:
    """Return a path's device and inode, or None if nothing is there."""
    try:
        status = path.stat(follow_symlinks=follow_links)
    except OSError:  # a URI, a state dict's name, or an output that is yet to be made
        return None
    return status.st_dev, status.st_ino


def _file_ids_in(path: Path) -> Iterator[tuple[int, int] | None]:
    """Yield the id of a file, or of a folder and of everything that it leads to."""
    yield _file_id(path)
    if os.path.isdir(path):
        for prefix, folder in walk(LocalFolder(path, str(path)), enter_twice=True):
            yield from (_file_id(path / prefix / name) for name in folder.entries)
