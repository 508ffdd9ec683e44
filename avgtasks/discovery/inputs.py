"""From the paths that a user types to a series."""

import functools
import glob
import os
from collections.abc import Sequence
from pathlib import Path

from avgtasks import limits, storage
from avgtasks.discovery.finding import Findings, find_checkpoints
from avgtasks.discovery.names import MOMENTS, parse
from avgtasks.discovery.ordering import put_in_order
from avgtasks.discovery.patterns import expand_glob
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import StepFormat
from avgtasks.discovery.steps import natural_order
from avgtasks.discovery.walking import Node, Sorter, may_hold_weights
from avgtasks.errors import InputError, listing
from avgtasks.formats import filenames, layout
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import Skipped


def series_at(
    arguments: Sequence[str],
    step_format: str | None = None,
    *,
    output: Path | None = None,
    whole_folders: bool = False,
    open_uri: storage.OpenUri = storage.open,
) -> tuple[Series, list[Listed]]:
    """The series in some files, folders and globs; and its checkpoints in the order given.

    `output` is never an input. With `whole_folders`, weights that have a folder to themselves
    come with the rest of that folder.
    """
    if not arguments:
        raise InputError("There are no inputs. Give checkpoint files, folders or globs.")
    limits.check("The input", "the number of checkpoints", len(arguments), limits.INPUTS)
    pattern = StepFormat(step_format) if step_format is not None else None
    series, target = Series(), output and output.resolve()
    if len(alive := [text for text in arguments if not _is_dead_alias(text, series)]) > 1:
        arguments = alive
    roots = {
        root: at for at, text in enumerate(arguments) for root in _roots(text, series, open_uri)
    }
    named = {root for root, at in roots.items() if not _is_glob(arguments[at])}
    findings = find_checkpoints(_without_other_files(list(roots), named, series), pattern)
    series.take_over(findings)
    _check_found(arguments, [root for root in roots if root in named], findings, series, pattern)

    homes = _like_homes(findings) if whole_folders else {}
    real_files = {
        os.path.realpath(c.uri) for c in findings.checkpoints if not os.path.islink(c.uri)
    }
    for found in findings.checkpoints:
        if found not in named and os.path.islink(found.uri):  # as `wandb.save` leaves them
            real = os.path.realpath(found.uri)
            if real in real_files and os.path.basename(real) == found.name:
                series.skipped.append(Skipped(found.uri, f"it is a link to {real}"))
                continue
        node, root = homes.get(found, found), findings.roots[found]
        if found not in named and Path(node.uri).resolve() == target:
            series.skipped.append(Skipped(node.uri, "it is the output"))
            continue
        is_named = root in named and root in (found, findings.homes.get(found))
        opener = functools.partial(_open, node)
        series.listed.append(Listed(node.uri, found.path, opener, node=node, named=is_named))
    if not series.listed:
        raise _nothing_in(listing(arguments))
    given = list(series.listed)
    put_in_order(series, pattern)
    kept = set(series.listed)
    return series, [listed for listed in given if listed in kept]


def _open(node: Node) -> Checkpoint:
    return layout.open_checkpoint(node.locate())


def _is_glob(argument: str) -> bool:
    return glob.has_magic(argument) and not os.path.lexists(os.path.expanduser(argument))


def _is_dead_alias(path: str, series: Series) -> bool:
    """Whether a path is a link like `best.pt` whose target was deleted, which is then noted."""
    if os.path.exists(path) or not os.path.islink(path):
        return False
    if is_alias := bool(MOMENTS.intersection(parse(os.path.basename(path)).words)):
        reason = f"it is a link to {os.readlink(path)}, which is gone"
        series.other_files.append(Skipped(path, reason))
        series.notices.append(f"Left out, as {reason}: {path}.")
    return is_alias


def _roots(argument: str, series: Series, open_uri: storage.OpenUri) -> list[Node]:
    """The file or folder at a path, or those that a glob matches."""
    if not _is_glob(argument):
        item = open_uri(argument)
        return [Node.of(item, item.name)]
    if not (paths := expand_glob(os.path.expanduser(argument))):
        raise InputError(f"Nothing matches {argument}. Check the pattern and the current folder.")
    # `latest` may be a link to a folder that matches too, and `**` matches what is in a match.
    folders = {os.path.realpath(p) for p in paths if os.path.isdir(p) and not os.path.islink(p)}
    matched = set(map(Path, paths))
    roots = []
    for path in sorted(paths, key=natural_order):
        if os.path.islink(path) and os.path.realpath(path) in folders:
            series.other_files.append(Skipped(path, f"it is a link to {os.readlink(path)}"))
        elif matched.isdisjoint(Path(path).parents) and not _is_dead_alias(path, series):
            item = open_uri(path)
            roots.append(Node.of(item, item.name))
    return roots


def _without_other_files(roots: list[Node], named: set[Node], series: Series) -> list[Node]:
    """The roots less the logs and the like that a loose glob matches, ours or the shell's."""
    reasons = Sorter().reasons([root for root in roots if not root.folder])
    reasons = {
        root: reason
        for root, reason in reasons.items()
        if root not in named or not may_hold_weights(root) or _is_training_state(root)
    }
    kept = [root for root in roots if root not in reasons]
    if len(kept) < (2 if named.intersection(reasons) else 1):  # opening them says what is wrong
        return roots
    series.other_files += [Skipped(root.uri, reason) for root, reason in reasons.items()]
    if typed := [root.uri for root in reasons if root in named]:
        series.notices.append(f"Left out, holding no model weights: {listing(typed)}.")
    return kept


def _is_training_state(file: Node) -> bool:
    return filenames.is_training_state(file.name)


def _check_found(
    arguments: Sequence[str],
    named: list[Node],
    findings: Findings,
    series: Series,
    step_format: StepFormat | None,
) -> None:
    """Raise if the search found too little, and mention the named folders that gave nothing."""
    if step_format and not findings.checkpoints:
        examples = listing((skip.uri for skip in findings.skipped), 3)
        raise InputError(
            f"step_format ({step_format.text}) matches no checkpoint in {listing(arguments)}. "
            f"It should match the end of paths such as: {examples}."
        )
    fruitful = set(findings.roots.values())
    empty = [root.uri for root in named if root.folder and root not in fruitful]
    if empty and not step_format:
        if len(findings.checkpoints) < 2:
            raise _nothing_in(empty[0])
        series.notices.append(f"Left out, holding no checkpoints: {listing(empty)}.")


def _nothing_in(where: str) -> InputError:
    return InputError(f"{where} holds no checkpoints. Check the folder, or name the files.")


def _like_homes(findings: Findings) -> dict[Node, Node]:
    """The folders of the checkpoints that are lone files, if each has that file at one path."""
    homes = findings.homes
    inner_paths = {file.path.removeprefix(home.path) for file, home in homes.items()}
    return homes if len(inner_paths) == 1 and len(homes) > 1 else {}
