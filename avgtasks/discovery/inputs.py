"""From the paths and URIs that a user types to a series."""

import functools
import os
import re
from collections.abc import Callable, Sequence

from avgtasks import storage
from avgtasks.discovery import globs
from avgtasks.discovery.finding import FoundCheckpoints, find_checkpoints
from avgtasks.discovery.ordering import put_in_order
from avgtasks.discovery.roots import Roots, is_on_disk, roots_of
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import StepFormat
from avgtasks.discovery.walking import Node
from avgtasks.errors import InputError, listing
from avgtasks.formats import opening
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import Skipped
from avgtasks.utils import limits

_MODEL = re.compile(r"models:/(?:(?P<name>[^/@]+)/(?P<version>\d+)|m-[\da-f]+)/?")


def series_at(
    arguments: Sequence[str],
    step_format: str | None = None,
    *,
    whole_folders: bool = False,
    final_models: bool = False,
    open_uri: storage.OpenUri = storage.open,
) -> tuple[Series, list[Listed]]:
    """The series in some files, folders and globs; and its checkpoints in the order given.

    With `whole_folders`, weights that have a folder to themselves come with the rest of that
    folder. `find_checkpoints` explains `final_models`.
    """
    if not arguments:
        raise InputError("There are no inputs. Give checkpoint files, folders or globs.")
    limits.check("The input", "the number of checkpoints", len(arguments), limits.INPUTS)
    pattern = StepFormat(step_format) if step_format is not None else None
    series = Series()
    roots = roots_of(arguments, series, open_uri)
    if roots.unmatched:
        raise InputError(
            f"Nothing matches {globs.plain(roots.unmatched[0])}. "
            "Check the pattern and the current folder."
        )
    findings = find_checkpoints(roots.nodes, pattern, final_models=final_models)
    series.take_over(findings)
    _check_found(arguments, [r for r in roots.nodes if r in roots.named], findings, series, pattern)
    homes = _like_homes(findings) if whole_folders else {}
    list_found(series, roots, findings, _open, homes)
    if not series.listed:
        raise _nothing_in(listing(arguments))
    given = list(series.listed)
    order_inputs(series, pattern)
    kept = set(series.listed)
    return series, [listed for listed in given if listed in kept]


def list_found(
    series: Series,
    roots: Roots,
    findings: FoundCheckpoints,
    open_node: Callable[[Node], Checkpoint],
    homes: dict[Node, Node],
) -> None:
    """Add what a search found to a series, but for links to other members."""
    on_disk = {found for found in findings.checkpoints if is_on_disk(found.uri)}
    real_files = {os.path.realpath(c.uri) for c in on_disk if not os.path.islink(c.uri)}
    for found in findings.checkpoints:
        node, root = homes.get(found, found), findings.roots[found]
        if found in on_disk and found not in roots.named:
            real = os.path.realpath(found.uri)
            # As `wandb.save` leaves them.
            is_namesake = real in real_files and os.path.basename(real) == found.name
            if is_namesake and os.path.islink(found.uri):
                series.skipped.append(Skipped(found.uri, f"it is a link to {real}"))
                continue
        is_named = root in roots.named and root in (found, findings.homes.get(found))
        opener = functools.partial(open_node, node)
        series.listed.append(Listed(node.uri, found.path, opener, node=node, named=is_named))


def order_inputs(series: Series, step_format: StepFormat | None) -> None:
    """Put inputs in order. One model's versions go by their numbers, and other models as given."""
    models = [_MODEL.fullmatch(listed.uri) for listed in series.listed]
    if step_format or not models or not all(models):
        put_in_order(series, step_format)
        return
    names = {model["name"] for model in models if model}
    series.basis, series.settled = "the inputs as they were given", True
    if len(names) == 1 and None not in names:
        for listed, model in zip(series.listed, filter(None, models), strict=True):
            listed.set_step(int(model["version"]))
        series.basis = "the versions' numbers"
        series.sort()


def _open(node: Node) -> Checkpoint:
    return opening.open_checkpoint(node.locate())


def _check_found(
    arguments: Sequence[str],
    named: list[Node],
    findings: FoundCheckpoints,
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


def _like_homes(findings: FoundCheckpoints) -> dict[Node, Node]:
    """The folders of the checkpoints that are lone files, if each has that file at one path."""
    homes = findings.homes
    inner_paths = {file.path.removeprefix(home.path) for file, home in homes.items()}
    return homes if len(inner_paths) == 1 and len(homes) > 1 else {}
