"""The files and folders that some paths, URIs and globs name: where a search begins."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from avgtasks import storage
from avgtasks.discovery import globs
from avgtasks.discovery.names import MOMENTS, parse
from avgtasks.discovery.series import Series
from avgtasks.discovery.steps import natural_order
from avgtasks.discovery.walking import Node, WeightFileFilter, may_hold_weights
from avgtasks.errors import listing
from avgtasks.formats import filenames
from avgtasks.records import Skipped
from avgtasks.storage.failures import MissingError
from avgtasks.storage.source import Folder, Source


@dataclass
class Roots:
    nodes: list[Node] = field(default_factory=list)
    # Those that were given by name, and not by a glob.
    named: set[Node] = field(default_factory=set)
    # The arguments that lead nowhere.
    unmatched: list[str] = field(default_factory=list)


def is_on_disk(uri: str) -> bool:
    return not storage.scheme_of(uri)


def roots_of(
    arguments: Sequence[str],
    series: Series,
    open_uri: storage.OpenUri,
    *,
    may_be_absent: bool = False,
) -> Roots:
    """Open each argument, or its matches. What is left out is noted in the series.

    With `may_be_absent`, a path that does not exist is unmatched, and no error.
    """
    if len(alive := [text for text in arguments if not _is_dead_alias(text, series)]) > 1:
        arguments = alive
    roots = Roots()
    for argument in arguments:
        try:
            items = _items(argument, series, open_uri)
        except MissingError:
            if not may_be_absent:
                raise
            items = []
        nodes = [Node.of(item, _path_of(item.name)) for item in items]
        roots.nodes += nodes
        if not nodes:
            roots.unmatched.append(argument)
        elif not globs.is_glob(argument) or nodes[0].uri == globs.plain(argument).rstrip("/"):
            roots.named.update(nodes)
    roots.nodes = _without_other_files(roots.nodes, roots.named, series)
    return roots


def _path_of(uri: str) -> str:
    """What the names are read from: a web address's query is no part of them."""
    return uri.partition("?")[0] if storage.scheme_of(uri) in ("http", "https") else uri


def _is_dead_alias(path: str, series: Series) -> bool:
    """Whether a path is a link like `best.pt` whose target was deleted, which is then noted."""
    if not is_on_disk(path) or os.path.exists(path) or not os.path.islink(path):
        return False
    if is_alias := bool(MOMENTS.intersection(parse(os.path.basename(path)).words)):
        reason = f"it is a link to {os.readlink(path)}, which is gone"
        series.other_files.append(Skipped(path, reason))
        series.notices.append(f"Left out, as {reason}: {path}.")
    return is_alias


def _items(argument: str, series: Series, open_uri: storage.OpenUri) -> list[Source | Folder]:
    """The file or folder at a path, or those that a glob matches."""
    if not globs.is_glob(argument):
        return [open_uri(globs.plain(argument))]
    if not is_on_disk(pattern := globs.as_path(argument)):
        found = {item.name: item for item in globs.expand_in_store(pattern, open_uri)}
        above = tuple(f"{name}/" for name, item in found.items() if isinstance(item, Folder))
        return [found[n] for n in sorted(found, key=natural_order) if not n.startswith(above)]
    paths = globs.expand_on_disk(pattern)
    # `latest` may be a link to a folder that matches too, and `**` matches what is in a match.
    folders = {os.path.realpath(p) for p in paths if os.path.isdir(p) and not os.path.islink(p)}
    matched = set(map(Path, paths))
    items = []
    for path in sorted(paths, key=natural_order):
        if os.path.islink(path) and os.path.realpath(path) in folders:
            series.other_files.append(Skipped(path, f"it is a link to {os.readlink(path)}"))
        elif matched.isdisjoint(Path(path).parents) and not _is_dead_alias(path, series):
            items.append(open_uri(storage.literal(path)))
    return items


def _without_other_files(roots: list[Node], named: set[Node], series: Series) -> list[Node]:
    """The roots less the logs and the like that a loose glob matches, ours or the shell's."""
    reasons = WeightFileFilter().reasons([root for root in roots if not root.folder])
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
