"""The checkpoints at a recipe's paths, and the trainings that their folders stand for."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from avgtasks import storage
from avgtasks.discovery import globs
from avgtasks.discovery.finding import (
    FoundCheckpoints,
    find_checkpoints,
    narrowed,
    normalised_pattern,
)
from avgtasks.discovery.inputs import list_found
from avgtasks.discovery.names import MOMENTS, parse
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.roots import roots_of
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import StepFormat
from avgtasks.discovery.walking import Node
from avgtasks.formats import filenames

_SAVE = re.compile(r"(checkpoint|ckpt|step|epoch|iter(ation)?)\D?\d+", re.I)
_ALIAS_WORDS = MOMENTS | {"model", "checkpoint", "ckpt"}


def list_places(
    series: Series,
    places: Sequence[str],
    pattern: str | None,
    step_format: StepFormat | None,
    open_uri: storage.OpenUri,
    opened: OpenCheckpoints,
    *,
    final_models: bool = False,
) -> list[str]:
    """Add the checkpoints at some paths to a series, as given. Returns what is missing."""
    roots = roots_of(places, series, open_uri, may_be_absent=True)
    _shorten(roots.nodes, step_format)
    findings = find_checkpoints(roots.nodes, step_format, final_models=final_models)
    findings = narrowed(findings, normalised_pattern(pattern))
    _take_folders_like_the_rest(findings)
    for found in findings.checkpoints:
        found.path = found.path or found.uri.rstrip("/").rpartition("/")[2]
    series.take_over(findings)
    list_found(series, roots, findings, lambda node: opened.open(node.uri, node.locate), {})
    first = {listed.uri: listed for listed in reversed(series.listed)}  # paths may overlap
    series.listed = [listed for listed in series.listed if first[listed.uri] is listed]
    for place, listed in enumerate(series.listed):
        listed.typed_at = place if listed.named else None
    return [
        f"nothing matches {globs.plain(place)}"
        if globs.is_glob(place)
        else f"{globs.plain(place)} does not exist"
        for place in roots.unmatched
    ]


def _take_folders_like_the_rest(findings: FoundCheckpoints) -> None:
    """Where one of a series of folders holds only its weights so far, take that folder too."""
    shapes = {parse(found.name).shape for found in findings.checkpoints if found.folder}
    for at, found in enumerate(findings.checkpoints):
        home = findings.homes.get(found)
        if home and not found.folder and parse(home.name).shape in shapes:
            findings.checkpoints[at], findings.roots[home] = home, findings.roots[found]


def _shorten(roots: Sequence[Node], step_format: StepFormat | None) -> None:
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


def folder_of(listed: Listed) -> str:
    """The folder that holds a checkpoint and the other saves of its training."""
    folder, _, name = listed.uri.rstrip("/").rpartition("/")
    above, _, own = folder.rpartition("/")
    # As in `epoch_3/model.pt`, or Lightning's `epoch=3/epoch=3.ckpt`.
    is_inside = _SAVE.search(own) and (own == filenames.stem(name) or not _is_save(name))
    return above if is_inside else folder


def _is_save(name: str) -> bool:
    return bool(_SAVE.search(filenames.stem(name)))


def by_folder(members: Sequence[Listed]) -> dict[str, list[Listed]]:
    groups = defaultdict(list)
    for listed in members:
        groups[folder_of(listed)].append(listed)
    return groups


def trainings_of(series: Series, vouched: bool) -> dict[Listed, str]:
    """The folder of each checkpoint that is plainly one save of a training, unlike `seed_2.pt`.

    `vouched` says that the user has called the numbers steps.
    """
    trainings: dict[Listed, str] = {}
    for folder, members in by_folder(series.listed).items():
        names = {each: each.uri.removeprefix(f"{folder}/").partition("/")[0] for each in members}
        saves = [listed for listed in members if _is_save(names[listed])]
        # `a_epoch_1` and `b_epoch_2` are two trainings' saves, as are `epoch_1_a` and `epoch_1_b`.
        starts = {_SAVE.split(names[listed])[0] for listed in saves if not _is_alias(names[listed])}
        places = [listed.place for listed in saves if not _is_alias(names[listed])]
        if vouched:
            trainings |= dict.fromkeys(members, folder)
        elif len(starts) == 1 and len(set(places)) == len(places):
            aliases = [listed for listed in members if _is_alias(names[listed])]
            trainings |= dict.fromkeys(saves + aliases, folder)
    return trainings


def _is_alias(name: str) -> bool:
    """Whether a name is like `last.ckpt` or `best_epoch_3.pt`."""
    parsed = parse(_SAVE.sub("", filenames.stem(name)))
    words = set(parsed.words)
    return bool(words & MOMENTS) and words <= _ALIAS_WORDS and not parsed.numbers
