"""Which of some files and folders, and of those below them, are checkpoints."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from avgtasks.discovery import globs
from avgtasks.discovery.ambiguity import Ambiguity
from avgtasks.discovery.folder_kind import Levels, saves_beside_model
from avgtasks.discovery.step_format import StepFormat
from avgtasks.discovery.steps import natural_order
from avgtasks.discovery.walking import NO_CHECKPOINT_INSIDE, UNREADABLE, Node, fill_tree
from avgtasks.errors import listing
from avgtasks.formats import dcp, filenames
from avgtasks.records import Skipped
from avgtasks.storage.source import Folder

_FINAL = "it belongs to the final model, beside the numbered checkpoints"


@dataclass
class FoundCheckpoints:
    """The checkpoints that were found, not opened yet, and why nothing else is one."""

    checkpoints: list[Node] = field(default_factory=list)
    # The root at or below which each one is.
    roots: dict[Node, Node] = field(default_factory=dict)
    # For a file or a DCP folder that is the only weights in a folder, the outermost such folder.
    homes: dict[Node, Node] = field(default_factory=dict)
    # Weights that are left out, and what holds none.
    skipped: list[Skipped] = field(default_factory=list)
    other_files: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    doubts: list[Ambiguity] = field(default_factory=list)


def find_checkpoints(
    roots: Sequence[Node], step_format: StepFormat | None = None, *, final_models: bool = False
) -> FoundCheckpoints:
    """The checkpoints at and below the roots, from listings alone where the names allow it.

    They are in the order of the roots, and by name within each. With `final_models`, several
    trainers' folders stand for the models that they end in, and not for the checkpoints on the way.
    """

    def descend(node: Node) -> bool:
        return not step_format.find(node.path) if step_format else bool(saves_beside_model(node))

    for root in roots:
        if root.folder:
            fill_tree(root, descend)
    finder = _Finder(step_format)
    findings = finder.find(roots)
    if final_models and len(ends := finder.with_final_model) > 1:
        finder = _Finder(step_format, ends)
        findings = finder.find(roots)
        findings.notices.append(
            f"The final models in {listing(node.uri for node in ends)} are used, and not the "
            "checkpoints beside them. For those, name them."
        )
    if closed := [other.uri for other in findings.other_files if other.reason is UNREADABLE]:
        findings.notices.append(f"Left out, as they cannot be listed: {listing(closed)}.")
    # With several runs, or a single save, the user may well have meant the final models.
    finals = finder.with_final_model
    if len(finals) > 1 or (finals and len(findings.checkpoints) == 1):
        findings.notices.append(
            f"The checkpoints in {listing(node.uri for node in finals)} are used, and not the "
            "final model beside them. For that, name its weight file."
        )
    return findings


class _Finder:
    def __init__(self, step_format: StepFormat | None, as_whole: Sequence[Node] = ()) -> None:
        self._format, self._levels, self._as_whole = step_format, Levels(), set(as_whole)
        self.findings = FoundCheckpoints(doubts=self._levels.doubts)
        # The folders whose own model is left out.
        self.with_final_model: list[Node] = []

    def find(self, roots: Sequence[Node]) -> FoundCheckpoints:
        siblings = defaultdict(list)
        for root in roots:
            # `runs/a/final` and `runs/b/final` are compared, as are `runs/a` and `runs/b`.
            siblings[root.path.count("/")].append(root)
        whole = set().union(*map(self.whole_among, siblings.values()))
        findings = self.findings
        for root in roots:
            count = len(findings.checkpoints)
            self.collect(root, whole, None)
            findings.roots |= dict.fromkeys(findings.checkpoints[count:], root)
        return findings

    def whole_among(self, siblings: Sequence[Node]) -> set[Node]:
        """Those of some files and folders that are a checkpoint each."""
        if self._format:
            matching = [node for node in siblings if self._format.find(node.path)]
            return {node for node in matching if next(node.leaves(), None)}
        return {node for node in siblings if not node.folder} | self._levels.checkpoints_among(
            siblings
        )

    def collect(self, node: Node, whole: set[Node], home: Node | None) -> None:
        findings = self.findings
        if node in whole or node in self._as_whole:
            findings.checkpoints.append(node)
            if home and (not node.folder or dcp.own_files(node.folder)):
                findings.homes[node] = home
            return
        if node.folder is None:
            findings.skipped.append(Skipped(node.uri, "it does not match step_format"))
            return
        if node.path and not node.children and not node.others:
            findings.other_files.append(Skipped(node.uri, NO_CHECKPOINT_INSIDE))
        findings.other_files += node.others
        children = sorted(node.children, key=lambda child: natural_order(child.name))
        if node.describes_itself and not self._format:
            saves = saves_beside_model(node)
            final = [child for child in children if child.name not in saves]
            findings.skipped += [Skipped(child.uri, _FINAL) for child in final]
            self.with_final_model.append(node)
            children = [child for child in children if child.name in saves]
        below = self.whole_among(children)
        for child in children:
            self.collect(child, below, (home or node) if len(node.children) == 1 else None)


_DEPTH_IN_CHECKPOINT = 2


def normalised_pattern(pattern: str | None) -> str | None:
    return pattern and pattern.replace("\\", "/").removeprefix("./").strip("/")


def matcher(pattern: str | None, paths: Iterable[str]) -> Callable[[str], bool]:
    """A test of whether the pattern, as read for these paths, fits a path."""
    if not pattern:
        return lambda path: True
    patterns = globs.fnmatch_patterns(pattern, lambda each: any(_fits(p, each) for p in paths))
    return lambda path: any(_fits(path, each) for each in patterns)


def _fits(path: str, pattern: str) -> bool:
    """Whether the pattern fits the path, a folder above it, or its last name."""
    parts = path.split("/")
    names = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)] + [parts[-1]]
    return any(fnmatch.fnmatchcase(name, pattern) for name in names)


def find_matching(
    root: Folder, pattern: str | None, step_format: StepFormat | None
) -> FoundCheckpoints:
    """The checkpoints that a pattern means. It may single out one part of each."""
    start = Node.of(root, "")
    for name in (pattern or "").split("/")[:-1]:  # list only what the pattern can reach
        assert start.folder
        if name not in start.folder.folders or start.entry(name).describes_itself:
            break
        start = start.entry(name)
    return narrowed(find_checkpoints([start], step_format), pattern)


def narrowed(findings: FoundCheckpoints, pattern: str | None) -> FoundCheckpoints:
    """Keep the checkpoints, or their parts, that fit a pattern from the top or from their root."""
    if not pattern:
        return findings
    found, findings.checkpoints = findings.checkpoints, []
    tops = {node: f"{findings.roots[node].path}/" for node in found}
    paths = [path for node in found for path in (node.path, node.path.removeprefix(tops[node]))]
    fits = matcher(pattern, paths)
    for node in found:

        def matches(path: str, top: str = tops[node]) -> bool:
            return fits(path) or fits(path.removeprefix(top))

        if matches(node.path):
            findings.checkpoints.append(node)
        elif parts := list(_parts_matching(node, matches, _DEPTH_IN_CHECKPOINT)):
            findings.checkpoints.append(parts[0] if len(parts) == 1 else node)
            findings.roots[findings.checkpoints[-1]] = findings.roots[node]
        else:
            findings.skipped.append(Skipped(node.uri, "it does not match source.pattern"))
    if len(findings.checkpoints) < len(found):  # the user has chosen among them
        findings.doubts = []
    return findings


def _parts_matching(node: Node, matches: Callable[[str], bool], depth: int) -> Iterator[Node]:
    """The parts of a checkpoint that match. A model's own file stands for its folder."""
    if node.folder is None or not depth:
        return
    entries = [node.entry(name) for name in node.folder.entries]
    weights = [e for e in entries if not e.folder and filenames.is_weight_file(e.name)]
    if matching := [file for file in weights if matches(file.path)]:
        yield from [node] if node.describes_itself else matching
    for entry in entries:
        if entry.folder and matches(entry.path):
            yield entry
        elif entry.folder:
            yield from _parts_matching(entry, matches, depth - 1)
