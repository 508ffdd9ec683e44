"""Opening the checkpoints that are about to be chosen, to keep out copies and unfinished files."""

import functools
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from avgtasks.discovery.ambiguity import About, Ambiguity, offers
from avgtasks.discovery.exclusions import OUR_AVERAGE, THE_BASE, left_out_notice
from avgtasks.discovery.selection import at_one_step
from avgtasks.discovery.series import OPENING_THREADS, Listed
from avgtasks.discovery.step_format import format_for
from avgtasks.discovery.steps import families_of
from avgtasks.discovery.unfinished import BEING_WRITTEN, is_recent, require_filled
from avgtasks.discovery.walking import NO_WEIGHTS, NOT_A_CHECKPOINT
from avgtasks.engine.digests import Fingerprint
from avgtasks.engine.lineup import base_weights
from avgtasks.engine.names import weights_of
from avgtasks.errors import ChangedError, DamagedError, InputError, NoWeightsError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import Ref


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
                    f"{ref.label} has the weights of {twin.label}; both count, as both were named."
                )
                return None
            self.notices.append(f"{ref.label} has the weights of {twin.label}; it counts once.")
            return f"it has the same weights as {twin.uri}"
        return None

    def twin_of(self, ref: Ref, taken: Sequence[Ref]) -> Ref | None:
        """The one with the same weights. Raises if another has its step, where that matters."""
        for other in () if self._keep_copies else taken:
            same_step = at_one_step(ref, other)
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
