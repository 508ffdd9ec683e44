"""Finding the checkpoints at and below some folders, and narrowing them by `source.pattern`."""

import fnmatch
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from avgtasks.discovery.file_tree import NO_CHECKPOINT_INSIDE, UNREADABLE, Node, fill_tree
from avgtasks.discovery.folder_kind import checkpoints_among, saves_beside_model
from avgtasks.discovery.names import natural_order
from avgtasks.discovery.series import AmbiguousError, Series
from avgtasks.discovery.step_format import StepFormat
from avgtasks.errors import listing
from avgtasks.formats import dcp, filenames
from avgtasks.records import Skipped
from avgtasks.storage import globs
from avgtasks.storage.source import Folder

_IN_FINAL_MODEL = "it belongs to the final model, beside the numbered checkpoints"
# How far inside a checkpoint `source.pattern` may single out a part, as in `unet/model.pt`.
_PATTERN_DEPTH = 2


@dataclass
class FoundCheckpoints:
    """The checkpoints that a search found, not opened yet, and why nothing else is one."""

    checkpoints: list[Node] = field(default_factory=list)
    # The root at or below which each one is.
    roots: dict[Node, Node] = field(default_factory=dict)
    # For a file or a DCP folder that is the only weights in a folder, the outermost such folder.
    homes: dict[Node, Node] = field(default_factory=dict)
    # Weights that are left out.
    skipped: list[Skipped] = field(default_factory=list)
    # Files and folders that hold no weights.
    other_files: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    ambiguities: list[AmbiguousError] = field(default_factory=list)

    def add_notes_to(self, series: Series) -> None:
        """Tell a series what was left out, and what is ambiguous."""
        series.skipped += self.skipped
        series.other_files += self.other_files
        series.ambiguities += self.ambiguities
        series.notices += self.notices


def find_checkpoints(
    roots: Sequence[Node],
    step_format: StepFormat | None = None,
    *,
    named: Collection[Node] = (),
    final_models: bool = False,
) -> FoundCheckpoints:
    """Return the checkpoints at and below the roots, from listings alone where names allow it.

    They are in the order of the roots, and by name within each. `named` are the roots that the user
    gave by name. With `final_models`, several trainers' folders stand for the models that they end
    in, and not for the checkpoints on the way.
    """

    def look_inside(model_folder: Node) -> bool:
        if step_format:
            return not step_format.find(model_folder.path)
        return bool(saves_beside_model(model_folder))

    for root in roots:
        if root.folder:
            fill_tree(root, look_inside)
    named_folders = {root for root in named if root.folder}
    one_of_several = named_folders if len(named_folders) > 1 else set()
    finder = _Finder(step_format, one_of_several)
    found = finder.find(roots)
    if final_models and len(trainer_folders := finder.with_final_model) > 1:
        finder = _Finder(step_format, one_of_several, take_whole=trainer_folders)
        found = finder.find(roots)
        found.notices.append(
            f"The final models in {listing(node.uri for node in trainer_folders)} are used, and "
            "not the checkpoints beside them. For those, name them."
        )
    if unreadable := [other.uri for other in found.other_files if other.reason == UNREADABLE]:
        found.notices.append(f"Left out, as they cannot be listed: {listing(unreadable)}.")
    # With a single save, the user may well have meant the final model.
    if (trainer_folders := finder.with_final_model) and len(found.checkpoints) == 1:
        found.notices.append(
            f"The checkpoints in {listing(node.uri for node in trainer_folders)} are used, and not "
            "the final model beside them. For that, name its weight file."
        )
    return found


class _Finder:
    """One search through trees that have been filled in."""

    def __init__(
        self, step_format: StepFormat | None, named: set[Node], take_whole: Sequence[Node] = ()
    ) -> None:
        self._step_format, self._named, self._take_whole = step_format, named, set(take_whole)
        self._found = FoundCheckpoints()
        # The trainers' folders whose final model is left out, for the checkpoints beside it.
        self.with_final_model: list[Node] = []

    def find(self, roots: Sequence[Node]) -> FoundCheckpoints:
        checkpoints, found = self._checkpoints_among(roots), self._found
        for root in roots:
            count_before = len(found.checkpoints)
            self._collect(root, checkpoints, home=None)
            found.roots |= dict.fromkeys(found.checkpoints[count_before:], root)
        return found

    def _checkpoints_among(self, siblings: Sequence[Node]) -> set[Node]:
        """Return those of some files and folders that are one checkpoint each."""
        if self._step_format:
            matching = [node for node in siblings if self._step_format.find(node.path)]
            return {node for node in matching if next(node.leaves(), None)}
        files = {node for node in siblings if not node.folder}
        return files | checkpoints_among(siblings, self._named, self._found.ambiguities)

    def _collect(self, node: Node, checkpoints: set[Node], home: Node | None) -> None:
        """Add a node if it is one of `checkpoints`, or else the checkpoints below it.

        `home` is the outermost folder above it that holds no other weights.
        """
        found = self._found
        if node in checkpoints or node in self._take_whole:
            found.checkpoints.append(node)
            if home and (not node.folder or dcp.own_files(node.folder)):
                found.homes[node] = home
            return
        if node.folder is None:
            found.skipped.append(Skipped(node.uri, "it does not match step_format"))
            return
        if node.path and not node.children and not node.others:
            found.other_files.append(Skipped(node.uri, NO_CHECKPOINT_INSIDE))
        found.other_files += node.others
        children = sorted(node.children, key=lambda child: natural_order(child.name))
        if node.describes_itself and not self._step_format:
            saves = saves_beside_model(node)
            final_model = [child for child in children if child.name not in saves]
            found.skipped += [Skipped(child.uri, _IN_FINAL_MODEL) for child in final_model]
            self.with_final_model.append(node)
            children = [child for child in children if child.name in saves]
        checkpoints_below = self._checkpoints_among(children)
        home_below = (home or node) if len(node.children) == 1 else None
        for child in children:
            self._collect(child, checkpoints_below, home_below)


def normalised_pattern(pattern: str | None) -> str | None:
    """Return a `source.pattern` with forward slashes, none at its ends, and no leading `./`."""
    return pattern and pattern.replace("\\", "/").removeprefix("./").strip("/")


def pattern_matcher(pattern: str | None, paths: Iterable[str]) -> Callable[[str], bool]:
    """Return a test of whether a path matches. `paths` are all those that it will be asked of."""
    if not pattern:
        return lambda path: True

    def matches_any_path(candidate: str) -> bool:
        return any(_matches(path, candidate) for path in paths)

    patterns = globs.fnmatch_patterns(pattern, matches_any_path)
    return lambda path: any(_matches(path, each) for each in patterns)


def _matches(path: str, pattern: str) -> bool:
    """Whether a pattern matches the path, a folder above it, or its last name."""
    names = path.split("/")
    prefixes = ["/".join(names[:end]) for end in range(1, len(names) + 1)]
    return any(fnmatch.fnmatchcase(text, pattern) for text in (*prefixes, names[-1]))


def find_matching(
    root: Folder, pattern: str | None, step_format: StepFormat | None
) -> FoundCheckpoints:
    """Return the checkpoints in a folder that match a pattern, or the part of each that does."""
    start = Node.of(root, "")
    for name in (pattern or "").split("/")[:-1]:  # list only what the pattern can reach
        assert start.folder
        if name not in start.folder.folders or start.entry(name).describes_itself:
            break
        start = start.entry(name)
    return filter_by_pattern(find_checkpoints([start], step_format), pattern)


def filter_by_pattern(found: FoundCheckpoints, pattern: str | None) -> FoundCheckpoints:
    """Keep only the checkpoints, or their parts, that match a pattern, and return `found`.

    A path may match as a whole, or from below the root where it was found.
    """
    if not pattern:
        return found
    candidates, found.checkpoints = found.checkpoints, []

    def spellings(path: str, checkpoint: Node) -> tuple[str, str]:
        return path, path.removeprefix(f"{found.roots[checkpoint].path}/")

    is_match = pattern_matcher(
        pattern, [p for node in candidates for p in spellings(node.path, node)]
    )

    def matches(checkpoint: Node, path: str) -> bool:
        return any(map(is_match, spellings(path, checkpoint)))

    for node in candidates:
        if matches(node, node.path):
            found.checkpoints.append(node)
        elif parts := list(_parts_matching(node, functools.partial(matches, node), _PATTERN_DEPTH)):
            kept = parts[0] if len(parts) == 1 else node
            found.checkpoints.append(kept)
            found.roots[kept] = found.roots[node]
        else:
            found.skipped.append(Skipped(node.uri, "it does not match source.pattern"))
    if len(found.checkpoints) < len(candidates):  # the user has chosen among them
        found.ambiguities = []
    return found


def _parts_matching(node: Node, matches: Callable[[str], bool], depth: int) -> Iterator[Node]:
    """Yield the parts of a checkpoint that match. A model folder's own file stands for it all."""
    if node.folder is None or depth == 0:
        return
    entries = [node.entry(name) for name in node.folder.entries]
    files = [entry for entry in entries if not entry.folder]
    matching = [f for f in files if filenames.is_weight_file(f.name) and matches(f.path)]
    if matching:
        yield from [node] if node.describes_itself else matching
    for entry in entries:
        if entry.folder and matches(entry.path):
            yield entry
        elif entry.folder:
            yield from _parts_matching(entry, matches, depth - 1)
