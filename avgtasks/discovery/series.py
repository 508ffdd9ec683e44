"""Checkpoints that were found together, with what is known of their order."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from avgtasks.discovery.file_tree import Node, may_hold_weights
from avgtasks.discovery.names import parse
from avgtasks.discovery.step_format import StepSpan
from avgtasks.errors import ChangedError, InputError
from avgtasks.formats import filenames, opening
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import Skipped
from avgtasks.storage.source import Folder

OPENING_THREADS = 4
# A message shows at most this many paths or formats.
MOST_EXAMPLES = 4


class AmbiguousError(InputError):
    """The files can be read in two ways.

    `formats` are the values of `step_format` that may settle it. `core/select.py` tries each before
    it offers one. With `only_order`, it is clear which files are meant, but not which is newest.
    """

    def __init__(
        self, problem: str, formats: Iterable[str | None] = (), *, only_order: bool = False
    ) -> None:
        super().__init__(problem)
        self.formats = list(dict.fromkeys(filter(None, formats)))
        self.only_order = only_order


@dataclass(eq=False)
class Listed:
    """A checkpoint that was found. It is opened only when something needs its header."""

    uri: str
    path: str
    opener: Callable[[], Checkpoint]
    step: int | None = None
    # Where it was found; None for a model that MLflow lists.
    node: Node | None = None
    # Whether an argument stands for just this checkpoint: its name, or a glob beside a series.
    named: bool = False
    # The position of the argument that led to it.
    typed_at: int = 0
    # Such as (step,) or (epoch, batch). None if its position is unknown.
    sort_key: tuple[float, ...] | None = None
    # Where its path has that number.
    step_span: StepSpan | None = None
    # The folder that holds the other saves of its training.
    training: str = ""
    # Whether the names show that the others in that folder are saves of the same training.
    is_in_series: bool = False
    # Why it is no member of the series beside it. It is left out, unless it was named.
    outlier_reason: str | None = None
    # Whether a trainer may be writing it in place, which only its own files can show.
    watched: bool = False
    # If so, the checkpoint before it. Zeros where that one has values show an unfinished write.
    previous_save: "Listed | None" = None
    _checkpoint: Checkpoint | None = None
    # The error is kept, so that opening it again does not quietly take the new version.
    _change: ChangedError | None = None

    @property
    def folder(self) -> Folder | None:
        """The folder that holds this checkpoint's files and no other's."""
        return self.node.folder if self.node else None

    def open(self) -> Checkpoint:
        """Return the checkpoint, which is indexed on the first call."""
        if self._change:
            raise self._change
        try:
            self._checkpoint = self._checkpoint or self.opener()
        except ChangedError as error:
            self._change = error
            raise
        return self._checkpoint

    def header(self) -> Checkpoint | None:
        """Return the opened checkpoint, or None for a fault, which matters only if it is chosen."""
        try:
            return self.open()
        except (InputError, ChangedError):
            return None

    def counters(self) -> dict[str, int]:
        """Return the counters that the trainer saved in it, such as `epoch`."""
        return header.counters if (header := self.header()) else {}

    def is_average(self) -> bool:
        """Whether it has the marker that avgtasks puts on its outputs."""
        return bool((header := self.header()) and header.is_average)

    def is_other_data(self) -> bool:
        """Whether it is a file that only has a checkpoint's suffix, as `train.bin` may."""
        if self.header() or not self.node or self.node.folder:
            return False
        return not may_hold_weights(self.node)

    def known_time(self) -> float | None:
        """Return when it was saved, if that is known without a request."""
        if self._checkpoint:
            return self._checkpoint.saved_at
        return self.node.local_time() if self.node else None

    def saved_at(self) -> float | None:
        """Return when its first weights were written. In a remote store, that is a request."""
        first = next(self.node.leaves(), None) if self.node else None
        if first is None or first.is_local:
            return first.local_time() if first else None
        item = first.locate()
        if not isinstance(item, Folder):
            return item.saved_at
        files = opening.weight_files(item) or item.files
        return item.file(files[0]).saved_at if files else None

    def set_step(self, step: int | None) -> None:
        self.step, self.sort_key = step, None if step is None else (step,)

    def label(self) -> str:
        """Return a short name for reports: the part of the path with the step, or with a number."""
        parts = [filenames.stem(part) for part in (self.path or self.uri).split("/")]
        if self.step_span:
            return parts[-1 - self.step_span.after.rstrip("/").count("/")]
        if numbered := [part for part in parts if parse(part).numbers]:
            return numbered[-1]
        return parts[-1] if self.step is None else f"{parts[-1]} (step {self.step})"


@dataclass(kw_only=True, eq=False)
class Series:
    """Checkpoints, oldest first once they are ordered, and why the other files are left out."""

    listed: list[Listed] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    # What was seen beside them and holds no weights.
    other_files: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # These are raised only when the series is used, since a run may be looked at and passed over.
    ambiguities: list[AmbiguousError] = field(default_factory=list)
    # What gave the order, as the end of the sentence "The order is that of ...".
    ordered_by: str | None = None
    # Whether the user gave it, as with `step_format`, so headers and save times cannot overrule it.
    order_is_fixed: bool = False

    def skip(self, unwanted: Collection[Listed], reason: str) -> None:
        """Remove some checkpoints from the series, and note why."""
        self.skipped += [Skipped(listed.uri, reason) for listed in unwanted]
        gone = set(unwanted)
        self.listed = [listed for listed in self.listed if listed not in gone]

    def skip_outliers(self) -> None:
        """Remove what lies beside the series, unless the user named it."""
        outliers = [each for each in self.listed if each.outlier_reason and not each.named]
        self.skipped += [Skipped(each.uri, each.outlier_reason or "") for each in outliers]
        gone = set(outliers)
        self.listed = [listed for listed in self.listed if listed not in gone]

    def sort(self) -> None:
        """Sort the checkpoints that have a `sort_key`. The others stay where they are."""
        placed = iter(sorted(self.placed(), key=lambda listed: listed.sort_key or ()))
        self.listed = [next(placed) if listed.sort_key else listed for listed in self.listed]

    def placed(self) -> list[Listed]:
        """Return the checkpoints whose position in the order is known."""
        return [listed for listed in self.listed if listed.sort_key]

    def unplaced(self) -> list[Listed]:
        """Return the checkpoints whose position in the order is unknown."""
        return [listed for listed in self.listed if not listed.sort_key]

    def newest_lacks_files(self) -> bool:
        """Whether the newest folder lacks files that the one before it has."""
        return len(self.listed) > 1 and _file_kinds(self.listed[-1]) < _file_kinds(self.listed[-2])


def _file_kinds(listed: Listed) -> set[str]:
    """Return the names of a checkpoint's files, without their numbers."""
    if listed.node is None or listed.node.folder is None:
        return {parse(listed.path.rpartition("/")[2]).shape}
    below = [
        leaf.path.removeprefix(f"{listed.node.path}/")
        for leaf in listed.node.leaves()
        if leaf is not listed.node
    ]
    names = [name for name in listed.node.folder.files if not filenames.is_training_state(name)]
    return {parse(name).shape for name in (*names, *below)}
