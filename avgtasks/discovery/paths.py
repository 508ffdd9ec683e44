"""From paths, globs and URIs to a series: a command's arguments, or a recipe's `source.paths`."""

import functools
import os
import re
from collections.abc import Mapping, Sequence

from avgtasks import storage
from avgtasks.discovery import globs
from avgtasks.discovery.file_tree import Node
from avgtasks.discovery.finding import (
    FoundCheckpoints,
    filter_by_pattern,
    find_checkpoints,
    normalised_pattern,
)
from avgtasks.discovery.names import parse
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.ordering import put_in_order
from avgtasks.discovery.roots import Roots, is_on_disk, roots_of
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import StepFormat
from avgtasks.errors import InputError, listing
from avgtasks.records import Skipped
from avgtasks.settings.sources import SourceSettings, filled

_MODEL = re.compile(r"models:/(?:(?P<name>[^/@]+)/(?P<version>\d+)|m-[\da-f]+)/?")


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
    roots = roots_of(places, series, checkpoints.open_uri, may_be_absent=of_recipe)
    if of_recipe:
        _drop_shared_folders(roots.nodes, step_format)
    elif roots.unmatched:
        raise InputError(
            f"Nothing matches {globs.plain(roots.unmatched[0])}. "
            "Check the pattern and the current folder."
        )
    found = find_checkpoints(roots.nodes, step_format, final_models=final_models)
    found = filter_by_pattern(found, normalised_pattern(pattern))
    _take_folders_like_the_rest(found)
    series.add_findings(found)
    if not of_recipe:
        _check_arguments(places, roots, found, series, step_format)
    _add_found(series, roots, found, checkpoints, _own_folders(found) if whole_folders else {})
    return [
        f"nothing matches {globs.plain(place)}"
        if globs.is_glob(place)
        else f"{globs.plain(place)} does not exist"
        for place in roots.unmatched
    ]


def _add_found(
    series: Series,
    roots: Roots,
    found: FoundCheckpoints,
    checkpoints: OpenCheckpoints,
    own_folders: Mapping[Node, Node],
) -> None:
    """Add what was found to a series, but no link to another member, and nothing found twice."""
    on_disk = {node for node in found.checkpoints if is_on_disk(node.uri)}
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
        series.ordered_by = "the versions' numbers"
        series.sort()


def _check_arguments(
    arguments: Sequence[str],
    roots: Roots,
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


def _take_folders_like_the_rest(found: FoundCheckpoints) -> None:
    """Take a folder that holds only its weights so far as a whole, if its siblings are."""
    shapes = {parse(node.name).shape for node in found.checkpoints if node.folder}
    for at, node in enumerate(found.checkpoints):
        home = found.homes.get(node)
        if home and not node.folder and parse(home.name).shape in shapes:
            found.checkpoints[at], found.roots[home] = home, found.roots[node]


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
    remedy = "Check source.paths, and that this machine has that disk or bucket"
    if source.relative_to:
        remedy += f". A relative path starts at {source.relative_to}; see source.relative_to"
    return InputError(f"{problem}. {remedy}.")
