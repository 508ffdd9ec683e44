"""Which of some files and folders, and of those below them, are checkpoints."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from avgtasks.discovery.doubts import Doubt
from avgtasks.discovery.levels import Levels, saves_beside_model
from avgtasks.discovery.step_format import StepFormat
from avgtasks.discovery.steps import natural_order
from avgtasks.discovery.walking import UNREADABLE, Node, walk
from avgtasks.errors import listing
from avgtasks.formats import dcp
from avgtasks.records import Skipped

_FINAL = "it belongs to the final model, beside the numbered checkpoints"


@dataclass
class Findings:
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
    doubts: list[Doubt] = field(default_factory=list)


def find_checkpoints(
    roots: Sequence[Node], step_format: StepFormat | None = None, *, final_models: bool = False
) -> Findings:
    """The checkpoints at and below the roots, from listings alone where the names allow it.

    They are in the order of the roots, and by name within each. With `final_models`, several
    trainers' folders stand for the models that they end in, and not for the checkpoints on the way.
    """

    def descend(node: Node) -> bool:
        return not step_format.find(node.path) if step_format else bool(saves_beside_model(node))

    walk([root for root in roots if root.folder], descend)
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
        self.findings = Findings(doubts=self._levels.doubts)
        # The folders whose own model is left out.
        self.with_final_model: list[Node] = []

    def find(self, roots: Sequence[Node]) -> Findings:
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
            findings.other_files.append(Skipped(node.uri, "it holds no checkpoint"))
        findings.other_files += [Skipped(*other) for other in node.others]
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
