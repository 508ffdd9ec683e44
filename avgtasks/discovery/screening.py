"""Screening the checkpoints that are about to be chosen, by their headers and a few values.

This leaves out the base of a merge, an earlier average, a copy of another checkpoint, a file that
is unfinished, and an exported copy that only some checkpoints hold.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from avgtasks import storage
from avgtasks.discovery.file_tree import NO_WEIGHTS, NOT_A_CHECKPOINT
from avgtasks.discovery.names import parse
from avgtasks.discovery.one_series import OUR_AVERAGE
from avgtasks.discovery.series import OPENING_THREADS, AmbiguousError, Listed, Series
from avgtasks.discovery.step_format import format_for
from avgtasks.discovery.unfinished import BEING_WRITTEN, is_recent, require_filled
from avgtasks.engine.base_alignment import base_weights
from avgtasks.engine.digests import Fingerprint, FingerprintIndex, tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.engine.values import sample
from avgtasks.errors import ChangedError, DamagedError, InputError, NoWeightsError
from avgtasks.formats import filenames
from avgtasks.formats.checkpoint import ROOT, Checkpoint
from avgtasks.records import Ref
from avgtasks.storage.failures import MissingError

T = TypeVar("T")

_THE_BASE = "it is the base"
# An average needs two inputs, so among fewer files than this, none that was named can be spared.
_MIN_FILES_TO_SPARE_ONE = 3
# A part is a copy of another if this many of its tensors start alike, but for bfloat16's rounding.
_TENSORS_COMPARED, _ROUNDING = 8, 2**-7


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
    """A filter of checkpoints that reads headers, and as few weights as tell two files apart.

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
        self._index: FingerprintIndex[Ref] = FingerprintIndex()
        self._at_step: dict[int | None, list[Ref]] = defaultdict(list)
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
            return OUR_AVERAGE
        if self._base and self._base.matches(fingerprint):
            if not (listed.named or self._keep_copies):
                return _THE_BASE
            self.notices.append(f"The base is also an input: {ref.uri} has its weights.")
        if self._keep_copies or not (original := self._with_same_weights(ref, taken)):
            return None
        same_weights = f"{ref.uri} has the weights of {original.uri}"
        if self._keep_named_copies and listed.named and self._listed[original].named:
            self.notices.append(f"{same_weights}; both count, as both were named.")
            return None
        if listed.named or not ref.shares_step_with(original):
            self.notices.append(f"{same_weights}; it counts once.")
        return f"it has the same weights as {original.uri}"

    def _with_same_weights(self, ref: Ref, taken: Sequence[Ref]) -> Ref | None:
        """Return the taken checkpoint that this one is a copy of, if any.

        Raise if one has its step but other weights: in a series, or where the newest are wanted.
        """
        alike = self._index.add(ref, self._fingerprint(ref))
        suspects = {*alike, *filter(ref.shares_step_with, self._at_step[ref.step])} - {ref}
        if ref.step is not None:
            self._at_step[ref.step].append(ref)
        for other in filter(suspects.__contains__, taken) if suspects else ():
            same_step = ref.shares_step_with(other)
            if self._fingerprint(ref).matches(self._fingerprint(other), trust_crcs=same_step):
                return other
            is_in_series = self._listed[ref].is_in_series and not self._listed[ref].named
            if same_step and (is_in_series or ref.run_id or self._by_age):
                raise self._same_step_error(ref, other)
        return None

    def _same_step_error(self, ref: Ref, other: Ref) -> InputError:
        """Return the error for two checkpoints at one step, with a format for each kind of name."""
        paths = [listed.path for listed in self._listed.values()]
        spans_by_shape = defaultdict(list)
        for listed in self._listed.values():
            if listed.step_span:
                spans_by_shape[parse(listed.path).shape].append(listed.step_span)
        formats = [format_for(spans, paths) for spans in spans_by_shape.values() if len(spans) > 1]
        problem = f"{ref.uri} and {other.uri} are both at step {ref.step}, with different weights."
        return AmbiguousError(problem, formats)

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
            if listed.is_in_series:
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
            if listed.previous_save:
                require_filled(listed, listed.previous_save)
            self._fingerprints[ref] = Fingerprint(weights)
        return self._fingerprints[ref]


def derived_copies(checkpoints: Sequence[Checkpoint]) -> list[tuple[str, ...]]:
    """Return for each checkpoint the paths of its exported copies that not all of them hold.

    Any other part that only some hold is no copy, and the engine refuses such inputs.
    """
    trees = [checkpoint.parts or {ROOT: checkpoint} for checkpoint in checkpoints]
    shared = set.intersection(*map(set, trees))
    found = []
    for parts in trees:
        copies = []
        for path in parts.keys() - shared - {ROOT} if shared else ():
            repeats_a_part = (_has_same_values(parts[path], parts[own]) for own in shared)
            if filenames.is_derived_copy(path) or any(repeats_a_part):
                copies.append(_outermost_without(path, shared))
        found.append(tuple(sorted(set(copies))))
    return found


def _outermost_without(path: str, kept: Collection[str]) -> str:
    """Return the outermost folder of a path that has none of `kept` in it, or else the path."""
    names = path.split("/")
    folders = ("/".join(names[:count]) for count in range(1, len(names)))
    is_free = (f for f in folders if not any(f"{own}/".startswith(f"{f}/") for own in kept))
    return next(is_free, path)


def _has_same_values(part: Checkpoint, other: Checkpoint) -> bool:
    """Whether a part seems to hold some of another's weights, in whatever format and dtype."""
    tensors = tensors_in(weights_of(part, None))
    for section in map(tensors_in, other.sections.values()):
        if tensors.keys() <= section.keys():
            keys = list(tensors)[:: 1 + len(tensors) // _TENSORS_COMPARED]
            pairs = [(sample(tensors[key]), sample(section[key])) for key in keys]
            if all(
                a is not None and b is not None and a.shape == b.shape
                and np.allclose(a, b, rtol=_ROUNDING, atol=_ROUNDING**3)
                for a, b in pairs
            ):  # fmt: skip
                return True
    return False
