"""Opening the paths, URIs and globs that a user gives. A search begins at these roots."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from avgtasks import storage
from avgtasks.discovery import globs
from avgtasks.discovery.file_tree import Node, WeightFileFilter, may_hold_weights
from avgtasks.discovery.names import BEST_OR_LAST, parse
from avgtasks.discovery.series import Series
from avgtasks.discovery.steps import natural_order
from avgtasks.errors import listing
from avgtasks.formats import filenames
from avgtasks.records import Skipped
from avgtasks.storage.failures import MissingError
from avgtasks.storage.source import Folder, Source


@dataclass
class Roots:
    """The files and folders that some arguments lead to."""

    nodes: list[Node] = field(default_factory=list)
    # Those that were given by name, and not by a glob.
    named: set[Node] = field(default_factory=set)
    # The position of the argument that led to each.
    typed_at: dict[Node, int] = field(default_factory=dict)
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
    """Open each argument, or what it matches, and note in the series what is left out.

    With `may_be_absent`, a path that does not exist counts as unmatched instead of raising.
    """
    usable = [argument for argument in arguments if not _skip_broken_alias(argument, series)]
    if len(usable) > 1:  # with too few left to average, opening the link says what is wrong
        arguments = usable
    roots = Roots()
    for position, argument in enumerate(arguments):
        try:
            items = _open_argument(argument, series, open_uri)
        except MissingError:
            if not may_be_absent:
                raise
            items = []
        nodes = [Node.of(item, _path_of(item.name)) for item in items]
        roots.nodes += nodes
        roots.typed_at |= dict.fromkeys(nodes, position)
        if not nodes:
            roots.unmatched.append(argument)
            continue
        # In a store, what looks like a glob may be the very name of a file.
        is_exact_name = nodes[0].uri == globs.plain(argument).rstrip("/")
        if is_exact_name or not globs.is_glob(argument):
            roots.named.update(nodes)
    roots.nodes = _without_other_files(roots.nodes, roots.named, series)
    return roots


def _path_of(uri: str) -> str:
    """Return the part of a URI that may show a step, which is all but a web address's query."""
    return uri.partition("?")[0] if storage.scheme_of(uri) in ("http", "https") else uri


def _skip_broken_alias(path: str, series: Series) -> bool:
    """Return whether a path is a link like `best.pt` whose target is gone, and note it if so."""
    is_broken_link = is_on_disk(path) and os.path.islink(path) and not os.path.exists(path)
    if not is_broken_link or BEST_OR_LAST.isdisjoint(parse(os.path.basename(path)).words):
        return False
    reason = f"it is a link to {os.readlink(path)}, which is gone"
    series.other_files.append(Skipped(path, reason))
    series.notices.append(f"Left out, as {reason}: {path}.")
    return True


def _open_argument(
    argument: str, series: Series, open_uri: storage.OpenUri
) -> list[Source | Folder]:
    """Open the file or folder at a path, or those that a glob matches."""
    if not globs.is_glob(argument):
        return [open_uri(globs.plain(argument))]
    pattern = globs.as_path(argument)
    if is_on_disk(pattern):
        return [open_uri(storage.literal(path)) for path in _matches_on_disk(pattern, series)]
    return _matches_in_store(pattern, open_uri)


def _matches_on_disk(pattern: str, series: Series) -> list[str]:
    """Return a glob's matches in order, without those that are in another or are links to one."""
    paths = globs.expand_on_disk(pattern)
    matched = set(map(Path, paths))
    real_folders = {
        os.path.realpath(path) for path in paths if os.path.isdir(path) and not os.path.islink(path)
    }
    kept = []
    for path in sorted(paths, key=natural_order):
        if os.path.islink(path) and os.path.realpath(path) in real_folders:
            series.other_files.append(Skipped(path, f"it is a link to {os.readlink(path)}"))
        elif matched.isdisjoint(Path(path).parents) and not _skip_broken_alias(path, series):
            kept.append(path)
    return kept


def _matches_in_store(pattern: str, open_uri: storage.OpenUri) -> list[Source | Folder]:
    """Return a glob's matches in order, without those that are in another."""
    by_uri = {item.name: item for item in globs.expand_in_store(pattern, open_uri)}
    folders = tuple(f"{uri}/" for uri, item in by_uri.items() if isinstance(item, Folder))
    return [by_uri[uri] for uri in sorted(by_uri, key=natural_order) if not uri.startswith(folders)]


def _without_other_files(roots: list[Node], named: set[Node], series: Series) -> list[Node]:
    """Return the roots without the logs and the like that a loose glob matches.

    The glob may have been the shell's, so this applies to named files too, if they hold no weights.
    """
    files = [root for root in roots if not root.folder]
    reasons = {
        file: reason
        for file, reason in WeightFileFilter().reasons(files).items()
        if file not in named or not may_hold_weights(file) or filenames.is_training_state(file.name)
    }
    kept = [root for root in roots if root not in reasons]
    named_uris = [file.uri for file in reasons if file in named]
    # With too few left, keep them all, so that opening them says what is wrong.
    needed = 2 if named_uris else 1
    if len(kept) < needed:
        return roots
    series.other_files += [Skipped(file.uri, reason) for file, reason in reasons.items()]
    if named_uris:
        series.notices.append(f"Left out, holding no model weights: {listing(named_uris)}.")
    return kept
