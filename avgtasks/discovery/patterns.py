"""`source.pattern`: a glob that chooses among the checkpoints that were found.

Brackets may be part of a name, so they are a set of characters only if no name has them.
"""

import fnmatch
from collections.abc import Callable, Iterable, Iterator

from avgtasks.discovery.finding import Findings, find_checkpoints
from avgtasks.discovery.step_format import StepFormat
from avgtasks.discovery.walking import Node
from avgtasks.formats import filenames
from avgtasks.records import Skipped
from avgtasks.storage.source import Folder

_DEPTH_IN_CHECKPOINT = 2


def normalised_pattern(pattern: str | None) -> str | None:
    return pattern and pattern.replace("\\", "/").removeprefix("./").strip("/")


def matcher(pattern: str | None, paths: Iterable[str]) -> Callable[[str], bool]:
    """A test of whether the pattern, as read for these paths, fits a path."""
    if not pattern:
        return lambda path: True
    literal = pattern.replace("[", "[[]")
    reading = literal if any(_fits(path, literal) for path in paths) else pattern
    return lambda path: _fits(path, reading) or _fits(path, literal)


def _fits(path: str, pattern: str) -> bool:
    """Whether the pattern fits the path, a folder above it, or its last name."""
    parts = path.split("/")
    names = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)] + [parts[-1]]
    return any(fnmatch.fnmatchcase(name, pattern) for name in names)


def find_matching(root: Folder, pattern: str | None, step_format: StepFormat | None) -> Findings:
    """The checkpoints that a pattern means. It may single out one part of each."""
    start = Node.of(root, "")
    for name in (pattern or "").split("/")[:-1]:  # list only what the pattern can reach
        assert start.folder
        if name not in start.folder.folders or start.entry(name).describes_itself:
            break
        start = start.entry(name)
    return narrowed(find_checkpoints([start], step_format), pattern)


def narrowed(findings: Findings, pattern: str | None) -> Findings:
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
