"""The checkpoints beside a series that training did not save as members of it."""

import functools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from avgtasks import storage
from avgtasks.discovery.ambiguity import About, Ambiguity, offers
from avgtasks.discovery.names import COUNTS_TRAINING, LABELS, Label, parse, words_in
from avgtasks.discovery.series import OPENING_THREADS, Listed, Series
from avgtasks.discovery.step_format import format_for
from avgtasks.discovery.steps import families_of, own_names
from avgtasks.discovery.unfinished import BEING_WRITTEN, is_recent, require_filled
from avgtasks.discovery.walking import NO_WEIGHTS, NOT_A_CHECKPOINT
from avgtasks.engine.base_alignment import base_weights
from avgtasks.engine.digests import Fingerprint, tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.errors import ChangedError, DamagedError, InputError, NoWeightsError, listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import Ref
from avgtasks.storage.failures import MissingError

OUR_AVERAGE = "it is an average that avgtasks wrote"
_NOT_TRAINED = {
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
_FAMILIES_TO_PROBE = 16


def set_aside_strangers(series: Series) -> list[Listed]:
    """Return those that training saved. Of the rest, what the user named stays, with no place."""
    members = list(series.listed)

    def set_aside(strangers: list[Listed], reason: str) -> None:
        if strangers and len(strangers) < len(members):
            gone = set(strangers)
            members[:] = [listed for listed in members if listed not in gone]
            for listed in strangers:
                listed.oddity = reason
            if found := [listed for listed in strangers if not listed.named]:
                series.skip(found, reason)
                series.notices.append(f"Left out, as {reason}: {listing(f.uri for f in found)}.")

    for reason, words in _NOT_TRAINED.items():
        set_aside(_marked_by_name(members, set(words.split())), reason)
    set_aside(_families_that(members, Listed.is_average), OUR_AVERAGE)
    unreadable = _families_that(members, Listed.is_other_data, numbered=True)
    set_aside(unreadable, "it holds no weights that can be read")
    return members


def _marked_by_name(members: Sequence[Listed], marks: set[str]) -> list[Listed]:
    """Those with one of these words in their names, unless they are the series themselves."""
    paths = ["/".join(names) for names in own_names([listed.path for listed in members])]
    marked = {
        listed: path for listed, path in zip(members, paths, strict=True) if _has(path, marks)
    }
    others = [path for listed, path in zip(members, paths, strict=True) if listed not in marked]
    if not (marked and others):
        return []
    if _are_saves(others):
        return list(marked)
    if _are_saves(list(marked.values())) and len(marked) > 1:  # as `crash_detector_N` are
        return []
    others_have_numbers = any(character.isdigit() for path in others for character in path)
    return list(marked) if others_have_numbers or len(marked) < len(others) else []


def _has(path: str, marks: set[str]) -> bool:
    words = words_in(_OTHER_MEANING.sub("_", path))
    return any(
        word in marks and LABELS.get(following) is not Label.SCORE
        for word, following in zip(words, [*words[1:], ""], strict=False)
    )


def _are_saves(paths: Sequence[str]) -> bool:
    """Whether some of these are numbered as a training's are, and not just as `resnet50` is."""
    names = [parse(name) for path in paths for name in path.split("/")]
    if any(name.last(*COUNTS_TRAINING, Label.CHECKPOINT) or name.text.isdigit() for name in names):
        return True
    numbered = [path for path in paths if any(character.isdigit() for character in path)]
    return bool(numbered) and any(len(family) > 1 for family in families_of(numbered))


def _families_that(
    members: Sequence[Listed], test: Callable[[Listed], bool], *, numbered: bool = False
) -> list[Listed]:
    """The members that pass a test, among the families whose first and last members do."""
    families = [[members[at] for at in f] for f in families_of([each.path for each in members])]
    if not 1 < len(families) <= _FAMILIES_TO_PROBE:
        return []
    if numbered:  # a lone file is looked at when it is chosen
        families = [family for family in families if parse(family[0].label()).numbers]
    suspects = [family for family in families if test(family[-1]) and test(family[0])]
    return [listed for family in suspects for listed in family if test(listed)]


T = TypeVar("T")
THE_BASE = "it is the base"


def open_base(uri: str, open_uri: Callable[[str], T]) -> T:
    """Open the base. If it is missing, the error says that it is the base, and how to name one."""
    try:
        return open_uri(uri)
    except MissingError as error:
        is_path = storage.scheme_of(uri) in storage.SCHEMES
        hint = " For a model on the Hugging Face Hub, write hf://ORG/REPO." if is_path else ""
        raise MissingError(f"The base is missing: {error}{hint}") from None


def set_aside_base(series: Series, base: Checkpoint) -> None:
    """Leave out the base's own files where a folder or a glob gave them, before order matters."""
    place = _place(base.name)
    for listed in list(series.listed):
        own = _place(listed.uri)
        is_related = f"{own}/".startswith(f"{place}/") or place.startswith(f"{own}/")
        if is_related and _is_the_base(listed, base) and not listed.named:
            series.skip([listed], THE_BASE)
            series.notices.append(left_out_notice(listed.uri))


def left_out_notice(uri: str) -> str:
    return f"Left out of the inputs, as {THE_BASE}: {uri}."


def _is_the_base(listed: Listed, base: Checkpoint) -> bool:
    """Whether its weights are in the base's files. Raises if the base is only a part of it."""
    if (checkpoint := listed.header()) is None:
        return False
    ours, theirs = _weight_files(checkpoint), _weight_files(base)
    if theirs < ours:
        raise InputError(
            f"{listed.uri} looks like one checkpoint of several parts, but it holds the base. "
            f"Name the fine-tunes in it, or use the glob {listed.uri.rstrip('/')}/*."
        )
    return ours == theirs


def _weight_files(checkpoint: Checkpoint) -> set[str]:
    tensors = (t for weights in checkpoint.sections.values() for t in tensors_in(weights).values())
    names = {source.name for tensor in tensors for source, _ in tensor.extents()}
    return set(map(_place, names))


def _place(uri: str) -> str:
    return uri.rstrip("/") if storage.scheme_of(uri) else os.path.realpath(uri)


class FileScreen:
    """A `Screen` that reads headers, and as few weights as it takes to tell two files apart."""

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
        self.unfinished: list[str] = []

    def prepare(self, refs: Sequence[Ref]) -> None:
        """Open these side by side: in some stores, that downloads them whole."""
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

    def objection(self, ref: Ref, taken: Sequence[Ref]) -> str | None:
        listed = self._listed[ref]
        try:
            self._fingerprint(ref)
        except (InputError, ChangedError) as error:
            if excuse := self._excuse(ref, error):
                return excuse
            raise
        # A shell's glob names our earlier output too, which does not make it the newest.
        is_wanted = listed.named and not (self._by_age and listed.node)
        if listed.is_average() and not is_wanted and self._has_trained_checkpoints:
            self.notices.append(f"Left out, as {OUR_AVERAGE}: {ref.uri}.")
            return OUR_AVERAGE
        if self._base and self._base.matches(self._fingerprint(ref)):
            if not (listed.named or self._keep_copies):
                self.notices.append(left_out_notice(ref.uri))
                return THE_BASE
            self.notices.append(f"The base is also an input: {ref.uri} has its weights.")
        if twin := self.twin_of(ref, taken):
            if self._keep_named_copies and listed.named and self._listed[twin].named:
                self.notices.append(
                    f"{ref.uri} has the weights of {twin.uri}; both count, as both were named."
                )
                return None
            self.notices.append(f"{ref.uri} has the weights of {twin.uri}; it counts once.")
            return f"it has the same weights as {twin.uri}"
        return None

    def twin_of(self, ref: Ref, taken: Sequence[Ref]) -> Ref | None:
        """The one with the same weights. Raises if another has its step, where that matters."""
        for other in () if self._keep_copies else taken:
            same_step = ref.shares_step_with(other)
            if self._fingerprint(ref).matches(self._fingerprint(other), trust_crcs=same_step):
                return other
            if same_step and (ref.run_id or self._by_age):
                raise self._tie(ref, other)
        return None

    def _tie(self, ref: Ref, other: Ref) -> InputError:
        """The error for two checkpoints at one step, with a format for the family of each."""
        listed = list(self._listed.values())
        paths, formats = [each.path for each in listed], []
        for family in sorted(families_of(paths), key=len, reverse=True):
            members = [listed[at] for at in family]
            spots = [member.spot for member in members if member.spot]
            if len(spots) > 1 and (self._listed[ref] in members) != (
                self._listed[other] in members
            ):
                formats.append(format_for(spots, paths))
        problem = f"{ref.uri} and {other.uri} are both at step {ref.step}, with different weights."
        remedy = "Choose one series with " + ("source.pattern" if ref.run_id else "a glob")
        return Ambiguity(About.SERIES, problem, offers(formats)).refusal(remedy)

    def _excuse(self, ref: Ref, error: Exception) -> str | None:
        """Why a checkpoint that does not open is only left out; None if it stops everything."""
        listed = self._listed[ref]
        if isinstance(error, DamagedError | ChangedError):
            is_running = ref.run_id in self._running
            if listed.watched and (is_running or is_recent(listed.node)):
                self.unfinished.append(ref.uri)
                return BEING_WRITTEN
            if is_running:
                return f"it may still be uploading: {error}"
        if listed.named and (listed.place or not listed.node or len(self._listed) < 3):
            return None
        if isinstance(error, NoWeightsError):
            if listed.named or listed.place:
                self.notices.append(f"Left out, holding no model weights: {ref.uri}.")
            return NO_WEIGHTS
        # A named file is excused only beside a numbered series, where a shell's glob may name it.
        others = [each for each in self._listed.values() if each.place or not listed.named]
        if not listed.place and len(others) > 1 and listed.is_other_data():
            self.notices.append(f"Left out: {error}")
            return NOT_A_CHECKPOINT
        return None

    @functools.cached_property
    def _has_trained_checkpoints(self) -> bool:
        headers = (listed.header() for listed in self._listed.values())
        return any(header and not header.is_average for header in headers)

    def _fingerprint(self, ref: Ref) -> Fingerprint:
        if ref in self._failures:
            raise self._failures[ref]
        if ref not in self._fingerprints:
            weights = weights_of(self._listed[ref].open(), self._section)
            if before := self._listed[ref].follows:
                require_filled(self._listed[ref], before)
            self._fingerprints[ref] = Fingerprint(weights)
        return self._fingerprints[ref]
