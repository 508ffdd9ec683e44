"""From paths, globs and URIs to a series: a command's arguments, or a recipe's `source.paths`."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from avgtasks import storage
from avgtasks.discovery.file_tree import Node, WeightFileFilter, may_hold_weights
from avgtasks.discovery.finding import (
    FoundCheckpoints,
    filter_by_pattern,
    find_checkpoints,
    normalised_pattern,
)
from avgtasks.discovery.names import natural_order, parse
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.ordering import put_in_order
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import StepFormat
from avgtasks.errors import InputError, listing
from avgtasks.formats import filenames
from avgtasks.records import Skipped
from avgtasks.settings.sources import SourceSettings, filled
from avgtasks.storage import globs
from avgtasks.storage.failures import MissingError
from avgtasks.storage.source import Folder, Source

_MODEL = re.compile(r"models:/(?:(?P<name>[^/@]+)/(?P<version>\d+)|m-[\da-f]+)/?")


@dataclass
class _Roots:
    """The files and folders that some arguments lead to."""

    nodes: list[Node] = field(default_factory=list)
    # Those that were given by name, and not by a glob.
    named: set[Node] = field(default_factory=set)
    # The position of the argument that led to each.
    typed_at: dict[Node, int] = field(default_factory=dict)
    # The arguments that lead nowhere.
    unmatched: list[str] = field(default_factory=list)


def add_checkpoints_at(
    series: Series,
    places: Sequence[str],
    checkpoints: OpenCheckpoints,
    step_format: StepFormat | None,
    *,
    pattern: str | None = None,
    of_recipe: bool = False,
    whole_folders: bool = False,
    final_models: bool = False,
) -> list[str]:
    """Add the checkpoints at some places to a series, as they are typed.

    A recipe's places may not exist yet, so for those this returns what is missing instead of
    raising. With `whole_folders`, weights that have a folder to themselves come with the rest of
    that folder. `find_checkpoints` explains `final_models`.
    """
    roots = _roots_of(places, series, checkpoints.open_uri, may_be_absent=of_recipe)
    if of_recipe:
        _drop_shared_folders(roots.nodes, step_format)
    elif roots.unmatched:
        raise InputError(
            f"Nothing matches {globs.plain(roots.unmatched[0])}. "
            "Check the pattern and the current folder."
        )
    found = find_checkpoints(roots.nodes, step_format, named=roots.named, final_models=final_models)
    found = filter_by_pattern(found, normalised_pattern(pattern))
    found.add_notes_to(series)
    if not of_recipe:
        _check_arguments(places, roots, found, series, step_format)
    _add_found(series, roots, found, checkpoints, _own_folders(found) if whole_folders else {})
    return [
        f"nothing matches {globs.plain(place)}"
        if globs.is_glob(place)
        else f"{globs.plain(place)} does not exist"
        for place in roots.unmatched
    ]


def _is_on_disk(uri: str) -> bool:
    return not storage.scheme_of(uri)


def _roots_of(
    arguments: Sequence[str],
    series: Series,
    open_uri: storage.OpenUri,
    *,
    may_be_absent: bool = False,
) -> _Roots:
    """Open each argument, or what it matches, and note in the series what is left out.

    With `may_be_absent`, a path that does not exist counts as unmatched instead of raising.
    """
    usable = [argument for argument in arguments if not _skip_broken_alias(argument, series)]
    if len(usable) > 1:  # with too few left to average, opening the link says what is wrong
        arguments = usable
    roots = _Roots()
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
    roots.nodes = _without_logs(roots.nodes, roots.named, series)
    return roots


def _path_of(uri: str) -> str:
    """Return the part of a URI that may show a step, which is all but a web address's query."""
    return uri.partition("?")[0] if storage.scheme_of(uri) in ("http", "https") else uri


def _skip_broken_alias(path: str, series: Series) -> bool:
    """Return whether a path is a link like `best.pt` whose target is gone, and note it if so."""
    is_broken_link = _is_on_disk(path) and os.path.islink(path) and not os.path.exists(path)
    if not is_broken_link or not parse(os.path.basename(path)).is_best_or_last:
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
    if _is_on_disk(pattern):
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


def _without_logs(roots: list[Node], named: set[Node], series: Series) -> list[Node]:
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
    # With too few left, keep them all, so that opening them says what is wrong.
    needed = 1 if named.isdisjoint(reasons) else 2
    if len(kept) < needed:
        return roots
    series.other_files += [Skipped(file.uri, reason) for file, reason in reasons.items()]
    return kept


def _add_found(
    series: Series,
    roots: _Roots,
    found: FoundCheckpoints,
    checkpoints: OpenCheckpoints,
    own_folders: Mapping[Node, Node],
) -> None:
    """Add what was found to a series, but no link to another member, and nothing found twice."""
    on_disk = {node for node in found.checkpoints if _is_on_disk(node.uri)}
    real_files = {os.path.realpath(node.uri) for node in on_disk if not os.path.islink(node.uri)}
    added: dict[str, Listed] = {}
    for node in found.checkpoints:
        if node in on_disk and node not in roots.named and os.path.islink(node.uri):
            real = os.path.realpath(node.uri)
            if real in real_files and os.path.basename(real) == node.name:  # as from `wandb.save`
                series.skipped.append(Skipped(node.uri, f"it is a link to {real}"))
                continue
        whole, root = own_folders.get(node, node), found.roots[node]
        listed = Listed(
            whole.uri,
            node.path or node.uri.rstrip("/").rpartition("/")[2],
            functools.partial(checkpoints.open, whole.uri, whole.locate),
            node=whole,
            named=root in roots.named and root in (node, found.homes.get(node)),
            typed_at=roots.typed_at[root],
        )
        first = added.setdefault(listed.uri, listed)
        # Folders and globs may overlap. A file that is named twice is meant twice.
        if first is listed or (first.named and listed.named):
            series.listed.append(listed)
        first.named = first.named or listed.named


def order_inputs(series: Series, step_format: StepFormat | None) -> None:
    """Put inputs in order. One model's versions go by their numbers, and other models as given."""
    models = [_MODEL.fullmatch(listed.uri) for listed in series.listed]
    if step_format or not models or not all(models):
        put_in_order(series, step_format)
        return
    names = {model["name"] for model in models if model}
    series.ordered_by, series.order_is_fixed = "the inputs as they were given", True
    if len(names) == 1 and None not in names:
        for listed, model in zip(series.listed, filter(None, models), strict=True):
            listed.set_step(int(model["version"]))
            listed.training, listed.is_in_series = f"models:/{model['name']}", True
        series.ordered_by = "the versions' numbers"
        series.sort()


def _check_arguments(
    arguments: Sequence[str],
    roots: _Roots,
    found: FoundCheckpoints,
    series: Series,
    step_format: StepFormat | None,
) -> None:
    """Raise if a command's arguments gave too little, and mention the folders that gave nothing."""
    if step_format and not found.checkpoints:
        examples = listing((skip.uri for skip in found.skipped), 3)
        raise InputError(
            f"step_format ({step_format.text}) matches no checkpoint in {listing(arguments)}. "
            f"It should match the end of paths such as: {examples}."
        )
    fruitful = set(found.roots.values())
    named_folders = [root for root in roots.nodes if root in roots.named and root.folder]
    empty = [] if step_format else [root.uri for root in named_folders if root not in fruitful]
    if not found.checkpoints or (empty and len(found.checkpoints) < 2):
        where = empty[0] if empty else listing(arguments)
        raise InputError(f"{where} holds no checkpoints. Check the folder, or name the files.")
    if empty:
        series.notices.append(f"Left out, holding no checkpoints: {listing(empty)}.")


def _own_folders(found: FoundCheckpoints) -> dict[Node, Node]:
    """Return the folders of checkpoints that are lone files, if each has that file at one path."""
    homes = found.homes
    inner_paths = {file.path.removeprefix(home.path) for file, home in homes.items()}
    return homes if len(inner_paths) == 1 and len(homes) > 1 else {}


def _drop_shared_folders(roots: Sequence[Node], step_format: StepFormat | None) -> None:
    """Drop the folders that all paths share: they differ from run to run and mount to mount."""
    if len(roots) == 1 and roots[0].folder:
        if not (step_format and step_format.find(roots[0].path)):
            roots[0].path = ""
        return
    if step_format and any(step_format.find(root.path) for root in roots):
        depth = step_format.text.strip("/").count("/") + 1
    else:
        depth = 1
    parents = [root.path.rstrip("/").split("/")[:-depth] for root in roots]
    shared = len(os.path.commonprefix(parents))
    for root in roots:
        root.path = "/".join(root.path.rstrip("/").split("/")[shared:])


def step_format_of(source: SourceSettings) -> StepFormat | None:
    return StepFormat(source.step_format) if source.step_format is not None else None


def places_of(source: SourceSettings, values: Mapping[str, str]) -> tuple[str, ...]:
    """Return a recipe's paths as absolute globs, with these values as plain text in them."""

    def as_text(placeholder: str) -> str:
        # A param may be a path that starts with ~, but a run's name is only a name.
        is_a_name = placeholder in ("run_name", "tags.mlflow.runName")
        return globs.quoted(values[placeholder], quote_tilde=is_a_name)

    places = []
    for path in source.paths:
        if not storage.is_absolute(path):
            path = path.replace("\\", "/")  # as it is typed on Windows
        place = globs.as_path(filled(globs.as_path(path), as_text))  # a value may be a whole URI
        if not (place.startswith("/") or storage.scheme_of(place)):
            start = globs.as_path(source.relative_to or ".")
            start = start if storage.scheme_of(start) else os.path.abspath(start)
            place = f"{globs.quoted(start).rstrip('/')}/{place.removeprefix('./')}"
        places.append(_one_spelling(place))
    return tuple(dict.fromkeys(places))


def _one_spelling(place: str) -> str:
    """Return a place in its usual spelling, so that two runs are seen to share it."""
    match storage.scheme_of(place):
        case "":
            tidy = os.path.normpath(place)
        case "http" | "https":
            return place
        case _:  # a value may end in a slash
            tidy = re.sub(r"(?<=[^:/])//+", "/", place).rstrip("/")
    return f"{tidy}/" if place.endswith("/") and globs.is_glob(tidy) else tidy


def missing_path_error(problem: str, source: SourceSettings) -> InputError:
    """Return the error for a path of `source.paths` that leads nowhere."""
    remedy = (
        "Check the path (a recipe's source.paths), and that this machine has that disk or bucket"
    )
    if source.relative_to:
        remedy += f". A relative path starts at {source.relative_to}; see source.relative_to"
    return InputError(f"{problem}. {remedy}.")
