"""Leaving out what only looks like a member of a series.

That is an earlier average, a recovery file, the base of a merge, a copy of another member, or a
file that is unfinished. The `set_aside` functions go by listings and a few headers. `FileScreen`
opens the checkpoints that are about to be chosen.
"""

import functools
import itertools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from avgtasks import storage
from avgtasks.discovery.ambiguity import Ambiguity, AmbiguityKind, formats_to_offer
from avgtasks.discovery.file_tree import NO_WEIGHTS, NOT_A_CHECKPOINT
from avgtasks.discovery.names import COUNTS_TRAINING, LABELS, Label, parse, words_in
from avgtasks.discovery.series import OPENING_THREADS, Listed, Series
from avgtasks.discovery.step_format import format_for
from avgtasks.discovery.steps import families_of, own_names
from avgtasks.discovery.unfinished import BEING_WRITTEN, is_recent, require_filled
from avgtasks.engine.base_alignment import base_weights
from avgtasks.engine.digests import Fingerprint, tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.errors import ChangedError, DamagedError, InputError, NoWeightsError, listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import Ref
from avgtasks.storage.failures import MissingError

T = TypeVar("T")

_OUR_AVERAGE = "it is an average that avgtasks wrote"
_THE_BASE = "it is the base"
# For each reason to leave a file out, the words in its name that show it.
_WORDS_BY_REASON = {
    "its name says that it is an average": "avg ave average averaged mean swa soup",
    "its name says that it is a recovery or temporary file": (
        "recovery recover tmp temp partial incomplete unfinished autosave backup bak "
        "interrupt interrupted preempt preempted emergency exception crash crashed hpc"
    ),
}
# `avg_val_f1=0.9` is a score, `temp0.7` a setting, and `avg_pool` a layer.
_OTHER_MEANING = re.compile(
    r"(average|avg|ave|mean|temp)(([a-z_]*[a-z]\d?)?[\W_]?\d+\.\d|[\W_]?pool)", re.I
)
# With more families than this, as in a sweep, each is checked only when it is chosen.
_MOST_FAMILIES_TO_OPEN = 16
# An average needs two inputs, so among fewer files than this, none that was named can be spared.
_MIN_FILES_TO_SPARE_ONE = 3


def set_aside_non_members(series: Series) -> list[Listed]:
    """Leave out averages, recovery files and data files, and return the other checkpoints.

    Those that the user named stay in the series, but are not returned, and so get no step.
    """
    members = list(series.listed)

    def set_aside(unwanted: list[Listed], reason: str) -> None:
        if not unwanted or len(unwanted) == len(members):
            return
        gone = set(unwanted)
        members[:] = [listed for listed in members if listed not in gone]
        for listed in unwanted:
            listed.outlier_reason = reason
        if found := [listed for listed in unwanted if not listed.named]:
            series.skip(found, reason)
            uris = listing(listed.uri for listed in found)
            series.notices.append(f"Left out, as {reason}: {uris}.")

    for reason, words in _WORDS_BY_REASON.items():
        set_aside(_marked_by_name(members, set(words.split())), reason)
    set_aside(_members_that(Listed.is_average, _families_to_open(members)), _OUR_AVERAGE)
    # A lone file without a number is looked at when it is chosen.
    numbered = [family for family in _families_to_open(members) if parse(family[0].label()).numbers]
    set_aside(_members_that(Listed.is_other_data, numbered), "it holds no weights that can be read")
    return members


def _marked_by_name(members: Sequence[Listed], words: set[str]) -> list[Listed]:
    """Return those with one of these words in their names, unless they are the series itself."""
    marked: dict[Listed, str] = {}
    other_paths = []
    for listed, names in zip(members, own_names([each.path for each in members]), strict=True):
        path = "/".join(names)
        if _has_word(path, words):
            marked[listed] = path
        else:
            other_paths.append(path)
    if not (marked and other_paths):
        return []
    if _look_like_a_series(other_paths):
        return list(marked)
    if len(marked) > 1 and _look_like_a_series(list(marked.values())):  # `crash_detector_N`
        return []
    others_have_numbers = any(map(_has_digit, other_paths))
    return list(marked) if others_have_numbers or len(marked) < len(other_paths) else []


def _has_word(path: str, words: set[str]) -> bool:
    """Whether a path has one of these words, other than in a score's name such as `avg_loss`."""
    in_path = words_in(_OTHER_MEANING.sub("_", path))
    return any(
        word in words and LABELS.get(following) is not Label.SCORE
        for word, following in itertools.pairwise([*in_path, ""])
    )


def _has_digit(path: str) -> bool:
    return any(character.isdigit() for character in path)


def _look_like_a_series(paths: Sequence[str]) -> bool:
    """Whether some paths are numbered as a training's saves are, and not just as `resnet50` is."""
    names = [parse(name) for path in paths for name in path.split("/")]
    if any(name.last(*COUNTS_TRAINING, Label.CHECKPOINT) or name.text.isdigit() for name in names):
        return True
    numbered = [path for path in paths if _has_digit(path)]
    return bool(numbered) and any(len(family) > 1 for family in families_of(numbered))


def _families_to_open(members: Sequence[Listed]) -> list[list[Listed]]:
    """Return the members by family, or [] if there is only one family or there are too many."""
    families = families_of([listed.path for listed in members])
    if not 1 < len(families) <= _MOST_FAMILIES_TO_OPEN:
        return []
    return [[members[index] for index in family] for family in families]


def _members_that(test: Callable[[Listed], bool], families: list[list[Listed]]) -> list[Listed]:
    """Return the members that pass a test, in the families whose first and last members do."""
    suspects = [family for family in families if test(family[-1]) and test(family[0])]
    return [listed for family in suspects for listed in family if test(listed)]


def open_base(uri: str, open_uri: Callable[[str], T]) -> T:
    """Open the base of a merge. If it is missing, the error says so, and how to name one."""
    try:
        return open_uri(uri)
    except MissingError as error:
        is_path = storage.scheme_of(uri) in storage.SCHEMES
        hint = " For a model on the Hugging Face Hub, write hf://ORG/REPO." if is_path else ""
        raise MissingError(f"The base is missing: {error}{hint}") from None


def set_aside_base(series: Series, base: Checkpoint) -> None:
    """Leave out the base's own files where a folder or a glob gave them, before order matters."""
    base_location = f"{_location(base.name)}/"
    for listed in list(series.listed):
        location = f"{_location(listed.uri)}/"
        overlaps = location.startswith(base_location) or base_location.startswith(location)
        if overlaps and _is_the_base(listed, base) and not listed.named:
            series.skip([listed], _THE_BASE)
            series.notices.append(_base_notice(listed.uri))


def _base_notice(uri: str) -> str:
    return f"Left out of the inputs, as {_THE_BASE}: {uri}."


def _is_the_base(listed: Listed, base: Checkpoint) -> bool:
    """Whether its weights are in the base's files. Raise if the base is only a part of it."""
    if (checkpoint := listed.header()) is None:
        return False
    own_files, base_files = _weight_files(checkpoint), _weight_files(base)
    if base_files < own_files:
        raise InputError(
            f"{listed.uri} looks like one checkpoint of several parts, but it holds the base. "
            f"Name the fine-tunes in it, or use the glob {listed.uri.rstrip('/')}/*."
        )
    return own_files == base_files


def _weight_files(checkpoint: Checkpoint) -> set[str]:
    names = {
        source.name
        for weights in checkpoint.sections.values()
        for tensor in tensors_in(weights).values()
        for source, _ in tensor.extents()
    }
    return set(map(_location, names))


def _location(uri: str) -> str:
    """Return a spelling of a path or a URI that is the same for all ways to name one file."""
    return uri.rstrip("/") if storage.scheme_of(uri) else os.path.realpath(uri)


class FileScreen:
    """A `CheckpointFilter` that reads headers, and as few weights as tell two files apart.

    `running` has the ids of the runs whose newest files may be incomplete. `keep_copies` lets
    checkpoints with the same weights all count, and `keep_named_copies` does so for those that
    the user named. `by_age` says that the newest are wanted.
    """

    def __init__(
        self,
        listed: Mapping[Ref, Listed],
        section: str | None,
        *,
        running: Collection[str],
        keep_copies: bool,
        keep_named_copies: bool = False,
        by_age: bool,
        base: Checkpoint | None = None,
    ) -> None:
        self._listed, self._section = listed, section
        self._running, self._keep_copies, self._by_age = running, keep_copies, by_age
        self._keep_named_copies = keep_named_copies
        self._base = Fingerprint(base_weights(base, section)) if base else None
        self._fingerprints: dict[Ref, Fingerprint] = {}
        self._failures: dict[Ref, BaseException] = {}
        self.notices: list[str] = []
        # The URIs of those that are still being written.
        self.unfinished: list[str] = []

    def prepare(self, refs: Sequence[Ref]) -> None:
        """Open these in threads, since in some stores that downloads them whole."""
        pool = ThreadPoolExecutor(OPENING_THREADS)
        try:
            opening = {ref: pool.submit(self._listed[ref].open) for ref in refs}
            for ref, future in opening.items():
                if failure := future.exception():
                    self._failures[ref] = failure
                    if not isinstance(failure, InputError | ChangedError):  # the store is down
                        raise failure
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def reason_to_skip(self, ref: Ref, taken: Sequence[Ref]) -> str | None:
        """Return why a checkpoint cannot join those that are taken already, or None if it can."""
        listed = self._listed[ref]
        try:
            fingerprint = self._fingerprint(ref)
        except (InputError, ChangedError) as error:
            if reason := self._reason_to_skip_unreadable(ref, error):
                return reason
            raise
        # A shell's glob names our earlier output too, which does not make it the newest.
        is_wanted = listed.named and not (self._by_age and listed.node)
        if listed.is_average() and not is_wanted and self._has_trained_checkpoints:
            self.notices.append(f"Left out, as {_OUR_AVERAGE}: {ref.uri}.")
            return _OUR_AVERAGE
        if self._base and self._base.matches(fingerprint):
            if not (listed.named or self._keep_copies):
                self.notices.append(_base_notice(ref.uri))
                return _THE_BASE
            self.notices.append(f"The base is also an input: {ref.uri} has its weights.")
        if self._keep_copies or not (original := self._with_same_weights(ref, taken)):
            return None
        same_weights = f"{ref.uri} has the weights of {original.uri}"
        if self._keep_named_copies and listed.named and self._listed[original].named:
            self.notices.append(f"{same_weights}; both count, as both were named.")
            return None
        self.notices.append(f"{same_weights}; it counts once.")
        return f"it has the same weights as {original.uri}"

    def _with_same_weights(self, ref: Ref, taken: Sequence[Ref]) -> Ref | None:
        """Return the taken checkpoint that this one is a copy of, if any.

        Raise if one has its step but other weights, in a run or where the newest are wanted.
        """
        for other in taken:
            same_step = ref.shares_step_with(other)
            if self._fingerprint(ref).matches(self._fingerprint(other), trust_crcs=same_step):
                return other
            if same_step and (ref.run_id or self._by_age):
                raise self._same_step_error(ref, other)
        return None

    def _same_step_error(self, ref: Ref, other: Ref) -> InputError:
        """Return the error for two checkpoints at one step, with a format for each one's family."""
        checkpoints = list(self._listed.values())
        paths = [listed.path for listed in checkpoints]
        formats = []
        for family in sorted(families_of(paths), key=len, reverse=True):
            members = [checkpoints[index] for index in family]
            spans = [member.step_span for member in members if member.step_span]
            has_only_one = (self._listed[ref] in members) != (self._listed[other] in members)
            if has_only_one and len(spans) > 1:
                formats.append(format_for(spans, paths))
        problem = f"{ref.uri} and {other.uri} are both at step {ref.step}, with different weights."
        remedy = "Choose one series with " + ("source.pattern" if ref.run_id else "a glob")
        return Ambiguity(AmbiguityKind.SERIES, problem, formats_to_offer(formats)).refusal(remedy)

    def _reason_to_skip_unreadable(self, ref: Ref, error: Exception) -> str | None:
        """Return why a checkpoint that does not open is left out, or None if its error stands."""
        listed = self._listed[ref]
        if isinstance(error, DamagedError | ChangedError):
            is_running = ref.run_id in self._running
            if listed.watched and (is_running or is_recent(listed.node)):
                self.unfinished.append(ref.uri)
                return BEING_WRITTEN
            if is_running:
                return f"it may still be uploading: {error}"
        # A named file is spared only if a shell's glob may have named it along with the others.
        is_file_without_step = listed.node is not None and not listed.sort_key
        can_be_spared = is_file_without_step and len(self._listed) >= _MIN_FILES_TO_SPARE_ONE
        if listed.named and not can_be_spared:
            return None
        if isinstance(error, NoWeightsError):
            if listed.named or listed.sort_key:
                self.notices.append(f"Left out, holding no model weights: {ref.uri}.")
            return NO_WEIGHTS
        # If it was named, the others must be a numbered series.
        others = [each for each in self._listed.values() if each.sort_key or not listed.named]
        if not listed.sort_key and len(others) > 1 and listed.is_other_data():
            self.notices.append(f"Left out: {error}")
            return NOT_A_CHECKPOINT
        return None

    @functools.cached_property
    def _has_trained_checkpoints(self) -> bool:
        headers = (listed.header() for listed in self._listed.values())
        return any(header and not header.is_average for header in headers)

    def _fingerprint(self, ref: Ref) -> Fingerprint:
        """Return a checkpoint's fingerprint. Raise if it does not open, or is unfinished."""
        if ref in self._failures:
            raise self._failures[ref]
        if ref not in self._fingerprints:
            listed = self._listed[ref]
            weights = weights_of(listed.open(), self._section)
            if listed.follows:
                require_filled(listed, listed.follows)
            self._fingerprints[ref] = Fingerprint(weights)
        return self._fingerprints[ref]
